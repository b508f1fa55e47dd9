"""Stages a job's files: downloads them into a cache, and builds the job's private folder."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from threading import Condition, Event
from typing import BinaryIO

from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.home import private_folder
from gpudeck.models.agent import Assignment
from gpudeck.models.staging import Manifest, StagedFile
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.executors.base import StartFailed, describe_error
from gpudeck_agent.job_folders import StagingRecord, read_exactly, remove_unchanged
from gpudeck_agent.owners import Owner

_RETRY_S = 0.5
# In the past, so that even an immediate write changes a file's time.
STAMP_AGE_S = 3

_PARTIAL_SUFFIX = ".part"
_SIZE_BYTES = 8


class StopRequested(Exception):
    """Interrupts a download when the attempt is to be stopped."""


class Stager:
    """Builds private folders from the cache. Files are copied, so that no job can harm another."""

    def __init__(self, client: BrokerClient, cache: BlobCache) -> None:
        self._client = client
        self._cache = cache

    def stage(self, assignment: Assignment, owner: Owner, work: str, stop_requested: Event) -> str:
        """Stage a job's files in its private folder `work`, and return where the job starts.

        The agent reads the cache, and the job's owner writes the folder. Waits out an outage of the
        broker, and raises StartFailed for any other failure.
        """
        blobs = _BlobReader(self._client, self._cache, stop_requested)
        digest = assignment.manifest or ""
        while not stop_requested.is_set():
            try:
                manifest = blobs.manifest(digest)
                builder = _FolderBuilder(work, manifest)
                missing = owner.call(partial(builder.begin, digest))
                with closing(blobs.contents(manifest.files[n] for n in missing)) as contents:
                    return owner.feed(contents, partial(builder.fill, missing))
            except (Unreachable, StopRequested):
                stop_requested.wait(_RETRY_S)
            except Refused as refusal:
                raise StartFailed(f"The broker did not send the job's files: {refusal}") from None
            except (GpudeckError, OSError, ValueError) as error:
                cause = describe_error(error)
                raise StartFailed(f"The job's files cannot be staged in {work}: {cause}.") from None
        return work


class _BlobReader:
    """Reads one job's blobs from the cache, downloading those that the cache lacks."""

    def __init__(self, client: BrokerClient, cache: BlobCache, stop_requested: Event) -> None:
        self._client = client
        self._cache = cache
        self._stop_requested = stop_requested

    def manifest(self, digest: str) -> Manifest:
        """Return a manifest, downloading it again if the cached copy is damaged."""
        try:
            return self._read_manifest(digest)
        except ValueError:
            self._cache.discard(digest)
            return self._read_manifest(digest)

    def contents(self, files: Iterable[StagedFile]) -> Generator[bytes, None, None]:
        """Yield the size and then the content of each file that is not a link."""
        for file in files:
            if file.digest:
                yield from self._until_stopped(self._content(file.digest, file.size))

    def _read_manifest(self, digest: str) -> Manifest:
        with self._cache.using(digest, partial(self._download, digest)) as path:
            return Manifest.model_validate_json(path.read_bytes())

    def _content(self, digest: str, size: int) -> Generator[bytes, None, None]:
        """Yield a blob's size and content.

        Blobs are not synced, so after a power cut one may be short. It is then downloaded again.
        """
        for is_last_try in (False, True):
            with self._cache.using(digest, partial(self._download, digest)) as path:
                found_size = path.stat().st_size
                if is_last_try or found_size >= size:
                    yield found_size.to_bytes(_SIZE_BYTES)
                    with path.open("rb") as blob:
                        yield from read_exactly(blob, found_size)
                    return
                self._cache.discard(digest)

    def _download(self, digest: str) -> Iterator[bytes]:
        return self._until_stopped(self._client.download_blob(digest))

    def _until_stopped(self, chunks: Generator[bytes, None, None]) -> Iterator[bytes]:
        with closing(chunks):
            for chunk in chunks:
                if self._stop_requested.is_set():
                    raise StopRequested
                yield chunk


class _FolderBuilder:
    """Fills one private folder from a manifest. The job's owner runs each of the two steps.

    Only what is missing is added, so the files of an earlier attempt stay, and a restart loses
    nothing.
    """

    def __init__(self, work: str, manifest: Manifest) -> None:
        self._private = work
        self._files = manifest.files
        self._workdir = manifest.workdir or ""
        self._folders: set[str] = set()

    def begin(self, digest: str) -> list[int]:
        """Record what is being staged, and return the positions of the files that are missing."""
        earlier = StagingRecord.read(self._private)
        stamp_s = earlier.stamp_s
        if earlier.manifest != digest:
            remove_unchanged(self._private)
            # With the old time, Python could take the old code's bytecode for the new code's.
            stamp_s = max(int(time.time()) - STAMP_AGE_S, earlier.stamp_s + 1)
        os.makedirs(self._private, 0o700, exist_ok=True)
        paths = [file.path for file in self._files]
        staged = StagingRecord(
            stamp_s=stamp_s, paths=set(paths), workdir=self._workdir, manifest=digest
        )
        staged.write(self._private)
        return [n for n, path in enumerate(paths) if not os.path.lexists(f"{self._private}/{path}")]

    def fill(self, missing: Iterable[int], contents: BinaryIO) -> str:
        """Write the missing files from `_BlobReader.contents`, and return where the job starts."""
        stamp_s = StagingRecord.read(self._private).stamp_s
        wanted = set(missing)
        for position, file in enumerate(self._files):
            self._make_folder(os.path.dirname(file.path))
            if position in wanted:
                self._stage_file(file, contents, stamp_s)
        self._make_folder(self._workdir)
        return f"{self._private}/{self._workdir}".rstrip("/")

    def _make_folder(self, folder: str) -> None:
        """Create a folder and its parents, never following a link out of the private folder."""
        if not folder or folder in self._folders:
            return
        self._make_folder(os.path.dirname(folder))
        path = f"{self._private}/{folder}"
        if os.path.islink(path):
            raise ValueError(f"an earlier attempt made a link of the folder {folder!r}")
        os.makedirs(path, exist_ok=True)
        self._folders.add(folder)

    def _stage_file(self, file: StagedFile, contents: BinaryIO, stamp_s: int) -> None:
        """Put one file or link in place, whole or not at all."""
        partial_file = f"{self._private}.{os.urandom(4).hex()}.part"
        try:
            if file.digest:
                size = int.from_bytes(b"".join(read_exactly(contents, _SIZE_BYTES)))
                with open(partial_file, "wb") as target:
                    target.writelines(read_exactly(contents, size))
                os.chmod(partial_file, 0o755 if file.executable else 0o644)
            else:
                os.symlink(file.link or "", partial_file)
            os.utime(partial_file, (stamp_s, stamp_s), follow_symlinks=False)
            os.rename(partial_file, f"{self._private}/{file.path}")
        except BaseException:
            if os.path.lexists(partial_file):
                os.unlink(partial_file)
            raise


class DigestMismatch(GpudeckError):
    """A download does not have the digest that was asked for."""


class BlobCache:
    """Keeps staged files by their SHA-256. Over its cap, the least recently used are removed."""

    def __init__(self, folder: Path, cap_bytes: float) -> None:
        self._folder = private_folder(folder)
        self._cap_bytes = cap_bytes
        self._changed = Condition()
        # Oldest use first.
        self._sizes: dict[str, int] = {}
        self._users: Counter[str] = Counter()
        self._downloading: set[str] = set()
        self.size = 0
        self._load()

    @contextmanager
    def using(self, digest: str, download: Callable[[], Iterable[bytes]]) -> Iterator[Path]:
        """Yield a blob's path, downloading the blob if necessary.

        The file stays until the block ends, even if it alone is over the cap.
        """
        with self._changed:
            self._users[digest] += 1
        try:
            self._ensure_cached(digest, download)
            yield self._folder / digest
        finally:
            with self._changed:
                self._users -= Counter([digest])
                self._evict()

    def _ensure_cached(self, digest: str, download: Callable[[], Iterable[bytes]]) -> None:
        """Download a blob unless it is cached. Threads that want the same blob share a download."""
        with self._changed:
            self._changed.wait_for(lambda: digest not in self._downloading)
            if self._touch(digest):
                return
            self._downloading.add(digest)
        size = None
        try:
            size = self._store(digest, download())
        finally:
            with self._changed:
                self._downloading.remove(digest)
                self._changed.notify_all()
                if size is not None:
                    self._sizes[digest] = size
                    self.size += size

    def _touch(self, digest: str) -> bool:
        """Mark a blob as just used. Return False for a missing or truncated blob."""
        size = self._sizes.pop(digest, None)
        if size is None:
            return False
        with suppress(OSError):
            os.utime(self._folder / digest)
            if (self._folder / digest).stat().st_size == size:
                self._sizes[digest] = size
                return True
        self.size -= size
        return False

    def discard(self, digest: str) -> None:
        """Remove a blob from the cache."""
        with self._changed:
            self.size -= self._sizes.pop(digest, 0)
            (self._folder / digest).unlink(missing_ok=True)

    def _store(self, digest: str, chunks: Iterable[bytes]) -> int:
        """Write a download to the cache if its digest is right, and return its size."""
        from hashlib import sha256

        partial_file = private_folder(self._folder) / f"{digest}{_PARTIAL_SUFFIX}"
        found = sha256()
        try:
            with partial_file.open("wb") as file:
                for chunk in chunks:
                    found.update(chunk)
                    file.write(chunk)
            if found.hexdigest() != digest:
                raise DigestMismatch(
                    f"The broker's copy of {digest[:12]} is damaged; submit it again."
                )
            return partial_file.replace(self._folder / digest).stat().st_size
        finally:
            partial_file.unlink(missing_ok=True)

    def _evict(self) -> None:
        while self.size > self._cap_bytes:
            oldest = next((d for d in self._sizes if d not in self._users), None)
            if not oldest:
                return
            self.discard(oldest)

    def _load(self) -> None:
        """Index what an earlier run cached, and delete its unfinished downloads."""
        for entry in sorted(os.scandir(self._folder), key=lambda entry: entry.stat().st_mtime):
            if entry.name.endswith(_PARTIAL_SUFFIX):
                os.unlink(entry.path)
            elif entry.is_file():
                self._sizes[entry.name] = entry.stat().st_size
        self.size = sum(self._sizes.values())
        self._evict()


def map_to_copy(env: Mapping[str, str], root: str, work: str) -> dict[str, str]:
    """Point a snapshot job's variables at its copy of the code, not at the submitter's tree.

    Each path below `root` that was staged in `work` is replaced by its copy. A value may be a list
    of paths with colons between. What the snapshot left out, such as an ignored `.venv` or a data
    folder, is only in the live tree, so its path stays.
    """
    files = StagingRecord.read(work).paths
    folders = {"", *(os.path.dirname(path) for path in files)}
    folders |= {str(parent) for folder in folders for parent in PurePosixPath(folder).parents}

    def is_staged(path: PurePosixPath) -> bool:
        if not path.parts or str(path) in files or str(path) in folders:
            return True
        through_a_link = any(str(parent) in files for parent in path.parents)
        return through_a_link and os.path.exists(f"{work}/{path}")

    def mapped(text: str) -> str:
        if not text.startswith("/") or "\0" in text:
            return text
        # A shell's $PWD may lead to the tree through a link.
        for resolve in (os.path.normpath, os.path.realpath):
            path = PurePosixPath(resolve(text))
            top = resolve(root)
            if path.is_relative_to(top) and is_staged(path.relative_to(top)):
                copy = str(work / path.relative_to(top))
                return f"{copy}/" if text.endswith("/") else copy
        return text

    return {name: ":".join(map(mapped, value.split(":"))) for name, value in env.items()}
