"""The attempts that this agent holds, each with a folder that outlives the agent."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from gpudeck.home import private_folder
from gpudeck.models.agent import Assignment, Claim
from gpudeck.models.state import Ending
from gpudeck_agent.attempt import Attempt
from gpudeck_agent.executors.base import Gone
from gpudeck_agent.folder import HIDDEN, AttemptFolder
from gpudeck_agent.supervisor.removal import remove_traces, remove_tree
from gpudeck_agent.supervisor.system import boot_id
from gpudeck_agent.threads import aside

_KEY = re.compile(r"([0-9]{1,15})\.([0-9]{1,9})\.[0-9a-f]{1,32}")
_QUICK_TO_DELETE_BYTES = 2**20
_REBOOTED = Gone(Ending.HOST_REBOOTED, "Its host was restarted while it ran.")
_DAMAGED = Gone(Ending.ATTEMPT_LOST, "Its record on the worker was damaged, as by a power cut.")


class Spool:
    def __init__(self, root: Path, *, remote: bool) -> None:
        self._folder = private_folder(root / "attempts")
        self._remote = remote
        self.attempts: dict[str, Attempt] = {}
        # Those that the disk has no room for yet, with the time of the broker's last offer.
        self.refused: dict[str, float] = {}

    def recover(self) -> dict[Attempt, Gone]:
        """Takes in what an earlier run left. Returns those that must not be started or sought."""
        lost = {}
        for name in sorted(os.listdir(self._folder)):
            if name.startswith(HIDDEN):
                remove_tree(f"{self._folder}/{name}")
            elif _KEY.fullmatch(name) and (gone := self._recover(name)):
                lost[self.attempts[name]] = gone
        return lost

    def accept(self, assignment: Assignment) -> Attempt | None:
        """None if the disk refuses. It is then not reported, so the broker offers it again."""
        try:
            folder = AttemptFolder.create(self._folder, assignment, boot_id())
        except OSError:
            self.refused[assignment.key] = time.monotonic()
            with suppress(OSError):
                os.makedirs(self._folder, 0o700)
            return None
        return self._hold(assignment, folder)

    def stand_in(self, key: str) -> Attempt:
        """For one of which nothing but the key is known."""
        job_id, number, _ = key.split(".")
        assignment = Assignment(
            key=key,
            job_id=int(job_id),
            attempt=int(number),
            job_key=key,
            cmd=[],
            claim=Claim(),
            log_cap_bytes=0,
        )
        return self._hold(assignment, AttemptFolder(self._folder, key))

    def forget(self, attempt: Attempt) -> None:
        del self.attempts[attempt.key]
        attempt.ignored = True
        try:
            path = attempt.folder.retire()
        except OSError:
            attempt.folder.empty_log()
            return  # the broker has it forgotten again after the next restart
        if self._remote or attempt.log_size > _QUICK_TO_DELETE_BYTES:
            aside(remove_tree, path)
        else:
            _remove_flat(path)

    def running(self) -> list[Attempt]:
        return [attempt for attempt in self.all() if attempt.is_running]

    def job_keys(self) -> set[str]:
        return {attempt.assignment.job_key for attempt in self.all()}

    def all(self) -> list[Attempt]:
        """Safe from any thread."""
        return list(self.attempts.values())

    def _hold(self, assignment: Assignment, folder: AttemptFolder) -> Attempt:
        self.refused.pop(folder.key, None)
        self.attempts[folder.key] = Attempt(assignment, folder, in_slurm=self._remote)
        return self.attempts[folder.key]

    def _recover(self, key: str) -> Gone | None:
        folder = AttemptFolder(self._folder, key)
        status = folder.status()
        boot: str | None
        try:
            record = folder.record()
            attempt, boot = self._hold(record.assignment, folder), record.boot
        except (OSError, ValueError):
            attempt, boot = self.stand_in(key), status.boot
        attempt.status = status
        if folder.stop_asked():
            attempt.stop_wanted.set()
        if status.ended_at is not None:
            return None
        if boot is None:
            return _DAMAGED
        if boot != boot_id() and not self._remote:
            aside(remove_traces, status.tmp_dir, None)
            return _REBOOTED
        return None


def _remove_flat(path: str) -> None:
    try:
        for name in os.listdir(path):
            os.unlink(f"{path}/{name}")
        os.rmdir(path)
    except OSError:
        remove_tree(path)
