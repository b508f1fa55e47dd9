"""How a tunnel's frames travel over the Unix socket between the agent and a supervisor.

The kinds are those of `gpudeck.models.tunnel.Frame`, which a supervisor cannot import. On the
socket each frame is preceded by its length.

The agent asks for a tunnel by putting a listening socket into the attempt's folder, and the
supervisor connects to that. So a job that nobody enters has no socket, and costs nothing more.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpudeck_agent.supervisor.system import HAS_PROC

REQUEST, READY, DATA, STDERR, EOF, RESIZE, SIGNAL, EXIT, ERROR, OFFSET = range(1, 11)

# The endings of the sockets' names: for the job's own terminal, and for all else.
ATTACH_SUFFIX = ".attach"
SESSION_SUFFIX = ".tunnel"

CHUNK_BYTES = 2**18
_LENGTH_BYTES = 4
_MAX_FRAME_BYTES = 2**22


def encode(kind: int, payload: bytes = b"") -> bytes:
    """Return a frame's bytes for the socket."""
    return with_length(bytes([kind]) + payload)


def encode_json(kind: int, **fields: object) -> bytes:
    return encode(kind, json.dumps(fields).encode())


def with_length(frame: bytes) -> bytes:
    return len(frame).to_bytes(_LENGTH_BYTES) + frame


class FrameReader:
    """Cuts the bytes that arrive from a socket into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def add(self, data: bytes) -> None:
        self._buffer += data

    def __iter__(self) -> Iterator[bytes]:
        """Take each complete frame, with its kind as its first byte. Raises ConnectionError."""
        while len(self._buffer) >= _LENGTH_BYTES:
            length = int.from_bytes(self._buffer[:_LENGTH_BYTES])
            if not 0 < length <= _MAX_FRAME_BYTES:
                raise ConnectionError("a frame has an impossible length")
            end = _LENGTH_BYTES + length
            if len(self._buffer) < end:
                return
            frame = bytes(memoryview(self._buffer)[_LENGTH_BYTES:end])
            del self._buffer[:end]
            yield frame


@contextmanager
def socket_address(folder: str, name: str) -> Iterator[str]:
    """Yield an address for a socket in a folder. The full path may exceed the 108 bytes allowed."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}" if HAS_PROC else f"{folder}/{name}"
    finally:
        os.close(fd)


def take_socket(folder: str, name: str) -> socket.socket:
    """Connect to a socket that the agent put into a folder, and unlink its file. Raises OSError."""
    channel = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(folder, name) as address:
            try:
                channel.connect(address)
            finally:
                with suppress(FileNotFoundError):  # the agent removes it too, once connected
                    os.unlink(address)
    except OSError:
        channel.close()
        raise
    return channel
