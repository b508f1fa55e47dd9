"""Stages a job's files: downloads them into a cache, and builds the job's private folder."""

from __future__ import annotations

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from threading import Condition, Event

from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.home import private_folder
from gpudeck.models.agent import Assignment
from gpudeck.models.staging import Manifest, StagedFile
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.job_folders import JobFolders, StagingRecord, remove_unchanged

_RETRY_S = 0.5
# In the past, so that even an immediate write changes a file's time.
_STAMP_AGE_S = 3

_PARTIAL_SUFFIX = ".part"


class _StopRequested(Exception):
    """Interrupts staging when the attempt is to be stopped."""


class Stager:
    """Builds private folders from the cache. Files are copied, so that no job can harm another."""

    def __init__(self, client: BrokerClient, cache: BlobCache, job_folders: JobFolders) -> None:
        self._client = client
        self._cache = cache
        self._job_folders = job_folders

    def stage(self, assignment: Assignment, stop_requested: Event) -> str:
        """Stage a job's files, and return the folder that the job starts in.

        Waits out an outage of the broker, and raises StartFailed for any other failure.
        """
        work = self._job_folders.private(assignment.job_key)
        builder = _FolderBuilder(self._client, self._cache, work, stop_requested)
        while not stop_requested.is_set():
            try:
                return builder.run(assignment.manifest or "")
            except (Unreachable, _StopRequested):
                stop_requested.wait(_RETRY_S)
            except Refused as refusal:
                raise StartFailed(f"The broker did not give its files: {refusal}") from None
            except (GpudeckError, OSError, ValueError) as error:
                cause = str(getattr(error, "strerror", None) or error).rstrip(".")
                raise StartFailed(f"The job's files cannot be staged in {work}: {cause}.") from None
        return work


class _FolderBuilder:
    """Fills one private folder from a manifest.

    Only what is missing is added, so the files of an earlier attempt stay, and a restart loses
    nothing.
    """

    def __init__(
        self, client: BrokerClient, cache: BlobCache, work: str, stop_requested: Event
    ) -> None:
        self._client = client
        self._cache = cache
        self._private = work
        self._stop_requested = stop_requested
        self._folders: set[str] = set()
        self._stamp_s = 0

    def run(self, digest: str) -> str:
        """Stage the manifest with this digest, and return the folder that the job starts in."""
        manifest = self._manifest(digest)
        workdir = manifest.workdir or ""
        earlier = StagingRecord.read(self._private)
        self._stamp_s = earlier.stamp_s
        if earlier.manifest != digest:
            remove_unchanged(self._private)
            # With the old time, Python could take the old code's bytecode for the new code's.
            self._stamp_s = max(int(time.time()) - _STAMP_AGE_S, earlier.stamp_s + 1)
        os.makedirs(self._private, 0o700, exist_ok=True)
        paths = {file.path for file in manifest.files}
        staged = StagingRecord(stamp_s=self._stamp_s, paths=paths, workdir=workdir, manifest=digest)
        staged.write(self._private)
        for file in manifest.files:
            if self._stop_requested.is_set():
                raise _StopRequested
            self._make_folder(os.path.dirname(file.path))
            if not os.path.lexists(f"{self._private}/{file.path}"):
                self._stage_file(file)
        self._make_folder(workdir)
        return f"{self._private}/{workdir}".rstrip("/")

    def _manifest(self, digest: str) -> Manifest:
        """Return a manifest, downloading it again if the cached copy is damaged."""
        try:
            return self._read_manifest(digest)
        except ValueError:
            self._cache.discard(digest)
            return self._read_manifest(digest)

    def _read_manifest(self, digest: str) -> Manifest:
        with self._cache.using(digest, partial(self._download, digest)) as path:
            return Manifest.model_validate_json(path.read_bytes())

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

    def _stage_file(self, file: StagedFile) -> None:
        """Put one file or link in place, whole or not at all."""
        partial_file = f"{self._private}.{os.urandom(4).hex()}.part"
        try:
            if file.digest:
                self._copy(file.digest, file.size, partial_file)
                os.chmod(partial_file, 0o755 if file.executable else 0o644)
            else:
                os.symlink(file.link or "", partial_file)
            os.utime(partial_file, (self._stamp_s, self._stamp_s), follow_symlinks=False)
            os.rename(partial_file, f"{self._private}/{file.path}")
        except BaseException:
            if os.path.lexists(partial_file):
                os.unlink(partial_file)
            raise

    def _copy(self, digest: str, size: int, target: str) -> None:
        """Copy a blob from the cache.

        Blobs are not synced, so after a power cut one may be short. It is then downloaded again.
        """
        for is_last_try in (False, True):
            with self._cache.using(digest, partial(self._download, digest)) as path:
                if is_last_try or path.stat().st_size >= size:
                    shutil.copyfile(path, target)
                    return
                self._cache.discard(digest)

    def _download(self, digest: str) -> Iterator[bytes]:
        with closing(self._client.download_blob(digest)) as chunks:
            for chunk in chunks:
                if self._stop_requested.is_set():
                    raise _StopRequested
                yield chunk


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
        """Mark a blob as just used. Return False if it is missing, or was cut short."""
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
