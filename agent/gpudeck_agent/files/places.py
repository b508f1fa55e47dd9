"""A job's private folder and its checkpoint folder. Both serve all of its attempts on this host."""

import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from gpudeck.home import private_folder
from gpudeck.wire.agent import Assignment
from gpudeck.wire.base import Message
from gpudeck_agent.attempt import Attempt
from gpudeck_agent.settings import AgentSettings
from gpudeck_agent.supervisor.removal import remove_tree

_STAGED = ".staged.json"
_EXPIRED = ".expired"
_LONGEST_PAUSE_S = 600


class Staged(Message):
    """What was put in a private folder. A file whose time is still `stamp_s` is unchanged."""

    format: Literal[1] = 1
    stamp_s: int = 0
    paths: set[str] = set()
    workdir: str = ""

    @classmethod
    def read(cls, work: str) -> Self:
        try:
            return cls.model_validate(json.loads(Path(work + _STAGED).read_bytes()))
        except (OSError, ValueError):
            return cls()

    def write(self, work: str) -> None:
        draft = Path(f"{work}{_STAGED}.new")
        draft.write_text(self.model_dump_json(), encoding="utf-8")
        draft.replace(work + _STAGED)

    def is_unchanged(self, path: str, found: os.stat_result) -> bool:
        return found.st_mtime == self.stamp_s and path in self.paths


class JobPlaces:
    def __init__(self, root: Path, settings: AgentSettings) -> None:
        self._work = str(private_folder(root / "work"))
        self._checkpoints = str(private_folder(root / "checkpoints"))
        self._settings = settings

    def work(self, job_key: str) -> str:
        return f"{self._work}/{job_key}"

    def checkpoints(self, job_key: str) -> str:
        return f"{self._checkpoints}/{job_key}"

    def tidy(self, assignment: Assignment) -> bool:
        """Leaves only what the job wrote. Returns whether that includes a checkpoint."""
        work = self.work(assignment.job_key)
        if assignment.manifest:
            _remove_unchanged(work)
        if (assignment.manifest or not assignment.cwd) and not _keep_if_used(work):
            with suppress(OSError):
                os.unlink(work + _STAGED)
        return _keep_if_used(self.checkpoints(assignment.job_key))

    def has_expired(self, attempt: Attempt) -> bool:
        return attempt.age_s(attempt.status.ended_at or 0) > self._settings.keep_outputs_s

    def expire(self, in_use: Callable[[], Iterable[str]]) -> None:
        keep = self._settings
        for top, keep_s in (
            (self._work, keep.keep_outputs_s),
            (self._checkpoints, keep.keep_checkpoints_s),
        ):
            with suppress(OSError):
                for name in os.listdir(top):
                    if _is_old(f"{top}/{name}", keep_s) and name not in in_use():
                        _remove(f"{top}/{name}")

    def expire_for_ever(self, in_use: Callable[[], Iterable[str]]) -> None:
        shortest_s = min(self._settings.keep_outputs_s, self._settings.keep_checkpoints_s)
        while True:
            self.expire(in_use)
            time.sleep(min(_LONGEST_PAUSE_S, max(1, shortest_s / 4)))


def _keep_if_used(folder: str) -> bool:
    """The time for which it is kept runs from now."""
    with suppress(OSError):
        os.rmdir(folder)
        return False
    with suppress(OSError):
        os.utime(folder)
        return True
    return False


def _remove_unchanged(work: str) -> None:
    staged, real = Staged.read(work), os.path.realpath(work)
    parents = {os.path.dirname(path) for path in staged.paths}
    # The job may have put a link to somewhere else in a folder's place.
    ours = {p for p in parents if os.path.realpath(f"{work}/{p}") == f"{real}/{p}".rstrip("/")}
    for path in staged.paths:
        with suppress(OSError):
            if os.path.dirname(path) in ours and staged.is_unchanged(
                path, os.lstat(f"{work}/{path}")
            ):
                os.unlink(f"{work}/{path}")
    for folder in sorted({*ours, staged.workdir}, key=len, reverse=True):
        with suppress(OSError):
            while folder:
                os.rmdir(f"{work}/{folder}")
                folder = os.path.dirname(folder)


def _is_old(path: str, keep_s: float) -> bool:
    with suppress(OSError):
        return not path.endswith(_STAGED) and os.lstat(path).st_mtime < time.time() - keep_s
    return False


def _remove(folder: str) -> None:
    """Out of the way first, since a large one takes long and its job may come back."""
    with suppress(OSError):
        return os.unlink(folder)  # a draft that a crash left
    doomed = folder if folder.endswith(_EXPIRED) else folder + _EXPIRED
    with suppress(OSError):
        os.rename(folder, doomed)
        os.unlink(folder + _STAGED)
    return remove_tree(doomed)
