"""Opens the broker's listening socket, and serves the application with uvicorn."""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from gpudeck.errors import GpudeckError
from gpudeck.models.tunnel import MESSAGE_BYTES
from gpudeck_broker.api.app import create_app
from gpudeck_broker.api.connections import TimedHttpProtocol
from gpudeck_broker.service import maintenance
from gpudeck_broker.service.broker import Broker

_BACKLOG = 4096
# libuv accepts one connection per socket in each turn of the event loop. After a restart a thousand
# connections wait and the turns are long, so the server accepts on several copies of its socket.
_SOCKET_COPIES = 16
# Longer than any client keeps an idle connection, so that none is closed under a request.
_KEEP_ALIVE_S = 120
_WEBSOCKET_LINGER_S = 2
_UVICORN_TICKS_PER_S = 10


@dataclass(frozen=True)
class Tls:
    """The PEM files to serve HTTPS with. Without a `key`, the certificate's file holds the key."""

    cert: Path
    key: Path | None

    def check(self) -> None:
        """Raise an error that names the files if they cannot be loaded."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # With no password callback, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(self.cert, self.key, password=lambda: "")
        except OSError as error:
            bad_pair = "they are not a PEM certificate and its unencrypted key"
            cause = bad_pair if isinstance(error, ssl.SSLError) else error.strerror
            files = f"{self.cert} and {self.key}" if self.key else f"{self.cert} alone"
            raise GpudeckError(f"Cannot serve TLS with {files}: {cause}.") from None


class _WebSocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's WebSocket, but cut off soon after its handler has returned.

    A plain close waits until the peer has read everything. An agent whose command takes no input
    would never get that far, and so never learn that the tunnel's client has gone.
    """

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        self.loop.call_later(_WEBSOCKET_LINGER_S, self.transport.abort)


class Server(uvicorn.Server):
    """The HTTP server of one broker, which also starts and stops the broker's background tasks."""

    def __init__(self, broker: Broker, tls: Tls | None = None) -> None:
        self._broker = broker
        config = uvicorn.Config(
            create_app(broker),
            http=TimedHttpProtocol,
            ws=_WebSocketProtocol,
            ws_max_size=MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=None,  # tunnels have a keepalive of their own
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)

    async def serve_on(self, listener: socket.socket, ready: Callable[[], None]) -> None:
        """Start the broker, call `ready`, and serve requests until a signal or `should_exit`."""
        async with maintenance.running(self._broker):
            ready()
            duplicates = [listener.dup() for _ in range(_SOCKET_COPIES - 1)]
            await self.serve([listener, *duplicates])

    async def on_tick(self, counter: int) -> bool:
        if counter % _UVICORN_TICKS_PER_S == 0:
            self.count_second()
        return await super().on_tick(counter)

    def count_second(self) -> None:
        """Count a second against each client whose request is still awaited."""
        for connection in list(self.server_state.connections):
            if isinstance(connection, TimedHttpProtocol):
                connection.count_second()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop the broker first, which ends the long polls and streams that uvicorn waits for."""
        await maintenance.stop(self._broker)
        await super().shutdown(sockets)


def listen(host: str, port: int, *, or_any_port: bool = False) -> socket.socket:
    """Open a listening socket. With `or_any_port`, a port that is taken gives way to a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, ValueError) as error:
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        if taken and or_any_port:
            return listen(host, 0)
        if taken:
            raise GpudeckError(
                f"Port {port} on {host} is taken; give another with --port."
            ) from None
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].lower()
        raise GpudeckError(f"Cannot listen on {host}, port {port}: {cause}.") from None
