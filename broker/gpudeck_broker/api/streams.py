"""Answers that stay open."""

from collections.abc import AsyncIterator
from contextlib import suppress

from litestar.response import Stream

from gpudeck.errors import GpudeckError, Refused
from gpudeck_broker.service.broker import Broker

EVENTS = "text/event-stream"
BYTES = "application/octet-stream"

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event_stream(broker: Broker, events: AsyncIterator[bytes]) -> Stream:
    if broker.open_streams >= (most := broker.config.broker.max_streams):
        raise Refused(
            f"The broker has {most} streams open, which is its limit; close some cockpits, "
            "or raise max_streams in its config.",
            429,
        )
    return Stream(_counted(broker, events), media_type=EVENTS, headers=_UNBUFFERED)


async def _counted(broker: Broker, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    broker.open_streams += 1
    try:
        # It is too late for a status; the client hears the cause when it connects again.
        with suppress(GpudeckError):
            async for event in events:
                yield event
    finally:
        broker.open_streams -= 1
