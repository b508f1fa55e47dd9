"""When each job should start and finish: simulated up to a horizon, and extrapolated beyond it."""

from bisect import bisect_right
from collections.abc import Mapping
from math import inf

from gpudeck_broker.core.model import Blocked, Job, Spec
from gpudeck_broker.core.scheduler.backlog import Backlog, pool_of
from gpudeck_broker.core.scheduler.board import Board
from gpudeck_broker.core.scheduler.fit import Need
from gpudeck_broker.core.scheduler.lanes import LaneKey, entry_of, key_of
from gpudeck_broker.core.scheduler.lengths import SHOWN_FOR_S, expected_start
from gpudeck_broker.core.scheduler.order import Order
from gpudeck_broker.core.scheduler.reservation import first_opening
from gpudeck_broker.core.scheduler.simulation import MOST_STARTS, Planned, Simulation, Steps

# In rough microseconds.
_SLICE, _FIT, _PREDICTION = 1200, 8, 200
_CHUNK = 4000


class Forecast:
    """Inside, a time that cannot be told is infinite; outside it is None."""

    def __init__(self, live: Board, now: float, blocked: Mapping[int, Blocked]) -> None:
        self.made_at = now
        self.drains_at: float | None = None
        self.planned: list[Planned] = []
        """The jobs that have yet to start, up to the horizon, in order of start."""
        self._live, self._still_blocked = live, blocked
        self._blocked = list(blocked.values())
        self._sim = Simulation(live, now)
        self._backlog = Backlog(self._sim.board, now)
        self._known: dict[int, Planned] = {}
        self._last_members = self._sim.last_members
        self._array_ends: dict[int | None, float] = {}
        self._released: dict[Spec, tuple[float, int]] = {}
        """For blocked jobs beyond the horizon: when, and the id of the first of them."""
        self._blocked_jobs: dict[int, Job] = {}
        self._openings: dict[tuple[Need, bool], float] = {}
        self._wide: dict[str, list[tuple[float, Planned]]] = {}
        """By host, the planned jobs that take several whole cards, with their ranks."""
        self._hopeful: Simulation | None = None
        self._steps = self._work()

    def advance(self) -> bool:
        """Does a slice of the work, and says whether all is done."""
        budget = _SLICE + self._counted_work()
        for cost in self._steps:
            budget -= cost
            if self._counted_work() >= budget:
                return False
        return True

    def start_at(self, job: Job) -> float | None:
        return _told(self._start(job))

    def soonest_start_at(self, job: Job) -> float | None:
        """Behind a job of unknown length: the start if that one took no time."""
        if (start := self.start_at(job)) is not None or self._hopeful is None:
            return start
        if plan := self._hopeful.planned.get(job.id):
            return plan.start
        return None

    def finish_at(self, job: Job) -> float | None:
        return _told(self._finish(job))

    def array_finish_at(self, array_id: int) -> float | None:
        return _told(self._array_end(array_id))

    def start_if_added(self, job: Job, *, waits: bool = False) -> float | None:
        """`waits` if a pass would not start it, whatever room there is."""
        since = max(entry_of(job)[0], self.made_at)
        return _told(self._newcomer(job, key_of(job), since, waits=waits))

    def _counted_work(self) -> float:
        fleet = self._sim.board.fleet
        fits = fleet.rooms.fits + fleet.emptied.fits + self._live.fleet.emptied.fits
        return _FIT * fits + _PREDICTION * self._live.lengths.predictions

    def _work(self) -> Steps:
        sim = self._sim
        yield from sim.load()
        yield from sim.warm(self._live)
        yield from self._count_blocked()
        for blocked in self._blocked[:MOST_STARTS]:
            sim.block(blocked)
            yield 5 + len(blocked.parents)
        yield from sim.play()
        self._known = sim.live | sim.planned
        self.planned = list(sim.planned.values())
        for (key, rank, at), plan in zip(sim.served, self.planned, strict=True):
            self._backlog.pools[pool_of(key)].note(rank, at)
            if key.need.shape.exclusive and len(plan.gpu_indices) > 1:
                self._wide.setdefault(plan.host, []).append((rank, plan))
        for plan in self._known.values():
            end, array_id = inf if plan.end is None else plan.end, plan.job.array_id
            self._array_ends[array_id] = max(self._array_ends.get(array_id, end), end)
        yield _SLICE
        yield from self._backlog.spread(sim.now, moving=sim.cut_short)
        yield from self._release_blocked()
        yield from self._find_last_end()
        yield from self._hope()

    def _hope(self) -> Steps:
        """Only the choice to spill needs it, so only a fleet with Slurm pays for it."""
        board = self._sim.board
        has_slurm = any(room.frame.site.slurm for room in board.fleet.rooms.values())
        if has_slurm and board.queue.groups and None in board.ends.values():
            self._hopeful = Simulation(self._live, self.made_at, hopeful=True)
            yield from self._hopeful.load()
            yield from self._hopeful.warm(self._live)
            yield from self._hopeful.play()

    def _count_blocked(self) -> Steps:
        for at in range(0, len(self._blocked), _CHUNK):
            chunk = self._blocked[at : at + _CHUNK]
            self._sim.members.update(blocked.job.array_id for blocked in chunk)
            yield len(chunk) / 5

    def _release_blocked(self) -> Steps:
        """Parents come before their children, so one sweep in order of id settles every chain."""
        self._blocked.sort(key=lambda blocked: blocked.job.id)
        last: dict[Spec, Job] = {}
        for blocked in self._blocked:
            job = blocked.job
            if job.id in self._known:
                continue
            self._blocked_jobs[job.id] = job
            if job.spec not in self._released:
                self._released[job.spec] = self._ready_at(blocked), job.id
                yield 20 + 10 * len(blocked.parents)
            elif job.id % 1000 == 0:
                yield 500
            if last.setdefault(job.spec, job) is job:
                self._last_members[job.array_id].append(job)
            else:
                self._last_members[job.array_id][-1] = job

    def _find_last_end(self) -> Steps:
        ends = list(self._array_ends.values())
        for jobs in self._last_members.values():
            for job in jobs:
                if self._backlog.slots(key_of(job).need):
                    ends.append(self._finish(job))
                yield 25
        self.drains_at = _told(max(ends, default=inf))

    def _ready_at(self, blocked: Blocked) -> float:
        times = [self.made_at, blocked.until or 0, *map(self._array_end, blocked.arrays)]
        for parent_id in blocked.parents:
            plan = self._known.get(parent_id)
            parent = plan.job if plan else self._blocked_jobs.get(parent_id)
            parent = parent or self._live.queue.job(parent_id)
            times.append(self._finish(parent) if parent else inf)
        return max(times)

    def _array_end(self, array_id: int) -> float:
        ends = [self._finish(job) for job in self._last_members.get(array_id, ())]
        if array_id in self._array_ends:
            ends.append(self._array_ends[array_id])
        return max(ends, default=inf)

    def _finish(self, job: Job) -> float:
        plan = self._known.get(job.id)
        if job.live and job.id not in self._sim.live:
            end = self._live.lengths.end(
                job.live, max(job.live.assigned_at, self.made_at), SHOWN_FOR_S
            )
        elif plan and (job.live or job.id in self._sim.planned):
            end = plan.end
        else:
            return self._start(job) + self._backlog.length_s(job)
        return inf if end is None else end

    def _start(self, job: Job) -> float:
        if job.live:
            return expected_start(job.live, max(job.live.assigned_at, self.made_at))
        if job.held:
            return inf
        if plan := self._sim.planned.get(job.id):
            return plan.start
        lane = self._live.queue.lane_of(job)
        key, entry = lane.key if lane else key_of(job), entry_of(job)
        if job.id in self._blocked_jobs or job.id in self._still_blocked:
            return self._blocked_start(job, key)
        if (start := self._backlog.start(key, entry)) is not None:
            return start
        since, last_id, _ = self._sim.last_entries.get(key, (0, 0, job))
        ahead = lane.position(entry) - lane.position((since, last_id + 1, job)) if lane else 0
        return self._behind(self._newcomer(job, key, entry[0], waits=bool(lane)), job, key, ahead)

    def _blocked_start(self, job: Job, key: LaneKey) -> float:
        if job.id in self._blocked_jobs and job.spec in self._released:
            ready_at, first_id = self._released[job.spec]
            ahead = (job.array_index or 0) if job.id != first_id else 0
        elif (blocked := self._still_blocked.get(job.id)) and job.id not in self._blocked_jobs:
            self._blocked_jobs[job.id] = job
            self._released.setdefault(job.spec, (self._ready_at(blocked), job.id))
            return self._blocked_start(job, key)
        else:
            return inf
        return self._behind(max(ready_at, self._newcomer(job, key, ready_at)), job, key, ahead)

    def _behind(self, first_start: float, job: Job, key: LaneKey, ahead: int) -> float:
        """The start of a job with that many of its like ahead of it."""
        width = self._backlog.width(key)
        waves = ahead // width if width else 0
        return first_start + waves * self._backlog.length_s(job) if waves > 0 else first_start

    def _newcomer(self, job: Job, key: LaneKey, since: float, *, waits: bool = False) -> float:
        """The start of a job that the simulation did not have."""
        if (start := self._backlog.after(key)) is not None:
            return start
        if since == inf:
            return inf
        pool = self._backlog.pools[pool_of(key)]
        rank = Order(self._live, self.made_at).rank(key, job, since)
        turn = bisect_right(pool.ranks, rank)
        soonest = self._opening(key.need, at_horizon=False)
        if turn < len(pool.times):
            start = max(soonest, pool.times[turn])
            if start > self.made_at or waits:
                return self._after_wide_jobs(job, key.need, rank, start)
            return start
        has_room = soonest <= self.made_at
        kept_out = waits or self._live.cap_on(key)
        if (has_room and not kept_out) or (not has_room and not pool.times):
            return soonest
        if self._sim.cut_short and pool.at < inf:
            return max(soonest, pool.at)
        later = self._opening(key.need, at_horizon=True)
        return inf if kept_out and later <= self.made_at else later

    def _after_wide_jobs(self, job: Job, need: Need, rank: float, start: float) -> float:
        """Small jobs pass a wide one on other hosts, which a newcomer may not fit."""
        if not (need.shape.gpus and self._wide):
            return start
        rooms, best = self._live.fleet.emptied, inf
        for host in rooms.spots(need):
            at, spare = start, len(rooms[host].frame.cards) - need.shape.gpus
            for its_rank, plan in self._wide.get(host, ()):
                in_the_way = its_rank <= rank and len(plan.gpu_indices) > spare
                if in_the_way and at + self._backlog.length_s(job) > plan.start:
                    at = max(at, inf if plan.end is None else plan.end)
            if at == start:
                return start
            best = min(best, at)
        return best

    def _opening(self, need: Need, *, at_horizon: bool) -> float:
        board, now = (self._sim.board, self._sim.now) if at_horizon else (self._live, self.made_at)
        if board.fleet.rooms.spots(need):
            return now
        if (need, at_horizon) not in self._openings:
            found = first_opening(board, need, now)
            self._openings[need, at_horizon] = found.at if found and found.known else inf
        return self._openings[need, at_horizon]


def _told(time: float) -> float | None:
    return time if time < inf else None
