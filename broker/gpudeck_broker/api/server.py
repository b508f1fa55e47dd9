"""Serves a broker on a socket until it is told to stop."""

import errno
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from gpudeck.errors import GpudeckError
from gpudeck_broker.api.app import create_app
from gpudeck_broker.service import maintenance
from gpudeck_broker.service.broker import Broker

_BACKLOG = 4096
# libuv accepts one connection on each socket in a turn of the loop. After a restart a thousand
# wait, and the turns are long.
_DOORS = 16
# Longer than any client keeps an idle connection, so that it never closes under a request.
_KEEP_ALIVE_S = 120


@dataclass(frozen=True)
class Tls:
    cert: Path
    key: Path | None

    def check(self) -> None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.cert, self.key, str)
        except OSError as error:
            bad_pair = "they are not a PEM certificate and its unencrypted key"
            cause = bad_pair if isinstance(error, ssl.SSLError) else error.strerror
            files = f"{self.cert} and {self.key}" if self.key else f"{self.cert} alone"
            raise GpudeckError(f"Cannot serve TLS with {files}: {cause}.") from None


class Server(uvicorn.Server):
    def __init__(self, broker: Broker, tls: Tls | None = None) -> None:
        self._broker = broker
        config = uvicorn.Config(
            create_app(broker),
            http="httptools",
            ws="none",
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
        async with maintenance.running(self._broker):
            ready()
            await self.serve([listener, *(listener.dup() for _ in range(_DOORS - 1))])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await maintenance.stop(self._broker)
        await super().shutdown(sockets)


def listen(host: str, port: int, *, or_any_port: bool = False) -> socket.socket:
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
