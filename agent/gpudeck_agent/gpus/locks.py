"""One lock per real card for the whole host, so that two agents never hand out the same card.

Any user may run an agent, so any user can take a lock. An agent that runs jobs as their owners
serves the whole host, and takes a lock away from every process but root's.
"""

import fcntl
import json
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from gpudeck.errors import GpudeckError
from gpudeck.models.worker import CardReading
from gpudeck_agent.gpus.source import SIMULATED, UNNAMED
from gpudeck_agent.supervisor.privileges import describe_own_account
from gpudeck_agent.threads import log_message


class _Holder(NamedTuple):
    """A process that holds a card's lock."""

    pid: int
    uid: int
    user: str

    def __str__(self) -> str:
        return f"process {self.pid} (user {self.user})"


class CardLocks:
    """The locks that this agent holds. The kernel drops them however the agent dies."""

    def __init__(self, broker_url: str, folder: Path, *, overrides_users: bool) -> None:
        self._broker_url = broker_url
        self._folder = folder
        self._overrides_users = overrides_users
        self._held: dict[str, int] = {}

    def hold(self, cards: Iterable[CardReading]) -> None:
        """Lock the cards that are not locked yet: cards can appear late, as after a driver fix."""
        for card in cards:
            if card.uuid not in self._held and not card.uuid.startswith((SIMULATED, UNNAMED)):
                self._held[card.uuid] = self._lock(card)

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _lock(self, card: CardReading) -> int:
        """Lock one card, and leave a note in the file that tells other agents who has the card."""
        path = self._folder / f"gpudeck-{card.uuid.replace('/', '-')}.lock"
        try:
            if self._overrides_users:
                _take_from_users(card, path)
            file = _open_for_everyone(path)
        except OSError as error:
            raise GpudeckError(
                f"Cannot lock GPU {card.index} at {path}: {error.strerror}; remove that file, or "
                "set GPUDECK_LOCK_DIR to a folder that every user of this host can write to."
            ) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note = os.pread(file, 4096, 0)
            os.close(file)
            raise _already_locked_error(card, note, _holders(path)) from None
        with suppress(OSError):  # On a full disk the lock still works; only the advice is lost.
            os.ftruncate(file, 0)
            os.write(
                file, json.dumps({"user": describe_own_account(), "url": self._broker_url}).encode()
            )
        return file


def lock_cards(
    cards: Iterable[CardReading],
    broker_url: str,
    folder: Path | None = None,
    *,
    overrides_users: bool = False,
) -> CardLocks:
    """Lock all of `cards`, or none. Raises GpudeckError."""
    locks = CardLocks(broker_url, folder or _shared_folder(), overrides_users=overrides_users)
    try:
        locks.hold(cards)
    except GpudeckError:
        locks.close()
        raise
    return locks


def _shared_folder() -> Path:
    """Return the folder for the lock files.

    It is chosen by its mode and not by this user's rights, so that root chooses the same one.
    """
    chosen = os.environ.get("GPUDECK_LOCK_DIR")
    if chosen:
        return Path(chosen)
    usual = Path("/run/lock")
    return usual if usual.is_dir() and usual.stat().st_mode & stat.S_IWOTH else Path("/tmp")


def _open_for_everyone(path: Path) -> int:
    """Open or create a lock file that every user can lock, refusing links and special files."""
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        file = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        os.fchmod(file, 0o666)
    except FileExistsError:
        # In a sticky folder Linux refuses O_CREAT on another user's file.
        file = os.open(path, flags)
    found = os.fstat(file)
    if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
        os.close(file)
        raise OSError(0, "it is not a regular file")
    return file


def _take_from_users(card: CardReading, path: Path) -> None:
    """Remove what a user has put in a lock file's place, or a file that only users have locked."""
    try:
        found = path.lstat()
    except FileNotFoundError:
        return
    if stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
        holders = _holders(path)
        if not holders or any(holder.uid == 0 for holder in holders):
            return
        log_message(
            f"GPU {card.index} was locked by {holders[0]}, and this agent takes it over. If that "
            "process is another gpudeck agent, stop it, or both will start jobs on the GPU."
        )
    if stat.S_ISDIR(found.st_mode):
        path.rename(f"{path}.{os.urandom(4).hex()}")
    else:
        path.unlink()


def _holders(path: Path) -> list[_Holder]:
    """Return the processes that hold a file's lock, as far as this user can see them in /proc."""
    holders = []
    real_path = os.path.realpath(path)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):  # closed meanwhile
                    info = Path(f"/proc/{pid}/fdinfo/{link.name}")
                    if os.readlink(link) == real_path and "FLOCK" in info.read_text():
                        process = psutil.Process(pid)
                        holders.append(_Holder(pid, process.uids().real, process.username()))
    return holders


def _already_locked_error(card: CardReading, note: bytes, holders: list[_Holder]) -> GpudeckError:
    try:
        holder = json.loads(note)
        user, url = ("".join(filter(str.isprintable, holder[key])) for key in ("user", "url"))
        whose = f"the gpudeck agent of {user}"
        join = f"join that broker with `gpudeck login {url}`"
    except (ValueError, LookupError, TypeError):
        whose = "another gpudeck agent"
        join = "join that agent's broker"
    # The note may be left from an earlier agent, while some other program has the lock.
    who = f" The lock is held by {holders[0]}." if holders else ""
    return GpudeckError(
        f"GPU {card.index} is already managed by {whose}; {join}, or give this agent other GPUs "
        f"with CUDA_VISIBLE_DEVICES.{who}"
    )
