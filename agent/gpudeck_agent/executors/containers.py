"""Chooses the container runtime for each job that names an image, and gets that image."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event, Lock, Thread
from typing import NamedTuple

from gpudeck.models.agent import Assignment
from gpudeck.models.state import Ending
from gpudeck.models.worker import CardReading
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.executors.container_runtimes import (
    RUNTIMES,
    ContainerRuntime,
    RuntimeCommandError,
    has_real_cards,
    is_image_file,
    last_error_line,
)
from gpudeck_agent.owners import AGENT_ITSELF, NoAccount, Owner, owner_of
from gpudeck_agent.settings import ContainerSettings
from gpudeck_agent.supervisor.plan import Plan

_RECHECK_S = 300
_POLL_S = 0.1
_MAX_CACHED = 4096
_NO_PROGRAM = 3
# A path may be in the job's own folder, which the trial does not see.
_FIND_PROGRAM = f'case $0 in */*) ;; *) command -v -- "$0" || exit {_NO_PROGRAM} ;; esac'


class _CardFault(NamedTuple):
    """Why a runtime that works otherwise cannot give a container its cards."""

    error: str
    retry_at: float

    def describe(self, runtime: str) -> str:
        return f"{runtime} cannot give a container its GPUs: {self.error}."


class HostContainers:
    """The container runtimes of this host; see `Containers` for the methods."""

    def __init__(self, settings: ContainerSettings, owner: Owner = AGENT_ITSELF) -> None:
        self._owner = owner
        self._installed: list[ContainerRuntime] = []
        for name in settings.chosen():
            program = shutil.which(name)
            if program:
                self._installed.append(RUNTIMES[name](name, program, settings.args(name), owner))
        self._faults: dict[str, str] = {}
        self._checked = Event()
        self._checked_at = 0.0
        self._card_faults: dict[str, _CardFault] = {}
        # The runtime that passed the trial, by image, program and whether the job has cards.
        self._tried: dict[tuple[str, str, bool], ContainerRuntime] = {}
        self._image_locks: dict[str, Lock] = {}
        self._pids: dict[str, int] = {}
        self._check_in_background(self._installed)

    def runtimes(self) -> list[str]:
        """Return the working runtimes. An unchecked one counts, so no job is refused meanwhile."""
        if self._faults and time.monotonic() > self._checked_at + _RECHECK_S:
            self._check_in_background(
                [each for each in self._installed if each.name in self._faults]
            )
        return [each.name for each in self._installed if each.name not in self._faults]

    def notes(self) -> list[str]:
        """Return a note for each runtime that is broken, or cannot limit memory or use cards."""
        if not self._checked.is_set():
            return []
        notes = []
        for runtime in self._installed:
            fault = self._faults.get(runtime.name)
            if fault:
                notes.append(f"{runtime.name} is installed but does not work: {fault}.")
            elif not runtime.limits_memory:
                notes.append(f"{runtime.name} cannot enforce memory limits here.")
        return notes + [fault.describe(name) for name, fault in list(self._card_faults.items())]

    def prepare(
        self, assignment: Assignment, cancelled: Event, cards: Sequence[CardReading] = ()
    ) -> None:
        """Get the image by a trial run, which also tells the runtime's faults from the job's."""
        while not self._checked.wait(_POLL_S):
            if cancelled.is_set():
                return
        image = _resolve_image(assignment, self._owner)
        if is_image_file(image) and not os.path.isabs(image):
            return  # The image is among the job's own files.
        with self._lock_image(image, cancelled):
            key = _trial_key(assignment, image)
            if key in self._tried:
                return
            runtime = self._choose_by_trial(assignment, image, cancelled, cards)
            if runtime:
                if len(self._tried) >= _MAX_CACHED:
                    self._tried.clear()
                self._tried[key] = runtime

    def wrap(self, assignment: Assignment, plan: Plan, cards: Sequence[CardReading] = ()) -> Plan:
        """Return the plan for running the job under the runtime that passed the trial."""
        image = _resolve_image(assignment, self._owner)
        runtime = self._tried.get(_trial_key(assignment, image)) or self._runtimes_for(image)[0]
        return runtime.wrap(assignment, image, plan, cards)

    def pids(self, assignment: Assignment) -> list[int]:
        """Return the host's pid of the container's first process, if the runtime gives one."""
        if assignment.key not in self._pids:
            if len(self._pids) >= _MAX_CACHED:
                self._pids.clear()
            with suppress(StartFailed):
                # After a restart the agent no longer knows which runtime it chose.
                runtimes = self._runtimes_for(_resolve_image(assignment, self._owner))
                pid = next(filter(None, (runtime.pid(assignment) for runtime in runtimes)), None)
                if pid:
                    self._pids[assignment.key] = pid
        pid = self._pids.get(assignment.key)
        return [pid] if pid else []

    def is_current_for(self, owner: Owner) -> bool:
        """Return whether the checks still hold: the account is unchanged, and any fault is new."""
        is_due = self._faults and time.monotonic() > self._checked_at + _RECHECK_S
        return owner.account == self._owner.account and not is_due

    def _check_in_background(self, runtimes: list[ContainerRuntime]) -> None:
        self._checked_at = time.monotonic()
        Thread(target=self._check, args=(runtimes,), name="runtimes", daemon=True).start()

    def _check(self, runtimes: list[ContainerRuntime]) -> None:
        for runtime in runtimes:
            try:
                runtime.check()
                self._faults.pop(runtime.name, None)
            except (RuntimeCommandError, OSError) as error:
                self._faults[runtime.name] = str(error)
        self._checked.set()

    def _runtimes_for(self, image: str) -> list[ContainerRuntime]:
        """Return the working runtimes that can run an image, in order. Raises StartFailed."""
        only_apptainer = is_image_file(image) or "://" in image.removeprefix("docker://")
        working = [each for each in self._installed if each.name not in self._faults]
        fitting = [each for each in working if each.name == "apptainer" or not only_apptainer]
        if fitting:
            return fitting
        needed = "Apptainer" if only_apptainer else "Podman, Docker or Apptainer"
        whom = f" for {self._owner.account.login}" if self._owner.account else ""
        detail = f"The image {image!r} needs {needed}, and this host has none that works{whom}."
        raise StartFailed(detail, Ending.PROGRAM_MISSING)

    @contextmanager
    def _lock_image(self, image: str, cancelled: Event) -> Iterator[None]:
        """Lock an image, so that a sweep makes one download. A cancelled job skips the lock."""
        lock = self._image_locks.setdefault(image, Lock())
        held = False
        while not (held or cancelled.is_set()):
            held = lock.acquire(timeout=_POLL_S)
        try:
            yield
        finally:
            if held:
                lock.release()

    def _choose_by_trial(
        self, assignment: Assignment, image: str, cancelled: Event, cards: Sequence[CardReading]
    ) -> ContainerRuntime | None:
        """Return the first runtime that runs the image with the job's cards, or None if cancelled.

        One that works only without cards, as Podman does with no CDI file, gives way to the next.
        """
        *preferred, last = runtimes = self._runtimes_for(image)
        for runtime in runtimes:
            options = runtime.card_options(assignment.claim, cards)
            fault = self._card_faults.get(runtime.name)
            if options and runtime in preferred and fault and time.monotonic() < fault.retry_at:
                continue
            failure = self._run_trial(runtime, image, assignment.cmd[0], options, cancelled)
            if failure and options:
                card_failure = failure
                failure = self._run_trial(runtime, image, assignment.cmd[0], [], cancelled)
                if not failure and not cancelled.is_set():
                    retry_at = time.monotonic() + _RECHECK_S
                    self._card_faults[runtime.name] = _CardFault(card_failure, retry_at)
                    continue
            if cancelled.is_set():
                return None
            if failure:
                raise StartFailed(f"{runtime.name} cannot run /bin/sh in {image!r}: {failure}.")
            if options:
                self._card_faults.pop(runtime.name, None)
            return runtime
        # Another host may be set up better, and for this reason the broker tries one.
        raise StartFailed(self._card_faults[last.name].describe(last.name), Ending.PROGRAM_MISSING)

    def _run_trial(
        self,
        runtime: ContainerRuntime,
        image: str,
        program: str,
        options: list[str],
        cancelled: Event,
    ) -> str | None:
        """Look for the program in the image, and return any error from the runtime.

        Raises StartFailed if the image or the program is missing.
        """
        if is_image_file(image) and not self._owner.call(lambda: os.path.exists(image)):
            raise StartFailed(f"The image {image!r} is not on this host.", Ending.PROGRAM_MISSING)
        try:
            trial = runtime.trial_command(image, options, ["-c", _FIND_PROGRAM, program])
            code, output = _run_cancellable(self._owner, trial, cancelled)
        except OSError as error:
            raise StartFailed(f"Cannot run {runtime.name}: {error.strerror}.") from None
        if code == _NO_PROGRAM:
            detail = f"The program {program!r} was not found in the image {image!r}."
            raise StartFailed(detail, Ending.PROGRAM_MISSING)
        return output if code else None


class OwnersContainers:
    """The runtimes of a host that runs jobs as their owners; see `Containers` for the methods.

    Each account has runtimes, images and faults of its own. Root only checks which are installed
    and work at all.
    """

    def __init__(self, settings: ContainerSettings) -> None:
        self._settings = settings
        self._host = HostContainers(settings)
        self._by_account: dict[str | None, HostContainers] = {}

    def runtimes(self) -> list[str]:
        return self._host.runtimes()

    def notes(self) -> list[str]:
        return self._host.notes()

    def prepare(
        self, assignment: Assignment, cancelled: Event, cards: Sequence[CardReading] = ()
    ) -> None:
        known = self._by_account.get(assignment.account)
        if known and not known.is_current_for(owner_of(assignment.account)):
            self._by_account.pop(assignment.account, None)
        self._of(assignment).prepare(assignment, cancelled, cards)

    def wrap(self, assignment: Assignment, plan: Plan, cards: Sequence[CardReading] = ()) -> Plan:
        return self._of(assignment).wrap(assignment, plan, cards)

    def pids(self, assignment: Assignment) -> list[int]:
        try:
            return self._of(assignment).pids(assignment)
        except NoAccount:
            return []

    def _of(self, assignment: Assignment) -> HostContainers:
        account = assignment.account
        found = self._by_account.get(account) or HostContainers(self._settings, owner_of(account))
        return self._by_account.setdefault(account, found)


def _trial_key(assignment: Assignment, image: str) -> tuple[str, str, bool]:
    return image, assignment.cmd[0], has_real_cards(assignment.claim)


def _resolve_image(assignment: Assignment, owner: Owner) -> str:
    """Return the job's image. The path of an image file is taken from the job's folder."""
    image = assignment.image or ""
    if not is_image_file(image):
        return image
    return os.path.join(owner.expanduser(assignment.cwd or "."), owner.expanduser(image))


def _run_cancellable(owner: Owner, command: list[str], cancelled: Event) -> tuple[int | None, str]:
    """Return a command's exit code (None if cancelled) and its last error line."""
    if cancelled.is_set():
        return None, ""
    null = subprocess.DEVNULL
    with (
        tempfile.TemporaryFile() as errors,
        owner.popen(command, stdin=null, stdout=null, stderr=errors) as process,
    ):
        while process.poll() is None and not cancelled.wait(_POLL_S / 4):
            continue
        if process.returncode is None:
            _stop_trial(process)
            return None, ""
        errors.seek(0)
        return process.returncode, last_error_line(errors.read())


def _stop_trial(process: subprocess.Popen[bytes]) -> None:
    """End a trial run. One that has its image gets time to finish and remove its container."""
    for escalate in (process.terminate, process.kill):
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        escalate()
