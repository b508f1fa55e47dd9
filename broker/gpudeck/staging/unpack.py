"""Unpacks what a job wrote. The tar comes from another machine, so nothing in it is trusted."""

import os
import shutil
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpudeck.chunks import as_file
from gpudeck.errors import GpudeckError
from gpudeck.models.staging import StagedFile

_CAUSE_HEADER = "GPUDECK.unreadable"


@dataclass(frozen=True)
class Unpacked:
    """The names that were written, and those that were left out as unsafe."""

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Devices, pipes, and paths or links that would leave the folder."""
    unreadable: list[str] = field(default_factory=list)
    """A sentence for each file or folder that the worker could not read."""


def unreadable_member(name: str, cause: str) -> tarfile.TarInfo:
    """Return the member that stands for a file that could not be read.

    It is a pipe, so that an older release says that it was left out, and writes no empty file.
    """
    member = tarfile.TarInfo(name)
    member.type = tarfile.FIFOTYPE
    member.pax_headers = {_CAUSE_HEADER: cause}
    return member


def why_unreadable(member: tarfile.TarInfo) -> str | None:
    """Return the message for a member that `unreadable_member` made, or None for any other."""
    cause = member.pax_headers.get(_CAUSE_HEADER)
    return f"The worker cannot read {member.name!r}: {cause}." if cause else None


def unpack(chunks: Iterable[bytes], folder: Path) -> Unpacked:
    """Unpack a tar stream into `folder`. Each file is replaced whole or not at all."""
    result = Unpacked()
    try:
        with tarfile.open(fileobj=as_file(chunks), mode="r|*") as tar:
            folder.mkdir(parents=True, exist_ok=True)
            root = folder.resolve()
            for member in tar:
                if message := why_unreadable(member):
                    result.unreadable.append(message)
                elif not _extract(tar, member, root):
                    result.skipped.append(member.name)
                elif not member.isdir():
                    result.written.append(os.path.normpath(member.name))
    except (tarfile.TarError, EOFError):
        raise GpudeckError("The job's files arrived cut short or damaged; try again.") from None
    except OSError as error:
        place = error.filename2 or error.filename or folder
        raise GpudeckError(f"Cannot write {place}: {error.strerror}.") from None
    return result


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> bool:
    """Write one member of the tar atomically. Return False if the member is unsafe."""
    target = _place(member.name, root)
    if member.isdir() and target:
        target.mkdir(parents=True, exist_ok=True)
        return True
    if not target or target == root or not _is_safe(member, target, root):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".gpudeck-{os.urandom(6).hex()}")
    try:
        _write(tar, member, draft, root)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return True


def _place(name: str, root: Path) -> Path | None:
    """Return where a name leads through its parents' links, if that place is inside `root`."""
    if "\0" in name or ".." in name.split("/"):
        return None
    path = root / name
    real = Path(os.path.realpath(path.parent), path.name)
    return real if real.is_relative_to(root) else None


def _is_safe(member: tarfile.TarInfo, target: Path, root: Path) -> bool:
    """Accept plain files, and links that stay inside `root`."""
    if member.islnk():
        twin = _place(member.linkname, root)
        return twin is not None and twin.is_file() and not twin.is_symlink()
    if member.issym():
        with suppress(ValueError):
            StagedFile(path=target.relative_to(root).as_posix(), link=member.linkname)
            return Path(os.path.realpath(target.parent / member.linkname)).is_relative_to(root)
    return member.isfile()


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, draft: Path, root: Path) -> None:
    if member.issym():
        draft.symlink_to(member.linkname)
    elif member.islnk():
        shutil.copy2(root / member.linkname, draft)
    elif content := tar.extractfile(member):
        mode = 0o777 if member.mode & 0o100 else 0o666
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            shutil.copyfileobj(content, file)
        with suppress(OverflowError, ValueError):
            os.utime(draft, (member.mtime, member.mtime))
