"""Each attempt's output, as one file that only grows."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from gpudeck.errors import Refused
from gpudeck_broker.store import files
from gpudeck_broker.store.errors import disk_errors

_KEY = re.compile(r"([0-9]{1,18})\.[0-9a-z.]{1,64}")
_JOBS_IN_A_FOLDER = 1000


class LogFiles:
    """Every write puts a log's own bytes at their own offset, so writers need no lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def size(self, key: str) -> int:
        with disk_errors(self.folder), suppress(FileNotFoundError):
            return os.stat(self._path(key)).st_size
        return 0

    def write(self, key: str, offset: int, data: bytes) -> int:
        """Returns the new size. Skips what is there already, and writes nothing after a gap."""
        if not data or offset < 0 or (offset and not self.size(key)):
            return self.size(key)
        with disk_errors(self.folder):
            descriptor = files.open_private(self._path(key), os.O_WRONLY)
            try:
                # Asked of the open file, since NFS may answer for a path from its cache.
                size = os.fstat(descriptor).st_size
                while offset <= size < offset + len(data):
                    size += os.pwrite(descriptor, memoryview(data)[size - offset :], size)
                return size
            finally:
                os.close(descriptor)

    def sync(self, key: str) -> None:
        path = self._path(key)
        with disk_errors(self.folder), suppress(FileNotFoundError):
            files.sync(path)
            files.sync(path.parent)

    def read(self, key: str, offset: int, length: int) -> bytes:
        path = self._path(key)
        with disk_errors(self.folder), suppress(FileNotFoundError), open(path, "rb") as file:
            length = min(length, os.fstat(file.fileno()).st_size - offset)
            if length > 0:
                file.seek(offset)
                return file.read(length)
        return b""

    def remove(self, key: str) -> None:
        with disk_errors(self.folder):
            self._path(key).unlink(missing_ok=True)

    def free_bytes(self) -> int:
        with disk_errors(self.folder):
            files.make_folder(self.folder)
            return shutil.disk_usage(self.folder).free

    def _path(self, key: str) -> Path:
        match = _KEY.fullmatch(key)
        if match is None:
            raise Refused("That is not the key of an attempt.")
        return self.folder / f"{int(match[1]) // _JOBS_IN_A_FOLDER}/{key}.log"
