"""Takes each attempt from its assignment to its end. Every public method is for the loop."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpudeck.models.state import Ending
from gpudeck_agent.attempt import Attempt, Phase
from gpudeck_agent.executors.adopted import Adopted
from gpudeck_agent.executors.base import (
    FILES_REMOVED,
    Alive,
    Executor,
    Gone,
    Sighting,
    Starter,
    StartFailed,
    Unstarted,
    supervisor_fault,
)
from gpudeck_agent.executors.leftovers import first_process, terminate_supervisor
from gpudeck_agent.files.places import JobPlaces
from gpudeck_agent.preparation import Preparer
from gpudeck_agent.spool import Spool
from gpudeck_agent.supervisor.control import TIME_LIMIT
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.system import boot_id
from gpudeck_agent.threads import Doorbell, aside, say

STOPPED_UNSTARTED = Gone(Ending.CANCELLED, "It was stopped before it started.")


class Runner:
    def __init__(
        self,
        spool: Spool,
        executor: Executor,
        preparer: Preparer,
        places: JobPlaces,
        doorbell: Doorbell,
        on_news: Callable[[Attempt], None],
    ) -> None:
        self._spool, self._executor, self._preparer = spool, executor, preparer
        self._places, self._doorbell, self._on_news = places, doorbell, on_news
        self._adopted = Adopted()

    def begin(self, attempt: Attempt) -> None:
        if self._executor.remote or self._preparer.takes_time(attempt.assignment):
            attempt.phase = Phase.PREPARING
            aside(self._prepare_aside, attempt)
            self._on_news(attempt)
        else:
            self._prepared(attempt, self._prepare(attempt))

    def stop(self, attempt: Attempt) -> None:
        attempt.stop_wanted.set()
        self.look(attempt)

    def change_time_limit(self, attempt: Attempt, max_wall_s: float | None) -> None:
        """Obey an order for a new time limit. The broker repeats it until a report shows it."""
        if TIME_LIMIT in attempt.accepts and attempt.assignment.max_wall_s != max_wall_s:
            with suppress(OSError):
                attempt.change_time_limit(max_wall_s)
                if attempt.max_wall_s == max_wall_s:  # it has no supervisor yet
                    self._on_news(attempt)

    def hear(self, attempt: Attempt) -> None:
        """Its supervisor rang, so it lives, and only the folder need be read."""
        if attempt.phase is Phase.WATCHED:
            with suppress(OSError):
                self._read(attempt)

    def look(self, attempt: Attempt) -> None:
        """A folder that cannot be read just now, as on NFS, is looked at again in a second."""
        with suppress(OSError):
            if attempt.phase is Phase.WATCHED and not self._read(attempt):
                self._seek(attempt)

    def end(self, attempt: Attempt, gone: Gone) -> None:
        """For one whose supervisor wrote no end. Once written, it can never start."""
        status = attempt.status
        if status.fault:
            say(f"The supervisor of attempt {attempt.key} failed.\n{status.fault.rstrip()}")
            gone = supervisor_fault(status.fault, has_started=status.started_at is not None)
        if status.boot is None:
            status = status._replace(boot=boot_id(), clock=time.time() - time.monotonic())
        # An end in an earlier boot came before this one began.
        now = time.time() - status.clock
        before = now - time.monotonic() if gone.reason is Ending.HOST_REBOOTED else now
        attempt.status = status._replace(
            ended_at=time.monotonic() if status.boot == boot_id() else before,
            exit_code=gone.exit_code,
            reason=gone.reason,
            detail=gone.detail,
            stopped=attempt.stop_wanted.is_set(),
            note=gone.note,
        )
        attempt.folder.write_end(attempt.status)
        with suppress(OSError):
            attempt.log_size = attempt.folder.log_size()
        self._finish(attempt)

    def _seek(self, attempt: Attempt) -> None:
        self._pass_stop_on(attempt)
        match self._find(attempt):
            case Alive(wait_reason, start_in_s):
                attempt.wait_reason, attempt.start_in_s = wait_reason, start_in_s
            case Unstarted() if attempt.stop_wanted.is_set():
                self.end(attempt, STOPPED_UNSTARTED)
            case Unstarted():
                self.begin(attempt)
            case Gone() as gone if not self._read(attempt):
                self.end(attempt, gone)

    def _find(self, attempt: Attempt) -> Sighting:
        """One whose files someone has removed must neither start again nor free its cards early."""
        sighting = self._starter(attempt).find(attempt.folder)
        has_run = attempt.status.boot or attempt.log_size
        if sighting is FILES_REMOVED or (isinstance(sighting, Unstarted) and has_run):
            return Alive() if first_process(attempt.status) else FILES_REMOVED
        return sighting

    def _starter(self, attempt: Attempt) -> Starter:
        return self._adopted if attempt.assignment.adopt_pid else self._executor

    def _prepare(self, attempt: Attempt) -> Plan | Gone:
        try:
            return self._preparer.prepare(attempt)
        except StartFailed as error:
            return Gone(error.reason, str(error))

    def _prepare_aside(self, attempt: Attempt) -> None:
        result: Plan | Gone = Gone(Ending.START_FAILED, "The agent failed; see its log.")
        try:
            result = self._prepare(attempt)
        finally:
            self._doorbell.post(partial(self._prepared, attempt, result))

    def _prepared(self, attempt: Attempt, result: Plan | Gone) -> None:
        attempt.phase, attempt.wait_reason = Phase.WATCHED, None
        if attempt.stop_wanted.is_set():
            self.look(attempt)
        elif isinstance(result, Gone):
            self.end(attempt, result)
        else:
            self._start(attempt, result)

    def _start(self, attempt: Attempt, plan: Plan) -> None:
        starter = self._starter(attempt)
        try:
            starter.start(attempt.folder, attempt.assignment, plan)
        except StartFailed as error:
            self.end(attempt, Gone(error.reason, str(error)))
        if starter is self._adopted:
            self.hear(attempt)

    def _pass_stop_on(self, attempt: Attempt) -> None:
        if attempt.stop_wanted.is_set() and not attempt.stop_passed_on:
            try:
                attempt.folder.ask_to_stop()
                attempt.stop_passed_on = True
            except OSError:  # as when this very job has filled the disk
                terminate_supervisor(attempt.status)
            self._starter(attempt).stop(attempt.folder)

    def _read(self, attempt: Attempt) -> bool:
        """Whether it has ended."""
        status = attempt.folder.status()
        known = attempt.status.started_at, attempt.accepts, attempt.max_wall_s
        attempt.log_size = attempt.folder.log_size()
        if status.boot is not None:
            attempt.status = status
        if status.ended_at is None:
            if (attempt.status.started_at, attempt.accepts, attempt.max_wall_s) != known:
                self._on_news(attempt)
            return False
        failed = (status.exit_code != 0 or status.reason) and not status.stopped
        if status.reason == Ending.SUPERVISOR_KILLED and attempt.stop_wanted.is_set():
            attempt.status = status._replace(stopped=True, reason=None, detail=None)
        elif failed and (cause := self._executor.explain(attempt.folder)):
            attempt.status = status._replace(reason=cause.reason, detail=cause.detail)
        self._finish(attempt)
        return True

    def _finish(self, attempt: Attempt) -> None:
        job_key = attempt.assignment.job_key
        others = (other for other in self._spool.all() if other is not attempt)
        if any(o.assignment.job_key == job_key and not o.has_ended for o in others):
            attempt.saved = self._places.saved_by(attempt.assignment)
            self._tidied(attempt)
        elif attempt.assignment.manifest:
            attempt.phase = Phase.TIDYING
            aside(self._tidy_aside, attempt)
        else:
            attempt.saved = self._places.tidy(attempt)
            self._tidied(attempt)

    def _tidy_aside(self, attempt: Attempt) -> None:
        try:
            attempt.saved = self._places.tidy(attempt)
        finally:
            self._doorbell.post(partial(self._tidied, attempt))

    def _tidied(self, attempt: Attempt) -> None:
        attempt.phase = Phase.ENDED
        self._on_news(attempt)
