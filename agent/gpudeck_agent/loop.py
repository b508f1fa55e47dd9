"""The reconcile loop: report the attempts that are held, and obey the answer."""

import select
import time
from collections.abc import Callable
from functools import partial

from gpudeck.limits import REQUEST_BYTES
from gpudeck.models.agent import AttemptReport, Orders, ProbeResult, Report, SignalResult
from gpudeck_agent.attempt import Attempt
from gpudeck_agent.errands import Errands
from gpudeck_agent.executors.base import Executor
from gpudeck_agent.files.places import JobPlaces
from gpudeck_agent.identity import Identity
from gpudeck_agent.link.brokers import Link
from gpudeck_agent.link.poller import WAIT_S, Poller
from gpudeck_agent.link.uploader import Uploader
from gpudeck_agent.preparation import Preparer
from gpudeck_agent.runner import STOPPED_UNSTARTED, Runner
from gpudeck_agent.spool import Spool
from gpudeck_agent.threads import Doorbell, say

_TICK_S = 1.0
_SHORT_JOB_S = 0.02
_END_CAN_WAIT_S = 0.003
_TAIL_BYTES_A_REPORT = REQUEST_BYTES // 16


class Loop:
    """The one thread that changes attempts. It may be killed at any moment and lose nothing."""

    def __init__(
        self,
        identity: Identity,
        link: Link,
        spool: Spool,
        executor: Executor,
        preparer: Preparer,
        places: JobPlaces,
        doorbell: Doorbell,
    ) -> None:
        self._identity, self._spool, self._doorbell = identity, spool, doorbell
        self._places = places
        self._runner = Runner(spool, executor, preparer, places, doorbell, self._note)
        self._poller = Poller(link, self._report, self._obey, self._report_failed)
        self._uploader = Uploader(link, lambda each: doorbell.post(partial(self._note, each)))
        cards = preparer.planner.cards
        self._errands = Errands(link, executor, spool, places, cards, self._post_answer)
        self._answers: list[ProbeResult | SignalResult] = []
        self._has_new_end = self._is_in_a_run = False
        self.on_tick: list[Callable[[], None]] = []
        self.on_failure: list[Callable[[], None]] = []

    def recover(self) -> None:
        for attempt, gone in self._spool.recover().items():
            self._runner.end(attempt, gone)
        self._tick()

    def post_joined(self, joined: bool) -> None:
        self._doorbell.post(partial(self._set_joined, joined))

    def run(self) -> None:
        self._doorbell.keep_running(self._uploader.run)
        tick_at = time.monotonic() + _TICK_S
        while True:
            due_at = min(tick_at, self._poller.step())
            for fd in self._wait(due_at):
                if fd == self._doorbell.fd:
                    self._answer_the_door()
                else:
                    self._poller.receive(fd)
            if time.monotonic() >= tick_at:
                self._tick()
                tick_at = time.monotonic() + _TICK_S

    def _wait(self, until: float) -> list[int]:
        poll = select.poll()
        for fd in (*self._poller.awaited(), self._doorbell.fd):
            poll.register(fd, select.POLLIN)
        return [fd for fd, _ in poll.poll(max(0, until - time.monotonic()) * 1000)]

    def _answer_the_door(self) -> None:
        for key in self._doorbell.answer():
            if attempt := self._spool.attempts.get(key):
                self._runner.hear(attempt)
                self._uploader.nudge(attempt)

    def _tick(self) -> None:
        for attempt in self._spool.all():
            self._runner.look(attempt)
            self._uploader.nudge(attempt)
            if attempt.ignored and attempt.has_ended and self._places.has_expired(attempt):
                self._spool.forget(attempt)
        for chore in self.on_tick:
            chore()

    def _note(self, attempt: Attempt) -> None:
        self._has_new_end |= attempt.end_is_ready
        self._poller.tell(self._can_wait_s(attempt) if self._is_in_a_run else 0)
        self._uploader.nudge(attempt)

    def _can_wait_s(self, attempt: Attempt) -> float:
        """In a run of short jobs, one report tells of a start and its end, and of several ends."""
        if not attempt.has_ended:
            return _SHORT_JOB_S
        starts = (
            (each, each.status.started_at) for each in self._spool.all() if not each.has_ended
        )
        more_to_come = any(at is None or each.age_s(at) < _SHORT_JOB_S for each, at in starts)
        return _END_CAN_WAIT_S if more_to_come else 0

    def _post_answer(self, answer: ProbeResult | SignalResult) -> None:
        self._doorbell.post(partial(self._keep_answer, answer))

    def _keep_answer(self, answer: ProbeResult | SignalResult) -> None:
        self._answers.append(answer)
        self._poller.tell()

    def _set_joined(self, joined: bool) -> None:
        self._poller.set_joined(joined)
        if not joined:
            self._uploader.joined.clear()
            return
        self._uploader.joined.set()
        for attempt in self._spool.all():
            # This may be another broker or database, which knows it.
            attempt.ignored, attempt.upload_at = False, 0
            self._note(attempt)

    def _report_failed(self) -> None:
        for call in self.on_failure:
            call()

    def _report(self, serial: int) -> Report:
        report = Report(
            **self._identity,
            serial=serial,
            attempts=self._attempt_reports(),
            probe_results=[each for each in self._answers if isinstance(each, ProbeResult)],
            signal_results=[each for each in self._answers if isinstance(each, SignalResult)],
            ignoring=[attempt.key for attempt in self._spool.all() if attempt.ignored],
            wait_s=0 if self._has_new_end else WAIT_S,
        )
        self._answers, self._has_new_end = [], False
        return report

    def _attempt_reports(self) -> list[AttemptReport]:
        """After a long outage the ends that do not fit go with the next report."""
        reports, room = [], _TAIL_BYTES_A_REPORT
        for attempt in self._spool.all():
            with_end = attempt.end_is_ready and room > 0
            room -= attempt.log_owed if with_end else 0
            reports.append(attempt.report(with_end=with_end))
        return reports

    def _obey(self, orders: Orders) -> bool:
        self._is_in_a_run = bool(orders.forget)
        changes = [self._stop(order.key) for order in orders.stop]
        for assignment in orders.start:
            is_new = assignment.key not in self._spool.attempts
            if is_new and (attempt := self._spool.accept(assignment)):
                self._runner.begin(attempt)
                changes.append(True)
        for key, max_wall_s in orders.time_limits.items():
            if attempt := self._spool.attempts.get(key):
                self._runner.change_time_limit(attempt, max_wall_s)
        changes += [self._resend(key, size) for key, size in orders.resend.items()]
        changes += [self._ignore(key) for key in orders.ignore]
        changes += [self._forget(key) for key in orders.forget]
        return self._errands.take(orders) or any(changes)

    def _stop(self, key: str) -> bool:
        if not (attempt := self._spool.attempts.get(key)):
            attempt = self._spool.stand_in(key)
            attempt.stop_wanted.set()
            self._runner.end(attempt, STOPPED_UNSTARTED)
            return True
        is_new = not attempt.stop_wanted.is_set()
        self._runner.stop(attempt)
        return is_new

    def _resend(self, key: str, size: int) -> bool:
        attempt = self._spool.attempts.get(key)
        if not attempt or (attempt.log_sent == size and not attempt.ignored):
            return False
        attempt.log_sent, attempt.ignored = size, False
        self._note(attempt)
        return True

    def _ignore(self, key: str) -> bool:
        attempt = self._spool.attempts.get(key)
        if not attempt or attempt.ignored:
            return False
        say(f"The broker does not know attempt {key}; its log is kept at {attempt.folder.log}.")
        attempt.ignored = True
        return True

    def _forget(self, key: str) -> bool:
        attempt = self._spool.attempts.get(key)
        if not (attempt and attempt.has_ended):
            return False
        self._spool.forget(attempt)
        return True
