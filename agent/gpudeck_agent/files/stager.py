"""Builds a job's private folder from the cache. Files are copied, so a job can harm no other."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from threading import Event

from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.agent import Assignment
from gpudeck.models.staging import Manifest, StagedFile
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.files.cache import BlobCache
from gpudeck_agent.files.places import JobPlaces, Staged, remove_unchanged
from gpudeck_agent.link.brokers import Link
from gpudeck_agent.link.channel import Channel

_PATIENCE_S = 30
_RETRY_S = 0.5
# In the past, so that even an immediate write changes a file's time.
_STAMP_AGE_S = 3


class _Stopped(Exception):
    pass


class Stager:
    def __init__(self, link: Link, cache: BlobCache, places: JobPlaces) -> None:
        self._link, self._cache, self._places = link, cache, places

    def stage(self, assignment: Assignment, stop_wanted: Event) -> str:
        """The folder that the job starts in. It waits out an outage, and raises StartFailed."""
        work = self._places.work(assignment.job_key)
        with closing(Channel(self._link, _PATIENCE_S)) as channel:
            build = _Build(channel, self._cache, work, stop_wanted)
            while not stop_wanted.is_set():
                try:
                    return build.run(assignment.manifest or "")
                except (Unreachable, _Stopped):
                    stop_wanted.wait(_RETRY_S)
                except Refused as refusal:
                    raise StartFailed(f"The broker did not give its files: {refusal}") from None
                except (GpudeckError, OSError, ValueError) as error:
                    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
                    raise StartFailed(f"Its files cannot be staged in {work}: {cause}.") from None
        return work


class _Build:
    """Adds what is missing, so what an earlier attempt wrote stays, and a restart loses nothing."""

    def __init__(self, channel: Channel, cache: BlobCache, work: str, stop_wanted: Event) -> None:
        self._channel, self._cache, self._work = channel, cache, work
        self._stop_wanted = stop_wanted
        self._folders: set[str] = set()
        self._stamp_s = 0

    def run(self, digest: str) -> str:
        manifest = self._manifest(digest)
        workdir = manifest.workdir or ""
        earlier = Staged.read(self._work)
        self._stamp_s = earlier.stamp_s
        if earlier.manifest != digest:
            remove_unchanged(self._work)
            # With the old time, Python could take the old code's bytecode for the new code's.
            self._stamp_s = max(int(time.time()) - _STAMP_AGE_S, earlier.stamp_s + 1)
        os.makedirs(self._work, 0o700, exist_ok=True)
        paths = {file.path for file in manifest.files}
        staged = Staged(stamp_s=self._stamp_s, paths=paths, workdir=workdir, manifest=digest)
        staged.write(self._work)
        for file in manifest.files:
            if self._stop_wanted.is_set():
                raise _Stopped
            self._make_folder(os.path.dirname(file.path))
            if not os.path.lexists(f"{self._work}/{file.path}"):
                self._place(file)
        self._make_folder(workdir)
        return f"{self._work}/{workdir}".rstrip("/")

    def _manifest(self, digest: str) -> Manifest:
        try:
            return self._read_manifest(digest)
        except ValueError:
            self._cache.discard(digest)
            return self._read_manifest(digest)

    def _read_manifest(self, digest: str) -> Manifest:
        with self._cache.using(digest, partial(self._download, digest)) as path:
            return Manifest.model_validate_json(path.read_bytes())

    def _make_folder(self, folder: str) -> None:
        if not folder or folder in self._folders:
            return
        self._make_folder(os.path.dirname(folder))
        path = f"{self._work}/{folder}"
        if os.path.islink(path):
            raise ValueError(f"an earlier attempt made a link of the folder {folder!r}")
        os.makedirs(path, exist_ok=True)
        self._folders.add(folder)

    def _place(self, file: StagedFile) -> None:
        draft = f"{self._work}.{os.urandom(4).hex()}.part"
        try:
            if file.digest:
                self._copy(file.digest, file.size, draft)
                os.chmod(draft, 0o755 if file.executable else 0o644)
            else:
                os.symlink(file.link or "", draft)
            os.utime(draft, (self._stamp_s, self._stamp_s), follow_symlinks=False)
            os.rename(draft, f"{self._work}/{file.path}")
        except BaseException:
            if os.path.lexists(draft):
                os.unlink(draft)
            raise

    def _copy(self, digest: str, size: int, target: str) -> None:
        """A blob is not synced, so after a power cut it may be short; it is then got again."""
        for is_last_try in (False, True):
            with self._cache.using(digest, partial(self._download, digest)) as path:
                if is_last_try or path.stat().st_size >= size:
                    shutil.copyfile(path, target)
                    return
                self._cache.discard(digest)

    def _download(self, digest: str) -> Iterator[bytes]:
        for chunk in self._channel.download(f"/blobs/{digest}"):
            if self._stop_wanted.is_set():
                raise _Stopped
            yield chunk
