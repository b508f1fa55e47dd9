"""The agent's reconcile loop: report every attempt to the broker, and apply the broker's orders.

Start here to follow a job through the agent. The loop hands each new assignment to runner.py,
which has it prepared (planning.py) and started under a supervisor by an executor (executors/).
"""

import select
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from math import inf

from gpudeck.limits import REQUEST_BYTES
from gpudeck.models.agent import (
    Assignment,
    AttemptReport,
    Orders,
    ProbeResult,
    Report,
    SignalResult,
)
from gpudeck_agent.attempts import AttemptStore, Phase, TrackedAttempt
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.broker_requests import BrokerRequests
from gpudeck_agent.card_inspection import CardInspector
from gpudeck_agent.executors.base import Executor
from gpudeck_agent.job_storage import JobStorage
from gpudeck_agent.output_follower import OutputFollower
from gpudeck_agent.planning import Preparer
from gpudeck_agent.probes import ProbeResponder
from gpudeck_agent.runner import STOPPED_BEFORE_START, AttemptRunner
from gpudeck_agent.senders import LONG_POLL_S, LogUploader, ReportPoller
from gpudeck_agent.settings import AgentIdentity
from gpudeck_agent.threads import WakeupPipe, log_message

_TICK_S = 1.0
_SHORT_JOB_S = 0.02
_END_BATCH_S = 0.003
_TAIL_BYTES_PER_REPORT = REQUEST_BYTES // 16
_BYTES_PER_POINT = 40


class ReconcileLoop:
    """The one thread that changes the state of attempts.

    The loop may be killed at any moment and lose nothing: whatever matters is in the attempts'
    folders, every report lists all attempts, and the broker repeats an order until a report shows
    its effect. Slow work goes to other threads, which post their results to `wakeups`.
    """

    def __init__(
        self,
        identity: AgentIdentity,
        client: BrokerClient,
        store: AttemptStore,
        executor: Executor,
        preparer: Preparer,
        inspector: CardInspector | None,
        storage: JobStorage,
        follower: OutputFollower,
        wakeups: WakeupPipe,
    ) -> None:
        self._identity = identity
        self._store = store
        self._wakeups = wakeups
        self._storage = storage
        self._runner = AttemptRunner(
            store,
            executor,
            preparer,
            inspector,
            storage,
            follower,
            wakeups,
            self._on_attempt_changed,
        )
        self._poller = ReportPoller(
            client, wakeups, self._build_report, self._apply_orders, self._on_report_failed
        )
        self._uploader = LogUploader(client, self._post_attempt_changed)
        probes = ProbeResponder(executor, store, storage, preparer.planner.cards, preparer.network)
        self._requests = BrokerRequests(client, store, storage, probes, self._post_answer)
        self._answers: list[ProbeResult | SignalResult] = []
        self._has_new_end = False
        # Whether the last orders acknowledged an end, as they do in a burst of short jobs.
        self._in_burst = False
        self.on_tick: list[Callable[[], None]] = []
        self.on_failure: list[Callable[[], None]] = []

    def recover(self) -> None:
        """Take over the attempts that an earlier run of the agent left."""
        for attempt, gone in self._store.recover().items():
            self._runner.end(attempt, gone)
        self._tick()

    def run(self) -> None:
        """Run for ever, sleeping until a wakeup comes or a report or a tick is due."""
        self._poller.start()
        self._wakeups.keep_running(self._uploader.run)
        poll = select.poll()
        poll.register(self._wakeups.fd, select.POLLIN)
        tick_at = time.monotonic() + _TICK_S
        while True:
            self._runner.start_waiting()
            due_at = min(tick_at, self._poller.step())
            if self._has_leftovers and self._poller.waiting_from < inf:
                self._use_waiting_time()
            if poll.poll(max(0, due_at - time.monotonic()) * 1000):
                self._handle_wakeups()
            if time.monotonic() >= tick_at:
                self._tick()
                tick_at = time.monotonic() + _TICK_S

    def post_joined(self, joined: bool) -> None:
        """Tell the loop, from any thread, that a broker has been found or lost."""
        self._wakeups.post(partial(self._set_joined, joined))

    def _handle_wakeups(self) -> None:
        for key in self._wakeups.drain():
            attempt = self._store.attempts.get(key)
            if attempt:
                self._runner.on_wakeup(attempt)
                self._uploader.enqueue(attempt)

    def _tick(self) -> None:
        """Check every attempt, since a wakeup can be missed and a dead supervisor sends none."""
        for attempt in self._store.all():
            self._runner.check(attempt)
            self._uploader.enqueue(attempt)
            if attempt.ignored and attempt.has_ended and self._storage.has_expired(attempt):
                self._store.forget(attempt)
        self._remove_leftovers()
        self._store.remove_blanks()
        for callback in self.on_tick:
            callback()

    @property
    def _has_leftovers(self) -> bool:
        return bool(self._runner.awaiting_removal or self._store.forgotten)

    def _use_waiting_time(self) -> None:
        """Make and remove folders while the broker commits a report.

        That work can wait for the disk. So it is kept out of the time between a job's end and its
        report, and between an order and the job's start.
        """
        time.sleep(max(0, self._poller.waiting_from - time.monotonic()))
        if self._in_burst:
            self._store.make_blanks()
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        """Delete the folders that ended attempts no longer need."""
        self._runner.remove_unused_folders()
        self._store.delete_forgotten()

    def _set_joined(self, joined: bool) -> None:
        self._poller.set_joined(joined)
        if not joined:
            self._uploader.joined.clear()
            return
        self._uploader.joined.set()
        for attempt in self._store.all():
            attempt.ignored = False  # this may be another broker or database, which knows it
            attempt.upload_at = 0
            self._on_attempt_changed(attempt)

    def _post_attempt_changed(self, attempt: TrackedAttempt) -> None:
        self._wakeups.post(partial(self._on_attempt_changed, attempt))

    def _on_attempt_changed(self, attempt: TrackedAttempt) -> None:
        self._has_new_end |= attempt.end_is_ready
        self._poller.schedule_report(self._report_delay_s(attempt) if self._in_burst else 0)
        self._uploader.enqueue(attempt)

    def _report_delay_s(self, attempt: TrackedAttempt) -> float:
        """Return how long a change may wait for its report during a burst of short jobs.

        The delay lets one report carry both a start and its end, or several ends.
        """
        if not attempt.has_ended:
            return _SHORT_JOB_S
        phases = Counter(other.phase for other in self._store.all())
        if phases[Phase.WAITING_FOR_CPUS]:
            # No CPU stands idle while a job waits here to follow each running one, and this one.
            has_enough = phases[Phase.WAITING_FOR_CPUS] > phases[Phase.MONITORED] + 1
            return _SHORT_JOB_S if has_enough else 0
        for other in self._store.all():
            started_at = other.status.started_at
            if not other.has_ended and (
                started_at is None or other.age_s(started_at) < _SHORT_JOB_S
            ):
                return _END_BATCH_S
        return 0

    def _post_answer(self, answer: ProbeResult | SignalResult) -> None:
        self._wakeups.post(partial(self._queue_answer, answer))

    def _queue_answer(self, answer: ProbeResult | SignalResult) -> None:
        self._answers.append(answer)
        self._poller.schedule_report()

    def _on_report_failed(self) -> None:
        # A broker that has restarted no longer knows which logs it has paused.
        for attempt in self._store.all():
            attempt.log_paused_until = 0
        for callback in self.on_failure:
            callback()

    def _build_report(self, serial: int) -> Report:
        report = Report(
            **self._identity,
            serial=serial,
            attempts=self._attempt_reports(),
            probe_results=[each for each in self._answers if isinstance(each, ProbeResult)],
            signal_results=[each for each in self._answers if isinstance(each, SignalResult)],
            ignoring=[attempt.key for attempt in self._store.all() if attempt.ignored],
            wait_s=0 if self._has_new_end else LONG_POLL_S,
        )
        self._answers = []
        self._has_new_end = False
        return report

    def _attempt_reports(self) -> list[AttemptReport]:
        """Report every attempt. Ends that do not fit, as after an outage, go in the next report."""
        reports = []
        budget = _TAIL_BYTES_PER_REPORT
        for attempt in self._store.all():
            with_end = attempt.end_is_ready and budget > 0
            if with_end:
                metrics = attempt.findings.metrics
                budget -= attempt.unsent_log_bytes
                budget -= metrics.point_count * _BYTES_PER_POINT if metrics else 0
            reports.append(attempt.report(with_end=with_end))
        return reports

    def _apply_orders(self, orders: Orders) -> bool:
        """Apply the broker's orders, and return whether they changed anything.

        Any order may be a repeat. The method for each kind returns False in that case.
        """
        self._in_burst = bool(orders.forget)
        changes = [self._stop(order.key) for order in orders.stop]
        changes.append(self._start(orders.start))
        changes += [self._launch(key, port) for key, port in orders.launch.items()]
        for key, max_wall_s in orders.time_limits.items():
            if key in self._store.attempts:
                self._runner.change_time_limit(self._store.attempts[key], max_wall_s)
        for key, within_s in orders.start_deadlines.items():
            if key in self._store.attempts:
                self._store.attempts[key].set_start_deadline(within_s)
        changes += [self._resend_log(key, size) for key, size in orders.resend.items()]
        changes += [self._ignore(key) for key in orders.ignore]
        changes += [self._forget(key) for key in orders.forget]
        changes.append(self._requests.handle(orders))
        return any(changes)

    def _stop(self, key: str) -> bool:
        """Stop an attempt. An unknown attempt is recorded as stopped, to prevent a later start."""
        attempt = self._store.attempts.get(key)
        if not attempt:
            attempt = self._store.add_placeholder(key)
            attempt.stop_requested.set()
            self._runner.end(attempt, STOPPED_BEFORE_START)
            return True
        is_new = not attempt.stop_requested.is_set()
        self._runner.stop(attempt)
        return is_new

    def _start(self, assignments: list[Assignment]) -> bool:
        """Begin new attempts. All folders are made first, so that one write to disk covers all."""
        new = (each for each in assignments if each.key not in self._store.attempts)
        attempts = list(filter(None, map(self._store.accept, new)))
        for attempt in attempts:
            self._runner.begin(attempt)
        return bool(attempts)

    def _launch(self, key: str, master_port: int) -> bool:
        """Let a task of a multi-node job start, now that all its peers are ready."""
        attempt = self._store.attempts.get(key)
        if not (attempt and attempt.barrier and attempt.barrier.open(master_port)):
            return False
        self._on_attempt_changed(attempt)
        return True

    def _resend_log(self, key: str, size: int) -> bool:
        """Continue an attempt's log upload from the size that the broker really has."""
        attempt = self._store.attempts.get(key)
        if not attempt or (attempt.log_sent == size and not attempt.ignored):
            return False
        attempt.log_sent = size
        attempt.log_paused_until = 0
        attempt.ignored = False
        self._on_attempt_changed(attempt)
        return True

    def _ignore(self, key: str) -> bool:
        """Leave an attempt that the broker does not know running, and stop sending its log."""
        attempt = self._store.attempts.get(key)
        if not attempt or attempt.ignored:
            return False
        log_message(
            f"The broker does not know attempt {key}; its log is kept at {attempt.folder.log}."
        )
        attempt.ignored = True
        if attempt.barrier and attempt.phase is Phase.PREPARING:
            self._runner.stop(attempt)  # no order to launch it will ever come
        return True

    def _forget(self, key: str) -> bool:
        """Delete an attempt whose end and log the broker has stored."""
        attempt = self._store.attempts.get(key)
        if not (attempt and attempt.has_ended):
            return False
        self._store.forget(attempt)
        return True
