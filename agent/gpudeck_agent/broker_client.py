"""The agent's side of the protocol in `gpudeck.models.agent`. The agent only ever dials out.

`BrokerClient` makes the HTTP requests. Three users of it run side by side, so that none can hold
up another: `HeartbeatSender`, `ReportPoller` and `LogUploader`. Repeating any request is harmless,
so each of them handles a failure by trying again.
"""

import json
import os
import ssl
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from http import HTTPStatus
from math import inf
from queue import SimpleQueue
from threading import Event
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import httpcore

from gpudeck.client.proxies import explain_foreign_answer, proxy_for
from gpudeck.connection import VERSION_HEADER, Connection
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.limits import LOG_CHUNK_BYTES
from gpudeck.models.agent import Heartbeat, LogSize, Orders, Report, Welcome
from gpudeck.models.base import Message
from gpudeck.version import __version__
from gpudeck_agent.attempts import TrackedAttempt
from gpudeck_agent.threads import WakeupPipe, log_message

LONG_POLL_S = 25

_CONNECT_TIMEOUT_S = 3
_REQUEST_TIMEOUT_S = 15
_HEARTBEAT_TIMEOUT_WITH_STANDBY_S = 4
_DOWNLOAD_TIMEOUT_S = 30
# A fetch goes only as fast as the user's terminal takes it.
_FETCH_TIMEOUT_S = 300
# Longer than the broker waits for the other host, so that its explanation comes first.
_INPUT_TIMEOUT_S = 90
_MAX_IDLE_CONNECTIONS = 8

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
_SENDING_S = 0.001
# A broker that repeats an order which cannot be applied yet must not make the loop spin.
_PAUSE_AFTER_NO_CHANGE_S = 0.2
_LOG_UPLOAD_BYTES = LOG_CHUNK_BYTES // 4

_TRANSPORT_ERRORS = (
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.TimeoutException,
    OSError,
    UnicodeError,
)


class _Address(NamedTuple):
    """The parts of a broker's URL, as a request needs them."""

    scheme: str
    host: str
    port: int | None
    path_prefix: str
    host_header: str


class BrokerClient:
    """Makes the agent's requests to the broker in use, from any thread.

    Each request raises Unreachable if no broker answers or the broker fails (5xx), Refused for
    any other error status, and ValueError for an answer that cannot be parsed.

    The requests go through httpcore, the connection pool under httpx. An agent uses no proxies,
    cookies or redirects, for which httpx would add to every report's time and to its memory.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.urls = connection.urls
        self.url = connection.urls[0]
        self._headers = [("Accept-Encoding", "identity"), ("User-Agent", f"gpudeck/{__version__}")]
        if connection.token:
            self._headers.append(("Authorization", f"Bearer {connection.token}"))
        self._pool = httpcore.ConnectionPool(
            ssl_context=_tls_context(connection),
            max_connections=None,
            max_keepalive_connections=_MAX_IDLE_CONNECTIONS,
        )

    def fail_over(self) -> None:
        """Use the next of the configured brokers for all later requests."""
        self.url = self.urls[(self.urls.index(self.url) + 1) % len(self.urls)]

    def send_heartbeat(self, heartbeat: Heartbeat) -> Welcome:
        """Send a heartbeat, and give up early if there is a standby broker to turn to."""
        has_standby = len(self.urls) > 1
        timeout_s = _HEARTBEAT_TIMEOUT_WITH_STANDBY_S if has_standby else _REQUEST_TIMEOUT_S
        return Welcome.model_validate_json(self._post("/agent/v1/heartbeat", heartbeat, timeout_s))

    def send_report(self, report: Report) -> Orders:
        """Send a report and wait for orders, which the broker may hold back for `wait_s`."""
        timeout_s = report.wait_s + _REQUEST_TIMEOUT_S
        return Orders.model_validate_json(self._post("/agent/v1/next-job", report, timeout_s))

    def append_log(self, key: str, offset: int, data: bytes) -> LogSize:
        """Send part of an attempt's log, and return how many bytes of that log the broker has."""
        answer = self._put(f"/agent/v1/log/{key}?offset={offset}", data, _REQUEST_TIMEOUT_S)
        return LogSize.model_validate_json(answer)

    def answer_fetch(self, fetch_id: str, archive: Iterable[bytes]) -> None:
        """Stream a tar archive of a job's files to the user who asked for them."""
        try:
            self._put(f"/agent/v1/fetch/{quote(fetch_id, safe='')}", archive, _FETCH_TIMEOUT_S)
        except Refused as refusal:
            if refusal.status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise
            # A proxy has kept the upload from the broker, so the user is still waiting.
            self.refuse_fetch(fetch_id, f"The job's host cannot send the files. {refusal}")

    def refuse_fetch(self, fetch_id: str, error: str) -> None:
        """Tell the user who asked for a job's files why there are none."""
        path = f"/agent/v1/fetch/{quote(fetch_id, safe='')}?error={quote(error, errors='replace')}"
        self._put(path, b"", _FETCH_TIMEOUT_S)

    def download_blob(self, digest: str) -> Generator[bytes, None, None]:
        """Yield the content of a manifest or a staged file as it arrives."""
        with self._request("GET", f"/blobs/{digest}", _DOWNLOAD_TIMEOUT_S) as response:
            yield from response.iter_stream()

    @contextmanager
    def download_input(
        self, key: str, job_id: int, checkpoint: bool
    ) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Yield the size of a job's files on another host, and the chunks of their tar."""
        path = f"/agent/v1/input/{key}?job_id={job_id}&checkpoint={str(checkpoint).lower()}"
        with self._request("GET", path, _INPUT_TIMEOUT_S) as response:
            yield int(_header(response, "X-Size") or ""), response.iter_stream()

    def _post(self, path: str, message: Message, timeout_s: float) -> bytes:
        body = message.model_dump_json(exclude_none=True).encode()
        with self._request("POST", path, timeout_s, body, "application/json") as response:
            return response.read()

    def _put(self, path: str, body: bytes | Iterable[bytes], timeout_s: float) -> bytes:
        with self._request("PUT", path, timeout_s, body) as response:
            return response.read()

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        timeout_s: float,
        body: bytes | Iterable[bytes] | None = None,
        content_type: str = "application/octet-stream",
    ) -> Iterator[httpcore.Response]:
        """Yield a broker's successful response with its body unread, and translate failures."""
        url = self.url  # another thread may fail over meanwhile
        timeouts = {"connect": _CONNECT_TIMEOUT_S, "read": timeout_s, "write": timeout_s}
        try:
            scheme, host, port, prefix, host_header = _split_url(url)
            with self._pool.stream(
                method,
                httpcore.URL(scheme=scheme, host=host, port=port, target=prefix + path),
                headers=[("Host", host_header), ("Content-Type", content_type), *self._headers],
                content=body if body is None or isinstance(body, bytes) else iter(body),
                extensions={"timeout": timeouts},
            ) as response:
                if _header(response, VERSION_HEADER) is None:
                    raise explain_foreign_answer(url, response.status)
                if not HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES:
                    raise _status_error(response)
                yield response
        except _TRANSPORT_ERRORS as error:
            raise _transport_error(url, error) from None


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
        sent.wait(_REQUEST_TIMEOUT_S)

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
            log_message(f"{heartbeat.host} has joined the broker at {self._client.url}.")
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
        return self.sent_at + self.report.wait_s + _REQUEST_TIMEOUT_S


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
        """`build_report` takes a serial number; `apply_orders` returns whether anything changed."""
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
        """Queue an attempt that has unsent log. After a failure the loop must queue it again."""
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


def _tls_context(connection: Connection) -> ssl.SSLContext:
    """Return a context that trusts the configured certificate, or else the system's."""
    if not any(url.startswith("https") for url in connection.urls):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used, so no certificates are loaded
    ca_file = connection.ca_file
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca_file) if ca_file else None)
    except OSError as error:
        raise GpudeckError(f"Cannot use the certificate file {ca_file}: {error}.") from None


@cache
def _split_url(url: str) -> _Address:
    """Split a broker's URL, leaving out any user name. Raises UnicodeError for a bad host name."""
    parts = urlsplit(url)
    host = (parts.hostname or "").encode("idna").decode()
    bracketed = f"[{host}]" if ":" in host else host
    host_header = f"{bracketed}:{parts.port}" if parts.port else bracketed
    return _Address(parts.scheme, host, parts.port, quote(parts.path, safe="/%:@"), host_header)


def _header(response: httpcore.Response, name: str) -> bytes | None:
    wanted = name.lower().encode()
    return next((value for key, value in response.headers if key.lower() == wanted), None)


def _status_error(response: httpcore.Response) -> Refused | Unreachable:
    try:
        detail = str(json.loads(response.read())["detail"])
    except (ValueError, LookupError, TypeError):
        detail = f"The broker answered HTTP {response.status}; see its log."
    if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return Unreachable(detail)
    return Refused(detail, response.status)


def _transport_error(url: str, error: Exception) -> Unreachable:
    """Explain why a request got no complete answer."""
    text = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Unreachable(f"The certificate of {url} is not trusted; set GPUDECK_CA_FILE to it.")
    # httpcore has one error class for a reply that is not HTTP and for a reply that is cut off.
    was_cut_off = "disconnected" in text or "closed connection" in text
    if isinstance(error, httpcore.RemoteProtocolError) and not was_cut_off:
        return Unreachable(
            f"Another program, not a gpudeck broker, answers at {url}; check the address and port."
        )
    if isinstance(error, httpcore.TimeoutException):
        cause = "it did not answer in time"
    else:
        cause = _system_message(error) or "it hung up"
    proxy = proxy_for(url)
    hint = f" An agent connects directly, not through {proxy}." if proxy else ""
    return Unreachable(f"Cannot reach the broker at {url} ({cause.lower()}).{hint}")


def _system_message(error: BaseException | None) -> str | None:
    """Return the operating system's words for the error that httpcore has wrapped, if any."""
    while error and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error.strerror if isinstance(error, OSError) else None
