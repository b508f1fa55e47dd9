"""Sends notifications through Apprise, to the config's targets and to each person's own.

A target in the config may be a channel that the whole lab reads. So with `private_jobs` it hears
of a job without its command and without the sentence on how it ended.
"""

import logging
import queue
import shlex
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec

from gpudeck.ansi import one_line
from gpudeck.errors import needs_extra
from gpudeck.models import access
from gpudeck.models.state import State
from gpudeck.units import format_duration, format_size, plural
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.model import Booking, Event, Job, Token
from gpudeck_broker.service import notify_targets
from gpudeck_broker.service.privacy import HIDDEN
from gpudeck_broker.service.settings import Config, NotifyEvent, NotifyTable

log = logging.getLogger(__name__)

_MAX_QUEUED = 1000
_MAX_DIGEST_LINES = 20
_MAX_LABEL_CHARS = 200
_JOB_END_EVENTS = {f"job_{state}" for state in State if state.is_final}
_BOOKING_NEWS = {
    "booking_started": ("has begun", "The holder's jobs now have first claim on these GPUs."),
    "booking_unused": (
        "is unused",
        "The booking will be released in {notice} unless a job uses it.",
    ),
    "booking_released": (
        "was released",
        "No job used the booking, so its GPUs are available to everyone.",
    ),
    "booking_cancelled": ("was cancelled", "Cancelled by {by}."),
    "booking_moved": ("has a replacement GPU", "One of its GPUs could no longer be used."),
}
"""By event, the end of the title, and the text."""
_NO_APPRISE = needs_extra("[notify]", "notify")


@dataclass(frozen=True, slots=True)
class _Notification:
    """One message, with the facts that targets filter on."""

    event: NotifyEvent
    title: str
    text: str
    failed: bool
    job: Job | None = None
    booking: Booking | None = None

    @property
    def owner(self) -> str | None:
        """The person whose job or booking the message is about."""
        if self.job:
            return self.job.spec.owner
        return self.booking.owner if self.booking else None

    @property
    def project(self) -> str | None:
        if self.job:
            return self.job.spec.request.project
        return self.booking.project if self.booking else None

    def without_private_text(self) -> "_Notification":
        """Return the version of the notification for readers other than the job's owner."""
        if self.job is None:
            return self
        name = (self.job.spec.request.name or HIDDEN)[:_MAX_LABEL_CHARS]
        return replace(self, text=one_line(f"{name} ({self.job.spec.owner})"))

    def is_wanted_by(self, target: NotifyTable) -> bool:
        if self.event not in target.events:
            return False
        if target.only_failures and not self.failed:
            return False
        if self.owner is None:
            return True
        if target.owners and self.owner not in target.owners:
            return False
        project = (self.project or "").casefold()
        return not target.projects or project in map(str.casefold, target.projects)


class Notifier:
    """Turns committed events into notifications, and queues each for the targets that want it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._senders: dict[str, _TargetSender] = {}
        """By the target's label: its table in the config, or its person."""

    def warnings(self) -> list[str]:
        """Return why any of the configured targets is not being notified."""
        targets = self._config.settings.notify
        is_needed = targets or self._config.settings.limits.notify_targets
        if is_needed and find_spec("apprise") is None:
            return [_NO_APPRISE]
        faults = (self._fault(_table_label(name), target.url) for name, target in targets.items())
        return list(filter(None, faults))

    def describe(self, token: Token) -> access.NotifyTarget:
        """Return a person's own target without its secrets, and why any delivery fails."""
        allowed = self._config.settings.limits.notify_targets
        url = token.notify_url
        if url is None:
            return access.NotifyTarget(allowed=allowed)
        fault = notify_targets.why_not_allowed(url, allowed)
        if find_spec("apprise") is None:
            fault = _NO_APPRISE
        return access.NotifyTarget(
            url=notify_targets.without_secrets(url, allowed),
            only_failures=bool(token.notify_only_failures),
            allowed=allowed,
            fault=fault or self._fault(_person_label(token), url),
        )

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Queue the notifications that a commit's events call for."""
        settings = self._config.settings
        if not settings.notify and not settings.limits.notify_targets:
            return
        people: dict[str, Token] | None = None
        for notification in _notifications(cluster, changes):
            is_private = settings.broker.private_jobs
            shared = notification.without_private_text() if is_private else notification
            for name, target in settings.notify.items():
                if notification.is_wanted_by(target):
                    self._sender_for(_table_label(name), target.url).enqueue(shared)
            if notification.owner:
                if people is None:
                    people = {each.name: each for each in cluster.tokens.values()}
                self._notify_owner(people.get(notification.owner), notification)

    def reset(self) -> None:
        """Keep the queues: what was committed is still worth sending."""

    def _notify_owner(self, token: Token | None, notification: _Notification) -> None:
        """Queue a job's notification for its owner's target, if the config still allows that."""
        if token is None or token.notify_url is None:
            return
        allowed = self._config.settings.limits.notify_targets
        is_wanted = notification.failed or not token.notify_only_failures
        if is_wanted and not notify_targets.why_not_allowed(token.notify_url, allowed):
            self._sender_for(_person_label(token), token.notify_url).enqueue(notification)

    def _sender_for(self, label: str, url: str) -> "_TargetSender":
        if label not in self._senders:
            self._senders[label] = _TargetSender(label, url)
        sender = self._senders[label]
        if sender.url != url:
            sender.url = url
            sender.fault = None
        return sender

    def _fault(self, label: str, url: str) -> str | None:
        sender = self._senders.get(label)
        return sender.fault if sender and sender.url == url else None


def _table_label(name: str) -> str:
    return f"[notify.{name}]"


def _person_label(token: Token) -> str:
    return f"{token.name}'s target"


class _TargetSender:
    """Sends one target's notifications on a separate thread, so no target delays another.

    Notifications that queue up during a send go out together, as one digest.
    """

    def __init__(self, label: str, url: str) -> None:
        self.fault: str | None = None
        self.url = url
        self._label = label
        self._queue: queue.Queue[_Notification] = queue.Queue(_MAX_QUEUED)
        threading.Thread(target=self._run, name=f"notify {label}", daemon=True).start()

    def enqueue(self, notification: _Notification) -> None:
        try:
            self._queue.put_nowait(notification)
        except queue.Full:
            self.fault = f"{self._label} is too slow, so some notifications were dropped."

    def _run(self) -> None:
        while True:
            batch = [self._queue.get()]
            while not self._queue.empty():
                batch.append(self._queue.get())
            self.fault = self._send(batch)
            if self.fault:
                log.warning("%s", self.fault)

    def _send(self, batch: list[_Notification]) -> str | None:
        """Send a batch, and return any error. An error never has the URL, which holds a secret."""
        try:
            import apprise
        except ImportError:
            return _NO_APPRISE
        client = apprise.Apprise()
        if not client.add(self.url):
            return f"The url of {self._label} is not one that Apprise knows."
        failed = any(notification.failed for notification in batch)
        title, body = _title_and_body(batch)
        sent = client.notify(
            title=title,
            body=body,
            body_format=apprise.NotifyFormat.TEXT,
            notify_type=apprise.NotifyType.FAILURE if failed else apprise.NotifyType.SUCCESS,
        )
        return None if sent else f"The last message to {self._label} was not delivered."


def _title_and_body(batch: list[_Notification]) -> tuple[str, str]:
    """Word a batch as one message. A digest of several lists the failures first."""
    if len(batch) == 1:
        return batch[0].title, batch[0].text
    shown = sorted(batch, key=lambda notification: not notification.failed)[:_MAX_DIGEST_LINES]
    lines = [f"{notification.title}. {notification.text}" for notification in shown]
    if len(batch) > len(shown):
        lines.append(f"and {len(batch) - len(shown):,} more")
    return plural(len(batch), "update"), "\n".join(lines)


def _notifications(cluster: Cluster, changes: Changes) -> Iterator[_Notification]:
    """Yield a commit's notifications. An array gets one at its end, and its members none."""
    for event in changes.events:
        job = cluster.find(event.job_id or 0)
        if event.event == "worker_offline":
            yield _worker_lost(event)
        elif event.event == "gpu_faulty":
            yield _gpu_faulty(event)
        elif event.event in ("job_idle", "job_stuck") and job:
            yield _job_idle(event, job)
        elif event.event == "outside_use":
            yield _outside_use(event)
        elif event.event == "job_nan" and job:
            yield _job_nan(job)
        elif event.event == "array_ended" and job:
            yield _array_ended(event, job)
        elif event.event in _JOB_END_EVENTS and job and job.array_id is None:
            yield _job_ended(job)
        elif event.event in _BOOKING_NEWS and event.payload.get("by") != event.payload["owner"]:
            yield _booking_news(event, changes.bookings[event.payload["booking"]])


def _booking_news(event: Event, booking: Booking) -> _Notification:
    what, text = _BOOKING_NEWS[event.event]
    cards = " ".join(f"{host}:{','.join(map(str, indices))}" for host, _, indices in booking.places)
    notice = format_duration(event.payload.get("release_in_s"))
    text = text.format(by=event.payload.get("by"), notice=notice)
    text = one_line(f"{cards}, for {booking.holder}. {text}")
    is_bad_news = event.event not in ("booking_started", "booking_moved")
    return _Notification(
        "booking", f"Booking {booking.id} {what}", text, is_bad_news, None, booking
    )


def _worker_lost(event: Event) -> _Notification:
    title = f"Worker {event.payload['host']} is lost"
    text = f"The host stopped responding with {plural(len(event.payload['job_ids']), 'job')}."
    return _Notification("worker_lost", title, text, failed=True)


def _gpu_faulty(event: Event) -> _Notification:
    fault = event.payload
    title = f"GPU {fault['gpu']} of {fault['host']} is faulty"
    text = one_line(f"The GPU takes no jobs: {fault['reason']}. {fault['remedy']}")
    return _Notification("gpu_faulty", title, text, failed=True)


def _job_idle(event: Event, job: Job) -> _Notification:
    title = f"Job {job.id} {'is idle' if event.event == 'job_idle' else 'may be stuck'}"
    text = f"{_job_label(job)} on {event.payload['worker']}. {event.payload['warning']}"
    if "stop_after_s" in event.payload:
        limit = format_duration(event.payload["stop_after_s"])
        text += f" After {limit} idle, the job may be stopped to make room for a waiting job."
    return _Notification("job_idle", title, text, failed=True, job=job)


def _outside_use(event: Event) -> _Notification:
    use = event.payload
    title = one_line(f"{use['account']} uses {use['host']} outside the queue")
    cards = ",".join(map(str, use["gpu_indices"]))
    text = f"The processes hold {format_size(use['vram_gb'])} on GPU {cards}."
    return _Notification("outside_use", title, text, failed=True)


def _job_ended(job: Job) -> _Notification:
    summary = _job_label(job)
    if job.started_at:
        ran_s = (job.finished_at or 0) - job.started_at
        summary += f" ran {format_duration(ran_s)} on {job.worker}"
    text = f"{summary}. {one_line(job.detail or '')}".strip()
    # A cancel counts as a failure only if another job's bad end caused it.
    failed = job.state not in (State.COMPLETED, State.CANCELLED) or job.cause_id is not None
    return _Notification("job_ended", f"Job {job.id} {job.state}", text, failed, job)


def _job_nan(job: Job) -> _Notification:
    text = f"{_job_label(job)}: the loss stays NaN or infinite."
    return _Notification("job_nan", f"Job {job.id} has a NaN loss", text, True, job)


def _array_ended(event: Event, member: Job) -> _Notification:
    states = event.payload["states"]
    counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
    failed = bool(states.keys() - {State.COMPLETED, State.CANCELLED})
    title = f"Array A{member.array_id} ended"
    return _Notification("array_ended", title, f"{_job_label(member)}: {counts}.", failed, member)


def _job_label(job: Job) -> str:
    request = job.spec.request
    name = request.name or shlex.join(request.cmd)
    return one_line(f"{name[:_MAX_LABEL_CHARS]} ({job.spec.owner})")
