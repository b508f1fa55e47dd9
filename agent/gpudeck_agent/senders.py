"""Keeps the broker informed: by heartbeats, by reports of the attempts, and with the jobs' logs.

`HeartbeatSender`, `ReportPoller` and `LogUploader` run side by side, so that none can hold up
another. Repeating any request is harmless, so each of them handles a failure by trying again.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from queue import SimpleQueue
from threading import Event

from gpudeck.connection import JOINED_PHRASE
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.limits import LOG_CHUNK_BYTES
from gpudeck.models.agent import Heartbeat, Orders, Report, Welcome
from gpudeck_agent.attempts import TrackedAttempt
from gpudeck_agent.broker_client import REQUEST_TIMEOUT_S, BrokerClient
from gpudeck_agent.threads import WakeupPipe, log_message

LONG_POLL_S = 25
# Each failure in a row adds one step to the pause before the next try.
_RETRY_STEP_S = 0.05
_MAX_HEARTBEAT_RETRY_S = 1.0
_MAX_REPORT_RETRY_S = 2.0
_RETRY_AFTER_REFUSAL_S = 3.0
_LOG_RETRY_S = 0.5
_MIN_HEARTBEAT_INTERVAL_S = 0.05
_REQUEST_FIELDS = ("probes", "fetches", "signals", "tunnels")
_MAX_OPEN_REPORTS = 2
# A job that was just started wakes the agent within this time, so one report serves for both.
_PAUSE_AFTER_START_S = 0.02
_REGROUP_S = 0.01
_SENDING_S = 0.0005
# A broker that repeats an order which cannot be applied yet must not make the loop spin.
_PAUSE_AFTER_NO_CHANGE_S = 0.2
_LOG_UPLOAD_BYTES = LOG_CHUNK_BYTES // 4


class HeartbeatSender:
    """Sends the heartbeats, which register the worker and decide which broker is in use.

    Only a failed heartbeat causes a failover. The other senders retry at whichever broker the
    heartbeats have settled on.
    """

    def __init__(
        self,
        client: BrokerClient,
        build_heartbeat: Callable[[], Heartbeat],
        on_joined_change: Callable[[bool], None],
        *,
        survives_refusal: bool,
    ) -> None:
        """Unless `survives_refusal` is set, `run` raises if the first heartbeat is refused."""
        self._client = client
        self._build_heartbeat = build_heartbeat
        self._on_joined_change = on_joined_change
        self._survives_refusal = survives_refusal
        self._send_now = Event()
        self._failures = 0
        self._joined = False
        self._logged_causes: set[str] = set()
        self._awaited: deque[Event] = deque()
        self.on_welcome: list[Callable[[Welcome], None]] = []

    def run(self) -> None:
        """Send heartbeats for ever, at the interval that the broker asks for."""
        while True:
            self._send_now.clear()
            awaited = [self._awaited.popleft() for _ in range(len(self._awaited))]
            pause_s = self._send()
            for sent in awaited:
                sent.set()
            time.sleep(_MIN_HEARTBEAT_INTERVAL_S)
            self._send_now.wait(pause_s - _MIN_HEARTBEAT_INTERVAL_S)

    def send_soon(self) -> None:
        """Cut short the pause before the next heartbeat."""
        self._send_now.set()

    def send_and_wait(self) -> None:
        """Have a new heartbeat sent, and wait for that unless the broker takes too long."""
        sent = Event()
        self._awaited.append(sent)
        self.send_soon()
        sent.wait(REQUEST_TIMEOUT_S)

    def _send(self) -> float:
        """Send one heartbeat, and return the pause before the next."""
        heartbeat = self._build_heartbeat()
        try:
            welcome = self._client.send_heartbeat(heartbeat)
        except Refused as refusal:
            if not self._survives_refusal:
                raise
            self._handle_failure(refusal)
            return _RETRY_AFTER_REFUSAL_S
        except (Unreachable, ValueError) as error:
            self._handle_failure(error)
            return min(_MAX_HEARTBEAT_RETRY_S, _RETRY_STEP_S * self._failures)
        if not self._joined:
            log_message(f"{heartbeat.host} {JOINED_PHRASE} at {self._client.url}.")
            self._joined = True
            self._survives_refusal = True
            self._failures = 0
            self._logged_causes.clear()
            self._on_joined_change(True)
        for callback in self.on_welcome:
            callback(welcome)
        return welcome.heartbeat_s

    def _handle_failure(self, error: Exception) -> None:
        """Log each cause once per outage, and turn to the next broker."""
        cause = str(error) if isinstance(error, GpudeckError) else "The answer cannot be read."
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            log_message(f"{cause} Jobs keep running, and the agent keeps trying.")
        if self._joined:
            self._joined = False
            self._on_joined_change(False)
        self._failures += 1
        self._client.fail_over()


@dataclass(frozen=True, slots=True)
class _OpenReport:
    """A report that the broker has yet to answer."""

    report: Report
    sent_at: float

    @property
    def is_long_poll(self) -> bool:
        return self.report.wait_s > 0

    @property
    def deadline(self) -> float:
        return self.sent_at + self.report.wait_s + REQUEST_TIMEOUT_S


class ReportPoller:
    """Sends reports and hands the broker's orders to the reconcile loop, which never waits.

    The broker holds a report open until it has orders (a long poll). When something changes, a
    second report is sent at once, and the broker then releases the first. So at most two are open.
    Sender threads make the requests; everything else here runs on the loop.
    """

    def __init__(
        self,
        client: BrokerClient,
        wakeups: WakeupPipe,
        build_report: Callable[[int], Report],
        apply_orders: Callable[[Orders], bool],
        on_failure: Callable[[], None],
    ) -> None:
        """Set up the poller with the reconcile loop's callbacks.

        `build_report` takes a serial number, and `apply_orders` returns whether anything changed.
        """
        self._client = client
        self._wakeups = wakeups
        self._build_report = build_report
        self._apply_orders = apply_orders
        self._on_failure = on_failure
        self._outbox: SimpleQueue[Report] = SimpleQueue()
        self._open: dict[int, _OpenReport] = {}
        self._serial = 0
        self._applied_serial = 0
        self._failures = 0
        self._joined = False
        self._retry_at = 0.0
        self._next_poll_at = 0.0
        self._report_due_at = inf

    def start(self) -> None:
        """Start the sender threads, before any job can use up this user's limit on processes.

        An abandoned request keeps its thread until it times out, so there are enough threads for
        every broker to hang at once.
        """
        for _ in range(_MAX_OPEN_REPORTS * (len(self._client.urls) + 1)):
            self._wakeups.keep_running(self._run_sender)

    def set_joined(self, joined: bool) -> None:
        """Begin or suspend reporting, as the heartbeats find or lose a broker."""
        self._joined = joined
        self._retry_at = 0
        self._abandon_open_reports()

    def schedule_report(self, within_s: float = 0) -> None:
        """Have a change reported, after waiting at most `within_s` for further changes."""
        self._report_due_at = min(self._report_due_at, time.monotonic() + within_s)

    @property
    def waiting_from(self) -> float:
        """The monotonic time from which the agent only waits for an answer, or infinity.

        Work that the loop did any sooner would hold up the thread that sends the report.
        """
        latest = self._open.get(self._serial)
        return latest.sent_at + _SENDING_S if latest else inf

    def step(self) -> float:
        """Send a report if one is due, and return the monotonic time at which to call again."""
        now = time.monotonic()
        if any(sent.deadline <= now for sent in self._open.values()):
            self._handle_failure(Unreachable("The broker did not answer a report in time."))
        if self._next_send_at() <= now:
            self._serial += 1
            self._report_due_at = inf
            report = self._build_report(self._serial)
            self._open[report.serial] = _OpenReport(report, now)
            self._outbox.put(report)
        deadlines = [sent.deadline for sent in self._open.values()]
        return min([self._next_send_at(), *deadlines])

    def _next_send_at(self) -> float:
        if not self._joined or len(self._open) >= _MAX_OPEN_REPORTS:
            return inf
        latest = self._open.get(self._serial)
        if latest is None:
            return max(self._retry_at, min(self._report_due_at, self._next_poll_at))
        if latest.is_long_poll:
            return max(self._retry_at, self._report_due_at)
        # The latest is answered at once, and the changes until then share the next report.
        return inf

    def _run_sender(self) -> None:
        while True:
            report = self._outbox.get()
            if report.serial not in self._open:
                continue  # abandoned before it was sent
            answer: Orders | Exception
            try:
                answer = self._client.send_report(report)
            except (GpudeckError, ValueError) as error:
                answer = error
            self._wakeups.post(partial(self._handle_answer, report.serial, answer))

    def _handle_answer(self, serial: int, answer: Orders | Exception) -> None:
        sent = self._open.get(serial)
        # Orders that lay unread while the agent was frozen may have been taken back since.
        if sent is None or sent.deadline <= time.monotonic():
            return
        del self._open[serial]
        if isinstance(answer, Exception):
            self._handle_failure(answer)
            return
        if serial < self._applied_serial:
            # Later orders have replaced these, except for the requests, which come only once.
            answer = Orders(**{name: getattr(answer, name) for name in _REQUEST_FIELDS})
        if answer.held_s is not None:
            _shorten_start_deadlines(answer, time.monotonic() - sent.sent_at - answer.held_s)
        self._applied_serial = max(self._applied_serial, serial)
        self._failures = 0
        if answer.start and answer.forget and self._report_due_at < inf:
            # In a burst of short jobs, ends that came in meanwhile wait for those of the jobs that
            # start now. Otherwise the slots drift into groups that each cost the broker a commit.
            self._report_due_at = time.monotonic() + _REGROUP_S
        if self._apply_orders(answer) or not sent.is_long_poll:
            self._next_poll_at = time.monotonic() + (_PAUSE_AFTER_START_S if answer.start else 0)
        else:
            self._next_poll_at = sent.sent_at + _PAUSE_AFTER_NO_CHANGE_S

    def _handle_failure(self, error: Exception) -> None:
        self._failures += 1
        pause_s = min(_MAX_REPORT_RETRY_S, _RETRY_STEP_S * self._failures)
        self._retry_at = time.monotonic() + pause_s
        # A heartbeat follows, which registers the worker again (404) or logs the outage.
        is_left_to_heartbeat = isinstance(error, Unreachable) or getattr(error, "status", 0) == 404
        if not is_left_to_heartbeat and self._failures == 1:
            cause = error if isinstance(error, Refused) else "The broker's answer cannot be read."
            log_message(f"The broker did not accept a report. {cause}")
        self._abandon_open_reports()
        self._on_failure()

    def _abandon_open_reports(self) -> None:
        self._open.clear()
        self._next_poll_at = 0


class LogUploader:
    """Sends logs by byte offset, one chunk per attempt in turn, so no job's flood delays others."""

    def __init__(
        self, client: BrokerClient, on_caught_up: Callable[[TrackedAttempt], None]
    ) -> None:
        """`on_caught_up` is called for an attempt that has ended, once its log has been sent."""
        self._client = client
        self._on_caught_up = on_caught_up
        self._queue: deque[TrackedAttempt] = deque()
        self._has_work = Event()
        self.joined = Event()

    def enqueue(self, attempt: TrackedAttempt) -> None:
        """Queue an attempt that has unsent log. After a failure the loop must call this again."""
        if attempt.has_log_to_send and not attempt.is_queued:
            attempt.is_queued = True
            self._queue.append(attempt)
            self._has_work.set()

    def run(self) -> None:
        """Upload the queued attempts' logs for ever, pausing while there is no broker."""
        while self._has_work.wait() and self.joined.wait():
            self._has_work.clear()
            while self._queue and self.joined.is_set():
                attempt = self._queue.popleft()
                attempt.is_queued = False
                self._take_turn(attempt)
            if self._queue:
                self._has_work.set()

    def _take_turn(self, attempt: TrackedAttempt) -> None:
        if attempt.has_log_to_send:
            if time.monotonic() < attempt.upload_at or not self._send_chunk(attempt):
                return
            self.enqueue(attempt)
        if attempt.has_ended and not attempt.has_log_to_send:
            self._on_caught_up(attempt)

    def _send_chunk(self, attempt: TrackedAttempt) -> bool:
        """Send the next chunk of an attempt's log, and return whether that made progress.

        After a restart the first chunk is sent again, and the answer says where to continue.
        """
        offset = attempt.log_sent
        size = min(_LOG_UPLOAD_BYTES, attempt.log_size - offset)
        try:
            data = attempt.folder.read_log(offset, size)
            if not data:  # someone has removed or emptied the log
                attempt.log_size = offset
                return True
            answer = self._client.append_log(attempt.key, offset, data)
            attempt.log_sent = answer.size
            attempt.log_paused_until = time.monotonic() + answer.pause_s
        except (GpudeckError, OSError, ValueError):
            attempt.log_sent = offset
        if attempt.log_sent == offset:
            attempt.upload_at = time.monotonic() + _LOG_RETRY_S
        return attempt.log_sent != offset


def _shorten_start_deadlines(orders: Orders, delay_s: float) -> None:
    """Allow for the time that orders spent on their way, or waiting for a stalled agent."""

    def shortened(within_s: float | None) -> float | None:
        return None if within_s is None else max(within_s - max(delay_s, 0), 0)

    for assignment in orders.start:
        assignment.start_within_s = shortened(assignment.start_within_s)
    orders.start_deadlines = {key: shortened(each) for key, each in orders.start_deadlines.items()}
