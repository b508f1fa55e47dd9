"""Finds the attempts whose folders were deleted while the agent was down.

Such a job may still be running. If the agent left it out of its first report, the broker would give
its cards to another job, or offer the attempt a second time. So each gets an empty folder again,
and is reported as lost once its processes have been stopped.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpudeck_agent.attempt_folder import ATTEMPT_KEY, AttemptFolder, start_records
from gpudeck_agent.supervisor.journal import STATUS_FILE
from gpudeck_agent.supervisor.system import HAS_PROC, SUPERVISOR_NAME, read_text
from gpudeck_agent.threads import log_message


def replace_deleted_folders(parent: Path) -> None:
    """Make a folder in `parent` for each attempt that was started and has none."""
    for key in filter(ATTEMPT_KEY.fullmatch, os.listdir(start_records(parent))):
        folder = AttemptFolder(parent, key)
        with suppress(OSError):
            _make_again(folder)
            folder.request_stop()
    # The start record may be gone too, and a supervisor of an older release wrote none.
    for key, open_file in _deleted_status_files(parent):
        folder = AttemptFolder(parent, key)
        with suppress(OSError):
            status = _read_own_deleted_file(open_file, parent)
            _make_again(folder)
            Path(folder.start_record).write_bytes(status)


def _read_own_deleted_file(path: str, parent: Path) -> bytes:
    """Read a file under /proc, unless no supervisor can have written it. Raises OSError.

    A status names the account and a command for the clean-up, so a root agent must take none from a
    user. The process and the path prove nothing: a user's `sudo` is root's, and keeps the files
    that it was given, whose paths may come from a mount namespace of the user's.
    """
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        found = os.fstat(file.fileno())
        facts = (found.st_uid, found.st_mode, found.st_nlink, found.st_dev)
        if facts != (os.getuid(), stat.S_IFREG | 0o600, 0, parent.stat().st_dev):
            raise OSError(errno.EPERM, "it is no supervisor's file")
        return file.read()


def _make_again(folder: AttemptFolder) -> None:
    """Create a deleted attempt folder again. Raises FileExistsError if the folder is there."""
    os.mkdir(folder.path, 0o700)
    log_message(
        f"The folder {folder.path} was deleted, so the remaining processes of its job are being "
        "stopped."
    )


def _deleted_status_files(parent: Path) -> Iterator[tuple[str, str]]:
    """Yield the key and the path under /proc of each deleted status file that is still open."""
    if not HAS_PROC:
        return
    prefix, suffix = f"{parent.resolve()}/", f"/{STATUS_FILE} (deleted)"
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if read_text(f"/proc/{pid}/comm").strip() != SUPERVISOR_NAME:
            continue
        with suppress(OSError):
            # Any user's process can take a supervisor's name.
            if os.stat(f"/proc/{pid}").st_uid != os.getuid():
                continue
            for fd in os.listdir(f"/proc/{pid}/fd"):
                target = os.readlink(f"/proc/{pid}/fd/{fd}")
                key = target.removeprefix(prefix).removesuffix(suffix)
                if target == prefix + key + suffix and ATTEMPT_KEY.fullmatch(key):
                    yield key, f"/proc/{pid}/fd/{fd}"
