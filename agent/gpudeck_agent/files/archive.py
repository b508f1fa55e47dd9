"""A job's private folder or checkpoint folder as a tar stream. No link is followed out of it."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Fetch
from gpudeck_agent.files.places import JobPlaces, Staged, is_job_key

_CHUNK_BYTES = 2**20


def pack(places: JobPlaces, fetch: Fetch) -> Iterator[bytes]:
    """Raises GpudeckError before the first byte, if at all."""
    job_key, path = fetch.job_key, fetch.path
    work = places.checkpoints(job_key) if fetch.checkpoint else places.work(job_key)
    if not (is_job_key(job_key) and os.path.isdir(work)):
        what = "checkpoint files" if fetch.checkpoint else "files"
        raise GpudeckError(f"The worker has no {what} of this job: it wrote none, or they expired.")
    staged, root = Staged.read(work), os.path.realpath(work)
    if path is None or (os.path.normpath(path) == "." and not staged.workdir):
        names = (name for name in _walk(root, "") if _was_written(root, name, staged))
        return _tar(root, names)
    base, name = _find(root, staged.workdir, path)
    return _tar(base, _walk(base, name))


def _find(root: str, workdir: str, path: str) -> tuple[str, str]:
    """From where the job started, or else from the top of its folder."""
    name = os.path.normpath(path)
    if "\0" in name or name.startswith("/") or name.split("/")[0] == "..":
        raise GpudeckError(f"{path!r} is not a path inside the job's folder.")
    for base in (os.path.join(root, workdir), root):
        parent = os.path.realpath(os.path.dirname(os.path.join(base, name)))
        if f"{parent}/".startswith(f"{root}/") and os.path.lexists(os.path.join(base, name)):
            return base, name
    raise GpudeckError(f"The job wrote no {path!r} in its folder.")


def _walk(base: str, name: str) -> Iterator[str]:
    """Files and links."""
    pending = [name]
    while pending:
        path = os.path.join(base, name := pending.pop())
        if os.path.islink(path) or not os.path.isdir(path):
            yield os.path.normpath(name)
            continue
        with suppress(OSError):
            pending += sorted((os.path.join(name, n) for n in os.listdir(path)), reverse=True)


def _was_written(root: str, name: str, staged: Staged) -> bool:
    try:
        return not staged.is_unchanged(name, os.lstat(f"{root}/{name}"))
    except OSError:
        return False


def _tar(base: str, names: Iterable[str]) -> Iterator[bytes]:
    for name in names:
        yield from filter(None, _member(os.path.join(base, name), name))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(path: str, name: str) -> Iterator[bytes]:
    """The job may still be running: a file that is gone by now is left out."""
    info = tarfile.TarInfo(name)
    try:
        found = os.lstat(path)
        info.mode, info.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
        if stat.S_ISLNK(found.st_mode):
            info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
            yield info.tobuf()
        if not stat.S_ISREG(found.st_mode):
            return
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return
    with open(fd, "rb") as file:
        info.size = os.fstat(fd).st_size
        yield info.tobuf()
        yield from _content(file, info.size)
        yield bytes(-info.size % tarfile.BLOCKSIZE)


def _content(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := file.read(min(size, _CHUNK_BYTES))):
            raise OSError("a file shrank while it was sent")
        size -= len(chunk)
        yield chunk
