"""Routes that move bytes: a job's log and output files, and the files staged for jobs."""

import asyncio
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

from annotated_types import Interval
from litestar import Controller, Response, get, post, put
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter
from litestar.response import File, Stream

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.models.fields import RelativePath
from gpudeck.models.job import LogChunk, Output
from gpudeck.models.staging import Digests
from gpudeck_broker.api.errors import error_response
from gpudeck_broker.api.guards import AGENTS, READERS, USERS, is_token_still_valid, require_leader
from gpudeck_broker.api.openapi import UploadOperation
from gpudeck_broker.api.parameters import (
    AttemptNumber,
    InjectedBroker,
    LineCount,
    PathId,
    Rank,
    WaitSeconds,
    WholeNumber,
)
from gpudeck_broker.api.request import ApiRequest
from gpudeck_broker.api.responses import EVENT_STREAM, OCTET_STREAM, event_stream, json_response
from gpudeck_broker.service import hosts, queries
from gpudeck_broker.service.logs import JobLogs, LogLocation
from gpudeck_broker.service.records import check_rank

TailBytes = Annotated[
    WholeNumber, QueryParameter(description="How many bytes to return; at most 4 MiB are returned.")
]
TailLines = Annotated[
    LineCount | None,
    QueryParameter(
        description="Return this many lines, as a terminal would show them, instead of bytes."
    ),
]
ChunkOffset = Annotated[
    int | None,
    Interval(ge=-limits.LARGEST_ID, le=limits.LARGEST_ID),
    QueryParameter(description="The first byte to return; a negative value counts from the end."),
]
ChunkBytes = Annotated[
    WholeNumber | None,
    QueryParameter(description="With this or `offset`, at most 4 MiB are returned."),
]

_TAR = "application/x-tar"
_BLOCK_BYTES = limits.MIB
_RANGE_HEADER = re.compile(
    r"bytes=(?:(?P<first>\d{1,18})-(?P<last>\d{0,18})|-(?P<suffix>\d{1,18}))", re.ASCII
)


class JobOutputController(Controller):
    """Serves what a job produced: its log from the broker, and its files from its host."""

    @get("/jobs/{job_id:str}/output", roles=READERS)
    async def get_output(
        self,
        broker: InjectedBroker,
        job_id: PathId,
        attempt: AttemptNumber = None,
        rank: Rank = 0,
        tail: TailBytes = 8192,
        lines: TailLines = None,
    ) -> Response[Output]:
        """Get the end of a job's log, as text."""
        location = await broker.logs.locate(job_id, attempt, rank)
        tail = min(tail, limits.LOG_CHUNK_BYTES)
        return json_response(await broker.logs.tail(location, tail, lines))

    @get("/jobs/{job_id:str}/log", roles=READERS, media_type=OCTET_STREAM)
    async def get_log(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        job_id: PathId,
        wait_s: WaitSeconds = 0,
        attempt: AttemptNumber = None,
        rank: Rank = 0,
        offset: ChunkOffset = None,
        limit: ChunkBytes = None,
    ) -> Response[bytes]:
        """Get a log's exact bytes: all, a `Range`, or a chunk from `offset`.

        The headers `X-Log-Offset`, `-Attempt`, `-Size`, `-Complete` and `-Pruned` describe them.
        """
        if offset is None and limit is None and not wait_s:
            location = await broker.logs.locate(job_id, attempt, rank)
            return await _stream_log(broker.logs, location, request.headers.get("Range", ""))

        if limit is None or limit > limits.LOG_CHUNK_BYTES:
            limit = limits.LOG_CHUNK_BYTES
        chunk = await broker.logs.wait_for_chunk(job_id, attempt, offset or 0, limit, wait_s, rank)
        return Response(chunk.data, media_type=OCTET_STREAM, headers=_log_headers(chunk))

    @get("/wait/{job_id:str}", roles=READERS, media_type=EVENT_STREAM)
    async def wait(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId, rank: Rank = 0
    ) -> Stream:
        """Stream a job's text as `log` events, then its state and exit code as `terminal`."""
        # An unknown job or rank must raise here, while the response can still be a 404.
        check_rank(await broker.records.job(job_id), rank)
        events = queries.follow_job(broker, job_id, partial(is_token_still_valid, request), rank)
        return event_stream(broker, events)

    @get("/jobs/{job_id:str}/files", roles=USERS, media_type=_TAR)
    async def fetch(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        job_id: PathId,
        path: FromQuery[RelativePath | None] = None,
        checkpoint: FromQuery[bool] = False,
        rank: Rank = 0,
    ) -> Stream:
        """Get a tar of what a job wrote in its private or `checkpoint` folder, or of one `path`."""
        chunks = await hosts.fetch_files(
            broker, request.user, job_id, path, checkpoint=checkpoint, rank=rank
        )
        return Stream(chunks, media_type=_TAR)


class BlobController(Controller):
    """Stores staged files under their SHA-256. Users upload them, and agents download them."""

    path = "/blobs"

    @post("/missing", roles=USERS, guards=[require_leader], status_code=200)
    async def find_missing(
        self, broker: InjectedBroker, data: JSONBody[Digests]
    ) -> Response[Digests]:
        """List which of the given digests the broker does not have."""
        missing = await asyncio.to_thread(broker.blobs.missing, data.digests)
        return json_response({"digests": missing})

    @put(
        "/{digest:str}",
        roles=USERS,
        guards=[require_leader],
        request_max_body_size=None,
        operation_class=UploadOperation,
    )
    async def put_blob(
        self, broker: InjectedBroker, request: ApiRequest, digest: FromPath[str]
    ) -> dict[str, str]:
        """Store the body, which is a file or a manifest."""
        upload = await asyncio.to_thread(broker.blobs.start_upload, digest)
        try:
            async for chunk in request.stream():
                if chunk:
                    await asyncio.to_thread(upload.write, chunk)
            await asyncio.to_thread(upload.finish)
        finally:
            upload.abort()
        return {"digest": digest}

    @get("/{digest:str}", roles=AGENTS, media_type=OCTET_STREAM)
    async def get_blob(self, broker: InjectedBroker, digest: FromPath[str]) -> File:
        """Get a staged file or a manifest."""
        if await asyncio.to_thread(broker.blobs.missing, [digest]):
            raise Refused(f"The broker does not have the staged file {digest[:12]}.", 404)
        return File(broker.blobs.path(digest), media_type=OCTET_STREAM, chunk_size=_BLOCK_BYTES)


async def _stream_log(logs: JobLogs, location: LogLocation, range_header: str) -> Response[Any]:
    """Stream a whole log, or the part that a `Range` header asks for."""
    # Reading no bytes gives the log's size and state.
    metadata = await logs.read(location, 0, 0)
    size = metadata.size
    headers = _log_headers(metadata)

    span = _parse_range(range_header, size)
    if span is None:
        span = range(size)
        status = 200
    elif len(span) == 0:
        headers["Content-Range"] = f"bytes */{size}"
        return error_response(f"The log has only {size} bytes.", 416, headers)
    else:
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        status = 206

    headers["X-Log-Offset"] = str(span.start)
    headers["Content-Length"] = str(len(span))
    blocks = _read_blocks(logs, location, span)
    return Stream(blocks, media_type=OCTET_STREAM, status_code=status, headers=headers)


def _parse_range(header: str, size: int) -> range | None:
    """Return the byte offsets that a `Range` header selects in a log of the given size.

    None stands for no header, or for one that HTTP lets a server ignore, such as several ranges.
    """
    match = _RANGE_HEADER.fullmatch(header.strip())
    if match is None:
        return None
    if match["suffix"]:
        return range(max(0, size - int(match["suffix"])), size)
    stop = min(int(match["last"]) + 1, size) if match["last"] else size
    return range(int(match["first"]), stop)


async def _read_blocks(logs: JobLogs, location: LogLocation, span: range) -> AsyncIterator[bytes]:
    for offset in range(span.start, span.stop, _BLOCK_BYTES):
        block = await logs.read(location, offset, min(_BLOCK_BYTES, span.stop - offset))
        yield block.data


def _log_headers(chunk: LogChunk) -> dict[str, str]:
    """Describe a chunk of a log in headers, since the body holds only the log's own bytes."""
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
