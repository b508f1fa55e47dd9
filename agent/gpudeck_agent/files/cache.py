"""Staged files by their SHA-256. Over its cap, those unused for longest go."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Condition

from gpudeck.errors import GpudeckError
from gpudeck.home import private_folder

_DRAFT = ".part"


class Damaged(GpudeckError):
    """What arrived does not have the digest that was asked for."""


class BlobCache:
    def __init__(self, folder: Path, cap_bytes: float) -> None:
        self._folder, self._cap_bytes = private_folder(folder), cap_bytes
        self._changed = Condition()
        # Oldest use first.
        self._sizes: dict[str, int] = {}
        self._users: Counter[str] = Counter()
        self._arriving: set[str] = set()
        self.size = 0
        self._load()

    @contextmanager
    def using(self, digest: str, download: Callable[[], Iterable[bytes]]) -> Iterator[Path]:
        """The file stays until the block ends, even if it alone is over the cap."""
        with self._changed:
            self._users[digest] += 1
        try:
            self._get(digest, download)
            yield self._folder / digest
        finally:
            with self._changed:
                self._users -= Counter([digest])
                self._trim()

    def _get(self, digest: str, download: Callable[[], Iterable[bytes]]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: digest not in self._arriving)
            if self._touch(digest):
                return
            self._arriving.add(digest)
        size = None
        try:
            size = self._store(digest, download())
        finally:
            with self._changed:
                self._arriving.remove(digest)
                self._changed.notify_all()
                if size is not None:
                    self._sizes[digest] = size
                    self.size += size

    def _touch(self, digest: str) -> bool:
        """False if it is missing, or was cut short by a crash or a cleaner."""
        if (size := self._sizes.pop(digest, None)) is None:
            return False
        with suppress(OSError):
            os.utime(self._folder / digest)
            if (self._folder / digest).stat().st_size == size:
                self._sizes[digest] = size
                return True
        self.size -= size
        return False

    def discard(self, digest: str) -> None:
        with self._changed:
            self.size -= self._sizes.pop(digest, 0)
            (self._folder / digest).unlink(missing_ok=True)

    def _store(self, digest: str, chunks: Iterable[bytes]) -> int:
        from hashlib import sha256

        draft, found = private_folder(self._folder) / f"{digest}{_DRAFT}", sha256()
        try:
            with draft.open("wb") as file:
                for chunk in chunks:
                    found.update(chunk)
                    file.write(chunk)
            if found.hexdigest() != digest:
                raise Damaged(f"The broker's copy of {digest[:12]} is damaged; submit it again.")
            return draft.replace(self._folder / digest).stat().st_size
        finally:
            draft.unlink(missing_ok=True)

    def _trim(self) -> None:
        while self.size > self._cap_bytes:
            if not (oldest := next((d for d in self._sizes if d not in self._users), None)):
                return
            self.discard(oldest)

    def _load(self) -> None:
        for entry in sorted(os.scandir(self._folder), key=lambda entry: entry.stat().st_mtime):
            if entry.name.endswith(_DRAFT):
                os.unlink(entry.path)
            elif entry.is_file():
                self._sizes[entry.name] = entry.stat().st_size
        self.size = sum(self._sizes.values())
        self._trim()
