"""Staged files, each under its SHA-256."""

import asyncio
from typing import Any

from litestar.response import File

from gpudeck.errors import Refused
from gpudeck.limits import MIB
from gpudeck.models.staging import Digests
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import AGENTS, USERS, Routes
from gpudeck_broker.api.streams import BYTES

route = Routes()


@route("POST", "/blobs/missing", Digests, USERS)
async def find_missing(call: Call, body: Digests) -> Any:
    """Which of these the broker does not have."""
    call.broker.writer.peek()
    return {"digests": await asyncio.to_thread(call.broker.blobs.missing, body.digests)}


@route("PUT", "/blobs/{digest}", dict[str, str], USERS, most_bytes=None)
async def put_blob(call: Call, digest: str) -> Any:
    """Store the body, a file or a manifest."""
    call.broker.writer.peek()
    upload = await asyncio.to_thread(call.broker.blobs.receive, digest)
    try:
        async for chunk in call.chunks():
            if chunk:
                await asyncio.to_thread(upload.write, chunk)
        await asyncio.to_thread(upload.finish)
    finally:
        upload.abort()
    return {"digest": digest}


@route("GET", "/blobs/{digest}", BYTES, AGENTS)
async def get_blob(call: Call, digest: str) -> Any:
    """A staged file or a manifest."""
    if await asyncio.to_thread(call.broker.blobs.missing, [digest]):
        raise Refused(f"The broker does not have the staged file {digest[:12]}.", 404)
    return File(call.broker.blobs.path(digest), media_type=BYTES, chunk_size=MIB)
