"""Answers questions about an array: its tally, its progress, and each member's latest run.

A rerun of a member is a new job outside the array. Users still think of it as that member, so a
rerun stands in for a member that ended without completing. A completed run is never replaced.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Job, JobArray
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.views import View, array_view


@dataclass(frozen=True)
class LatestRuns:
    """An array in which reruns have taken the place of the members that did not complete."""

    tally: JobArray
    reruns: dict[int, Job] = field(default_factory=dict)
    """By the id of a replaced member, its latest run."""

    def job_ids(self) -> list[int]:
        """Return the id of each member's latest run, in the members' order."""
        members = range(self.tally.id, self.tally.id + self.tally.size)
        return [self.reruns[id].id if id in self.reruns else id for id in members]


async def latest_runs(broker: Broker, array_id: int) -> LatestRuns:
    """Return an array with its reruns, or raise `NotFound`. Only reruns cost a query."""
    array = await broker.records.array(array_id)
    replaced = await broker.records.replaced_members(array_id)
    if not replaced:
        return LatestRuns(array)
    reruns = {member.id: rerun for member, rerun in replaced}
    states = Counter(array.states)
    states.subtract(member.state for member, _ in replaced)
    states.update(rerun.state for rerun in reruns.values())
    return LatestRuns(JobArray(array.id, array.size, states), reruns)


async def wait_for_array(broker: Broker, array_id: int, wait_s: float) -> View:
    """Return an array's view once all its members have ended or `wait_s` is up."""
    deadline = time.monotonic() + wait_s
    while True:
        runs = await latest_runs(broker, array_id)
        left_s = deadline - time.monotonic()
        if not runs.tally.is_live or left_s <= 0:
            return _views(broker, [runs])[array_id]
        live_rerun = next((job for job in runs.reruns.values() if not job.state.is_final), None)
        key = ("job", live_rerun.id) if live_rerun else ("array", array_id)
        await broker.wakeups.wait(left_s, key)


async def array_outlooks(broker: Broker, array_ids: Iterable[int]) -> dict[int, View]:
    """Return the views of those arrays that are in memory or have reruns, by id."""
    cluster = await broker.writer.read()
    found = [
        await latest_runs(broker, array_id)
        for array_id in array_ids
        if array_id in cluster.arrays or array_id in cluster.rerun_array_ids
    ]
    return _views(broker, found)


def _views(broker: Broker, arrays: Sequence[LatestRuns]) -> dict[int, View]:
    """Return each array's tally with its reruns, its progress and its ETA, by id."""
    cluster = broker.writer.peek()
    is_any_live = any(runs.tally.is_live for runs in arrays)
    forecast = broker.forecasts.current(cluster) if is_any_live else None
    running = _running_progress_by_array(cluster) if is_any_live else {}
    views = {}
    for runs in arrays:
        array = runs.tally
        done = sum(count for state, count in array.states.items() if state.is_final)
        progress = done + running.get(array.id, 0) + sum(map(_progress, runs.reruns.values()))
        # The forecast knows a rerun as a job of its own, so its end for the array may be too early.
        has_live_rerun = any(not job.state.is_final for job in runs.reruns.values())
        views[array.id] = array_view(cluster, array, None if has_live_rerun else forecast) | {
            "progress": round(progress / array.size, 4),
            "reruns": {member_id: job.id for member_id, job in runs.reruns.items()},
        }
    return views


def _running_progress_by_array(cluster: Cluster) -> dict[int, float]:
    """Add up the progress of each array's running members."""
    sums: dict[int, float] = {}
    for attempt in cluster.attempts.values():
        job = attempt.job
        if job.array_id is not None and job.live is attempt:
            sums[job.array_id] = sums.get(job.array_id, 0) + _progress(job)
    return sums


def _progress(job: Job) -> float:
    """Return the progress that a running job reports, or 0 for any other job."""
    usage = job.live.progress_rank.usage if job.live else None
    return (usage.progress or 0) if usage else 0
