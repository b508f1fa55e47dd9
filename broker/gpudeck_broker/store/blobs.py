"""Staged files, each named by the SHA-256 of its content."""

import hashlib
import os
import re
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.models.staging import Manifest
from gpudeck_broker.store import files
from gpudeck_broker.store.errors import disk_errors

INCOMING = "incoming"

_DIGEST = re.compile(r"[0-9a-f]{64}")
_MANIFEST_BYTES = 64 * limits.MIB


class Upload:
    """A blob on its way in. It appears whole, under its true digest, or not at all."""

    def __init__(self, folder: Path, target: Path, most_bytes: int) -> None:
        self._folder, self._target, self._most_bytes = folder, target, most_bytes
        self._draft = folder / INCOMING / secrets.token_hex(16)
        self._hash = hashlib.sha256()
        self._size = 0
        with disk_errors(folder):
            self._file = os.fdopen(files.open_private(self._draft, os.O_WRONLY), "wb")

    def write(self, chunk: bytes) -> None:
        with self._aborting():
            self._size += len(chunk)
            if self._size > self._most_bytes:
                most = f"{self._most_bytes / 2**30:g} GiB"
                raise Refused(f"A staged file can be at most {most}; leave this one out.", 413)
            self._hash.update(chunk)
            self._file.write(chunk)

    def finish(self) -> None:
        with self._aborting():
            if self._hash.hexdigest() != self._target.name:
                raise Refused(
                    "The file's content does not match its SHA-256 digest; "
                    "if it changed while it was sent, submit again."
                )
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            files.make_folder(self._target.parent)
            self._draft.replace(self._target)
            files.sync(self._target.parent)

    def abort(self) -> None:
        """Harmless at any time, also after `finish`."""
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._draft.unlink()

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            with disk_errors(self._folder):
                yield
        except BaseException:
            self.abort()
            raise


class Blobs:
    """A blob's modification time is when it was last asked for."""

    def __init__(self, folder: Path, most_bytes: int = limits.BLOB_BYTES) -> None:
        self.folder = folder
        self._most_bytes = most_bytes
        # Keeps a touch from falling between collection's look at a file and its removal.
        self._lock = threading.Lock()

    def path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise Refused("That is not a SHA-256 digest; give 64 lower-case hex digits.")
        return self.folder / digest[:2] / digest

    def missing(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in dict.fromkeys(digests) if self._touch(digest) is None]

    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        if self._touch(digest) is None:
            upload = self.receive(digest)
            upload.write(data)
            upload.finish()
        return digest

    def receive(self, digest: str) -> Upload:
        return Upload(self.folder, self.path(digest), self._most_bytes)

    def manifest(self, digest: str) -> Manifest:
        """Checks that each of its files is here, with the size that it states."""
        self._touch(digest)
        manifest = self._read_manifest(digest)
        for file in manifest.files:
            size = self._touch(file.digest) if file.digest else file.size
            if size is None:
                raise Refused(f"The snapshot's file {file.path!r} is not uploaded; submit again.")
            if size != file.size:
                raise Refused(
                    f"The snapshot gives {file.size} bytes for {file.path!r}, which has {size}; "
                    "submit again."
                )
        return manifest

    def collect(self, manifests_in_use: Iterable[str], older_than: float) -> int:
        """Removes unneeded blobs and broken uploads that were last touched before that time."""
        needed = set(manifests_in_use)
        for digest in list(needed):
            with suppress(Refused):
                needed |= self._read_manifest(digest).digests()
        with disk_errors(self.folder):
            found = [*self.folder.glob("??/*"), *self.folder.glob(f"{INCOMING}/*")]
            return sum(self._remove(path, older_than) for path in found if path.name not in needed)

    def _read_manifest(self, digest: str) -> Manifest:
        with disk_errors(self.folder):
            try:
                with self.path(digest).open("rb") as file:
                    data = file.read(min(os.fstat(file.fileno()).st_size, _MANIFEST_BYTES))
            except FileNotFoundError:
                raise Refused(
                    f"The broker does not have the snapshot {digest[:12]}; submit the files again."
                ) from None
        try:
            return Manifest.model_validate_json(data)
        except ValidationError as error:
            fault = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise Refused(f"The snapshot {digest[:12]} is not a valid manifest: {fault}.") from None

    def _touch(self, digest: str) -> int | None:
        """Its size, if it is here."""
        path = self.path(digest)
        with disk_errors(self.folder), suppress(FileNotFoundError), self._lock:
            os.utime(path)
            return path.stat().st_size
        return None

    def _remove(self, path: Path, older_than: float) -> bool:
        with suppress(FileNotFoundError), self._lock:
            if path.stat().st_mtime < older_than:
                path.unlink()
                return True
        return False
