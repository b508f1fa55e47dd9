"""Takes each attempt from its assignment to its end: prepare, start, monitor, clean up."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpudeck.models.agent import CPUS_STAYED_BUSY, MAX_CPU_WAIT_S, MISSED_START_DEADLINE
from gpudeck.models.state import Ending
from gpudeck_agent.attempts import AttemptStore, Phase, TrackedAttempt
from gpudeck_agent.card_inspection import CardInspector
from gpudeck_agent.executors.base import (
    FILES_REMOVED,
    Alive,
    BaseExecutor,
    ExecutionState,
    Executor,
    Gone,
    NotStarted,
    StartFailed,
    supervisor_fault,
)
from gpudeck_agent.executors.unsupervised import (
    AdoptedProcesses,
    live_main_process,
    terminate_supervisor,
)
from gpudeck_agent.job_storage import JobStorage
from gpudeck_agent.multi_node import StartBarrier, has_lost_peer
from gpudeck_agent.output_follower import OutputFollower
from gpudeck_agent.owners import runs_as_owner
from gpudeck_agent.planning import Preparer
from gpudeck_agent.supervisor.journal import TIME_LIMIT_ORDER
from gpudeck_agent.supervisor.plan import TOO_LATE_TO_START, Plan
from gpudeck_agent.supervisor.system import boot_id
from gpudeck_agent.threads import WakeupPipe, log_message, run_in_thread

# How long the end of a task that lost a peer waits, so that the peer's own end is reported first.
_PEER_END_WAIT_S = 10
_PEER_LOST = "The task lost its connection to another rank."

STOPPED_BEFORE_START = Gone(Ending.CANCELLED, "The job was stopped before it started.")
_TOO_LATE = Gone(MISSED_START_DEADLINE, TOO_LATE_TO_START)
_NO_CPUS = Gone(CPUS_STAYED_BUSY, "The job was not started, since other jobs kept its CPUs.")
_CPU_TOLERANCE = 1e-6


class AttemptRunner:
    """Moves attempts through their phases. Only the reconcile loop calls the public methods.

    The attempt's folder is the truth: a running job is known only by what its supervisor writes
    there. The executor is asked just whether a supervisor is alive. `on_change` is called whenever
    the broker should hear of an attempt.
    """

    def __init__(
        self,
        store: AttemptStore,
        executor: Executor,
        preparer: Preparer,
        inspector: CardInspector | None,
        storage: JobStorage,
        follower: OutputFollower,
        wakeups: WakeupPipe,
        on_change: Callable[[TrackedAttempt], None],
    ) -> None:
        self._store = store
        self._executor = executor
        self._preparer = preparer
        self._inspector = inspector
        self._storage = storage
        self._follower = follower
        self._wakeups = wakeups
        self._on_change = on_change
        self._adopted = AdoptedProcesses()
        # In order of arrival, each with the monotonic time at which it stops waiting.
        self._waiting_for_cpus: dict[TrackedAttempt, float] = {}
        # The ended attempts for `remove_unused_folders`.
        self.awaiting_removal: list[TrackedAttempt] = []

    def begin(self, attempt: TrackedAttempt) -> None:
        """Start an attempt, or leave one that was assigned ahead of time to `start_waiting`."""
        if attempt.assignment.host_cpus is None:
            self._prepare_and_start(attempt)
        else:
            attempt.phase = Phase.WAITING_FOR_CPUS
            self._waiting_for_cpus[attempt] = time.monotonic() + MAX_CPU_WAIT_S

    def start_waiting(self) -> None:
        """Start, in order, the attempts whose CPUs have come free. Hand back any that is overdue.

        The broker gives such an attempt's job its place in the queue again.
        """
        for attempt, gives_up_at in list(self._waiting_for_cpus.items()):
            has_cpus = self._has_cpus_for(attempt)
            if not has_cpus and time.monotonic() < gives_up_at:
                return
            del self._waiting_for_cpus[attempt]
            if has_cpus:
                self._prepare_and_start(attempt)
            else:
                self._hand_back(attempt)

    def stop(self, attempt: TrackedAttempt) -> None:
        """Ask for an attempt to be stopped, whichever phase it is in."""
        attempt.stop_requested.set()
        if attempt.barrier:
            attempt.barrier.open()
        if self._waiting_for_cpus.pop(attempt, None):
            attempt.phase = Phase.MONITORED
        self.check(attempt)

    def change_time_limit(self, attempt: TrackedAttempt, max_wall_s: float | None) -> None:
        """Apply an order for a new time limit, which the broker repeats until a report shows it."""
        if TIME_LIMIT_ORDER in attempt.accepts and attempt.assignment.max_wall_s != max_wall_s:
            with suppress(OSError):
                attempt.change_time_limit(max_wall_s)
                if attempt.max_wall_s == max_wall_s:  # the attempt has no supervisor yet
                    self._on_change(attempt)

    def on_wakeup(self, attempt: TrackedAttempt) -> None:
        """Read an attempt's folder. The wakeup shows that the supervisor is alive."""
        if attempt.phase is Phase.MONITORED:
            with suppress(OSError):
                self._read_folder(attempt)

    def check(self, attempt: TrackedAttempt) -> None:
        """Read an attempt's folder and, unless that shows an end, check on its supervisor.

        A folder that cannot be read just now, as on NFS, is checked again in a second.
        """
        is_late = attempt.phase is Phase.PREPARING and attempt.start_within_s == 0
        if is_late and not attempt.stop_requested.is_set():
            self.stop(attempt)  # so that the job's cards are not held for nothing
        with suppress(OSError):
            if attempt.phase is Phase.MONITORED and not self._read_folder(attempt):
                self._check_executor(attempt)

    def end(self, attempt: TrackedAttempt, gone: Gone) -> None:
        """End an attempt whose supervisor wrote no end. The attempt can then never start."""
        status = attempt.status
        if status.fault:
            log_message(f"The supervisor of attempt {attempt.key} failed.\n{status.fault.rstrip()}")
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
            stopped=attempt.stop_requested.is_set(),
            note=gone.note,
        )
        attempt.folder.write_end(attempt.status)
        with suppress(OSError):
            attempt.log_size = attempt.folder.log_size()
        self._clean_up(attempt)

    def remove_unused_folders(self) -> None:
        """Remove the folders that the jobs which ended since the last call have left empty."""
        while self.awaiting_removal:
            attempt = self.awaiting_removal.pop()
            if not self._shares_folders(attempt):
                self._storage.remove_unused(attempt)

    def _has_cpus_for(self, attempt: TrackedAttempt) -> bool:
        without_cpus = (Phase.WAITING_FOR_CPUS, Phase.ENDED)
        others = (other for other in self._store.all() if other.phase not in without_cpus)
        claimed = sum(each.assignment.claim.cpus for each in (attempt, *others))
        return claimed <= (attempt.assignment.host_cpus or 0) + _CPU_TOLERANCE

    def _hand_back(self, attempt: TrackedAttempt) -> None:
        """End an attempt that got no CPUs, so that its job can run elsewhere.

        A supervisor that got the attempt from an earlier run of the agent may have claimed it
        during the wait. The attempt is then monitored instead, or its job would run twice.
        """
        attempt.phase = Phase.MONITORED
        with suppress(OSError):
            if isinstance(self._find_state(attempt), NotStarted):
                self.end(attempt, _NO_CPUS)

    def _prepare_and_start(self, attempt: TrackedAttempt) -> None:
        """Prepare and start an attempt, in another thread if preparing may be slow."""
        if attempt.assignment.group:
            report = partial(self._on_change, attempt)
            attempt.barrier = StartBarrier(on_ready=partial(self._wakeups.post, report))
        if self._executor.remote or self._preparer.is_slow(attempt.assignment):
            attempt.phase = Phase.PREPARING
            run_in_thread(self._prepare_in_thread, attempt)
            self._on_change(attempt)
        else:
            self._on_prepared(attempt, self._prepare(attempt))

    def _check_executor(self, attempt: TrackedAttempt) -> None:
        """Pass on a requested stop, and start or end an attempt that has no supervisor."""
        self._forward_stop(attempt)
        match self._find_state(attempt):
            case Alive(wait_reason, start_in_s):
                attempt.wait_reason = wait_reason
                attempt.start_in_s = start_in_s
            case NotStarted() if attempt.stop_requested.is_set():
                is_late = attempt.start_within_s == 0
                self.end(attempt, _TOO_LATE if is_late else STOPPED_BEFORE_START)
            case NotStarted():
                self.begin(attempt)
            case Gone() as gone if not self._read_folder(attempt):
                self.end(attempt, gone)

    def _find_state(self, attempt: TrackedAttempt) -> ExecutionState:
        """Ask the executor about an attempt, allowing for files that someone has removed.

        Such an attempt must neither start again nor free its GPUs early.
        """
        state = self._executor_for(attempt).find(attempt.folder)
        has_run = attempt.status.boot or attempt.log_size
        if state is FILES_REMOVED or (isinstance(state, NotStarted) and has_run):
            return Alive() if live_main_process(attempt.status) else FILES_REMOVED
        return state

    def _executor_for(self, attempt: TrackedAttempt) -> BaseExecutor:
        return self._adopted if attempt.assignment.adopt_pid else self._executor

    def _prepare(self, attempt: TrackedAttempt) -> Plan | Gone:
        try:
            return self._preparer.prepare(attempt)
        except StartFailed as error:
            return Gone(error.reason, str(error))

    def _prepare_in_thread(self, attempt: TrackedAttempt) -> None:
        result: Plan | Gone = Gone(Ending.START_FAILED, "The agent failed; see its log.")
        try:
            result = self._prepare(attempt)
        finally:
            self._wakeups.post(partial(self._on_prepared, attempt, result))

    def _on_prepared(self, attempt: TrackedAttempt, result: Plan | Gone) -> None:
        attempt.phase = Phase.MONITORED
        attempt.wait_reason = None
        if attempt.stop_requested.is_set():
            self.check(attempt)
        elif isinstance(result, Gone):
            self.end(attempt, result)
        else:
            self._start(attempt, result)

    def _start(self, attempt: TrackedAttempt, plan: Plan) -> None:
        executor = self._executor_for(attempt)
        if attempt.start_by is not None:
            plan = plan.replace(start_by=attempt.start_by)
        try:
            executor.start(attempt.folder, attempt.assignment, plan)
        except StartFailed as error:
            self.end(attempt, Gone(error.reason, str(error)))
        if executor is self._adopted:
            self.on_wakeup(attempt)

    def _forward_stop(self, attempt: TrackedAttempt) -> None:
        """Pass a requested stop to the supervisor: by the stop file, or failing that by SIGTERM."""
        if attempt.stop_requested.is_set() and not attempt.stop_forwarded:
            try:
                attempt.folder.request_stop()
                attempt.stop_forwarded = True
            except OSError:  # as when this very job has filled the disk
                terminate_supervisor(attempt.status)
            self._executor_for(attempt).stop(attempt.folder)

    def _read_folder(self, attempt: TrackedAttempt) -> bool:
        """Update an attempt from its status file and log, and return whether the job has ended."""
        status = attempt.folder.status()
        known = _reported_facts(attempt)
        attempt.log_size = attempt.folder.log_size()
        if status.boot is not None:
            attempt.status = status
        if status.ended_at is None:
            if _reported_facts(attempt) != known:
                self._on_change(attempt)
            return False
        if status.reason == Ending.SUPERVISOR_KILLED and attempt.stop_requested.is_set():
            attempt.status = status._replace(stopped=True, reason=None, detail=None)
        elif status.has_failed and _failed_for_lost_peer(attempt):
            attempt.status = status._replace(reason=Ending.PEER_LOST, detail=_PEER_LOST)
            # Reported now, this end would have the peer stopped, which would hide the true cause.
            is_recent = attempt.age_s(status.ended_at) < _PEER_END_WAIT_S
            if is_recent and not attempt.stop_requested.is_set():
                return True
        elif status.has_failed:
            cause = self._executor.explain(attempt.folder)
            if cause:
                attempt.status = status._replace(reason=cause.reason, detail=cause.detail)
        if self._inspector and self._inspector.is_needed(attempt):
            attempt.phase = Phase.CLEANING_UP
            run_in_thread(self._inspect_in_thread, self._inspector, attempt)
        else:
            self._clean_up(attempt)
        return True

    def _inspect_in_thread(self, inspector: CardInspector, attempt: TrackedAttempt) -> None:
        cause = None
        try:
            cause = inspector.inspect(attempt)
        finally:
            self._wakeups.post(partial(self._on_inspected, attempt, cause))

    def _on_inspected(self, attempt: TrackedAttempt, cause: Gone | None) -> None:
        if cause:
            attempt.status = attempt.status._replace(reason=cause.reason, detail=cause.detail)
        self._clean_up(attempt)

    def _clean_up(self, attempt: TrackedAttempt) -> None:
        """Read an ended job's last output, find what it has saved, and remove its other files.

        Nothing is removed while another attempt of the job uses the same folders.
        """
        is_in_use = self._shares_folders(attempt)
        is_slow = runs_as_owner() or self._follower.is_slow_to_finish(attempt)
        # Removing staged files or an expiry marker must be done before the job's next attempt.
        cannot_wait = attempt.assignment.has_staged_files or attempt.assignment.resumes
        if is_slow or (cannot_wait and not is_in_use):
            attempt.phase = Phase.CLEANING_UP
            run_in_thread(self._clean_up_in_thread, attempt, is_in_use)
            return
        self._follower.finish(attempt)
        attempt.saved = self._storage.saved_by(attempt.assignment)
        if not is_in_use:
            self.awaiting_removal.append(attempt)
        self._mark_ended(attempt)

    def _clean_up_in_thread(self, attempt: TrackedAttempt, is_in_use: bool) -> None:
        try:
            self._follower.finish(attempt)
            if is_in_use:
                attempt.saved = self._storage.saved_by(attempt.assignment)
            else:
                attempt.saved = self._storage.clean_up(attempt)
        finally:
            self._wakeups.post(partial(self._mark_ended, attempt))

    def _shares_folders(self, attempt: TrackedAttempt) -> bool:
        """Return whether another attempt of the same job is using the job's folders."""
        job_key = attempt.assignment.job_key
        return any(
            other is not attempt and other.assignment.job_key == job_key and not other.has_ended
            for other in self._store.all()
        )

    def _mark_ended(self, attempt: TrackedAttempt) -> None:
        attempt.phase = Phase.ENDED
        self._on_change(attempt)


def _reported_facts(attempt: TrackedAttempt) -> tuple[object, ...]:
    """Return the facts whose change the broker must hear of at once."""
    return attempt.status.started_at, attempt.status.idle, attempt.accepts, attempt.max_wall_s


def _failed_for_lost_peer(attempt: TrackedAttempt) -> bool:
    is_unexplained = attempt.status.reason in (None, Ending.SIGNAL)
    return bool(attempt.assignment.group) and is_unexplained and has_lost_peer(attempt.folder)
