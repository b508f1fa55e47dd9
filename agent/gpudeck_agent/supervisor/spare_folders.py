"""Passes the folders that jobs have left empty on to the next jobs.

Every job gets a temporary folder and a checkpoint folder, and most short jobs use neither. Making
and removing a folder allocates and frees disk space, which can wait for the disk. A rename does
neither.
"""

import os
import stat
from contextlib import suppress

from gpudeck_agent.supervisor.system import remove_tree

_PRIVATE_FOLDER = stat.S_IFDIR | 0o700


class SpareFolders:
    """A stock of folders of this process's user, for one thread and one file system.

    A spare is like a new folder: it is empty, has the mode 700, and no job knows its path.
    """

    def __init__(self) -> None:
        self._paths: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._paths)

    def keep_if_unused(self, path: str) -> None:
        """Take an ended job's folder away if it is as it was made. Otherwise leave it alone."""
        with suppress(OSError):
            found = os.lstat(path)
            is_as_made = (found.st_mode, found.st_uid) == (_PRIVATE_FOLDER, os.getuid())
            if is_as_made and not os.listdir(path):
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
