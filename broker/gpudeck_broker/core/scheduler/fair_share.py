"""Which job goes first: ranking by priority, waiting time, fair share and run time.

`Ranking` has the formula. `UsageTracker` keeps the owners' recent use, which fair share needs, and
the present totals, which caps need.
"""

from __future__ import annotations

from collections.abc import Iterable, KeysView
from math import exp, inf, log
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.fit import EPSILON
from gpudeck_broker.core.scheduler.fleet_capacity import FleetCapacity
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.queue import CachedRank, Subqueue, SubqueueKey, project_of
from gpudeck_broker.core.scheduler.runtime_estimates import RuntimeEstimates

# A job that takes this fraction of the largest host is not set back for its run time.
_WIDE_JOB = 0.5
# A job that takes a whole host gains this many extra seconds of rank for each second it waits.
_WIDTH_AGEING_RATE = 2
# The same for a multi-node job, for which several hosts have to be emptied at once.
_MULTI_NODE_AGEING_RATE = 4
MAX_EXTRA_AGEING_RATE = max(_WIDTH_AGEING_RATE, _MULTI_NODE_AGEING_RATE)
# In a fleet of up to this many hosts, a whole host is hard to get. In a larger one, hosts come free
# all the time, and a long job that takes one keeps many short jobs waiting.
_SMALL_FLEET_HOSTS = 4
_MAX_SIZE_POINTS = 3
# Below this run time and this wait, jobs keep the order in which they came.
_SHORT_RUN_S = 600
_SHORT_WAIT_S = 3600
_RUNTIME_WEIGHT = 4
# Less than one point, so that run time alone never outweighs priority.
_MAX_RUNTIME_POINTS = 0.9
_MIN_RANK_TTL_S = 60
MAX_RANK_TTL_S = 3600
# What an owner holds counts at once for this long, so that owners take turns within one pass.
_LOOKAHEAD_S = 300


class Ranking:
    """The order of the ready jobs at one moment. The lowest rank goes first.

    A rank is a time: the job counts as if it had been waiting since then.

        rank = when the job became ready
             - priority * ageing_s
             - extra ageing for a wide job
             + a penalty for a long run time
             + in a large fleet, a penalty for taking much of a host for long
             + a penalty for the owner's recent use

    Priority and the penalties are bounded, so waiting long enough makes up for any of them.
    """

    def __init__(
        self,
        policy: Policy,
        fleet: FleetCapacity,
        usage: UsageTracker,
        runtimes: RuntimeEstimates,
        now: float,
        estimated_at: float,
    ) -> None:
        self.estimated_at = estimated_at
        """The time by which cached ranks and run times expire: `now`, except in a simulation."""
        self._fleet = fleet
        self._usage = usage
        self._runtimes = runtimes
        self._now = now
        self._seconds_per_point = policy.ageing_s
        self._max_owner_penalty_s = policy.fair_share_points * policy.ageing_s
        self._owner_penalties_s: dict[str, float] = {}

    def in_order(self, subqueues: Iterable[Subqueue]) -> list[Subqueue]:
        """Sort subqueues by the rank of their first jobs, and then by those jobs' ids."""
        return sorted(subqueues, key=lambda each: (self.head_rank(each), each.head.id))

    def head_rank(self, subqueue: Subqueue) -> float:
        """Return the rank of a subqueue's first job."""
        return self._current_rank(self.cached_head_rank(subqueue))

    def cached_head_rank(self, subqueue: Subqueue) -> CachedRank:
        """Return the part of `head_rank` that seldom changes, renewed if it has expired."""
        ready_at, _, job = subqueue.entries[0]
        cached = subqueue.head_rank
        if cached is None or cached.job is not job or cached.expires_at < self.estimated_at:
            cached = self._base_rank(subqueue.key, job, ready_at, subqueue.head_ageing_since)
            subqueue.head_rank = cached
        return cached

    def lowest_head_rank(self, subqueue: Subqueue) -> CachedRank:
        """Return `cached_head_rank` if that needs no estimate, or else a lower bound on the rank.

        The bound leaves out the penalties for run time, and counts as expired.
        """
        ready_at, _, job = subqueue.entries[0]
        cached = subqueue.head_rank
        if cached and cached.job is job and cached.expires_at >= self.estimated_at:
            return cached
        since = subqueue.head_ageing_since
        return self._base_rank(subqueue.key, job, ready_at, since, with_runtime=False)

    def rank(self, key: SubqueueKey, job: Job, ready_at: float, ageing_since: float = 0) -> float:
        """Return the rank of any job.

        If others were ahead of the job, `ageing_since` is when it came within the ageing window.
        """
        return self._current_rank(self._base_rank(key, job, ready_at, ageing_since))

    def runtime_penalty_s(self, job: Job) -> float:
        """Return how far a long run time sets a job back.

        Only history counts, so that giving a time limit never sets a job back.
        """
        typical_s = self._runtimes.expected_runtime(job, self.estimated_at).typical_s
        return _RUNTIME_WEIGHT * max((typical_s or 0) - _SHORT_RUN_S, 0)

    def owner_penalty_s(self, owner: str) -> float:
        """Return how far an owner's recent use of the fleet sets the owner's jobs back."""
        penalty_s = self._owner_penalties_s.get(owner)
        if penalty_s is None:
            fleet = self._fleet
            share = self._usage.recent_share(owner, fleet.total_gpus, fleet.total_cpus, self._now)
            penalty_s = self._owner_penalties_s[owner] = share * self._max_owner_penalty_s
        return penalty_s

    def refresh_owner(self, owner: str) -> None:
        """Forget an owner's cached penalty, because one of the owner's jobs has started."""
        self._owner_penalties_s.pop(owner, None)

    def add_owner_share(self, owner: str, share: float) -> None:
        """Raise an owner's penalty as if the owner had used that much more of the fleet."""
        penalty_s = self.owner_penalty_s(owner) + share * self._max_owner_penalty_s
        self._owner_penalties_s[owner] = min(penalty_s, self._max_owner_penalty_s)

    def _current_rank(self, cached: CachedRank) -> float:
        return cached.at(self._now) + self.owner_penalty_s(cached.owner)

    def _base_rank(
        self,
        key: SubqueueKey,
        job: Job,
        ready_at: float,
        ageing_since: float,
        *,
        with_runtime: bool = True,
    ) -> CachedRank:
        shape = key.demand.shape
        host_width = self._fleet.job_width(shape)
        is_multi_node = shape.nodes > 1
        hosts = max(len(self._fleet.capacities), _SMALL_FLEET_HOSTS)
        width = host_width if is_multi_node else host_width * (_SMALL_FLEET_HOSTS / hosts)
        if ageing_since > ready_at:
            # Otherwise a sweep that has run for days would outrank everyone by its age alone.
            extra_ageing_rate = 0.0
        else:
            ageing_since = ready_at
            extra_ageing_rate = (
                _MULTI_NODE_AGEING_RATE if is_multi_node else _WIDTH_AGEING_RATE * width
            )
        rank = lowest_rank = ageing_since - key.priority * self._seconds_per_point
        extra_from = ageing_since + _SHORT_WAIT_S if extra_ageing_rate else inf
        if not with_runtime:
            return CachedRank(job, key.owner, rank, extra_from, extra_ageing_rate, -inf, False)
        if width < _WIDE_JOB:
            rank += min(self.runtime_penalty_s(job), _MAX_RUNTIME_POINTS * self._seconds_per_point)
        if width < host_width and key.priority <= 0:
            # A raised priority is exempt, since this penalty would outweigh it.
            most_s = _MAX_SIZE_POINTS * (host_width - width) * self._seconds_per_point
            penalty_s = min(self.runtime_penalty_s(job) * shape.gpus, most_s)
            # The wait outside the ageing window counts towards it. Otherwise a batch of such jobs
            # would serve the penalty anew for each window's worth.
            rank += max(penalty_s - (ageing_since - ready_at), 0)
        ttl_s = min(max(self.estimated_at - ageing_since, _MIN_RANK_TTL_S), MAX_RANK_TTL_S)
        expires_at, is_set_back = self.estimated_at + ttl_s, rank > lowest_rank
        return CachedRank(
            job, key.owner, rank, extra_from, extra_ageing_rate, expires_at, is_set_back
        )


class ResourceUse(NamedTuple):
    """The GPUs and CPUs of one attempt, and the owner, project and array that they count for."""

    owner: str
    project: str | None
    array_id: int | None
    gpus: float
    cpus: float
    run: tuple[int, int] | None = None
    """For a task of a multi-node job, the job's id and the attempt's number."""

    @classmethod
    def of_job(cls, job: Job, gpus: float, cpus: float) -> ResourceUse:
        """Return the use of an attempt of that job."""
        run = (job.id, job.attempt) if job.spec.request.nodes > 1 else None
        return cls(job.spec.owner, project_of(job), job.array_id, gpus, cpus, run)


class _OwnerUsage(NamedTuple):
    """What an owner holds, and the exponential moving average of that."""

    updated_at: float
    gpus: float = 0
    cpus: float = 0
    average_gpus: float = 0
    average_cpus: float = 0


class UsageTracker:
    """What each owner, project and array holds now, and what each owner has used recently."""

    def __init__(self, half_life_s: float) -> None:
        self.half_life_s = half_life_s
        self._project_gpus: dict[str | None, float] = {}
        self.live_array_members: dict[int | None, int] = {}
        self._owners: dict[str, _OwnerUsage] = {}
        self._live_tasks: dict[tuple[int, int], int] = {}

    def acquire(self, use: ResourceUse, since: float, now: float) -> None:
        """Count an attempt as live, including the time that the attempt has already been live."""
        self._change_totals(use, 1, now)
        self.add_past_use(use, since, now)

    def release(self, use: ResourceUse, now: float) -> None:
        """Stop counting an attempt as live. Its use then fades from the owner's average."""
        self._change_totals(use, -1, now)

    def add_past_use(self, use: ResourceUse, start: float, end: float) -> None:
        """Add a past period of use to an owner's average."""
        usage = self._usage_at(use.owner, end)
        as_of = usage.updated_at
        weight = self._decay(as_of - end) - self._decay(as_of - min(start, end))
        self._owners[use.owner] = usage._replace(
            average_gpus=usage.average_gpus + weight * use.gpus,
            average_cpus=usage.average_cpus + weight * use.cpus,
        )

    def owner_gpus(self, owner: str) -> float:
        """Return how many GPUs an owner holds now."""
        return self._owners[owner].gpus if owner in self._owners else 0

    def project_gpus(self, project: str | None) -> float:
        """Return how many GPUs a project holds now."""
        return self._project_gpus.get(project, 0)

    def projects_with_gpus(self) -> KeysView[str | None]:
        """Return the projects that hold GPUs now."""
        return self._project_gpus.keys()

    def recent_share(self, owner: str, total_gpus: int, total_cpus: float, now: float) -> float:
        """Return an owner's recent share of the fleet's GPUs or CPUs, the larger: 0 to 1."""
        if owner not in self._owners:
            return 0
        usage = self._usage_at(owner, now + _LOOKAHEAD_S)
        gpu_share = usage.average_gpus / total_gpus if total_gpus else 0
        cpu_share = usage.average_cpus / total_cpus if total_cpus > 0 else 0
        return min(max(gpu_share, cpu_share), 1)

    def copy(self) -> UsageTracker:
        """Return a tracker that a simulation can change without changing this one."""
        tracker = UsageTracker(self.half_life_s)
        tracker._project_gpus = self._project_gpus.copy()
        tracker.live_array_members = self.live_array_members.copy()
        tracker._live_tasks = self._live_tasks.copy()
        tracker._owners = self._owners.copy()
        return tracker

    def _change_totals(self, use: ResourceUse, sign: int, now: float) -> None:
        usage = self._usage_at(use.owner, now)
        self._owners[use.owner] = usage._replace(
            gpus=max(usage.gpus + sign * use.gpus, 0), cpus=max(usage.cpus + sign * use.cpus, 0)
        )
        project_gpus = self._project_gpus.pop(use.project, 0) + sign * use.gpus
        if project_gpus > EPSILON / 1000:  # less is what rounding leaves of nothing
            self._project_gpus[use.project] = project_gpus
        if use.run and not self._is_first_or_last_task(use.run, sign):
            return
        members = self.live_array_members.pop(use.array_id, 0) + sign
        if members:
            self.live_array_members[use.array_id] = members

    def _is_first_or_last_task(self, run: tuple[int, int], sign: int) -> bool:
        """Count a task in or out. A multi-node job is one member of its array while any runs."""
        before = self._live_tasks.pop(run, 0)
        if before + sign > 0:
            self._live_tasks[run] = before + sign
        return not before or before + sign == 0

    def _usage_at(self, owner: str, now: float) -> _OwnerUsage:
        """Return an owner's usage with the averages brought forward to `now`."""
        usage = self._owners.get(owner) or _OwnerUsage(now)
        decay = self._decay(max(now - usage.updated_at, 0))
        average_gpus = usage.gpus + (usage.average_gpus - usage.gpus) * decay
        average_cpus = usage.cpus + (usage.average_cpus - usage.cpus) * decay
        updated_at = max(usage.updated_at, now)
        return _OwnerUsage(updated_at, usage.gpus, usage.cpus, average_gpus, average_cpus)

    def _decay(self, age_s: float) -> float:
        return exp(-log(2) * age_s / self.half_life_s)
