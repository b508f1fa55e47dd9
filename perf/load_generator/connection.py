"""An HTTP connection for simulated clients, which share the machine with the broker."""

import asyncio
import re
from typing import Any

import msgspec


class RawConnection:
    """The least HTTP client, so that one core can simulate hundreds of agents."""

    def __init__(self, port: int, token: str) -> None:
        self._port, self._token = port, token
        self._ends: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, method: str, path: str, body: bytes = b"") -> asyncio.StreamReader:
        """Write a request, and return the stream that its answer will come on."""
        self._ends = self._ends or await asyncio.open_connection(
            "127.0.0.1", self._port, limit=2**22
        )
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: broker\r\nAuthorization: Bearer {self._token}\r\n"
        )
        self._ends[1].write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return self._ends[0]

    async def get(self, path: str) -> Any:
        return await self._ask("GET", path, b"")

    async def post(self, path: str, body: object) -> Any:
        return await self._ask("POST", path, msgspec.json.encode(body))

    async def put(self, path: str, body: bytes) -> Any:
        return await self._ask("PUT", path, body)

    async def _ask(self, method: str, path: str, body: bytes) -> Any:
        """Return a request's answer, or None if there was none or the broker refused."""
        try:
            reader = await self.send(method, path, body)
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            answer = await reader.readexactly(int(length[1]) if length else 0)
        except (OSError, EOFError):
            self.close()
            return None
        return msgspec.json.decode(answer) if head.startswith(b"HTTP/1.1 200") else None

    def close(self) -> None:
        if self._ends:
            self._ends[1].close()
        self._ends = None
