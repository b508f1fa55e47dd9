"""The client's end of a tunnel into a running job; `gpudeck.models.tunnel` has the protocol.

`open_tunnel` gives a tunnel of any kind, and `run_in_job` runs one command through one. Importing
this module loads the WebSocket library, so only code that is about to open a tunnel does so.
"""

import asyncio
import ssl
import struct
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidProxy, InvalidStatus, WebSocketException

from gpudeck.client.proxies import Proxy, explain_foreign_answer, proxy_for
from gpudeck.client.transport import (
    CONNECT_S,
    FAILOVER_PATIENCE_S,
    RETRY_PAUSE_S,
    Transport,
    identity_headers,
    untrusted_certificate,
)
from gpudeck.connection import VERSION_HEADER, Connection
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.tunnel import (
    CHUNK_BYTES,
    MESSAGE_BYTES,
    Exit,
    Frame,
    Ready,
    Refusal,
    TunnelRequest,
)
from gpudeck.models.validation import validated

Sink = Callable[[bytes], Awaitable[object]]

# Longer than the broker waits for the agent and the agent for the supervisor, together.
_READY_TIMEOUT_S = 40
_QUEUED_MESSAGES = 4
_CLOSE_TIMEOUT_S = 1


class OutputBuffer:
    """A `Sink` that keeps everything in memory."""

    def __init__(self) -> None:
        self.data = bytearray()

    async def __call__(self, data: bytes) -> None:
        self.data += data

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Tunnel:
    """An open tunnel. One task may receive while others send."""

    def __init__(self, socket: ClientConnection, job_id: int) -> None:
        self._socket = socket
        self._job_id = job_id
        self.ready = Ready()

    async def send(self, kind: Frame, payload: bytes = b"") -> None:
        """Send a frame, waiting while the job's side is behind. `receive` reports a lost tunnel."""
        with suppress(ConnectionClosed):
            await self._socket.send(bytes([kind]) + payload)

    async def send_data(self, data: bytes) -> None:
        """Send input of any size."""
        for start in range(0, len(data), CHUNK_BYTES):
            await self.send(Frame.DATA, data[start : start + CHUNK_BYTES])

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of the terminal at the other end."""
        await self.send(Frame.RESIZE, struct.pack("!HH", rows, columns))

    async def signal(self, name: str) -> None:
        """Send a signal, named without SIG, to a command that `exec` started."""
        await self.send(Frame.SIGNAL, name.encode())

    async def receive(self, silence_s: float | None = None) -> tuple[int, bytes]:
        """Return the next frame's kind and payload.

        Raises Unreachable if the tunnel breaks, or if even the broker is silent for `silence_s`.
        Raises Refused for an ERROR frame, and for the broker's refusal.
        """
        message: str | bytes = b""
        try:
            while not message:
                async with asyncio.timeout(silence_s):
                    message = await self._socket.recv()
        except (ConnectionClosed, TimeoutError):
            raise Unreachable(f"The connection to job {self._job_id} was lost.") from None
        if isinstance(message, str):
            refusal = Refusal.model_validate_json(message)
            if refusal.status == 503:
                raise Unreachable(refusal.detail)
            raise Refused(refusal.detail, refusal.status)
        if message[0] == Frame.ERROR:
            raise Refused(message[1:].decode(errors="replace"), 409)
        return message[0], message[1:]

    async def relay(self, stdin: AsyncIterable[bytes] | None, stdout: Sink, stderr: Sink) -> Exit:
        """Send `stdin` and pass the output on, and return how the other end finished.

        `stdout` gets empty bytes when the output ends before that, as a TCP peer's can. A sink
        that is slow holds the command up, as a full pipe would.
        """
        feeding = asyncio.create_task(self._feed(stdin))
        try:
            while True:
                kind, payload = await self.receive()
                if kind == Frame.EXIT:
                    return Exit.model_validate_json(payload)
                if kind in (Frame.DATA, Frame.EOF):
                    await stdout(payload)
                elif kind == Frame.STDERR:
                    await stderr(payload)
        finally:
            feeding.cancel()

    async def _feed(self, stdin: AsyncIterable[bytes] | None) -> None:
        if stdin:
            with suppress(OSError):  # an input that fails has ended
                async for data in stdin:
                    await self.send_data(data)
        await self.send(Frame.EOF)


@asynccontextmanager
async def open_tunnel(connection: Connection, job_id: int, **fields: Any) -> AsyncIterator[Tunnel]:
    """Open a tunnel with the fields of a `TunnelRequest`, at whichever broker leads.

    Closing it hangs up on a command that still runs. Raises Refused or Unreachable.
    """
    request = validated(TunnelRequest, fields).model_dump_json(exclude_defaults=True).encode()
    socket, ready = await _ask_brokers(connection, job_id, request)
    try:
        tunnel = Tunnel(socket, job_id)
        tunnel.ready = ready
        yield tunnel
    finally:
        await hang_up(socket)


async def run_in_job(
    connection: Connection,
    job_id: int,
    cmd: Sequence[str],
    *,
    stdout: Sink,
    stderr: Sink,
    stdin: AsyncIterable[bytes] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    rank: int = 0,
) -> int:
    """Run a command inside a running job, stream its bytes, and return its exit code."""
    fields = {"cmd": list(cmd), "env": dict(env or {}), "cwd": cwd, "rank": rank}
    async with open_tunnel(connection, job_id, kind="exec", **fields) as tunnel:
        return (await tunnel.relay(stdin, stdout, stderr)).code


async def read_stacks(connection: Connection, job_id: int, ranks: Sequence[int]) -> str:
    """Return the Python stacks of a running job's processes on some of its hosts, from py-spy.

    A host that has none says why in their place, unless no host has any.
    """
    dumps = (_read_host_stacks(connection, job_id, rank) for rank in ranks)
    results = await asyncio.gather(*dumps, return_exceptions=True)
    errors = [each for each in results if isinstance(each, BaseException)]
    for error in errors:
        if len(errors) == len(results) or not isinstance(error, GpudeckError):
            raise error
    if len(ranks) == 1:
        return str(results[0])
    parts = zip(ranks, results, strict=True)
    return "\n".join(f"Rank {rank}\n{str(text).rstrip()}\n" for rank, text in parts)


async def _read_host_stacks(connection: Connection, job_id: int, rank: int) -> str:
    output = OutputBuffer()
    async with open_tunnel(connection, job_id, kind="stack", rank=rank) as tunnel:
        await tunnel.relay(None, output, output)
    return output.text


async def _ask_brokers(
    connection: Connection, job_id: int, request: bytes
) -> tuple[ClientConnection, Ready]:
    """Try the brokers in turn, for as long as a failover takes, until one accepts the request.

    Only a broker that has not passed the request on is left for the next, so that no command runs
    twice.
    """
    transport = Transport(connection, CONNECT_S)
    clock = asyncio.get_running_loop().time
    deadline = clock() + (FAILOVER_PATIENCE_S if transport.has_standby else 0)
    while True:
        try:
            socket = await dial(connection, transport.url, f"/jobs/{job_id}/tunnel")
            break
        except Unreachable:
            if clock() >= deadline:
                raise
        transport.fail_over(transport.url)
        await asyncio.sleep(RETRY_PAUSE_S)
    try:
        tunnel = Tunnel(socket, job_id)
        await tunnel.send(Frame.REQUEST, request)
        _, payload = await tunnel.receive(_READY_TIMEOUT_S)
        return socket, Ready.model_validate_json(payload)
    except BaseException:
        await hang_up(socket)
        raise


async def dial(
    connection: Connection, url: str, path: str, *, use_proxy: bool = True
) -> ClientConnection:
    """Open a WebSocket to one broker. Raises Refused or Unreachable, with the likely cause."""
    trust = Transport(connection, CONNECT_S).tls_context()
    proxy = proxy_for(url) if use_proxy else None
    if proxy:
        proxy.check_usable("python_socks")
    try:
        return await connect(
            f"ws{url.removeprefix('http')}{path}",
            ssl=trust if url.startswith("https") else None,
            proxy=proxy.url if proxy else None,
            additional_headers=identity_headers(connection),
            compression=None,
            open_timeout=2 * CONNECT_S,
            ping_interval=None,
            max_size=MESSAGE_BYTES,
            max_queue=_QUEUED_MESSAGES,
        )
    except InvalidStatus as error:
        raise _explain_status(url, error, proxy) from None
    except ssl.SSLCertVerificationError:
        raise untrusted_certificate(url) from None
    except (OSError, EOFError, WebSocketException) as error:
        cause = getattr(error, "strerror", None) or str(error) or "it did not answer in time"
        if proxy:
            # An InvalidProxy's own text has the proxy's password.
            raise proxy.failure(error.msg if isinstance(error, InvalidProxy) else cause) from None
        raise Unreachable(f"Cannot reach the broker at {url} ({cause}).") from None


async def hang_up(socket: ClientConnection) -> None:
    """Close a WebSocket, without waiting long for a peer that is not reading."""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await socket.close()
    finally:
        socket.transport.abort()


def _explain_status(url: str, error: InvalidStatus, proxy: Proxy | None) -> GpudeckError:
    """Word an HTTP answer that came in place of the switch to a WebSocket."""
    response = error.response
    status = response.status_code
    if VERSION_HEADER not in response.headers:
        return explain_foreign_answer(url, status, proxy)
    with suppress(ValueError):
        refusal = Refusal.model_validate_json(bytes(response.body))
        if refusal.status == 503:
            return Unreachable(refusal.detail)
        return Refused(refusal.detail, refusal.status)
    return Refused(
        f"The broker at {url} does not accept WebSocket connections. Upgrade it, or have the "
        "proxy in front of it pass the Upgrade header, as docs/configuration.md shows.",
        status,
    )
