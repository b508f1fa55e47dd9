"""Presents a stream of chunks as a file, for code such as `tarfile` that reads only files."""

import io
from collections.abc import Iterable
from typing import Any, BinaryIO


def as_file(chunks: Iterable[bytes]) -> BinaryIO:
    """Return a file that reads the chunks in turn, taking each one on demand."""
    return io.BufferedReader(_ChunkReader(chunks))


class _ChunkReader(io.RawIOBase):
    """The unbuffered file behind `as_file`."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size
