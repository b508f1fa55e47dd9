"""Passes the folders that jobs have left empty on to the next jobs.

Every job gets a temporary folder and a checkpoint folder, and most short jobs use neither. Making
and removing a folder allocates and frees disk space, which can wait for the disk. A rename does
neither.

A rename keeps the folder's inode. A process outside the job that holds the folder, such as a
container that the job had Docker start, would thus write into the next job's folder. No call finds
such a process cheaply. So a job passes its folders on only if it was too short to start a
container. For a longer job the time saved would not matter anyway.
"""

import os
import stat
import sys
from contextlib import suppress

from gpudeck_agent.supervisor.system import remove_tree

_PRIVATE_FOLDER = stat.S_IFDIR | 0o700
_MAX_RUN_S = 0.1


class SpareFolders:
    """A stock of folders of this process's user, for one thread and one file system.

    A spare is like a new folder: it is empty, has the mode 700 and no extended attributes, and no
    job knows its path.
    """

    def __init__(self) -> None:
        self._paths: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._paths)

    def keep_if_unused(self, path: str, run_s: float) -> None:
        """Take away the folder of a job that ran for `run_s`, if it can serve as a new one."""
        with suppress(OSError):
            if run_s < _MAX_RUN_S and _is_as_made(path):
                spare = f"{path.rpartition('/')[0]}/.gpudeck-spare-{os.urandom(8).hex()}"
                os.rename(path, spare)
                self._paths.append(spare)

    def move_to(self, path: str) -> bool:
        """Rename a spare to a path that does not exist yet, and return whether that worked."""
        if not self._paths or os.access(path, os.F_OK):
            return False
        spare = self._paths.pop()
        try:
            os.rename(spare, path)
        except OSError:
            remove_tree(spare)
            return False
        return True

    def clear(self) -> None:
        """Remove the spares."""
        while self._paths:
            remove_tree(self._paths.pop())


def _is_as_made(path: str) -> bool:
    """Return whether a folder has no trace of a job. Raises OSError."""
    if sys.platform != "linux":  # elsewhere, Python cannot list extended attributes
        return False
    found = os.lstat(path)
    is_private = (found.st_mode, found.st_uid) == (_PRIVATE_FOLDER, os.getuid())
    # An ACL is an extended attribute too, and a default ACL does not show in the mode.
    return is_private and not os.listdir(path) and not os.listxattr(path)
