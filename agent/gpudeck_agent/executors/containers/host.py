"""The container runtimes of this host."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Lock, Thread

from gpudeck.models.agent import Assignment
from gpudeck.models.state import Ending
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.executors.containers.runtimes import (
    RUNTIMES,
    Failed,
    Runtime,
    is_file,
    last_line,
)
from gpudeck_agent.executors.containers.settings import ContainerSettings
from gpudeck_agent.supervisor.plan import Plan

_RECHECK_S = 300
_GLANCE_S = 0.1
_MOST_REMEMBERED = 4096
_NO_PROGRAM = 3
# A path may be in the job's own folder, which the trial does not see.
_TRIAL = f'case $0 in */*) ;; *) command -v -- "$0" || exit {_NO_PROGRAM} ;; esac'


class HostContainers:
    def __init__(self, settings: ContainerSettings) -> None:
        found = ((name, shutil.which(name)) for name in settings.chosen())
        self._installed = [RUNTIMES[n](n, path, settings.args(n)) for n, path in found if path]
        self._faults: dict[str, str] = {}
        self._checked = Event()
        self._checked_at = 0.0
        self._tried: set[tuple[str, str]] = set()
        self._turns: dict[str, Lock] = {}
        self._pids: dict[str, int] = {}
        self._check_aside(self._installed)

    def runtimes(self) -> list[str]:
        """An installed one counts until its check fails, so no job is refused in that moment."""
        if self._faults and time.monotonic() > self._checked_at + _RECHECK_S:
            self._check_aside([each for each in self._installed if each.name in self._faults])
        return [each.name for each in self._installed if each.name not in self._faults]

    def notes(self) -> list[str]:
        if not self._checked.is_set():
            return []
        return [
            f"{each.name} is installed but does not work: {fault}."
            if (fault := self._faults.get(each.name))
            else f"{each.name} cannot enforce memory limits here."
            for each in self._installed
            if each.name in self._faults or not each.limits_memory
        ]

    def prepare(self, assignment: Assignment, cancelled: Event) -> None:
        """A trial run gets the image, and tells a fault of the runtime's from one of the job's."""
        while not self._checked.wait(_GLANCE_S):
            if cancelled.is_set():
                return
        image, program = _image(assignment), assignment.cmd[0]
        if is_file(image) and not os.path.isabs(image):
            return  # It is among the job's own files.
        with self._turn(image, cancelled):
            if (image, program) not in self._tried and self._try(image, program, cancelled):
                if len(self._tried) >= _MOST_REMEMBERED:
                    self._tried.clear()
                self._tried.add((image, program))

    def wrap(self, assignment: Assignment, plan: Plan) -> Plan:
        image = _image(assignment)
        return self._runtime_for(image).wrap(assignment, image, plan)

    def pids(self, assignment: Assignment) -> list[int]:
        if assignment.key not in self._pids:
            if len(self._pids) >= _MOST_REMEMBERED:
                self._pids.clear()
            with suppress(StartFailed):
                if pid := self._runtime_for(_image(assignment)).pid(assignment):
                    self._pids[assignment.key] = pid
        return [pid] if (pid := self._pids.get(assignment.key)) else []

    def _check_aside(self, runtimes: list[Runtime]) -> None:
        self._checked_at = time.monotonic()
        Thread(target=self._check, args=(runtimes,), name="runtimes", daemon=True).start()

    def _check(self, runtimes: list[Runtime]) -> None:
        for runtime in runtimes:
            try:
                runtime.check()
                self._faults.pop(runtime.name, None)
            except (Failed, OSError) as error:
                self._faults[runtime.name] = str(error)
        self._checked.set()

    def _runtime_for(self, image: str) -> Runtime:
        only_apptainer = is_file(image) or "://" in image.removeprefix("docker://")
        for runtime in self._installed:
            fits = runtime.name == "apptainer" or not only_apptainer
            if fits and runtime.name not in self._faults:
                return runtime
        needed = "Apptainer" if only_apptainer else "Podman, Docker or Apptainer"
        detail = f"The image {image!r} needs {needed}, and this host has none that works."
        raise StartFailed(detail, Ending.PROGRAM_MISSING)

    @contextmanager
    def _turn(self, image: str, cancelled: Event) -> Iterator[None]:
        """So that a sweep gets its image once. A cancelled job passes without a turn."""
        lock, held = self._turns.setdefault(image, Lock()), False
        while not (held or cancelled.is_set()):
            held = lock.acquire(timeout=_GLANCE_S)
        try:
            yield
        finally:
            if held:
                lock.release()

    def _try(self, image: str, program: str, cancelled: Event) -> bool:
        runtime = self._runtime_for(image)
        if is_file(image) and not os.path.exists(image):
            raise StartFailed(f"The image {image!r} is not on this host.", Ending.PROGRAM_MISSING)
        try:
            code, output = _run(runtime.trial(image, ["-c", _TRIAL, program]), cancelled)
        except OSError as error:
            raise StartFailed(f"Cannot run {runtime.name}: {error.strerror}.") from None
        if code == _NO_PROGRAM:
            detail = f"The program {program!r} was not found in the image {image!r}."
            raise StartFailed(detail, Ending.PROGRAM_MISSING)
        if code:
            raise StartFailed(f"{runtime.name} cannot run /bin/sh in {image!r}: {output}.")
        return code == 0


def _image(assignment: Assignment) -> str:
    """A file's path is taken from the job's folder."""
    image = assignment.image or ""
    if not is_file(image):
        return image
    return os.path.join(os.path.expanduser(assignment.cwd or "."), os.path.expanduser(image))


def _run(command: list[str], cancelled: Event) -> tuple[int | None, str]:
    """No exit code if it was cancelled."""
    if cancelled.is_set():
        return None, ""
    null = subprocess.DEVNULL
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=null, stdout=null, stderr=errors, cwd="/", start_new_session=True
        ) as process,
    ):
        while process.poll() is None and not cancelled.wait(_GLANCE_S / 4):
            continue
        if process.returncode is None:
            _end(process)
            return None, ""
        errors.seek(0)
        return process.returncode, last_line(errors.read())


def _end(process: subprocess.Popen[bytes]) -> None:
    """A trial that has its image is given time to finish, since it then removes its container."""
    for harder in (process.terminate, process.kill):
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        harder()
