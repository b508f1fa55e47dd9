"""Tells the config's targets when a job or an array ends, or a worker is lost."""

import logging
import queue
import shlex
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from gpudeck.ansi import one_line
from gpudeck.errors import needs_extra
from gpudeck.models.state import State
from gpudeck.units import format_duration, plural
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.model import Event, Job
from gpudeck_broker.service.settings import Config, Occasion, Target

log = logging.getLogger(__name__)

_MOST_WAITING = 1000
_MOST_LINES = 20
_ENDS = {f"job_{state}" for state in State if state.is_final}
_NO_APPRISE = needs_extra("[notify]", "notify")


@dataclass(frozen=True, slots=True)
class News:
    occasion: Occasion
    title: str
    text: str
    failed: bool
    job: Job | None = None

    def concerns(self, target: Target) -> bool:
        if self.occasion not in target.events or (target.only_failures and not self.failed):
            return False
        if self.job is None:
            return True
        project = (self.job.spec.request.project or "").casefold()
        of_project = not target.projects or project in map(str.casefold, target.projects)
        return of_project and (not target.owners or self.job.spec.owner in target.owners)


class Notifier:
    """Each target has a thread of its own, so that a slow one holds up nothing else."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._couriers: dict[tuple[str, str], _Courier] = {}

    def warnings(self) -> list[str]:
        targets = self._config.settings.notify
        if targets and find_spec("apprise") is None:
            return [_NO_APPRISE]
        couriers = (self._couriers.get((name, target.url)) for name, target in targets.items())
        return [courier.fault for courier in couriers if courier and courier.fault]

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        if not (targets := self._config.settings.notify):
            return
        for news in _news(cluster, changes):
            for name, target in targets.items():
                if news.concerns(target):
                    if (name, target.url) not in self._couriers:
                        self._couriers[name, target.url] = _Courier(name, target.url)
                    self._couriers[name, target.url].post(news)

    def reset(self) -> None:
        """What was committed is still worth telling."""


class _Courier:
    def __init__(self, name: str, url: str) -> None:
        self.fault: str | None = None
        self._name, self._url = name, url
        self._waiting: queue.Queue[News] = queue.Queue(_MOST_WAITING)
        threading.Thread(target=self._run, name=f"notify {name}", daemon=True).start()

    def post(self, news: News) -> None:
        try:
            self._waiting.put_nowait(news)
        except queue.Full:
            self.fault = f"[notify.{self._name}] is too slow, so some news was dropped."

    def _run(self) -> None:
        while True:
            batch = [self._waiting.get()]
            while not self._waiting.empty():
                batch.append(self._waiting.get())
            self.fault = self._send(batch)
            if self.fault:
                log.warning("%s", self.fault)

    def _send(self, batch: list[News]) -> str | None:
        """The sentence names the target, never its URL, which holds its secret."""
        try:
            import apprise
        except ImportError:
            return _NO_APPRISE
        sender = apprise.Apprise()
        if not sender.add(self._url):
            return f"The url of [notify.{self._name}] is not one that Apprise knows."
        failed = any(news.failed for news in batch)
        title, text = _digest(batch)
        sent = sender.notify(
            title=title,
            body=text,
            body_format=apprise.NotifyFormat.TEXT,
            notify_type=apprise.NotifyType.FAILURE if failed else apprise.NotifyType.SUCCESS,
        )
        return None if sent else f"The last message to [notify.{self._name}] was not delivered."


def _digest(batch: list[News]) -> tuple[str, str]:
    if len(batch) == 1:
        return batch[0].title, batch[0].text
    shown = sorted(batch, key=lambda news: not news.failed)[:_MOST_LINES]
    more = [f"and {len(batch) - len(shown):,} more"] if len(batch) > len(shown) else []
    lines = [f"{news.title}. {news.text}" for news in shown]
    return plural(len(batch), "update"), "\n".join(lines + more)


def _news(cluster: Cluster, changes: Changes) -> Iterator[News]:
    for event in changes.events:
        job = cluster.find(event.job_id or 0)
        if event.event == "worker_offline":
            host, jobs = event.payload["host"], plural(len(event.payload["job_ids"]), "job")
            yield News(
                "worker_lost", f"Worker {host} is lost", f"It went silent with {jobs}.", True
            )
        elif event.event == "array_ended" and job:
            yield _of_array(event, job)
        elif event.event in _ENDS and job and job.array_id is None:
            yield _of_job(job)


def _of_job(job: Job) -> News:
    ran_s = (job.finished_at or 0) - job.started_at if job.started_at else None
    ran = "" if ran_s is None else f" ran {format_duration(ran_s)} on {job.worker}"
    text = f"{_label(job)}{ran}. {one_line(job.detail or '')}".strip()
    failed = job.state not in (State.COMPLETED, State.CANCELLED) or job.cause_id is not None
    return News("job_ended", f"Job {job.id} {job.state}", text, failed, job)


def _of_array(event: Event, member: Job) -> News:
    states = event.payload["states"]
    tally = ", ".join(f"{count:,} {state}" for state, count in states.items())
    failed = bool(states.keys() - {State.COMPLETED, State.CANCELLED})
    title = f"Array A{member.array_id} ended"
    return News("array_ended", title, f"{_label(member)}: {tally}.", failed, member)


def _label(job: Job) -> str:
    request = job.spec.request
    return one_line(f"{(request.name or shlex.join(request.cmd))[:200]} ({job.spec.owner})")
