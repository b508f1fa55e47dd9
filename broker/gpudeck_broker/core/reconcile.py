"""An agent reports the attempts that it holds; the broker answers with those that it should."""

from collections.abc import Collection, Mapping

from gpudeck.models.agent import AttemptReport, End, Orders, Report, Stop
from gpudeck.models.state import Ending
from gpudeck_broker.core import lifecycle
from gpudeck_broker.core.assignment import build_assignment
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Worker


def unfamiliar(cluster: Cluster, worker: Worker, report: Report) -> list[str]:
    """Keys that only the database can tell about."""
    known = (worker.attempts, cluster.closed_keys, worker.unknown_attempts)
    keys = (held.key for held in report.attempts if not (held.end and held.key in report.ignoring))
    return [key for key in keys if not any(key in place for place in known)]


def has_news(worker: Worker, report: Report) -> bool:
    """Whether `apply` could change anything. Most reports of a quiet host need no commit."""
    held = {item.key: item for item in report.attempts}
    for key, attempt in worker.attempts.items():
        item = held.get(key)
        if item is None:
            if attempt.accepted:
                return True
        elif _tells_more(attempt, item):
            return True
    gone = (key not in held or held[key].end for key in worker.unknown_attempts)
    return worker.unaccounted or any(gone)


def recall(cluster: Cluster, worker: Worker, found: Mapping[str, Attempt]) -> None:
    """Brings back into memory what the database knows of `unfamiliar` keys."""
    for key, attempt in found.items():
        if (
            key in cluster.attempts
            or key in cluster.closed_keys
            or attempt.task.host != worker.host
        ):
            continue
        if attempt.reason == Ending.WORKER_GIVEN_UP:
            attempt.job = cluster.find(attempt.job.id) or attempt.job
            attempt.finished_at = None
            lifecycle.attach(cluster, attempt)
            cluster.touch_attempt(attempt)
        else:
            cluster.closed_keys[key] = None


def apply(cluster: Cluster, worker: Worker, report: Report) -> None:
    held = {item.key: item for item in report.attempts}
    for attempt in list(worker.attempts.values()):
        if item := held.get(attempt.key):
            _update(cluster, attempt, item)
        elif attempt.accepted:
            detail = f"The agent on {worker.host} no longer has its folder."
            lifecycle.end_attempt(cluster, attempt, End(reason=Ending.ATTEMPT_LOST, detail=detail))
    unknown_attempts = {
        key: item.claim
        for key, item in held.items()
        if not item.end and key not in worker.attempts and key not in cluster.closed_keys
    }
    if worker.unaccounted or unknown_attempts.keys() != worker.unknown_attempts.keys():
        if new := sorted(unknown_attempts.keys() - worker.unknown_attempts.keys()):
            cluster.emit("unknown_attempts", source="worker", host=worker.host, attempts=new)
        worker.unknown_attempts, worker.unaccounted = unknown_attempts, False
        cluster.touch_worker(worker)


def orders(cluster: Cluster, worker: Worker, report: Report, log_cap_bytes: int) -> Orders:
    held = {item.key: item for item in report.attempts}
    result = Orders(start=[], stop=[], forget=[], resend={}, ignore=[], time_limits={})
    for key, attempt in worker.attempts.items():
        item = held.get(key)
        if item:
            # Not stored, so each report has to bring it back after a restart of the broker.
            attempt.accepts = frozenset(item.accepts)
        if item and _has_stale_time_limit(attempt, item):
            result.time_limits[key] = attempt.job.spec.request.max_wall_s
        if attempt.stop and not (item and (item.stopping or item.end)):
            result.stop.append(Stop(key=key, reason=attempt.stop))
        elif not item and not attempt.accepted and attempt.given_up:
            result.stop.append(Stop(key=key, reason="superseded"))
        elif not item and not attempt.accepted:
            attempt.offered = True
            result.start.append(build_assignment(attempt, log_cap_bytes))
    _settle_others(
        cluster, [i for i in held.values() if i.key not in worker.attempts], report.ignoring, result
    )
    return result


def _has_stale_time_limit(attempt: Attempt, item: AttemptReport) -> bool:
    is_changeable = "time_limit" in item.accepts and not (item.end or item.stopping)
    return is_changeable and item.max_wall_s != attempt.job.spec.request.max_wall_s


def _settle_others(
    cluster: Cluster, items: list[AttemptReport], ignoring: Collection[str], result: Orders
) -> None:
    for item in items:
        if item.key in cluster.closed_keys and item.end:
            result.forget.append(item.key)
        elif item.key not in ignoring:
            result.ignore.append(item.key)


def _tells_more(attempt: Attempt, item: AttemptReport) -> bool:
    timed = not item.timings_ms.keys() <= attempt.timings_ms.keys()
    return bool(item.end) or not attempt.accepted or _just_started(attempt, item) or timed


def _just_started(attempt: Attempt, item: AttemptReport) -> bool:
    return attempt.started_at is None and item.started_ago_s is not None


def _update(cluster: Cluster, attempt: Attempt, item: AttemptReport) -> None:
    attempt.timings_ms = item.timings_ms | (attempt.job.spec.derived.late_timings_ms or {})
    attempt.accepts = frozenset(item.accepts)
    if not attempt.accepted:
        attempt.accepted = attempt.offered = True
        cluster.touch_attempt(attempt)
    if _just_started(attempt, item):
        lifecycle.mark_started(cluster, attempt, item.started_ago_s or 0, item.pid)
        cluster.scheduler.running(attempt)
    if item.end:
        lifecycle.end_attempt(cluster, attempt, item.end)
