"""Collects the files that are sent with a job, and describes them in a manifest.

The files are those that the user names, or a snapshot: all that git tracks or does not ignore.
"""

import hashlib
import os
import posixpath
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from gpudeck import limits
from gpudeck.errors import GpudeckError
from gpudeck.models.staging import Manifest, StagedFile
from gpudeck.models.validation import validated
from gpudeck.text import is_utf8
from gpudeck.units import GIB, format_size

STAND_IN: dict[str, Any] = {"snapshot": None, "files": {"stand-in": ""}}
"""For a dry run, which sends no files: request fields that give a private folder all the same."""

_LEAVE_OUT = "leave it out (a snapshot respects .gitignore)"


@dataclass(frozen=True)
class SourceFile:
    """A file on this machine, and the path that it gets in the job's folder."""

    local: Path
    path: str
    tree: Path
    """The folder that travels whole with it, and that a link must stay in."""


@dataclass(frozen=True)
class Snapshot:
    """The git work tree that a bundle was taken from."""

    root: str
    commit: str | None
    is_dirty: bool


@dataclass(frozen=True)
class Bundle:
    """The files to send: their manifest, and where to read each of them."""

    manifest: Manifest
    origins: dict[str, Path]
    """Where each path of the manifest is on this machine."""
    snapshot: Snapshot | None = None

    def origin_fields(self) -> dict[str, Any]:
        """Return a request's fields about the work tree. None resets an earlier job's fields."""
        taken = self.snapshot
        return {
            # A request holds only text, so no variable of a job can name such a folder anyway.
            "snapshot_root": taken.root if taken and is_utf8(taken.root) else None,
            "git_commit": taken and taken.commit,
            "git_dirty": taken and taken.is_dirty,
        }

    @cached_property
    def encoded(self) -> bytes:
        return self.manifest.model_dump_json(exclude_none=True).encode()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.encoded).hexdigest()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files)


def build_bundle(
    files: Sequence[str], *, snapshot: bool, folder: Path, hashed: bool = True
) -> Bundle:
    """Build the bundle for named files, a snapshot, or both.

    `files` are `SRC[:DEST]`, and replace a snapshot's files of the same path. Without `hashed` no
    file is read, and the bundle serves only for a dry run.
    """
    with reading_files():
        top, workdir = work_tree(folder) if snapshot else (None, "")
        given = (named_files(argument, folder, workdir) for argument in files)
        found = _by_path(chain(snapshot_files(top) if top else (), *given))
        _check_sizes(found.values())
        entries = [_entry(found[path], hashed) for path in sorted(found)]
    manifest = validated(Manifest, {"files": entries, "workdir": workdir or None})
    origins = {path: source.local for path, source in found.items()}
    return Bundle(manifest, origins, _describe(top, folder) if top else None)


@contextmanager
def reading_files() -> Iterator[None]:
    """Turn a failure to read a file into an error that names the file."""
    try:
        yield
    except OSError as error:
        name = error.filename or "a file"
        raise GpudeckError(f"Cannot read {name} to send it: {error.strerror}.") from None


def is_in_work_tree(folder: Path) -> bool:
    """Tell whether a folder lies in a git work tree, without running git."""
    return any((each / ".git").exists() for each in (folder, *folder.parents))


def work_tree(folder: Path) -> tuple[Path, str]:
    """Return the top of the git work tree, and the path from there to `folder`."""
    top = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    inside = os.fsdecode(_git(folder, "rev-parse", "--show-prefix").removesuffix(b"\n"))
    return top.resolve(), inside.rstrip("/")


def head_commit(top: Path) -> str | None:
    """Return the commit that is checked out, or None in a repository that has none yet."""
    return _git(top, "rev-list", "--ignore-missing", "-1", "HEAD", "--").decode().strip() or None


def is_dirty(top: Path) -> bool:
    """Whether a snapshot would differ from HEAD. New files count, since a snapshot holds them."""
    status = ("status", "--porcelain", "--untracked-files=normal", "--ignore-submodules=none")
    # Without that option git would lock the index, and could fail the user's own git command.
    return bool(_git(top, "--no-optional-locks", *status))


def snapshot_files(top: Path) -> Iterator[SourceFile]:
    """Yield the files of a snapshot."""
    return (SourceFile(local, local.relative_to(top).as_posix(), top) for local in _listed(top))


def named_files(argument: str, folder: Path, workdir: str) -> Iterator[SourceFile]:
    """Yield the files of one `SRC[:DEST]`. DEST is counted from where the job starts."""
    source, target = _split(argument, folder)
    local = Path(os.path.realpath(folder / os.path.expanduser(source)))
    if not source or not local.exists():
        raise GpudeckError(f"There is no file or folder {source!r} to send.")
    if not (local.is_dir() or local.is_file()):
        raise GpudeckError(
            f"{source!r} is not a regular file; save its content to a file, and send that."
        )
    name = os.path.basename(os.path.abspath(folder / os.path.expanduser(source)))
    if not target:
        target = name if _is_outside(source) or source.startswith("~") else source
    elif local.is_file() and (target.endswith("/") or target == "."):
        target = posixpath.join(target, name)
    path = posixpath.normpath(posixpath.join(workdir, target))
    if _is_outside(path):
        raise GpudeckError(f"{target!r} is outside the job's folder; give a path like data/a.csv.")
    for file in _walk(local) if local.is_dir() else [local]:
        yield SourceFile(file, Path(path, file.relative_to(local)).as_posix(), local)


def _split(argument: str, folder: Path) -> tuple[str, str]:
    if ":" not in argument or os.path.exists(folder / os.path.expanduser(argument)):
        return argument, ""
    source, _, target = argument.rpartition(":")
    return source, target


def _is_outside(path: str) -> bool:
    return posixpath.normpath(path).split("/")[0] in ("", "..")


def _walk(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink() or entry.is_file():
            yield entry
        elif entry.is_dir():
            yield from _walk(entry)


def _listed(top: Path) -> Iterator[Path]:
    """Yield the files that git tracks or does not ignore, including those of submodules."""
    names = _git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in sorted(set(names.split(b"\0")) - {b""}):
        local = top / os.fsdecode(name)
        if os.path.realpath(local.parent) != str(local.parent):
            continue  # git still lists the files of a folder that has become a link
        if local.is_symlink() or local.is_file():
            yield local
        elif (local / ".git").exists():
            yield from _listed(local)


def _git(folder: Path, *arguments: str) -> bytes:
    # In a git hook these name the outer repository, and would hide each submodule.
    outer = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {k: v for k, v in os.environ.items() if k not in outer} | {"LC_ALL": "C"}
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env,
        )
    except FileNotFoundError:
        raise GpudeckError("A snapshot needs git; install it, or name the files to send.") from None
    if done.returncode == 0:
        return done.stdout
    complaint = done.stderr.decode(errors="replace").partition("\n")[0].removeprefix("fatal: ")
    if "not a git repository" in complaint:
        raise GpudeckError(
            f"{folder} is not in a git work tree, which a snapshot needs; "
            "name the files to send instead (--file)."
        )
    raise GpudeckError(f"git cannot list the files in {folder}: {complaint}.")


def _describe(top: Path, folder: Path) -> Snapshot:
    # git resolves links, but the paths in the user's variables are built from the shell's $PWD.
    root = next((each for each in (folder, *folder.parents) if each.resolve() == top), top)
    return Snapshot(str(root), head_commit(top), is_dirty(top))


def _by_path(found: Iterable[SourceFile]) -> dict[str, SourceFile]:
    """Index the files by their path in the job's folder, where a later file wins."""
    by_path = {}
    for source in found:
        if not is_utf8(source.path):
            raise GpudeckError(f"The name {source.path!a} is not UTF-8; rename it or {_LEAVE_OUT}.")
        by_path[source.path] = source
        if len(by_path) > limits.SNAPSHOT_FILES:
            raise GpudeckError(
                f"There are over {limits.SNAPSHOT_FILES:,} files to send, the most for one job; "
                f"if {source.path.split('/')[0]!r} is data or a venv, {_LEAVE_OUT}."
            )
    return by_path


def _check_sizes(found: Iterable[SourceFile]) -> None:
    """Refuse files above the limits, before any hashing, so that the answer comes at once."""
    sizes = {source.path: source.local.lstat().st_size for source in found}
    largest = max(sizes, key=sizes.__getitem__, default="")
    if (size := sizes.get(largest, 0)) > limits.BLOB_BYTES:
        raise GpudeckError(
            f"{largest!r} is {format_size(size / GIB)}, and the most for one file is "
            f"{format_size(limits.BLOB_BYTES / GIB)}; {_LEAVE_OUT}."
        )
    if (total := sum(sizes.values())) > limits.SNAPSHOT_BYTES:
        raise GpudeckError(
            f"The files come to {format_size(total / GIB)}, and the most for one job is "
            f"{format_size(limits.SNAPSHOT_BYTES / GIB)}; the largest is {largest!r}: {_LEAVE_OUT}."
        )


def _entry(source: SourceFile, hashed: bool) -> StagedFile:
    if source.local.is_symlink():
        return validated(StagedFile, {"path": source.path, "link": _link(source)})
    with source.local.open("rb") as file:
        status = os.fstat(file.fileno())
        digest = hashlib.file_digest(file, "sha256") if hashed else hashlib.sha256()
        size = file.tell() if hashed else status.st_size
    fields = {
        "digest": digest.hexdigest(),
        "size": size,
        "executable": bool(status.st_mode & 0o100),
    }
    return validated(StagedFile, {"path": source.path, **fields})


def _link(source: SourceFile) -> str:
    """Return a link's shortest relative target, so that the link also works on the worker."""
    end = Path(os.path.realpath(source.local))
    if not end.is_relative_to(source.tree):
        raise GpudeckError(
            f"The link {source.path!r} leads to {end}, outside the files that are sent; "
            f"{_LEAVE_OUT}, and have the job use the full path."
        )
    return os.path.relpath(end, source.local.parent)
