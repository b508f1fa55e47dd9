"""Finds the jobs that hold cards without using them, flags them, and stops them for waiting jobs.

A job is *idle* while its own processes leave all its cards, on all its hosts, below
`IDLE_BELOW_PERCENT`, and its progress and metrics stand still. It is *stuck* while it has not even
written output, and each card is idle or spinning, and some are spinning. A spinning card is fully
utilized at low power, as when it waits for a rank that never joins a collective.

Only readings count. One that is missing, or a gap between them, starts the count again, and so
does a restart of the broker. A stuck job is flagged and never stopped, since a job that launches
only small kernels can look the same.
"""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import model_validator

from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Seconds, TimeLimit
from gpudeck.models.worker import AttemptUsage, CardReading, HostReading
from gpudeck.units import format_duration
from gpudeck_broker.core import lifecycle, multi_node
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Activity, Attempt, IdleFlag, Job
from gpudeck_broker.core.scheduler import Reclaim

IDLE_BELOW_PERCENT = 2
SPINNING_FROM_PERCENT = 95
SPINNING_BELOW_POWER = 0.35
"""The most power that a spinning card draws, as a fraction of its power limit."""
MAX_READING_GAP_S = 60
COUNTED_AFTER_S = 300
"""A shorter pause, as for loading data, adds nothing to idle GPU hours unless it is flagged."""
_SAVE_EVERY_S = 300

_CardUse = Literal["idle", "spinning", "busy", "unknown"]


class IdlePolicy(StrictModel):
    """The `[idle]` table. By default only unused interactive jobs are stopped."""

    warn_after_s: TimeLimit | None = None
    stop_after_s: TimeLimit | None = None
    release_booking_after_s: TimeLimit | None = None
    stop_shell_after_s: Seconds = 4 * 3600
    """For an interactive job that nobody is connected to. Zero is never."""

    @model_validator(mode="after")
    def _warn_before_stopping(self) -> Self:
        if self.stop_after_s and self.warn_after_s is None:
            self.warn_after_s = self.stop_after_s / 2
        if self.stop_after_s and self.stop_after_s < (self.warn_after_s or 0):
            raise ValueError(
                "stop_after_s is less than warn_after_s; make it at least as long, so that the "
                "warning comes first"
            )
        return self


# What the readings show


def record_activity(attempt: Attempt, usage: AttemptUsage, host: HostReading, now: float) -> None:
    """Update since when a running attempt has been idle or stalled, from a heartbeat."""
    if attempt.started_at is None or not attempt.task.claim.cards:
        return
    activity = attempt.activity = attempt.activity or Activity()
    uses = _card_uses(attempt, host)
    position = (usage.progress, usage.position)
    # A report may have only the series that have new points, or may repeat old ones.
    series = usage.metrics.series if usage.metrics else {}
    steps = activity.steps | {name: one.points[-1][0] for name, one in series.items() if one.points}
    has_advanced = (position, steps) != (activity.position, activity.steps)
    if has_advanced or not 0 <= now - activity.read_at <= MAX_READING_GAP_S:
        activity.idle_since = activity.stalled_since = None
    if usage.log_size != activity.log_size:
        activity.stalled_since = None
    activity.idle_since = (activity.idle_since or now) if uses == {"idle"} else None
    is_stalled = uses <= {"idle", "spinning"}
    activity.stalled_since = (activity.stalled_since or now) if is_stalled else None
    activity.spinning_since = (activity.spinning_since or now) if "spinning" in uses else None
    activity.position, activity.steps = position, steps
    activity.log_size, activity.read_at = usage.log_size, now
    if "unknown" not in uses:
        _count_idle_time(attempt, activity, now)


def _count_idle_time(attempt: Attempt, activity: Activity, now: float) -> None:
    """Add the uncounted part of the present idle spell to an attempt's `idle_s`."""
    spell_s = idle_for_s(attempt, now)
    if spell_s < activity.counted_s:
        activity.counted_s = 0
    is_counted = spell_s >= COUNTED_AFTER_S or _flag_of(attempt) == "idle"
    new_s = spell_s - activity.counted_s if is_counted else 0
    attempt.idle_s = (attempt.idle_s or 0) + new_s
    activity.counted_s += new_s
    activity.unsaved_s += new_s


def _card_uses(attempt: Attempt, host: HostReading) -> set[_CardUse]:
    """Return how an attempt uses its own cards, and any other cards that have its processes."""
    given = attempt.task.claim.cards
    key = attempt.key
    seen_on = [card.uuid for card in host.cards for each in card.processes if each.attempt == key]
    cards = [card for card in host.cards if card.uuid in given or card.uuid in seen_on]
    if host.gpu_fault or len(cards) < len(given):
        return {"unknown"}
    return {_card_use(attempt, card) for card in cards}


def _card_use(attempt: Attempt, card: CardReading) -> _CardUse:
    percent = card.utilization_by(attempt.key, attempt.task.claim.exclusive)
    if percent is None or card.lost:
        return "unknown"
    if percent < IDLE_BELOW_PERCENT:
        return "idle"
    power_w, limit_w = card.power_w, card.power_limit_w
    is_low_power = power_w is not None and power_w < SPINNING_BELOW_POWER * (limit_w or 0)
    return "spinning" if percent >= SPINNING_FROM_PERCENT and is_low_power else "busy"


def idle_for_s(attempt: Attempt, now: float) -> float:
    """Return for how long an attempt's job is known to have been idle, or else 0."""
    activities = _recent_activities(attempt, now)
    return _duration_s(activities, [activity.idle_since for activity in activities])


def stuck_for_s(attempt: Attempt, now: float) -> float:
    """Return for how long an attempt's job is known to have been stuck, or else 0."""
    activities = _recent_activities(attempt, now)
    spinning_since = min(filter(None, (each.spinning_since for each in activities)), default=None)
    return _duration_s(activities, [spinning_since, *(each.stalled_since for each in activities)])


def _recent_activities(attempt: Attempt, now: float) -> list[Activity]:
    """Return the activity of each rank that still runs, or none unless all were read lately."""
    live = [rank.activity for rank in attempt.ranks if rank.finished_at is None]
    recent = [each for each in live if each and now - each.read_at <= MAX_READING_GAP_S]
    return recent if len(recent) == len(live) else []


def _duration_s(activities: list[Activity], starts: list[float | None]) -> float:
    """Return the time from the last of some starts to the oldest reading; 0 if one is missing."""
    if not activities or None in starts:
        return 0
    return max(0, min(each.read_at for each in activities) - max(filter(None, starts)))


def _flag_of(attempt: Attempt) -> IdleFlag | None:
    activity = _first_live_rank(attempt).activity
    return activity.flag if activity else None


def _first_live_rank(attempt: Attempt) -> Attempt:
    """Return the rank whose flag stands for the job's. Every rank that runs has the same."""
    return next((rank for rank in attempt.ranks if rank.is_live), attempt)


def flag_fields(attempt: Attempt, now: float) -> dict[str, Any]:
    """Return a flagged job's `warning`, with its `idle_s` or `stuck_s`. Other jobs have none."""
    flag = _flag_of(attempt)
    if flag == "idle" and (idle_s := idle_for_s(attempt, now)):
        warning = f"Idle for {format_duration(idle_s)}: the job is not using its GPUs."
        return {"idle_s": round(idle_s), "warning": warning}
    if flag == "stuck" and (stuck_s := stuck_for_s(attempt, now)):
        warning = (
            f"Possibly stuck for {format_duration(stuck_s)}: full GPU utilization at low power "
            "with no progress suggests a hung collective operation; see `gpudeck stack "
            f"{attempt.job.id}`."
        )
        return {"stuck_s": round(stuck_s), "warning": warning}
    return {}


# Flags and stops


def needs_review(cluster: Cluster, policy: IdlePolicy) -> bool:
    """Whether `review` has anything to do. Nothing is changed."""
    for attempt, activity in _inactive_attempts(cluster):
        if _due_flag(attempt, policy, cluster.now) != activity.flag:
            return True
        if activity.unsaved_s >= _SAVE_EVERY_S:
            return True
    return _find_reclaim(cluster, policy) is not None


def review(cluster: Cluster, policy: IdlePolicy) -> None:
    """Raise and clear flags, store idle time, and stop the idle jobs that keep others waiting."""
    for attempt, activity in _inactive_attempts(cluster):
        flag = _due_flag(attempt, policy, cluster.now)
        is_new = flag != activity.flag
        activity.flag = flag
        if is_new and attempt is _first_live_rank(attempt):
            _announce(cluster, attempt, policy)
        if is_new or activity.unsaved_s >= _SAVE_EVERY_S:
            _count_idle_time(attempt, activity, cluster.now)
            activity.unsaved_s = 0
            cluster.mark_attempt_changed(attempt)
    while reclaim := _find_reclaim(cluster, policy):
        for attempt in reclaim.victims:
            _stop(cluster, attempt, reclaim.job)
        cluster.scheduler.keep_hosts_for(reclaim.job, reclaim.hosts)


def _inactive_attempts(cluster: Cluster) -> Iterator[tuple[Attempt, Activity]]:
    """Yield the attempts that may be idle or stuck, or lately were. Busy ones cost no more work."""
    for attempt in cluster.attempts.values():
        activity = attempt.activity
        if activity and (activity.idle_since or activity.stalled_since or activity.flag):
            yield attempt, activity


def _due_flag(attempt: Attempt, policy: IdlePolicy, now: float) -> IdleFlag | None:
    if policy.warn_after_s is None or not attempt.is_live:
        return None
    if idle_for_s(attempt, now) >= policy.warn_after_s:
        return "idle"
    return "stuck" if stuck_for_s(attempt, now) >= policy.warn_after_s else None


def _announce(cluster: Cluster, attempt: Attempt, policy: IdlePolicy) -> None:
    """Emit the event for a job's new or cleared flag, from which the owner is notified."""
    flag = _flag_of(attempt)
    payload = flag_fields(attempt, cluster.now)
    if flag == "idle" and policy.stop_after_s:
        payload["stop_after_s"] = policy.stop_after_s
    event = f"job_{flag}" if flag else "job_unflagged"
    cluster.emit(event, attempt.job, worker=attempt.task.host, **payload)
    cluster.mark_job_changed(attempt.job)


def _find_reclaim(cluster: Cluster, policy: IdlePolicy) -> Reclaim | None:
    """Look for a waiting job to make room for. Only a job that has been flagged may be stopped."""
    if policy.stop_after_s is None:
        return None
    stoppable = {}
    for attempt, activity in _inactive_attempts(cluster):
        if activity.flag == "idle" and not attempt.stop:
            hosts = (cluster.workers[rank.task.host] for rank in attempt.ranks if rank.is_live)
            idle_s = idle_for_s(attempt, cluster.now)
            if idle_s >= policy.stop_after_s and all(host.state == "online" for host in hosts):
                stoppable[attempt] = idle_s
    return cluster.scheduler.find_reclaim(stoppable, cluster.now) if stoppable else None


def _stop(cluster: Cluster, attempt: Attempt, for_job: Job) -> None:
    if attempt.stop:
        return  # with another of its ranks
    idle_for = format_duration(idle_for_s(attempt, cluster.now))
    cause = (
        f"job {for_job.id} ({for_job.spec.owner}), because this job's GPUs had been idle for "
        f"{idle_for}"
    )
    for rank in multi_node.live_ranks(attempt):
        cluster.preempted_by[rank.key] = cause
    lifecycle.order_stop(cluster, attempt, "idle", for_job=for_job.id)
