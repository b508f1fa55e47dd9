"""The agent's side of the API; `gpudeck.models.agent` describes the conversation."""

import asyncio
from typing import Any

from gpudeck.models.agent import Heartbeat, LogSize, Orders, Report, Welcome
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import AGENTS, Routes
from gpudeck_broker.api.parameters import FetchUpload, LogUpload
from gpudeck_broker.service import agents
from gpudeck_broker.service.auth import check_host

route = Routes()


@route("POST", "/agent/v1/heartbeat", Welcome, AGENTS)
async def heartbeat(call: Call, body: Heartbeat) -> Any:
    """Register a worker, and give its readings."""
    check_host(call.caller, body.host)
    return await agents.heartbeat(call.broker, body)


@route("POST", "/agent/v1/next-job", Orders, AGENTS)
async def next_job(call: Call, body: Report) -> Any:
    """Report the attempts that an agent holds, and wait for its orders."""
    check_host(call.caller, body.host)
    # The server does not cancel a request whose client has gone; all it then sends is that news.
    hung_up = asyncio.ensure_future(call.request.receive())
    try:
        return await agents.next_job(call.broker, body, lambda: not hung_up.done())
    finally:
        hung_up.cancel()


@route("PUT", "/agent/v1/log/{key}", LogSize, AGENTS)
async def put_log(call: Call, key: str, query: LogUpload) -> Any:
    """Add the body to an attempt's log."""
    data = await call.read()
    return {"size": await agents.append_log(call.broker, call.caller, key, query.offset, data)}


@route("PUT", "/agent/v1/fetch/{fetch_id}", dict[str, str], AGENTS, most_bytes=None)
async def put_files(call: Call, fetch_id: str, query: FetchUpload) -> Any:
    """Pass a tar on to the client that asked for it."""
    check_host(call.caller, call.broker.fetches.host_of(fetch_id))
    await call.broker.fetches.deliver(fetch_id, call.chunks(), query.error)
    return {}
