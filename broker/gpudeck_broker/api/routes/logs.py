"""A job's output and files."""

import re
from collections.abc import AsyncIterator
from typing import Any

from litestar import Response
from litestar.response import Stream

from gpudeck import limits
from gpudeck.models.job import LogChunk, Output
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import USERS, Routes, json_response
from gpudeck_broker.api.parameters import FilesQuery, LogQuery, OutputQuery
from gpudeck_broker.api.streams import BYTES, EVENTS, event_stream
from gpudeck_broker.service import hosts, queries
from gpudeck_broker.service.logs import Logs, Place

route = Routes()

_RANGE = re.compile(r"bytes=(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))", re.ASCII)
_BLOCK_BYTES = limits.MIB


@route("GET", "/jobs/{job_id}/output", Output)
async def get_output(call: Call, job_id: int, query: OutputQuery) -> Any:
    """The end of a log, as text."""
    logs = call.broker.logs
    place = await logs.locate(job_id, query.attempt)
    return await logs.output(place, min(query.tail, limits.LOG_CHUNK_BYTES), query.lines)


@route("GET", "/jobs/{job_id}/log", BYTES)
async def get_log(call: Call, job_id: int, query: LogQuery) -> Any:
    """A log's exact bytes: all, a `Range`, or a chunk from `offset`.

    The headers `X-Log-Offset`, `-Attempt`, `-Size`, `-Complete` and `-Pruned` describe them.
    """
    logs = call.broker.logs
    if query.offset is not None or query.limit is not None or query.wait_s:
        most = limits.LOG_CHUNK_BYTES
        limit = most if query.limit is None else min(query.limit, most)
        chunk = await logs.chunk(job_id, query.attempt, query.offset or 0, limit, query.wait_s)
        return Response(chunk.data, media_type=BYTES, headers=_headers(chunk))
    place = await logs.locate(job_id, query.attempt)
    return _span(logs, place, await logs.read(place, 0, 0), call.request.headers.get("Range", ""))


@route("GET", "/wait/{job_id}", EVENTS)
async def wait(call: Call, job_id: int) -> Any:
    """`log` events with the job's text, then a `terminal` event with its state and exit code."""
    await call.broker.records.job(job_id)
    return event_stream(call.broker, queries.events(call.broker, job_id, call.is_still_admitted))


@route("GET", "/jobs/{job_id}/files", "application/x-tar", USERS)
async def fetch(call: Call, job_id: int, query: FilesQuery) -> Any:
    """A tar of what a job wrote in its private or `checkpoint` folder, or of `path` there."""
    chunks = await hosts.fetch(
        call.broker, call.caller, job_id, query.path, checkpoint=query.checkpoint
    )
    return Stream(chunks, media_type="application/x-tar")


def _span(logs: Logs, place: Place, whole: LogChunk, asked: str) -> Response[Any]:
    size, headers, status = whole.size, _headers(whole), 200
    wanted = _read_range(asked, size)
    start, end = wanted or (0, size)
    if wanted and start >= end:
        failure = {"detail": f"The log has only {size} bytes.", "problems": []}
        return json_response(failure, 416, headers | {"Content-Range": f"bytes */{size}"})
    if wanted:
        headers["Content-Range"], status = f"bytes {start}-{end - 1}/{size}", 206
    headers |= {"X-Log-Offset": str(start), "Content-Length": str(end - start)}
    blocks = _blocks(logs, place, start, end)
    return Stream(blocks, media_type=BYTES, status_code=status, headers=headers)


def _read_range(header: str, size: int) -> tuple[int, int] | None:
    """None for what HTTP lets a server ignore, such as several ranges."""
    if not (match := _RANGE.fullmatch(header.strip())):
        return None
    if match[3]:
        return max(0, size - int(match[3])), size
    return int(match[1]), min(int(match[2]) + 1, size) if match[2] else size


async def _blocks(logs: Logs, place: Place, start: int, end: int) -> AsyncIterator[bytes]:
    for at in range(start, end, _BLOCK_BYTES):
        yield (await logs.read(place, at, min(_BLOCK_BYTES, end - at))).data


def _headers(chunk: LogChunk) -> dict[str, str]:
    return {
        "Accept-Ranges": "bytes",
        "X-Content-Type-Options": "nosniff",
        "X-Log-Offset": str(chunk.offset),
        "X-Log-Attempt": str(chunk.attempt),
        "X-Log-Size": str(chunk.size),
        "X-Log-Complete": str(chunk.complete).lower(),
        "X-Log-Pruned": str(chunk.pruned).lower(),
        "X-Job-Attempt": str(chunk.latest_attempt),
        "X-Job-State": chunk.state.value,
    }
