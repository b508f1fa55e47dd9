"""Builds the responses that handlers return: JSON from the service's views, and event streams."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from litestar import MediaType, Response
from litestar.response import Stream

from gpudeck.errors import GpudeckError, Refused
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.views import encode_json

EVENT_STREAM = "text/event-stream"
OCTET_STREAM = "application/octet-stream"

# Keeps caches and proxies such as nginx from holding events back.
_NO_BUFFERING = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_response(
    view: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response[Any]:
    """Encode a view from the service as JSON, without validating it.

    A handler's return type, such as `Response[Job]`, names the model for the reader and for the
    OpenAPI schema. The view is a plain dict or ready JSON with that model's fields, because
    building a model costs ten times as much as encoding one. Tests check views against models.
    """
    return Response(
        encode_json(view), media_type=MediaType.JSON, status_code=status, headers=headers
    )


def event_stream(broker: Broker, events: AsyncIterator[bytes]) -> Stream:
    """Stream server-sent events that are already encoded, unless too many streams are open."""
    max_streams = broker.config.broker.max_streams
    if broker.open_streams >= max_streams:
        raise Refused(
            f"The broker has {max_streams} streams open, which is its limit; close some cockpits, "
            "or raise max_streams in its config.",
            429,
        )
    return Stream(_count_while_open(broker, events), media_type=EVENT_STREAM, headers=_NO_BUFFERING)


async def _count_while_open(broker: Broker, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Pass the events on, and count the stream in `broker.open_streams` meanwhile."""
    broker.open_streams += 1
    try:
        # It is too late for an error status; the client learns the cause when it connects again.
        with suppress(GpudeckError):
            async for event in events:
                yield event
    finally:
        broker.open_streams -= 1
