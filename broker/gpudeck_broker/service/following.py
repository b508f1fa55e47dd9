"""A job's log and its end as server-sent events, which carry lines of text and not bytes."""

import codecs
import json
import re
from collections.abc import AsyncIterator, Callable

from gpudeck.client.following import LogCursor
from gpudeck.limits import KIB
from gpudeck.wire.state import wait_code
from gpudeck_broker.service.broker import Broker

_CHUNK_BYTES = 256 * KIB
_QUIET_S = 4
_UNFINISHED_LINE_S = 0.3
_LINE_END = re.compile(r"\r\n|\r|\n")


async def events(broker: Broker, job_id: int, allowed: Callable[[], bool]) -> AsyncIterator[bytes]:
    """Each event ends at a line's end where it can, since readers print its lines as lines."""
    cursor, rest = LogCursor(job_id, None, 0), ""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    while not cursor.done:
        if not allowed():
            return
        wait_s = _UNFINISHED_LINE_S if rest else _QUIET_S
        chunk = await broker.logs.chunk(job_id, cursor.attempt, cursor.offset, _CHUNK_BYTES, wait_s)
        data = cursor.advance(chunk)
        text = rest + decoder.decode(data, final=cursor.done)
        whole = text.rfind("\n") + 1 if data and not cursor.done else len(text)
        cut = len(text) if len(text) - whole > _CHUNK_BYTES else whole
        text, rest = text[:cut], text[cut:]
        yield _event("log", text) if text else b": ping\n\n"
    job = await broker.records.job(job_id)
    end = {"state": job.state, "exit_code": wait_code(job.state, job.exit_code)}
    yield _event("terminal", json.dumps(end))


def _event(name: str, text: str) -> bytes:
    lines = "".join(f"data: {line}\n" for line in _LINE_END.split(text))
    return f"event: {name}\n{lines}\n".encode()
