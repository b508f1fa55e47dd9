"""The two models of the future from which a forecast is made.

`Simulation` plays the real scheduling pass forward on estimated run times, up to a horizon of a few
hundred starts. `Backlog` extrapolates the rest of the queue, as work that flows through the fleet.

Both do their work in small steps, so that the broker can answer requests in between.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from math import ceil, inf, log
from typing import NamedTuple

from gpudeck_broker.core.id_ranges import blocks_containing
from gpudeck_broker.core.model import BlockedJob, Job, Shape
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fair_share import Ranking, ResourceUse
from gpudeck_broker.core.scheduler.fit import (
    EPSILON,
    Candidate,
    Demand,
    allocation_at,
    fitting_cards,
    gpu_share_at,
)
from gpudeck_broker.core.scheduler.lending import Lender, allocations_in
from gpudeck_broker.core.scheduler.plan import SchedulingPass, StartDecision
from gpudeck_broker.core.scheduler.queue import AGEING_WINDOW, QueueEntry, Subqueue, SubqueueKey
from gpudeck_broker.core.scheduler.queue_index import IndexWhenLong
from gpudeck_broker.core.scheduler.runtime_estimates import DISPLAY_MAX_AGE_S, expected_start
from gpudeck_broker.core.scheduler.state import SchedulerState

WorkSteps = Iterator[float]
"""Work that is done in steps, each of which yields its rough cost in microseconds."""

MAX_SIMULATED_STARTS = 300
_MIN_PASSES = 10
_MAX_PASSES = 600
# A pass costs more with more subqueues, so a simulation of many has fewer passes.
_MAX_SUBQUEUES_RANKED = 30_000

_MAX_BACKLOG_BATCHES = 500
_HOSTS_SAMPLED = 16
_SLOTS_IF_UNLIMITED = 1000


class PlannedJob(NamedTuple):
    """Where and when a job runs in a simulation. `end` is None if its run time is not known."""

    job: Job
    host: str
    gpu_indices: tuple[int, ...]
    start: float
    end: float | None
    other_ranks: tuple["PlannedJob", ...] = ()
    """For a multi-node job that the simulation started, the same on each of its other hosts."""


class SimulatedStart(NamedTuple):
    """A start in a simulation, with the key and rank that the job had in the queue."""

    key: SubqueueKey
    rank: float
    plan: PlannedJob


class _AllocationEnd(NamedTuple):
    """The event of an allocation's end."""

    host: str
    allocation: Allocation
    use: ResourceUse
    ends_job: bool
    """True for one of the allocations of each job."""


class Simulation:
    """A discrete-event simulation of the scheduler, on a copy of its state.

    Call `load`, `warm_caches`, `add_blocked` and `run`, in that order. Each job runs for its p50
    estimate. A job of unknown run time never ends or, if `optimistic`, ends at once. Preemption is
    not simulated, but for bookings and maintenance: there a job is gone at once, and for good.
    """

    def __init__(self, live: SchedulerState, now: float, *, optimistic: bool = False) -> None:
        self.state = live.copy_without_queue()
        self.now = now
        self.already_running: dict[int, PlannedJob] = {}
        self.planned: dict[int, PlannedJob] = {}
        """The jobs that the simulation has started, by id."""
        self.starts: list[SimulatedStart] = []
        self.reached_horizon = False
        """The simulation stopped at its limit of work, and not because nothing more could start."""
        self.unfinished_members: Counter[int | None] = Counter()
        """By array, the number of members that have not ended."""
        self.last_members: dict[int | None, list[Job]] = defaultdict(list)
        """The last job of each array in each subqueue; jobs in no array count as one array."""
        self.last_entries: dict[SubqueueKey, QueueEntry] = {}
        self._optimistic = optimistic
        self._began_at = now
        self._live_subqueues = list(live.queue.subqueues())
        self._ranking = live.ranking(now)
        self._events: list[tuple[float, int, _AllocationEnd | Job]] = []
        """A heap by time and serial number. A job stands for the end of its timed wait."""
        self._serial = count()
        self._children_of_block: dict[range, list[Job]] = defaultdict(list)
        """The blocked jobs that wait for every live job in a block of ids."""
        self._ended_ids: set[int] = set()
        self._children_of_array: dict[int, list[Job]] = defaultdict(list)
        self._unmet_conditions: Counter[Job] = Counter()
        self._index = IndexWhenLong(self.state)
        self._lender = Lender(self.state, self._index)
        self._pending_ends: dict[Allocation, _AllocationEnd] = {}

    def load(self) -> WorkSteps:
        """Copy the live queue, and schedule the end of each running attempt."""
        for subqueue in self._live_subqueues:
            if subqueue.entries:
                self.state.queue.add_copy(subqueue)
                self.last_entries[subqueue.key] = subqueue.entries[-1]
                self.unfinished_members.update(subqueue.array_members)
                for job in subqueue.last_jobs():
                    self.last_members[job.array_id].append(job)
            yield 8 + len(subqueue.entries) / 100 + 2 * len(subqueue.array_members)
        for host, capacity in list(self.state.fleet.capacities.items()):
            for allocation in capacity.allocations:
                self._load_allocation(host, allocation)
                yield 15

    def warm_caches(self, live: SchedulerState) -> WorkSteps:
        """Work out in small steps the fits and ranks that the first pass would need all at once."""
        fleet = self.state.fleet
        for demand, group in list(self.state.queue.by_demand.items()):
            # The live fleet's answer is kept for the next forecast.
            for index in (live.fleet.when_empty, fleet.when_empty, fleet.capacities):
                yield len(index.candidates(demand)) / 100
            for subqueue in group.values():
                self._ranking.head_rank(subqueue)
                if subqueue.key.terms:
                    for when_empty in (False, True):
                        self.state.has_room(
                            demand, subqueue.key.terms, self.now, when_empty=when_empty
                        )
                    yield 10
                yield 3

    def add_blocked(self, blocked: BlockedJob) -> None:
        """Add a job that becomes ready once its parents have ended and its time has come."""
        job = blocked.job
        for block in blocked.parents.blocks():
            self._children_of_block[block].append(job)
        for array_id in blocked.arrays:
            self._children_of_array[array_id].append(job)
        self._unmet_conditions[job] = len(blocked.parents) + len(blocked.arrays) + 1
        heappush(self._events, (max(blocked.until or 0, self.now), next(self._serial), job))

    def run(self) -> WorkSteps:
        """Alternate events and passes, until nothing more can start or the horizon is reached."""
        state = self.state
        subqueue_count = sum(map(len, state.queue.by_demand.values()))
        passes = min(_MAX_PASSES, _MIN_PASSES + _MAX_SUBQUEUES_RANKED // (subqueue_count + 1))
        for _ in range(passes):
            self._handle_due_events()
            if state.queue.with_terms:
                self._clear_for_maintenance()
            scheduling_pass = SchedulingPass(state, self.now)
            for decision in scheduling_pass.starts():
                self._start(decision)
                yield 80
                if len(self.planned) >= MAX_SIMULATED_STARTS:
                    self.reached_horizon = self._has_waiting_jobs()
                    return
            if scheduling_pass.reserved_hosts:
                state.reserved_hosts = scheduling_pass.reserved_hosts
            yield 40 + scheduling_pass.subqueues_ranked + 2 * len(state.queue.by_demand)
            if state.queue.with_terms and self._take_back_lent_cards():
                continue
            next_time = min(self._next_event_time(), state.availability.next_boundary)
            if next_time == inf or not self._has_waiting_jobs():
                return
            self.now = max(self.now, next_time)
        self.reached_horizon = True

    def candidates_in_first_pass(self, job: Job) -> tuple[Candidate, ...]:
        """Load the state and run a single pass, and return where that pass starts a job."""
        for _ in self.load():
            pass
        for decision in SchedulingPass(self.state, self.now).starts():
            if decision.job is job:
                return decision.candidates
            self._start(decision)
            if len(self.planned) >= MAX_SIMULATED_STARTS:
                break
        return ()

    def _take_back_lent_cards(self) -> bool:
        """End the borrowers in the way of one holder's job, and return whether there were any."""
        found = next((each for each in self._lender.take_back(self.now) if each.victims), None)
        if found:
            self._stop(found.victims)
        return found is not None

    def _clear_for_maintenance(self) -> None:
        availability, capacities = self.state.availability, self.state.fleet.capacities
        availability.advance(self.now)
        for host, windows in availability.in_maintenance.items():
            for window in windows if host in capacities else ():
                present = allocations_in(window, capacities[host])
                self._stop([a for a in present if a.job and a.job.spec.request.preemptible])

    def _stop(self, allocations: list[Allocation]) -> None:
        """End preempted jobs with all their ranks. Those that depend on them go on waiting."""
        jobs = {allocation.job for allocation in allocations}
        for event in list(self._pending_ends.values()) if jobs else ():
            if event.allocation.job in jobs:
                self._end(event._replace(ends_job=False))

    def _has_waiting_jobs(self) -> bool:
        return bool(self.state.queue.by_demand or self._unmet_conditions)

    def _load_allocation(self, host: str, allocation: Allocation) -> None:
        attempt = allocation.attempt
        if attempt is None:
            return
        job = attempt.job
        end = self.state.runtimes.expected_end(attempt, self.now, DISPLAY_MAX_AGE_S)
        if job.live is attempt:
            indices = tuple(attempt.task.claim.gpu_indices)
            start = expected_start(attempt, self.now)
            self.already_running[job.id] = PlannedJob(job, host, indices, start, end)
            self.unfinished_members[job.array_id] += 1
        use = ResourceUse.of_job(job, attempt.task.gpu_share, allocation.cpus)
        self._schedule_end(end, _AllocationEnd(host, allocation, use, job.live is attempt))

    def _start(self, decision: StartDecision) -> None:
        job, subqueue, candidates = decision
        state, now = self.state, self.now
        rank = self._ranking.head_rank(subqueue)
        state.queue.pop_head(subqueue)
        subqueue.record_start(now)

        shape = subqueue.key.demand.shape
        end = self._estimated_end(job, candidates[0])
        first, *others = (
            self._start_task(job, shape, candidate, end, ends_job=candidate is candidates[0])
            for candidate in candidates
        )
        plan = first._replace(other_ranks=tuple(others)) if others else first
        self.planned[job.id] = plan
        self.starts.append(SimulatedStart(subqueue.key, rank, plan))

    def _estimated_end(self, job: Job, candidate: Candidate) -> float | None:
        cards = self.state.fleet.capacities[candidate.host].inventory.cards
        card_model = cards[candidate.cards[0]].model if candidate.cards else None
        estimate = self.state.runtimes.estimate(job, self._began_at, card_model, DISPLAY_MAX_AGE_S)
        return None if estimate is None else self.now + estimate.p50_s

    def _start_task(
        self, job: Job, shape: Shape, candidate: Candidate, end: float | None, *, ends_job: bool
    ) -> PlannedJob:
        state, now = self.state, self.now
        capacity = state.fleet.capacities[candidate.host]
        inventory = capacity.inventory
        allocation = allocation_at(candidate, inventory, shape, job, now)
        state.fleet.capacities.put(capacity.copy().add(allocation))
        use = ResourceUse.of_job(job, gpu_share_at(candidate, inventory, shape), shape.cpus)
        state.usage.acquire(use, now, now)
        self._schedule_end(end, _AllocationEnd(candidate.host, allocation, use, ends_job))
        gpu_indices = tuple(inventory.cards[position].gpu_index for position in candidate.cards)
        return PlannedJob(job, candidate.host, gpu_indices, now, end)

    def _schedule_end(self, end: float | None, event: _AllocationEnd) -> None:
        self.state.simulated_ends[event.allocation] = end
        self._pending_ends[event.allocation] = event
        if end is None and self._optimistic:
            end = self.now
        if end is not None:
            heappush(self._events, (end, next(self._serial), event))

    def _next_event_time(self) -> float:
        return self._events[0][0] if self._events else inf

    def _handle_due_events(self) -> None:
        while self._events and self._next_event_time() <= self.now:
            _, _, event = heappop(self._events)
            if isinstance(event, Job):
                self._meet_condition(event)
            else:
                self._end(event)

    def _end(self, event: _AllocationEnd) -> None:
        host, allocation, use, ends_job = event
        if self._pending_ends.pop(allocation, None) is None:
            return  # it was preempted earlier
        capacities = self.state.fleet.capacities
        capacities.put(capacities[host].copy().remove(allocation))
        self.state.usage.release(use, self.now)
        if not ends_job:
            return
        self.unfinished_members[use.array_id] -= 1
        children = self._children_of(allocation.job.id) if allocation.job else []
        if use.array_id is not None and self.unfinished_members[use.array_id] <= 0:
            children += self._children_of_array.pop(use.array_id, [])
        for child in children:
            self._meet_condition(child)

    def _children_of(self, job_id: int) -> list[Job]:
        """Return the blocked jobs that wait for a job, but only when it first ends."""
        if not self._children_of_block or job_id in self._ended_ids:
            return []
        self._ended_ids.add(job_id)
        listed = (self._children_of_block.get(block, ()) for block in blocks_containing(job_id))
        return [child for children in listed for child in children]

    def _meet_condition(self, job: Job) -> None:
        """Count one of a blocked job's conditions as met, and queue the job after the last."""
        self._unmet_conditions[job] -= 1
        if self._unmet_conditions[job] == 0:
            del self._unmet_conditions[job]
            self.state.queue.push(job, self.now)


# Beyond the horizon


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
        """Return about how many such jobs the empty fleet holds, from a sample of its hosts."""
        if demand not in self._slots:
            empty = self._state.fleet.when_empty
            hosts = list(empty.candidates(demand)) if empty.has_room_for(demand) else []
            stride = max(ceil(len(hosts) / _HOSTS_SAMPLED), 1)
            sample = hosts[::stride]
            in_sample = sum(_slots_on_host(demand.shape, empty[host]) for host in sample)
            tasks = in_sample * len(hosts) / len(sample) if sample else 0
            nodes = demand.shape.nodes
            self._slots[demand] = tasks if nodes == 1 else tasks // nodes
        return self._slots[demand]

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
