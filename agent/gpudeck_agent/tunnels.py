"""The agent's part of a tunnel: passing frames, unread, between the broker and a supervisor.

The supervisor does whatever the frames ask for, so nothing here runs with a job's paths, programs
or ports. This module loads the WebSocket library, and is imported with the first tunnel.
"""

import asyncio
import os
import socket
from contextlib import suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from gpudeck.client.tunnel import dial, hang_up
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.models.tunnel import KEEPALIVE_S, Frame, OpenTunnel
from gpudeck_agent.attempts import TrackedAttempt
from gpudeck_agent.supervisor import frames
from gpudeck_agent.threads import log_message

_SUPERVISOR_TIMEOUT_S = 10
_POLL_S = 0.1


def serve_tunnel(
    connection: Connection, url: str, order: OpenTunnel, attempt: TrackedAttempt | None
) -> None:
    """Relay one tunnel until the broker at `url` closes it. This takes a thread of its own."""
    try:
        asyncio.run(_serve(connection, url, order, attempt))
    except (GpudeckError, OSError) as error:
        log_message(f"A tunnel to attempt {order.key} could not be opened. {error}")


async def _serve(
    connection: Connection, url: str, order: OpenTunnel, attempt: TrackedAttempt | None
) -> None:
    broker = await dial(connection, url, f"/agent/v1/tunnel/{order.id}", use_proxy=False)
    try:
        with suppress(ConnectionClosed):
            try:
                supervisor = await _reach_supervisor(order, attempt)
            except GpudeckError as error:
                await _send_error(broker, str(error))
                async for _ in broker:
                    pass  # until the client has read the error, and closed the tunnel
            else:
                with supervisor:
                    await _relay(broker, supervisor)
    finally:
        await hang_up(broker)


async def _reach_supervisor(order: OpenTunnel, attempt: TrackedAttempt | None) -> socket.socket:
    """Have a running attempt's supervisor connect to a new socket. Raises GpudeckError."""
    if not attempt:
        raise GpudeckError("The job is not on its worker any more.")
    folder = attempt.folder.path
    name = order.id + (frames.ATTACH_SUFFIX if order.attach else frames.SESSION_SUFFIX)
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            # The supervisor may look at any moment, so the socket gets its name once it listens.
            with frames.socket_address(folder, order.id) as address:
                listener.bind(address)
            listener.listen(1)
            listener.setblocking(False)
            os.rename(f"{folder}/{order.id}", f"{folder}/{name}")
            attempt.wake_supervisor()
            return await _accept(listener, attempt)
    except OSError as error:
        cause = error.strerror or error
        raise GpudeckError(f"The worker cannot reach the job's supervisor: {cause}.") from None
    finally:
        with suppress(OSError):
            os.unlink(f"{folder}/{name}")


async def _accept(listener: socket.socket, attempt: TrackedAttempt) -> socket.socket:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _SUPERVISOR_TIMEOUT_S
    accepting = asyncio.ensure_future(loop.sock_accept(listener))
    try:
        while not (await asyncio.wait([accepting], timeout=_POLL_S))[0]:
            if attempt.status.ended_at is not None:
                raise GpudeckError("The job has ended.")
            if loop.time() > deadline:
                raise GpudeckError("The job's supervisor did not answer; try again.")
        return accepting.result()[0]
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])


async def _relay(broker: ClientConnection, supervisor: socket.socket) -> None:
    tasks = [
        asyncio.create_task(_copy_to_supervisor(broker, supervisor)),
        asyncio.create_task(_wait_until_lost(broker)),
        asyncio.create_task(_copy_to_broker(supervisor, broker)),
    ]
    await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _copy_to_supervisor(broker: ClientConnection, supervisor: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    async for message in broker:
        if message and isinstance(message, bytes):
            with suppress(OSError):  # the command has ended, and its output may still be on its way
                await loop.sock_sendall(supervisor, frames.with_length(message))


async def _copy_to_broker(supervisor: socket.socket, broker: ClientConnection) -> None:
    loop = asyncio.get_running_loop()
    reader = frames.FrameReader()
    with suppress(OSError):
        while data := await loop.sock_recv(supervisor, frames.CHUNK_BYTES):
            reader.add(data)
            for frame in reader:
                await broker.send(frame)
    # A client that has had EXIT or ERROR reads no further.
    await _send_error(broker, "The job's side of the tunnel has closed; the job may have ended.")


async def _wait_until_lost(broker: ClientConnection) -> None:
    """Raise once the broker has gone, which only a write shows while input is held back."""
    while True:
        await asyncio.sleep(KEEPALIVE_S)
        await broker.send(b"")


async def _send_error(broker: ClientConnection, sentence: str) -> None:
    await broker.send(bytes([Frame.ERROR]) + sentence.encode(errors="replace"))
