"""Reconciles the attempts that an agent has with the attempts that the broker has assigned.

Each report lists every attempt that the agent has, running or ended, and the orders that answer it
are worked out afresh from the difference. Nothing is sent only once, so any report or order can be
lost or repeated, and either side can restart, without harm.

    the broker has       the report has      result
    open, not accepted   nothing             start order, or stop if it is no longer wanted
    open, accepted       nothing             the attempt is lost
    open, job is held    nothing             it may have run since a restored backup: requeued
    open, a rank         ready               launch order, once every rank of its run is ready
    open                 not started         new start deadline, if bookings have changed
    open                 running             start time recorded; stop or new time limit if due
    open                 ended               the attempt is closed
    closed               ended               forget order: the agent may delete its folder
    no record            running or ended    ignore order: left alone, with its resources taken

The invariants are:

- An attempt starts at most once. Once the agent has listed it, it is never ordered to start again.
- An attempt is marked `offered` before a start order goes out. Only one that was never offered can
  be revoked without hearing from its agent.
- An agent forgets an attempt only after its end is committed. So the service must commit what
  `apply_report` changed before it calls `build_orders`.
- A process that the broker does not know is never stopped: the database may have been replaced.

The service calls the public functions in the order in which they stand here.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpudeck.models.agent import AttemptReport, End, Orders, Report, Stop
from gpudeck.models.state import Ending
from gpudeck_broker.core import lifecycle, multi_node, prefetch, start_deadlines
from gpudeck_broker.core.assignment import build_assignment
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, StopReason, Worker
from gpudeck_broker.core.workers import is_key_in_memory

# As a run's `master_port`: it was launched, but with a port that the broker no longer knows.
_LOST_PORT = 0


class _ReportedState(NamedTuple):
    """The fields of an `AttemptReport` on which the attempt's orders depend."""

    has_ended: bool
    stopping: bool
    accepts: tuple[str, ...]
    max_wall_s: float | None
    ready_port: int | None
    start_within_s: float | None


class ReportSummary(NamedTuple):
    """What is kept of a report while its agent waits for orders, in a tenth of the objects."""

    attempts: dict[str, _ReportedState]
    ignoring: list[str]


def keys_to_look_up(cluster: Cluster, worker: Worker, report: Report) -> list[str]:
    """Return the keys in a report that are not in memory, and must be looked up in the database."""
    keys = []
    for reported in report.attempts:
        already_dismissed = reported.end and reported.key in report.ignoring
        if not already_dismissed and not is_key_in_memory(cluster, worker, reported.key):
            keys.append(reported.key)
    return keys


def restore_attempts(cluster: Cluster, worker: Worker, found: Mapping[str, Attempt]) -> None:
    """Bring the attempts that were looked up in the database back into memory.

    Most ended long ago, and their agent may forget them. One that was closed only because its
    worker was deleted is opened again, since it may still hold its cards.
    """
    for key, attempt in found.items():
        in_memory = key in cluster.attempts or key in cluster.closed_attempt_keys
        if in_memory or attempt.task.host != worker.host:
            continue
        if attempt.reason == Ending.WORKER_GIVEN_UP:
            attempt.job = cluster.find(attempt.job.id) or attempt.job
            attempt.finished_at = None
            lifecycle.open_attempt(cluster, attempt)
            cluster.mark_attempt_changed(attempt)
        else:
            cluster.closed_attempt_keys[key] = None


def report_needs_commit(worker: Worker, report: Report) -> bool:
    """Whether applying a report could change anything. Most reports of a quiet host cannot."""
    reports = _by_key(report)
    for key, attempt in worker.attempts.items():
        reported = reports.get(key)
        if _is_held(attempt):
            return True
        if reported is None:
            if attempt.accepted:
                return True
        elif _has_progressed(attempt, reported):
            return True
    unknown_has_ended = any(
        key not in reports or reports[key].end for key in worker.unknown_attempts
    )
    return worker.has_unreported_attempts or unknown_has_ended


def apply_report(cluster: Cluster, worker: Worker, report: Report) -> None:
    """Update a worker's attempts from its agent's report: accepted, started, ended or lost."""
    reports = _by_key(report)
    for attempt in list(worker.attempts.values()):
        if attempt.key in reports:
            _update_attempt(cluster, attempt, reports[attempt.key])
        elif _is_held(attempt) and attempt.started_at is None:
            lifecycle.revoke_attempt(cluster, attempt, "it may have run since the backup was made")
        elif attempt.accepted:
            detail = f"The agent on {worker.host} no longer has this attempt's folder."
            lifecycle.end_attempt(cluster, attempt, End(reason=Ending.ATTEMPT_LOST, detail=detail))
    _update_unknown_attempts(cluster, worker, reports)


def summarize(report: Report) -> ReportSummary:
    """Return the part of a report that `build_orders` needs."""
    attempts = {
        each.key: _ReportedState(
            each.end is not None,
            each.stopping,
            tuple(each.accepts),
            each.max_wall_s,
            each.ready_port,
            each.start_within_s,
        )
        for each in report.attempts
    }
    return ReportSummary(attempts, report.ignoring)


def build_orders(
    cluster: Cluster, worker: Worker, report: ReportSummary, log_cap_bytes: int
) -> Orders:
    """Return what the agent must do to match the broker. Nothing that is stored changes."""
    result = Orders()
    for key, attempt in worker.attempts.items():
        if key in report.attempts:
            _order_reported_attempt(cluster, result, attempt, report.attempts[key])
        else:
            _order_unreported_attempt(cluster, result, attempt, log_cap_bytes)
    if result.start:
        prefetch.make_wait_for_cpus(worker, result.start)
    for key, reported in report.attempts.items():
        if key in worker.attempts:
            continue
        if key in cluster.closed_attempt_keys and reported.has_ended:
            result.forget.append(key)
        elif key not in report.ignoring:
            result.ignore.append(key)
    return result


def _by_key(report: Report) -> dict[str, AttemptReport]:
    return {reported.key: reported for reported in report.attempts}


def _is_held(attempt: Attempt) -> bool:
    """Whether `restore --hold` held an attempt's job, and not all its agents have reported yet."""
    return attempt.job.held and attempt.is_live


def _has_progressed(attempt: Attempt, reported: AttemptReport) -> bool:
    if reported.end or not attempt.accepted or _has_just_started(attempt, reported):
        return True
    if attempt.peers and (attempt.ready_port, attempt.is_idle) != (
        reported.ready_port,
        reported.idle,
    ):
        return True
    return not reported.timings_ms.keys() <= attempt.timings_ms.keys()


def _has_just_started(attempt: Attempt, reported: AttemptReport) -> bool:
    return attempt.started_at is None and reported.started_ago_s is not None


def _update_attempt(cluster: Cluster, attempt: Attempt, reported: AttemptReport) -> None:
    """Apply an attempt's report. A short job can be accepted, start and end in a single one."""
    attempt.timings_ms = reported.timings_ms | attempt.job.spec.timings.by_stage()
    attempt.accepts = frozenset(reported.accepts)
    if not attempt.accepted:
        attempt.accepted = True
        attempt.offered = True
        cluster.mark_attempt_changed(attempt)
    if _has_just_started(attempt, reported):
        lifecycle.mark_started(cluster, attempt, reported.started_ago_s or 0, reported.pid)
        cluster.scheduler.attempt_running(attempt)
    if attempt.peers and attempt.is_live:
        _recover_launch(cluster, attempt, reported)
    if _is_held(attempt) and _is_accounted_for(attempt):
        attempt.job.held = False
        cluster.mark_job_changed(attempt.job)
    if reported.end:
        lifecycle.end_attempt(cluster, attempt, reported.end)
    elif attempt.peers:
        _update_rank(cluster, attempt, reported)


def _recover_launch(cluster: Cluster, attempt: Attempt, reported: AttemptReport) -> None:
    """Catch up with a run that was launched after the backup that this database came from.

    The run must not pass for one at its barrier, which may be started again elsewhere. Its port is
    lost, so a rank that missed the launch can never join: the run is then stopped and held.
    """
    if multi_node.is_at_barrier(attempt) and attempt.started_at is not None:
        for rank in attempt.peers:
            rank.master_port = _LOST_PORT
            cluster.mark_attempt_changed(rank)
    if attempt.master_port == _LOST_PORT:
        attempt.ready_port = reported.ready_port
        if any(rank.ready_port for rank in multi_node.live_ranks(attempt)):
            attempt.job.held = True
            lifecycle.revoke_attempt(cluster, attempt, "a restore left some of its ranks waiting")


def _is_accounted_for(attempt: Attempt) -> bool:
    """Whether a run that was restored is with its agents, and can go on."""
    if all(rank.started_at is not None for rank in attempt.ranks):
        return True
    return not attempt.peers or bool(attempt.master_port)


def _update_rank(cluster: Cluster, attempt: Attempt, reported: AttemptReport) -> None:
    """Act on what is decided over all the ranks of a run: its start, and its idle timeout."""
    lifecycle.mark_ready(cluster, attempt, reported.ready_port)
    attempt.is_idle = reported.idle
    if attempt.is_live and attempt.is_idle and not attempt.stop:
        working = filter(multi_node.runs_command, multi_node.live_ranks(attempt))
        if all(rank.is_idle for rank in working):
            lifecycle.order_stop(cluster, attempt, "silent")


def _update_unknown_attempts(
    cluster: Cluster, worker: Worker, reports: Mapping[str, AttemptReport]
) -> None:
    """Record the resources of the running attempts that the broker has no record of."""
    unknown = {
        key: reported.claim
        for key, reported in reports.items()
        if not reported.end
        and key not in worker.attempts
        and key not in cluster.closed_attempt_keys
    }
    if not worker.has_unreported_attempts and unknown.keys() == worker.unknown_attempts.keys():
        return
    new_keys = sorted(unknown.keys() - worker.unknown_attempts.keys())
    if new_keys:
        cluster.emit("unknown_attempts", source="worker", host=worker.host, attempts=new_keys)
    worker.unknown_attempts = unknown
    worker.has_unreported_attempts = False
    cluster.mark_worker_changed(worker)


def _order_reported_attempt(
    cluster: Cluster, result: Orders, attempt: Attempt, reported: _ReportedState
) -> None:
    """Add a stop, a launch or a new limit, until a report shows that the agent has acted."""
    # Not stored, so each report has to bring it back after a restart of the broker.
    attempt.accepts = frozenset(reported.accepts)
    if reported.has_ended or reported.stopping:
        return
    if start_deadlines.is_outdated(cluster, attempt, reported.start_within_s):
        result.start_deadlines[attempt.key] = start_deadlines.time_left_s(cluster, attempt)
    limit_s = attempt.job.spec.request.max_wall_s
    if "time_limit" in reported.accepts and reported.max_wall_s != limit_s:
        result.time_limits[attempt.key] = limit_s
    if attempt.stop:
        result.stop.append(_stop_order(attempt.key, attempt.stop))
    elif reported.ready_port and attempt.master_port:
        result.launch[attempt.key] = attempt.master_port


def _stop_order(key: str, reason: StopReason) -> Stop:
    """Return a stop order, with one of the reasons that the protocol has."""
    if reason == "requeued":
        reason = "preempted"
    return Stop(key=key, reason=reason if reason in ("preempted", "superseded") else "cancelled")


def _order_unreported_attempt(
    cluster: Cluster, result: Orders, attempt: Attempt, log_cap_bytes: int
) -> None:
    """Order an attempt that the agent lacks to start or, if no longer wanted, to stop.

    An agent answers a stop for an attempt that it never had with an end, which closes the attempt.
    """
    if attempt.stop:
        result.stop.append(_stop_order(attempt.key, attempt.stop))
    elif not attempt.accepted and attempt.given_up:
        result.stop.append(Stop(key=attempt.key, reason="superseded"))
    elif not attempt.accepted and not _is_held(attempt):
        attempt.offered = True
        assignment = build_assignment(attempt, cluster.workers, log_cap_bytes)
        if cluster.bookings:
            assignment.start_within_s = start_deadlines.time_left_s(cluster, attempt)
        result.start.append(assignment)
