"""Start times beyond a simulation's horizon, where jobs count as work that flows through a pool."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from math import ceil, inf, log
from typing import NamedTuple

from gpudeck_broker.core.model import Job, Shape
from gpudeck_broker.core.scheduler.capacity import HostCapacity
from gpudeck_broker.core.scheduler.fair_share import Ranking
from gpudeck_broker.core.scheduler.fit import (
    EPSILON,
    Demand,
    fit,
    fitting_cards,
)
from gpudeck_broker.core.scheduler.queue import AGEING_WINDOW, QueueEntry, Subqueue, SubqueueKey
from gpudeck_broker.core.scheduler.runtime_estimates import DISPLAY_MAX_AGE_S
from gpudeck_broker.core.scheduler.simulation import WorkSteps
from gpudeck_broker.core.scheduler.state import SchedulerState

_MAX_BACKLOG_BATCHES = 500
_SLOTS_IF_UNLIMITED = 1000


class _PoolKey(NamedTuple):
    """Identifies a `ResourcePool`."""

    uses_gpus: bool
    pinned_host: str | None


@dataclass(slots=True)
class ResourcePool:
    """Resources for which jobs compete. Jobs in different pools are taken not to delay each other.

    GPU jobs and CPU jobs have a pool each, and so have the jobs that are pinned to any one host.
    """

    next_start: float = inf
    """When all the work so far has been handed out; infinite once that cannot be told."""
    unknown_fraction: float = 0
    """The fraction of the pool that jobs of unknown run time have taken."""
    ranks: list[float] = field(default_factory=list)
    """For each start, the highest rank that had started by then."""
    start_times: list[float] = field(default_factory=list)

    def record_start(self, rank: float, time: float) -> None:
        """Note a start, so that a job that comes later can be placed among the starts by rank."""
        self.ranks.append(max(rank, self.ranks[-1]) if self.ranks else rank)
        self.start_times.append(time)


class _Batch(NamedTuple):
    """Consecutive jobs of a subqueue, which start at even intervals."""

    first_start: float
    interval_s: float


@dataclass(slots=True)
class _SubqueueSchedule:
    """The start times of a subqueue's jobs, as batches with the position of each."""

    subqueue: Subqueue
    positions: list[int] = field(default_factory=list)
    batches: list[_Batch] = field(default_factory=list)

    def start_time(self, position: int) -> float:
        """Return when the job at a position in the subqueue starts."""
        index = bisect_right(self.positions, position) - 1
        batch = self.batches[index]
        return batch.first_start + batch.interval_s * (position - self.positions[index])


class Backlog:
    """Start times for the jobs that are still queued at a simulation's horizon.

    The jobs are handed out in batches, in order of rank. Each batch keeps its pool busy for its
    run time multiplied by its fraction of the pool, and raises its owner's fair-share penalty. The
    number of batches is bounded, so the cost does not grow with the queue.
    """

    def __init__(self, state: SchedulerState, now: float) -> None:
        self._state = state
        self._began_at = now
        self._pools: dict[_PoolKey, ResourcePool] = defaultdict(ResourcePool)
        self._schedules: dict[SubqueueKey, _SubqueueSchedule] = {}
        self._slots: dict[Demand, float] = {}

    def extrapolate(self, now: float, *, reached_horizon: bool) -> WorkSteps:
        """Give each queued job a start time.

        If the simulation stopped before its horizon, no known end makes room for these jobs, and
        their times stay infinite.
        """
        subqueues = list(self._state.queue.subqueues())
        batch_size = ceil(sum(len(each.entries) for each in subqueues) / _MAX_BACKLOG_BATCHES)
        ranking = self._state.ranking(now)
        pools_seen: set[_PoolKey] = set()
        heap = []
        for subqueue in subqueues:
            key = subqueue.key
            if reached_horizon and _pool_key(key) not in pools_seen:
                pools_seen.add(_pool_key(key))
                self.pool_of(key).next_start = self._first_end(key.demand.shape, now)
                yield len(self._state.simulated_ends) / 4
            self._schedules[key] = _SubqueueSchedule(subqueue)
            rank = ranking.head_rank(subqueue)
            heap.append((rank, subqueue.head.id, 0, ranking.owner_penalty_s(key.owner), subqueue))
            yield 5
        heapify(heap)
        while heap:
            rank, job_id, position, old_penalty_s, subqueue = heappop(heap)
            penalty_s = ranking.owner_penalty_s(subqueue.key.owner)
            if penalty_s > old_penalty_s:
                # The owner has had another batch since, so it may be someone else's turn.
                rank += penalty_s - old_penalty_s
                heappush(heap, (rank, job_id, position, penalty_s, subqueue))
                yield 3
                continue
            size = min(batch_size, len(subqueue.entries) - position)
            self._schedule_batch(subqueue, position, size, rank, ranking)
            position += size
            if position < len(subqueue.entries):
                rank = self._rank_at(subqueue, position, ranking)
                job_id = subqueue.entries[position].job_id
                penalty_s = ranking.owner_penalty_s(subqueue.key.owner)
                heappush(heap, (rank, job_id, position, penalty_s, subqueue))
            yield 30

    def start_time(self, key: SubqueueKey, entry: QueueEntry) -> float | None:
        """Return when a job starts, or None if the job is not part of the backlog."""
        schedule = self._schedules.get(key)
        if schedule is None or entry.sort_key() > schedule.subqueue.entries[-1].sort_key():
            return None
        return schedule.start_time(schedule.subqueue.position(entry))

    def start_time_if_appended(self, key: SubqueueKey) -> float | None:
        """Return when one more job at the end of a subqueue would start, if that has a backlog."""
        schedule = self._schedules.get(key)
        return None if schedule is None else schedule.start_time(len(schedule.subqueue.entries))

    def pool_of(self, key: SubqueueKey) -> ResourcePool:
        """Return the pool for which jobs with that key compete."""
        return self._pools[_pool_key(key)]

    def runtime_s(self, job: Job) -> float:
        """Return a job's p50 run time, which is infinite if there is no basis."""
        estimate = self._state.runtimes.estimate(job, self._began_at, None, DISPLAY_MAX_AGE_S)
        return inf if estimate is None else estimate.p50_s

    def concurrency(self, key: SubqueueKey) -> float:
        """Return how many jobs with that key can run at once, given the fleet and the caps."""
        cap = self._state.lowest_gpu_cap(key)
        under_cap = inf
        if cap is not None and key.demand.shape.gpus:
            under_cap = (cap + EPSILON) // self._state.fleet.gpu_range(key.demand).least
        return min(self.slots(key.demand), key.max_parallel or inf, under_cap)

    def slots(self, demand: Demand) -> float:
        """Return how many such jobs the empty fleet holds."""
        slots = self._slots.get(demand)
        if slots is None:
            empty, shape = self._state.fleet.when_empty, demand.shape
            groups = empty.groups_for(demand)
            empty.fit_count += 2 * len(groups)
            slots = sum(
                len(hosts) * _slots_on_host(shape, empty[hosts[0]])
                for hosts in groups
                if fit(demand, empty[hosts[0]])
            )
            if shape.nodes > 1:
                slots = slots // shape.nodes if empty.has_room_for(demand) else 0
            self._slots[demand] = slots
        return slots

    def _rank_at(self, subqueue: Subqueue, position: int, ranking: Ranking) -> float:
        entry = subqueue.entries[position]
        ageing_since = subqueue.head_ageing_since
        if position >= AGEING_WINDOW:
            ageing_since = self._schedules[subqueue.key].start_time(position - AGEING_WINDOW)
        return ranking.rank(subqueue.key, entry.job, entry.ready_at, ageing_since)

    def _schedule_batch(
        self, subqueue: Subqueue, position: int, size: int, rank: float, ranking: Ranking
    ) -> None:
        """Give start times to `size` jobs from a position on, and charge their pool and owner."""
        key = subqueue.key
        schedule, pool = self._schedules[key], self.pool_of(key)
        concurrency = self.concurrency(key)
        runtime_s = self.runtime_s(subqueue.entries[position].job)
        first_start = max(pool.next_start, schedule.start_time(position) if position else 0)
        batch = _Batch(first_start=inf, interval_s=0)
        if concurrency:
            pool.record_start(rank, pool.next_start)
            pool_fraction = size / self.slots(key.demand)
            if runtime_s < inf:
                batch = _Batch(first_start, runtime_s / concurrency)
                busy_s = pool_fraction * runtime_s
                pool.next_start += busy_s
                half_life_s = self._state.policy.fair_share_half_life_s
                ranking.add_owner_share(key.owner, busy_s * log(2) / half_life_s)
            else:
                # Jobs of unknown run time never end, so only the first wave has a start time.
                if position + size <= concurrency:
                    batch = _Batch(first_start, 0)
                pool.unknown_fraction += pool_fraction
                if pool.unknown_fraction >= 1 - EPSILON:
                    pool.next_start = inf
        schedule.positions.append(position)
        schedule.batches.append(batch)

    def _first_end(self, shape: Shape, now: float) -> float:
        """Return when the first allocation in the pool of such a job ends."""
        ends = []
        for host, capacity in self._state.fleet.capacities.items():
            if shape.host not in (None, host):
                continue
            for allocation in capacity.allocations:
                if allocation.cards or not shape.gpus:
                    end = self._state.simulated_ends.get(allocation)
                    ends.append(inf if end is None else end)
        return min(ends, default=now)


def _pool_key(key: SubqueueKey) -> _PoolKey:
    return _PoolKey(bool(key.demand.shape.gpus), key.demand.shape.host)


def _slots_on_host(shape: Shape, capacity: HostCapacity) -> float:
    """Return how many such jobs run at once on an empty host that fits at least one."""
    slurm = capacity.inventory.spec.slurm
    if slurm:
        return slurm.max_pending
    cards = fitting_cards(shape, capacity)
    card_slots: float = len(cards)
    if shape.vram_gb and not shape.exclusive:
        card_slots = sum(max(capacity.free_vram_gb[n] // shape.vram_gb, 1) for n in cards)
    resources = (
        (card_slots, shape.gpus),
        (capacity.free_cpus, shape.cpus),
        (capacity.free_ram_gb, shape.ram_gb),
    )
    limits = [(free + EPSILON) // per_job for free, per_job in resources if per_job]
    return max(min(limits, default=_SLOTS_IF_UNLIMITED), 1)
