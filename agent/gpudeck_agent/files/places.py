"""A job's private folder and its checkpoint folder. Both serve all of its attempts on this host."""

import json
import os
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from gpudeck.home import private_folder
from gpudeck.models.agent import Assignment
from gpudeck.models.base import Message
from gpudeck_agent.attempt import NOTHING_SAVED, Attempt, SavedFiles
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
    manifest: str | None = None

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


def is_job_key(text: str) -> bool:
    """Return whether this can be the name of a job's folders, and leads nowhere else."""
    return bool(text) and not ("/" in text or "\0" in text or text.startswith("."))


class JobPlaces:
    def __init__(self, root: Path, settings: AgentSettings) -> None:
        self._work = str(private_folder(root / "work"))
        self._checkpoints = str(private_folder(root / "checkpoints"))
        # Has an empty file for each folder that expired while its job still had the other one.
        self._expired = str(private_folder(root / "expired"))
        self._settings = settings

    def work(self, job_key: str) -> str:
        return f"{self._work}/{job_key}"

    def checkpoints(self, job_key: str) -> str:
        return f"{self._checkpoints}/{job_key}"

    def saved(self, job_key: str, outputs: Collection[str] = ()) -> SavedFiles:
        """Return what a job has on this host, apart from the files that hold its output."""
        if not is_job_key(job_key):
            return NOTHING_SAVED
        checkpoints = self.checkpoints(job_key)
        return SavedFiles(
            checkpoint_dir=checkpoints if _has_entries(checkpoints) else None,
            wrote_files=_has_written_files(self.work(job_key), outputs),
        )

    def saved_by(self, assignment: Assignment) -> SavedFiles:
        outputs = [path for path in (assignment.stdout, assignment.stderr) if path]
        return self.saved(assignment.job_key, outputs)

    def resume_warning(self, assignment: Assignment) -> str | None:
        """Return a sentence for a job that is to resume from files that are no longer here."""
        if not assignment.resumes:
            return None
        if self.saved_by(assignment) == NOTHING_SAVED:
            return (
                "The files of the earlier run have expired or were removed from this host, "
                "so the job starts without them."
            )
        for folder, name, setting in (
            (self.work(assignment.job_key), "private", "keep_outputs_s"),
            (self.checkpoints(assignment.job_key), "checkpoint", "keep_checkpoints_s"),
        ):
            if os.path.exists(self._expiry_mark(folder)):
                return (
                    f"The {name} folder of the earlier run has expired ({setting}), "
                    "so the job resumes without it."
                )
        return None

    def tidy(self, attempt: Attempt) -> SavedFiles:
        """Remove all but what the job wrote from the folders of an ended attempt."""
        assignment = attempt.assignment
        work, checkpoints = self.work(assignment.job_key), self.checkpoints(assignment.job_key)
        if assignment.manifest:
            remove_unchanged(work)
        if (assignment.manifest or not assignment.cwd) and not _keep_if_used(work):
            with suppress(OSError):
                os.unlink(work + _STAGED)
        _keep_if_used(checkpoints)
        if assignment.resumes and attempt.status.started_at is not None:
            for folder in (work, checkpoints):
                with suppress(OSError):
                    os.unlink(self._expiry_mark(folder))
        return self.saved_by(assignment)

    def has_expired(self, attempt: Attempt) -> bool:
        return attempt.age_s(attempt.status.ended_at or 0) > self._settings.keep_outputs_s

    def expire(self, in_use: Callable[[], Iterable[str]]) -> None:
        keep = self._settings
        for top, keep_s in (
            (self._work, keep.keep_outputs_s),
            (self._checkpoints, keep.keep_checkpoints_s),
            (self._expired, max(keep.keep_outputs_s, keep.keep_checkpoints_s)),
        ):
            with suppress(OSError):
                for name in os.listdir(top):
                    if _is_old(f"{top}/{name}", keep_s) and name not in in_use():
                        self._mark_as_expired(top, name)
                        _remove(f"{top}/{name}")

    def _mark_as_expired(self, top: str, job_key: str) -> None:
        """Record the loss of one of a job's two folders, which `resume_warning` could not see."""
        folders = (self.work(job_key), self.checkpoints(job_key))
        if top != self._expired and all(map(os.path.isdir, folders)):
            with suppress(OSError):
                Path(self._expiry_mark(f"{top}/{job_key}")).touch()

    def _expiry_mark(self, folder: str) -> str:
        return f"{self._expired}/{'-'.join(folder.split('/')[-2:])}"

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


def _has_entries(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


def _has_written_files(work: str, outputs: Collection[str]) -> bool:
    """Return whether a private folder has a file that the job may need in order to continue."""
    if not os.path.isdir(work):
        return False
    staged = Staged.read(work)
    ignored = {os.path.normpath(os.path.join(work, staged.workdir, path)) for path in outputs}
    folders = [work]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders += [] if entry.name == "__pycache__" else [entry.path]
                elif entry.path not in ignored and not staged.is_unchanged(
                    entry.path.removeprefix(f"{work}/"), entry.stat(follow_symlinks=False)
                ):
                    return True
    return False


def remove_unchanged(work: str) -> None:
    """Remove the staged files that the job left as they were, and the folders that this empties."""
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
