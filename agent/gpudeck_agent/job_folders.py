"""The contents, expiry and download of a job's private folder and checkpoint folder.

Both folders serve all of the job's attempts on this host.
"""

import json
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, Self

from gpudeck.errors import GpudeckError
from gpudeck.home import private_folder
from gpudeck.models.agent import Assignment, Fetch
from gpudeck.models.base import Message
from gpudeck_agent.attempts import NOTHING_SAVED, SavedFiles, TrackedAttempt
from gpudeck_agent.settings import AgentSettings
from gpudeck_agent.supervisor.system import remove_tree

_RECORD_SUFFIX = ".staged.json"
_EXPIRED_SUFFIX = ".expired"


_CHUNK_BYTES = 2**20
_TAR_BLOCK_BYTES = 512


class StagingRecord(Message):
    """The record of a private folder's staged files, to tell them from the job's output.

    A file whose modification time is still `stamp_s` is unchanged.
    """

    format: Literal[1] = 1
    stamp_s: int = 0
    paths: set[str] = set()
    workdir: str = ""
    manifest: str | None = None

    @classmethod
    def read(cls, work: str) -> Self:
        """Return the record of a private folder, which is empty if nothing was staged."""
        try:
            return cls.model_validate(json.loads(Path(work + _RECORD_SUFFIX).read_bytes()))
        except (OSError, ValueError):
            return cls()

    def write(self, work: str) -> None:
        partial_file = Path(f"{work}{_RECORD_SUFFIX}.new")
        partial_file.write_text(self.model_dump_json(), encoding="utf-8")
        partial_file.replace(work + _RECORD_SUFFIX)

    def is_unchanged(self, path: str, found: os.stat_result) -> bool:
        return found.st_mtime == self.stamp_s and path in self.paths


def is_job_key(text: str) -> bool:
    """Return whether text can name a job's folders, and leads nowhere else."""
    return bool(text) and not ("/" in text or "\0" in text or text.startswith("."))


class JobFolders:
    """The private folders and checkpoint folders of one `Owner`'s jobs; see job_storage.py."""

    def __init__(self, root: Path, settings: AgentSettings) -> None:
        self._private = f"{root}/work"
        self._checkpoints = f"{root}/checkpoints"
        # Has an empty file for each folder that expired while its job still had the other one.
        self._expired = f"{root}/expired"
        self._settings = settings

    def create(self) -> None:
        """Make the folders that hold the jobs' folders, which are otherwise made at first use."""
        for top in (self._private, self._checkpoints, self._expired):
            private_folder(Path(top))

    def private(self, job_key: str) -> str:
        return f"{self._private}/{job_key}"

    def checkpoints(self, job_key: str) -> str:
        return f"{self._checkpoints}/{job_key}"

    def saved(self, job_key: str, outputs: Collection[str] = ()) -> SavedFiles:
        """Return what a job has on this host, apart from the files that hold its output."""
        if not is_job_key(job_key):
            return NOTHING_SAVED
        checkpoints = self.checkpoints(job_key)
        return SavedFiles(
            checkpoint_dir=checkpoints if _has_entries(checkpoints) else None,
            wrote_files=_has_written_files(self.private(job_key), outputs),
        )

    def saved_by(self, assignment: Assignment) -> SavedFiles:
        """Return what an assignment's job has on this host, apart from its stdout and stderr."""
        outputs = [path for path in (assignment.stdout, assignment.stderr) if path]
        return self.saved(assignment.job_key, outputs)

    def sizes(self, job_key: str) -> list[int | None]:
        """Return the bytes that a job wrote in each of its two folders, or None for no file."""
        sizes: list[int | None] = []
        for folder in (self.private(job_key), self.checkpoints(job_key)):
            exists = is_job_key(job_key) and os.path.isdir(folder)
            staged = StagingRecord.read(folder)
            names = _walk(folder, "") if exists else ()
            written = [f"{folder}/{name}" for name in names if _was_written(folder, name, staged)]
            sizes.append(sum(map(_size_of, written)) if written else None)
        return sizes

    def resume_warning(self, assignment: Assignment) -> str | None:
        """Return a sentence for a job that is to resume from files that are no longer here."""
        if not assignment.resumes:
            return None
        if self.saved_by(assignment) == NOTHING_SAVED:
            return (
                "The files of the earlier run have expired or were removed from this host, "
                "so the job starts without them."
            )
        for folder, name, setting in (
            (self.private(assignment.job_key), "private", "keep_outputs_s"),
            (self.checkpoints(assignment.job_key), "checkpoint", "keep_checkpoints_s"),
        ):
            if os.path.exists(self._expiry_marker(folder)):
                return (
                    f"The {name} folder of the earlier run has expired ({setting}), "
                    "so the job resumes without it."
                )
        return None

    def clean_up(self, attempt: TrackedAttempt) -> None:
        """Remove all but what the job wrote from the folders of an ended attempt."""
        assignment = attempt.assignment
        work = self.private(assignment.job_key)
        checkpoints = self.checkpoints(assignment.job_key)
        if assignment.has_staged_files:
            remove_unchanged(work)
        if (assignment.manifest or not assignment.cwd) and not _keep_if_used(work):
            with suppress(OSError):
                os.unlink(work + _RECORD_SUFFIX)
        _keep_if_used(checkpoints)
        if assignment.resumes and attempt.status.started_at is not None:
            for folder in (work, checkpoints):
                with suppress(OSError):
                    os.unlink(self._expiry_marker(folder))

    def find_expired(self) -> list[str]:
        """Return the folders that are past their time."""
        keep = self._settings
        expired = []
        for top, keep_s in (
            (self._private, keep.keep_outputs_s),
            (self._checkpoints, keep.keep_checkpoints_s),
            (self._expired, max(keep.keep_outputs_s, keep.keep_checkpoints_s)),
        ):
            with suppress(OSError):
                paths = (f"{top}/{name}" for name in os.listdir(top))
                expired += [path for path in paths if _is_old(path, keep_s)]
        return expired

    def remove_expired(self, path: str) -> None:
        """Remove one of the folders that `find_expired` returned."""
        self._mark_as_expired(*os.path.split(path))
        _remove_expired(path)

    def _mark_as_expired(self, top: str, job_key: str) -> None:
        """Record the loss of one of a job's two folders, which `resume_warning` could not see."""
        folders = (self.private(job_key), self.checkpoints(job_key))
        if top != self._expired and all(map(os.path.isdir, folders)):
            with suppress(OSError):
                os.makedirs(self._expired, exist_ok=True)
                Path(self._expiry_marker(f"{top}/{job_key}")).touch()

    def _expiry_marker(self, folder: str) -> str:
        return f"{self._expired}/{'-'.join(folder.split('/')[-2:])}"


def _keep_if_used(folder: str) -> bool:
    """Remove an empty folder or restart a used folder's expiry, and return whether one is kept."""
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError:
        with suppress(OSError):
            os.utime(folder)
            return True
    return False


def _has_entries(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


def _has_written_files(work: str, outputs: Collection[str]) -> bool:
    """Return whether a private folder has a file that the job may need in order to continue."""
    if not os.path.isdir(work):
        return False
    staged = StagingRecord.read(work)
    ignored = {os.path.normpath(os.path.join(work, staged.workdir, path)) for path in outputs}
    folders = [work]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name != "__pycache__":
                        folders.append(entry.path)
                elif entry.path not in ignored and not staged.is_unchanged(
                    entry.path.removeprefix(f"{work}/"), entry.stat(follow_symlinks=False)
                ):
                    return True
    return False


def remove_unchanged(work: str) -> None:
    """Remove the staged files that the job left unchanged, and the folders that this empties."""
    staged = StagingRecord.read(work)
    real = os.path.realpath(work)
    parents = {os.path.dirname(path) for path in staged.paths}
    # The job may have put a link to somewhere else in a folder's place.
    real_folders = {
        p for p in parents if os.path.realpath(f"{work}/{p}") == f"{real}/{p}".rstrip("/")
    }
    for path in staged.paths:
        with suppress(OSError):
            if os.path.dirname(path) in real_folders and staged.is_unchanged(
                path, os.lstat(f"{work}/{path}")
            ):
                os.unlink(f"{work}/{path}")
    for folder in sorted({*real_folders, staged.workdir}, key=len, reverse=True):
        with suppress(OSError):
            while folder:
                os.rmdir(f"{work}/{folder}")
                folder = os.path.dirname(folder)


def _is_old(path: str, keep_s: float) -> bool:
    with suppress(OSError):
        return not path.endswith(_RECORD_SUFFIX) and os.lstat(path).st_mtime < time.time() - keep_s
    return False


def _remove_expired(folder: str) -> None:
    """Rename a folder and then delete it, since the job may come back during a long deletion."""
    with suppress(OSError):
        os.unlink(folder)  # a partial file that a crash left
        return
    renamed = folder if folder.endswith(_EXPIRED_SUFFIX) else folder + _EXPIRED_SUFFIX
    with suppress(OSError):
        os.rename(folder, renamed)
        os.unlink(folder + _RECORD_SUFFIX)
    remove_tree(renamed)


def discard_folder(folder: str) -> None:
    """Delete one of a job's folders, and that folder's staging record."""
    remove_tree(folder)
    with suppress(FileNotFoundError):
        os.unlink(folder + _RECORD_SUFFIX)


def archive_job_files(job_folders: JobFolders, fetch: Fetch) -> Iterator[bytes]:
    """Return a tar stream of files from a job's private folder or checkpoint folder.

    No link is followed out of the folder. Raises GpudeckError before the first byte, if at all.
    """
    job_key = fetch.job_key
    path = fetch.path
    work = job_folders.checkpoints(job_key) if fetch.checkpoint else job_folders.private(job_key)
    if not (is_job_key(job_key) and os.path.isdir(work)):
        what = "checkpoint files" if fetch.checkpoint else "files"
        raise GpudeckError(f"The worker has no {what} of this job: it wrote none, or they expired.")
    staged = StagingRecord.read(work)
    root = os.path.realpath(work)
    if path is None or (os.path.normpath(path) == "." and not staged.workdir):
        names = (name for name in _walk(root, "") if _was_written(root, name, staged))
        return _tar_stream(root, names)
    base, name = _resolve_path(root, staged.workdir, path)
    return _tar_stream(base, _walk(base, name))


def _resolve_path(root: str, workdir: str, path: str) -> tuple[str, str]:
    """Find a user's path from where the job started, or else from the top of its folder.

    Return the folder that the path is relative to, and the normalised path.
    """
    name = os.path.normpath(path)
    if "\0" in name or name.startswith("/") or name.split("/")[0] == "..":
        raise GpudeckError(f"{path!r} is not a path inside the job's folder.")
    for base in (os.path.join(root, workdir), root):
        parent = os.path.realpath(os.path.dirname(os.path.join(base, name)))
        if f"{parent}/".startswith(f"{root}/") and os.path.lexists(os.path.join(base, name)):
            return base, name
    raise GpudeckError(f"The job wrote no {path!r} in its folder.")


def _walk(base: str, name: str) -> Iterator[str]:
    """Yield the files, links and unreadable folders at or below `name`, relative to `base`."""
    pending = [name]
    while pending:
        name = pending.pop()
        path = os.path.join(base, name)
        if os.path.islink(path) or not os.path.isdir(path):
            yield os.path.normpath(name)
            continue
        try:
            pending += sorted((os.path.join(name, n) for n in os.listdir(path)), reverse=True)
        except OSError:
            yield os.path.normpath(name)


def _was_written(root: str, name: str, staged: StagingRecord) -> bool:
    try:
        return not staged.is_unchanged(name, os.lstat(f"{root}/{name}"))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _size_of(path: str) -> int:
    """Return a file's size, or 0 for an unreadable file, whose error the archive then names."""
    try:
        return os.lstat(path).st_size
    except OSError:
        return 0


def _tar_stream(base: str, names: Iterable[str]) -> Iterator[bytes]:
    for name in names:
        yield from filter(None, _tar_member(os.path.join(base, name), name))
    yield bytes(2 * _TAR_BLOCK_BYTES)


def _tar_member(path: str, name: str) -> Iterator[bytes]:
    """Yield one file or link in tar format. The job may still run, so a missing file is skipped."""
    import tarfile  # not at the top, since most agents never send files

    from gpudeck.staging.unpack import unreadable_member

    info = tarfile.TarInfo(name)
    try:
        found = os.lstat(path)
        info.mode = stat.S_IMODE(found.st_mode)
        info.mtime = int(found.st_mtime)
        if stat.S_ISLNK(found.st_mode):
            info.type = tarfile.SYMTYPE
            info.linkname = os.readlink(path)
            yield info.tobuf()
        if stat.S_ISDIR(found.st_mode):
            os.listdir(path)  # for the cause, since a folder comes here only if it cannot be read
        if not stat.S_ISREG(found.st_mode):
            return
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    except OSError as error:
        yield unreadable_member(name, error.strerror or str(error)).tobuf()
        return
    with open(fd, "rb") as file:
        info.size = os.fstat(fd).st_size
        yield info.tobuf()
        yield from read_exactly(file, info.size)
        yield bytes(-info.size % _TAR_BLOCK_BYTES)


def read_exactly(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield the next `size` bytes of a file in chunks. Raises OSError if the file ends first."""
    while size:
        chunk = file.read(min(size, _CHUNK_BYTES))
        if not chunk:
            raise OSError("a file shrank while it was sent")
        size -= len(chunk)
        yield chunk
