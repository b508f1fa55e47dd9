"""The forecast of when each job should start and finish."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from math import inf
from typing import NamedTuple

from gpudeck_broker.core.model import BlockedJob, Job, Spec
from gpudeck_broker.core.scheduler.backlog import Backlog
from gpudeck_broker.core.scheduler.fit import Demand
from gpudeck_broker.core.scheduler.lending import holder_start
from gpudeck_broker.core.scheduler.queue import (
    QueueEntry,
    Subqueue,
    SubqueueKey,
    queue_entry,
    subqueue_key,
)
from gpudeck_broker.core.scheduler.reservations import earliest_start
from gpudeck_broker.core.scheduler.runtime_estimates import DISPLAY_MAX_AGE_S, expected_start
from gpudeck_broker.core.scheduler.simulation import (
    MAX_SIMULATED_STARTS,
    PlannedJob,
    Simulation,
    WorkSteps,
)
from gpudeck_broker.core.scheduler.state import SchedulerState
from gpudeck_broker.core.scheduler.timeline import Terms

# Work is measured in rough microseconds, by counting, since the core has no clock.
_SLICE_COST = 1200
_FIT_COST = 8
_PREDICTION_COST = 200
_BLOCKED_JOBS_PER_STEP = 4000


class _Unblocking(NamedTuple):
    """When the blocked jobs of one spec become ready, and the first of those jobs."""

    ready_at: float
    first_job_id: int


class Forecast:
    """Expected start and finish times for all jobs, as of one moment.

    Call `advance` until it returns True; the live state may change between calls. A job's times
    then come from the first of these that knows the job:

    1. the `Simulation`, for the next few hundred starts;
    2. the `Backlog`, for the rest of the queue;
    3. the job's rank among those starts, for a job that is blocked or was submitted later.

    A time that cannot be told is None in the public methods, and infinite in the private ones.
    """

    def __init__(self, live: SchedulerState, now: float, blocked: Mapping[int, BlockedJob]) -> None:
        self.made_at = now
        self.queue_empty_at: float | None = None
        """When the last job that can run should have finished."""
        self.planned: list[PlannedJob] = []
        """The jobs that have yet to start, up to the horizon, in order of start."""
        self._live = live
        self._live_blocked = blocked
        self._blocked_at_start = list(blocked.values())
        self._simulation = Simulation(live, now)
        self._optimistic_simulation: Simulation | None = None
        self._backlog = Backlog(self._simulation.state, now)
        self._simulated: dict[int, PlannedJob] = {}
        """The running and the planned jobs, by id."""
        self._simulated_array_ends: dict[int | None, float] = {}
        self._last_members = self._simulation.last_members
        self._block_finish_times: dict[range, float] = {}
        """When the last job in a block of ids ends. Dependants of long ranges share the blocks."""
        self._unsimulated_blocked: dict[int, Job] = {}
        """The blocked jobs that start beyond the horizon, by id."""
        self._unblockings: dict[Spec, _Unblocking] = {}
        self._earliest_fits: dict[tuple[Demand, Terms | None, bool], float] = {}
        self._late_starts: dict[tuple[Spec, SubqueueKey, float, bool], float] = {}
        """When the first job of a later submit starts. An array's members all ask the same."""
        self._openings: dict[tuple[Demand, Terms], tuple[float, float]] = {}
        """The last time that `_after_bookings` was asked about, and its answer."""
        self._wide_jobs: dict[str, list[tuple[float, PlannedJob]]] = {}
        """By host, the rank and plan of each planned job that takes several whole cards."""
        self._steps = self._compute()

    @property
    def is_obsolete(self) -> bool:
        """Whether the queue has been sorted into other subqueues since this forecast began.

        That happens when the first booking or maintenance is added, and when the last is removed.
        This forecast would then have to work out each job's times one by one.
        """
        return self._live.queue.with_terms != self._simulation.state.queue.with_terms

    def advance(self) -> bool:
        """Do about a millisecond of the work, and return whether the forecast is complete."""
        budget = _SLICE_COST + self._cache_miss_cost()
        for cost in self._steps:
            budget -= cost
            if self._cache_miss_cost() >= budget:
                return False
        return True

    def start_at(self, job: Job) -> float | None:
        """Return when a job should start."""
        return _finite_or_none(self._start_time(job))

    def soonest_start_at(self, job: Job) -> float | None:
        """Return when a job should start, assuming if need be that unknown run times are zero."""
        start = self.start_at(job)
        if start is not None or self._optimistic_simulation is None:
            return start
        plan = self._optimistic_simulation.planned.get(job.id)
        return plan.start if plan else None

    def finish_at(self, job: Job) -> float | None:
        """Return when a job should finish."""
        return _finite_or_none(self._finish_time(job))

    def array_finish_at(self, array_id: int) -> float | None:
        """Return when the last member of an array should finish."""
        return _finite_or_none(self._array_finish_time(array_id))

    def start_if_added(self, job: Job, *, waits: bool = False) -> float | None:
        """Return when a job would start if it were submitted now.

        Pass `waits` if a pass would not start the job at once, whatever room there is.
        """
        ready_at = max(queue_entry(job).ready_at, self.made_at)
        key = self._live.queue.key_of(job)
        start = self._start_by_rank(job, key, ready_at, waits=waits)
        return _finite_or_none(self._after_bookings(key, start))

    # Computing the forecast

    def _cache_miss_cost(self) -> float:
        """Return the cost of all fits and predictions so far, which no step can tell beforehand."""
        fleet = self._simulation.state.fleet
        fits = fleet.capacities.fit_count + fleet.when_empty.fit_count
        fits += self._live.fleet.when_empty.fit_count
        return _FIT_COST * fits + _PREDICTION_COST * self._live.runtimes.prediction_count

    def _compute(self) -> WorkSteps:
        simulation = self._simulation
        yield from simulation.load()
        yield from simulation.warm_caches(self._live)
        yield from self._add_blocked_to_simulation()
        yield from simulation.run()
        self._index_simulated_jobs()
        yield _SLICE_COST
        yield from self._backlog.extrapolate(
            simulation.now, reached_horizon=simulation.reached_horizon
        )
        yield from self._resolve_unsimulated_blocked()
        yield from self._find_last_finish()
        yield from self._simulate_optimistically()

    def _add_blocked_to_simulation(self) -> WorkSteps:
        """Count every blocked job towards its array, and simulate as many as could start."""
        for first in range(0, len(self._blocked_at_start), _BLOCKED_JOBS_PER_STEP):
            chunk = self._blocked_at_start[first : first + _BLOCKED_JOBS_PER_STEP]
            self._simulation.unfinished_members.update(blocked.job.array_id for blocked in chunk)
            yield len(chunk) / 5
        for blocked in self._blocked_at_start[:MAX_SIMULATED_STARTS]:
            self._simulation.add_blocked(blocked)
            yield 5

    def _index_simulated_jobs(self) -> None:
        simulation = self._simulation
        self._simulated = simulation.already_running | simulation.planned
        self.planned = [
            task for plan in simulation.planned.values() for task in (plan, *plan.other_ranks)
        ]
        for key, rank, plan in simulation.starts:
            self._backlog.pool_of(key).record_start(rank, plan.start)
            if key.demand.shape.exclusive and len(plan.gpu_indices) > 1:
                for task in (plan, *plan.other_ranks):
                    self._wide_jobs.setdefault(task.host, []).append((rank, task))
        array_ends = self._simulated_array_ends
        for plan in self._simulated.values():
            end = inf if plan.end is None else plan.end
            array_ends[plan.job.array_id] = max(array_ends.get(plan.job.array_id, end), end)

    def _resolve_unsimulated_blocked(self) -> WorkSteps:
        """Work out when the blocked jobs that the simulation did not start become ready.

        Parents come before their children, so one sweep in order of id settles every chain.
        """
        self._blocked_at_start.sort(key=lambda blocked: blocked.job.id)
        specs_seen: set[Spec] = set()
        for blocked in self._blocked_at_start:
            job = blocked.job
            if job.id in self._simulated:
                continue
            self._unsimulated_blocked[job.id] = job
            if job.spec not in self._unblockings:
                self._unblockings[job.spec] = _Unblocking(self._ready_time(blocked), job.id)
                yield 20 + 10 * len(blocked.parents)
            elif job.id % 1000 == 0:
                yield 500
            if job.spec in specs_seen:
                self._last_members[job.array_id][-1] = job
            else:
                specs_seen.add(job.spec)
                self._last_members[job.array_id].append(job)

    def _find_last_finish(self) -> WorkSteps:
        """Find when the queue is empty, leaving out the jobs that no host could run."""
        ends = list(self._simulated_array_ends.values())
        for jobs in self._last_members.values():
            for job in jobs:
                if self._backlog.slots(subqueue_key(job).demand):
                    ends.append(self._finish_time(job))
                yield 200 if self._live.queue.with_terms else 25
        self.queue_empty_at = _finite_or_none(max(ends, default=inf))

    def _simulate_optimistically(self) -> WorkSteps:
        """Simulate again with unknown run times as zero, if such jobs hold up the queue.

        Only the choice to spill needs the result, so only a fleet with Slurm pays for it.
        """
        state = self._simulation.state
        has_slurm = any(each.inventory.spec.slurm for each in state.fleet.capacities.values())
        if has_slurm and state.queue.by_demand and None in state.simulated_ends.values():
            simulation = Simulation(self._live, self.made_at, optimistic=True)
            self._optimistic_simulation = simulation
            yield from simulation.load()
            yield from simulation.warm_caches(self._live)
            yield from simulation.run()

    # Looking up one job

    def _start_time(self, job: Job) -> float:
        if job.live:
            return expected_start(job.live, max(job.live.assigned_at, self.made_at))
        if job.held:
            return inf
        plan = self._simulation.planned.get(job.id)
        if plan:
            return plan.start
        subqueue = self._live.queue.subqueue_of(job)
        key = subqueue.key if subqueue else self._live.queue.key_of(job)
        return self._after_bookings(key, self._unsimulated_start_time(job, key, subqueue))

    def _after_bookings(self, key: SubqueueKey, start: float) -> float:
        """Put off a start that was not simulated until bookings and maintenance allow it."""
        demand, terms = key.demand, key.terms
        if terms is None or start == inf:
            return start
        asked, opening = self._openings.get((demand, terms), (inf, inf))
        if not asked <= start <= opening:
            opening = self._live.availability.first_opening(demand, terms, start, when_empty=True)
            self._openings[demand, terms] = start, opening
        return opening

    def _unsimulated_start_time(
        self, job: Job, key: SubqueueKey, subqueue: Subqueue | None
    ) -> float:
        if job.id in self._unsimulated_blocked or job.id in self._live_blocked:
            return self._blocked_start_time(job, key)
        entry = queue_entry(job)
        start = self._backlog.start_time(key, entry)
        if start is not None:
            return start
        # The job was queued after the forecast began, perhaps behind others of its kind.
        jobs_ahead = 0
        if subqueue:
            last = self._simulation.last_entries.get(key, QueueEntry(0, 0, job))
            first_new = last._replace(job_id=last.job_id + 1)
            jobs_ahead = subqueue.position(entry) - subqueue.position(first_new)
        waits = subqueue is not None
        question = (job.spec, key, entry.ready_at, waits)
        if question not in self._late_starts:
            self._late_starts[question] = self._start_by_rank(job, key, entry.ready_at, waits=waits)
        return self._start_behind(self._late_starts[question], job, key, jobs_ahead)

    def _finish_time(self, job: Job) -> float:
        plan = self._simulated.get(job.id)
        if job.live and job.id not in self._simulation.already_running:
            # The job started after the forecast began.
            now = max(job.live.assigned_at, self.made_at)
            end = self._live.runtimes.expected_end(job.live, now, DISPLAY_MAX_AGE_S)
        elif plan and (job.live or job.id in self._simulation.planned):
            end = plan.end
        else:
            return self._start_time(job) + self._backlog.runtime_s(job)
        return inf if end is None else end

    def _array_finish_time(self, array_id: int) -> float:
        ends = [self._finish_time(job) for job in self._last_members.get(array_id, ())]
        if array_id in self._simulated_array_ends:
            ends.append(self._simulated_array_ends[array_id])
        return max(ends, default=inf)

    def _ready_time(self, blocked: BlockedJob) -> float:
        """Return when everything that a blocked job waits for should have happened."""
        times = [self.made_at, blocked.until or 0, *map(self._array_finish_time, blocked.arrays)]
        for block in blocked.parents.blocks():
            if block not in self._block_finish_times:
                self._block_finish_times[block] = self._last_finish(blocked.parents.within(block))
            times.append(self._block_finish_times[block])
        return max(times)

    def _last_finish(self, job_ids: Iterable[int]) -> float:
        """Return when the last of some jobs ends, given their ids in ascending order.

        Members of an array that joined one subqueue together run equally long and start in order,
        so only the last of them is looked up.
        """
        jobs = []
        last_queued: dict[tuple[Spec, int, float | None], Job] = {}
        find_queued = self._live.queue.find_job
        for job_id in job_ids:
            if job_id in self._simulated:
                jobs.append(self._simulated[job_id].job)
            elif job_id in self._unsimulated_blocked:
                jobs.append(self._unsimulated_blocked[job_id])
            elif job := find_queued(job_id):
                last_queued[job.spec, id(job.adjustments), job.ready_at] = job
            else:
                return inf
        return max(map(self._finish_time, [*jobs, *last_queued.values()]), default=0)

    def _blocked_start_time(self, job: Job, key: SubqueueKey) -> float:
        if job.id not in self._unsimulated_blocked:
            # The job became blocked after the forecast began. Noting it first ends any recursion.
            self._unsimulated_blocked[job.id] = job
            ready_at = self._ready_time(self._live_blocked[job.id])
            self._unblockings.setdefault(job.spec, _Unblocking(ready_at, job.id))
        if job.spec not in self._unblockings:
            return inf
        ready_at, first_job_id = self._unblockings[job.spec]
        jobs_ahead = 0 if job.id == first_job_id else job.id - (job.array_id or job.id)
        first_start = max(ready_at, self._start_by_rank(job, key, ready_at))
        return self._start_behind(first_start, job, key, jobs_ahead)

    def _start_behind(self, first_start: float, job: Job, key: SubqueueKey, ahead: int) -> float:
        """Return the start of a job behind that many jobs of its kind, which run in waves."""
        concurrency = self._backlog.concurrency(key)
        waves = ahead // concurrency if concurrency else 0
        return first_start + waves * self._backlog.runtime_s(job) if waves > 0 else first_start

    def _start_by_rank(
        self, job: Job, key: SubqueueKey, ready_at: float, *, waits: bool = False
    ) -> float:
        """Return the start of a job that neither the simulation nor the backlog has.

        The job takes the turn of the first start in its pool that it outranks. In a booking of its
        own it needs no turn.
        """
        start = self._backlog.start_time_if_appended(key)
        if start is not None:
            return start
        if ready_at == inf:
            return inf
        start = self._start_in_turn(job, key, ready_at, waits=waits)
        if key.terms and not self._live.blocking_cap(key):
            return min(start, holder_start(self._live, key, max(ready_at, self.made_at)))
        return start

    def _start_in_turn(self, job: Job, key: SubqueueKey, ready_at: float, *, waits: bool) -> float:
        pool = self._backlog.pool_of(key)
        rank = self._live.ranking(self.made_at).rank(key, job, ready_at)
        turn = bisect_right(pool.ranks, rank)
        soonest = self._earliest_fit_time(key, at_horizon=False)
        if turn < len(pool.start_times):
            start = max(soonest, pool.start_times[turn])
            if start > self.made_at or waits:
                return self._start_after_wide_jobs(job, key.demand, rank, start)
            return start

        # The job outranks nobody, so it starts in room that is free now or comes after all others.
        fits_now = soonest <= self.made_at
        kept_out = waits or self._live.blocking_cap(key) is not None
        if (fits_now and not kept_out) or (not fits_now and not pool.start_times):
            return soonest
        if self._simulation.reached_horizon and pool.next_start < inf:
            return max(soonest, pool.next_start)
        after_all = self._earliest_fit_time(key, at_horizon=True)
        return inf if kept_out and after_all <= self.made_at else after_all

    def _start_after_wide_jobs(self, job: Job, demand: Demand, rank: float, start: float) -> float:
        """Delay a start until enough hosts are clear of the higher-ranked wide jobs planned.

        Small jobs pass a wide one on other hosts, so their turn may be of no use to a job that does
        not fit those hosts.
        """
        if not (demand.shape.gpus and self._wide_jobs):
            return start
        empty = self._live.fleet.when_empty
        starts = []
        for host in empty.candidates(demand):
            start_here = start
            other_cards = len(empty[host].inventory.cards) - demand.shape.gpus
            for wide_rank, plan in self._wide_jobs.get(host, ()):
                in_the_way = wide_rank <= rank and len(plan.gpu_indices) > other_cards
                if in_the_way and start_here + self._backlog.runtime_s(job) > plan.start:
                    start_here = max(start_here, inf if plan.end is None else plan.end)
            if start_here == start and demand.shape.nodes == 1:
                return start
            starts.append(start_here)
        return max(sorted(starts)[: demand.shape.nodes], default=inf)

    def _earliest_fit_time(self, key: SubqueueKey, *, at_horizon: bool) -> float:
        """Return when a job first fits if nothing else starts, from now or from the horizon."""
        state = self._simulation.state if at_horizon else self._live
        now = self._simulation.now if at_horizon else self.made_at
        demand, terms = key.demand, key.terms
        if state.has_room(demand, terms, now):
            return now
        question = (demand, terms, at_horizon)
        if question not in self._earliest_fits:
            self._earliest_fits[question] = earliest_start(state, demand, terms, now)
        return self._earliest_fits[question]


def _finite_or_none(time: float) -> float | None:
    return time if time < inf else None
