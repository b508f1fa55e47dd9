"""Removes what a job leaves on the disk, whatever shape it has."""

import os
import shutil
from contextlib import suppress

from gpudeck_agent.supervisor.stopping import run_quietly


def remove_traces(tmp_dir: str | None, cgroup: str | None) -> None:
    if tmp_dir:
        remove_tree(tmp_dir)
    if cgroup:
        with suppress(OSError):
            os.rmdir(cgroup)


def remove_tree(path: str) -> None:
    """Read-only folders go too. No link is followed."""
    with suppress(OSError):
        return os.rmdir(path)
    _remove_all(path)
    if os.path.isdir(path) and not os.path.islink(path):
        _make_writable(path)
        _remove_all(path)
    return None


def _remove_all(path: str) -> None:
    try:
        shutil.rmtree(path, ignore_errors=True)
    except RecursionError:
        run_quietly(["rm", "-rf", "--", path], os.environ)


def _make_writable(top: str) -> None:
    folders = [top]
    for folder in folders:
        with suppress(OSError):
            os.chmod(folder, 0o700)
            folders += [e.path for e in os.scandir(folder) if e.is_dir(follow_symlinks=False)]
