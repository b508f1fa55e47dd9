"""The scheduler played forward on estimated run times, up to a horizon of a few hundred starts.

The work is done in small steps, so that the broker can answer requests in between. `backlog`
extrapolates the rest of the queue.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from gpudeck_broker.core.id_ranges import blocks_containing
from gpudeck_broker.core.model import BlockedJob, Job, Shape
from gpudeck_broker.core.scheduler.capacity import Allocation
from gpudeck_broker.core.scheduler.fair_share import ResourceUse
from gpudeck_broker.core.scheduler.fit import (
    Candidate,
    allocation_at,
    gpu_share_at,
)
from gpudeck_broker.core.scheduler.lending import Lender, allocations_in
from gpudeck_broker.core.scheduler.plan import SchedulingPass, StartDecision
from gpudeck_broker.core.scheduler.queue import QueueEntry, SubqueueKey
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
        self.state.simulated_from = now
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
        fleet, index = self.state.fleet, self._index.get()
        if index:
            yield from index.build_in_steps(self._ranking, self.now)
            return
        for demand, group in list(self.state.queue.by_demand.items()):
            # The live fleet's answer is kept for the next forecast.
            for hosts in (live.fleet.when_empty, fleet.when_empty, fleet.capacities):
                yield len(hosts.candidates(demand)) / 100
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
        subqueue_count = state.queue.subqueue_count
        passes = min(_MAX_PASSES, _MIN_PASSES + _MAX_SUBQUEUES_RANKED // (subqueue_count + 1))
        for _ in range(passes):
            self._handle_due_events()
            if state.queue.with_terms:
                self._clear_for_maintenance()
            scheduling_pass = SchedulingPass(state, self.now, self._index.get())
            for decision in scheduling_pass.starts():
                self._start(decision)
                yield 80
                if len(self.planned) >= MAX_SIMULATED_STARTS:
                    self.reached_horizon = self._has_waiting_jobs()
                    return
            if scheduling_pass.reserved_hosts:
                state.reserved_hosts = scheduling_pass.reserved_hosts
            yield 60 + 2 * scheduling_pass.subqueues_ranked + 25 * scheduling_pass.turns_taken
            if state.queue.with_terms and self._take_back_lent_cards():
                continue
            next_time = min(self._next_event_time(), state.availability.next_boundary)
            if next_time == inf or not self._has_waiting_jobs():
                return
            self.now = max(self.now, next_time)
        self.reached_horizon = True

    def candidates_in_first_pass(self, job: Job) -> tuple[Candidate, ...]:
        """Run a single pass in place of all the steps, and return where it starts a job.

        As in a real pass, only the running jobs on the hosts that the pass looks at are estimated.
        """
        for subqueue in self._live_subqueues:
            self.state.queue.add_copy(subqueue)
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
        """End preempted jobs with all their ranks. Their dependants go on waiting."""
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
        use = ResourceUse.of_job(job, attempt.task.gpu_share, attempt.task.claim.cpus)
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
            return  # the job was preempted earlier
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
        """Return the blocked jobs that wait for a job, but only at that job's first end."""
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
