"""The two WebSocket routes of a tunnel: the client's end and the agent's.

`gpudeck.models.tunnel` has the protocol, and `service.tunnels` the rules. OpenAPI cannot describe
a WebSocket, so these routes are in docs/api.md alone.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from litestar import Controller, WebSocket, websocket
from litestar.datastructures import State
from litestar.exceptions import WebSocketDisconnect
from litestar.params import FromPath
from litestar.types import ASGIApp, Receive, Scope, Send

from gpudeck.connection import VERSION_HEADER
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.access import Caller
from gpudeck.models.tunnel import Frame, Refusal, TunnelRequest
from gpudeck.models.validation import validated
from gpudeck.version import __version__
from gpudeck_broker.api.errors import choose_status
from gpudeck_broker.api.guards import (
    AGENTS,
    USERS,
    is_token_still_valid,
    require_leader,
    require_token,
)
from gpudeck_broker.api.parameters import InjectedBroker
from gpudeck_broker.service.tunnels import Disconnected
from gpudeck_broker.store import StoreUnavailable

_Socket = WebSocket[Caller, None, State]

_REQUEST_TIMEOUT_S = 10
_FAREWELL_TIMEOUT_S = 1


def _refuse_over_http(app: ASGIApp) -> ASGIApp:
    """Run the guards early, to answer with their status and sentence instead of a WebSocket.

    Litestar would only close the connection, and a client could not tell a wrong token from a
    standby broker.
    """

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Socket = WebSocket(scope, receive, send)
        try:
            await require_token(connection, connection.route_handler)
            await require_leader(connection, connection.route_handler)
        except GpudeckError as error:
            refusal = _refusal(error)
            headers = [(VERSION_HEADER.encode(), __version__.encode())]
            start: Any = {"status": refusal.status, "headers": headers}
            body: Any = {"body": refusal.model_dump_json().encode()}
            await send(start | {"type": "websocket.http.response.start"})
            await send(body | {"type": "websocket.http.response.body"})
        else:
            await app(scope, receive, send)

    return middleware


class TunnelController(Controller):
    """Carries terminals, commands and ports between a client and a running job."""

    middleware = [_refuse_over_http]

    @websocket("/jobs/{job_id:int}/tunnel", roles=USERS)
    async def open_tunnel(
        self, broker: InjectedBroker, socket: WebSocket[Any, Any, Any], job_id: FromPath[int]
    ) -> None:
        """Enter a running job, as its owner or an admin."""
        async with _accepted(socket) as client:
            request = await _read_request(client)
            await broker.tunnels.serve_client(client, await broker.records.job(job_id), request)

    @websocket("/agent/v1/tunnel/{tunnel_id:str}", roles=AGENTS)
    async def answer_tunnel(
        self, broker: InjectedBroker, socket: WebSocket[Any, Any, Any], tunnel_id: FromPath[str]
    ) -> None:
        """Connect a job's supervisor to the client that asked for it."""
        async with _accepted(socket) as agent:
            await broker.tunnels.serve_agent(agent, tunnel_id)


class _SocketPeer:
    """A Litestar WebSocket as the `Peer` that the service relays between."""

    def __init__(self, socket: _Socket) -> None:
        self._socket = socket
        self.caller = socket.user

    def is_token_valid(self) -> bool:
        """Check the token again. Raises Unreachable once this broker no longer leads."""
        self._socket.app.state["broker"].writer.peek()
        return is_token_still_valid(self._socket)

    async def receive(self) -> bytes:
        try:
            return await self._socket.receive_bytes()
        except WebSocketDisconnect:
            raise Disconnected from None

    async def send(self, message: bytes) -> None:
        try:
            await self._socket.send({"type": "websocket.send", "bytes": message, "text": None})
        except (WebSocketDisconnect, OSError):
            raise Disconnected from None


@asynccontextmanager
async def _accepted(socket: _Socket) -> AsyncIterator[_SocketPeer]:
    """Accept a WebSocket, and on the way out tell the peer of an error and close."""
    error: GpudeckError | StoreUnavailable | None = None
    await socket.accept()
    try:
        yield _SocketPeer(socket)
    except Disconnected:
        error = Unreachable("The connection to the job's host was lost.")
    except (GpudeckError, StoreUnavailable) as raised:
        error = raised
    # The peer may have gone, or may not be reading.
    with suppress(WebSocketDisconnect, OSError):
        async with asyncio.timeout(_FAREWELL_TIMEOUT_S):
            if error:
                await socket.send_text(_refusal(error).model_dump_json())
            await socket.close()


async def _read_request(client: _SocketPeer) -> TunnelRequest:
    try:
        message = await asyncio.wait_for(client.receive(), _REQUEST_TIMEOUT_S)
        if not message.startswith(bytes([Frame.REQUEST])):
            raise ValueError
        fields = msgspec.json.decode(message[1:], type=dict)
    except (TimeoutError, ValueError, RecursionError):
        raise Refused("A tunnel must begin with a REQUEST frame of JSON.", 400) from None
    return validated(TunnelRequest, fields)


def _refusal(error: GpudeckError | StoreUnavailable) -> Refusal:
    return Refusal(detail=str(error), status=choose_status(error))
