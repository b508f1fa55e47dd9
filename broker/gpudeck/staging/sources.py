"""Which files on this machine a job takes with it, and where each goes in its folder."""

import os
import posixpath
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpudeck.errors import GpudeckError


@dataclass(frozen=True)
class Source:
    local: Path
    path: str
    tree: Path
    """The folder that travels whole with it, and that a link must stay in."""


def work_tree(folder: Path) -> tuple[Path, str]:
    """The top of the git work tree, and the path from there to `folder`."""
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


def in_work_tree(top: Path) -> Iterator[Source]:
    return (Source(local, local.relative_to(top).as_posix(), top) for local in _listed(top))


def named(argument: str, folder: Path, workdir: str) -> Iterator[Source]:
    """The files of one `SRC[:DEST]`. DEST is counted from where the job starts."""
    source, target = _split(argument, folder)
    local = Path(os.path.realpath(folder / os.path.expanduser(source)))
    if not source or not local.exists():
        raise GpudeckError(f"There is no file or folder {source!r} to send.")
    if not (local.is_dir() or local.is_file()):
        raise GpudeckError(f"{source!r} is not a plain file; save what it gives to one.")
    name = os.path.basename(os.path.abspath(folder / os.path.expanduser(source)))
    if not target:
        target = name if _is_outside(source) or source.startswith("~") else source
    elif local.is_file() and (target.endswith("/") or target == "."):
        target = posixpath.join(target, name)
    path = posixpath.normpath(posixpath.join(workdir, target))
    if _is_outside(path):
        raise GpudeckError(f"{target!r} is outside the job's folder; give a path like data/a.csv.")
    for file in _walk(local) if local.is_dir() else [local]:
        yield Source(file, Path(path, file.relative_to(local)).as_posix(), local)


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
