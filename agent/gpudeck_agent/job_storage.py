"""Where jobs' folders are kept: in one place for all jobs, or apart for each owner's account."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Assignment
from gpudeck_agent.attempts import NOTHING_SAVED, SavedFiles, TrackedAttempt
from gpudeck_agent.job_folders import JobFolders, StagingRecord
from gpudeck_agent.owners import AccountOwner, NoAccount, Owner, owner_of, runs_as_owner
from gpudeck_agent.settings import AgentSettings
from gpudeck_agent.supervisor.privileges import Account, AccountRefused, make_folder_for

_MAX_EXPIRY_INTERVAL_S = 600


class JobStorage:
    """Hands out the `JobFolders` of each owner, and cleans and expires them as that owner.

    With `--run-as-owner`, `root` holds a folder for each account that only the account can enter.
    A job's key therefore never leads to another person's files.
    """

    def __init__(self, root: Path, settings: AgentSettings) -> None:
        self._root = root
        self._settings = settings
        self._kept: frozenset[str] = frozenset()
        self._knows_what_to_keep = Event()
        self._shared = None if runs_as_owner() else JobFolders(root, settings)
        if self._shared:
            self._shared.create()
        else:
            StagingRecord.model_rebuild()  # now, since an owner's process can import nothing

    def of(self, owner: Owner) -> JobFolders:
        """Return the folders of an owner's jobs, which only that owner's methods may touch.

        Raises NoAccount.
        """
        if self._shared:
            return self._shared
        assert owner.account
        try:
            root = make_folder_for(owner.account, str(self._root))
        except AccountRefused as refusal:
            raise NoAccount(str(refusal)) from None
        except OSError as error:
            raise NoAccount(f"no folder can be made in {self._root} ({error.strerror})") from None
        return JobFolders(Path(root), self._settings)

    def saved_by(self, assignment: Assignment) -> SavedFiles:
        """Return what an assignment's job has on this host."""
        return self._inspect(assignment, lambda folders: folders.saved_by(assignment))

    def clean_up(self, attempt: TrackedAttempt) -> SavedFiles:
        """Remove all but what an ended attempt's job wrote, and return what that is."""

        def clean_up(folders: JobFolders) -> SavedFiles:
            folders.clean_up(attempt)
            return folders.saved_by(attempt.assignment)

        return self._inspect(attempt.assignment, clean_up)

    def remove_unused(self, attempt: TrackedAttempt) -> None:
        """Do as `clean_up` does, for a caller that already knows what the job wrote."""
        with suppress(GpudeckError, OSError):
            owner = owner_of(attempt.assignment.account)
            owner.call(partial(self.of(owner).clean_up, attempt))

    def has_expired(self, attempt: TrackedAttempt) -> bool:
        """Return whether an attempt ended longer ago than outputs are kept."""
        return attempt.age_s(attempt.status.ended_at or 0) > self._settings.keep_outputs_s

    def keep(self, job_keys: Iterable[str]) -> None:
        """Name the folders that must not expire, because other jobs need their files."""
        self._kept = frozenset(job_keys)
        self._knows_what_to_keep.set()

    def expire(self, in_use: Callable[[], Iterable[str]]) -> None:
        """Remove the expired folders, except for the job keys that are in use."""
        for owner, folders in self._all_folders():
            with suppress(GpudeckError, OSError):
                for path in owner.call(folders.find_expired):
                    if os.path.basename(path) not in self._kept.union(in_use()):
                        owner.call(partial(folders.remove_expired, path))

    def run_expiry(self, in_use: Callable[[], Iterable[str]]) -> None:
        """Call `expire` for ever, at an interval that suits the shortest time to keep."""
        shortest_s = min(self._settings.keep_outputs_s, self._settings.keep_checkpoints_s)
        self._knows_what_to_keep.wait()
        while True:
            self.expire(in_use)
            time.sleep(min(_MAX_EXPIRY_INTERVAL_S, max(1, shortest_s / 4)))

    def _inspect(
        self, assignment: Assignment, work: Callable[[JobFolders], SavedFiles]
    ) -> SavedFiles:
        try:
            owner = owner_of(assignment.account)
            return SavedFiles(*owner.call(partial(work, self.of(owner))))
        except (GpudeckError, OSError):
            return NOTHING_SAVED

    def _all_folders(self) -> Iterator[tuple[Owner, JobFolders]]:
        """Yield the folders of every owner, even of one whose account has been deleted."""
        if self._shared:
            yield owner_of(None), self._shared
            return
        with suppress(OSError):
            for path in list(self._root.iterdir()):
                found = path.lstat()
                if found.st_uid:
                    account = Account(path.name, found.st_uid, found.st_gid, [], "/", "/bin/sh")
                    yield AccountOwner(account), JobFolders(path, self._settings)
