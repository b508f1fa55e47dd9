"""The scheduler played forward on a copy of its board, up to a horizon."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from gpudeck_broker.core.model import Blocked, Job
from gpudeck_broker.core.scheduler.board import Board
from gpudeck_broker.core.scheduler.fit import Spot
from gpudeck_broker.core.scheduler.lanes import Entry, LaneKey
from gpudeck_broker.core.scheduler.ledger import Tenancy, tenancy_of
from gpudeck_broker.core.scheduler.lengths import SHOWN_FOR_S, expected_start
from gpudeck_broker.core.scheduler.order import Order
from gpudeck_broker.core.scheduler.placement import gpu_share, hold_at
from gpudeck_broker.core.scheduler.room import Hold
from gpudeck_broker.core.scheduler.rounds import Round, Start

MOST_STARTS = 300
_LEAST_PASSES, _MOST_PASSES = 10, 600
_MOST_LOOKS = 30_000

Steps = Iterator[float]
"""Work done in steps, each of which yields its rough cost in microseconds."""

Parent = tuple[str, int]


class Planned(NamedTuple):
    job: Job
    host: str
    gpu_indices: tuple[int, ...]
    start: float
    end: float | None


class Simulation:
    def __init__(self, live: Board, now: float, *, hopeful: bool = False) -> None:
        """A job of unknown length never ends, or if `hopeful` ends at once."""
        self._hopeful = hopeful
        self.board = live.fork()
        self.now = self.began = now
        self.live: dict[int, Planned] = {}
        self.planned: dict[int, Planned] = {}
        self.served: list[tuple[LaneKey, float, float]] = []
        """The lane, rank and time of each start."""
        self.cut_short = False
        self.members: Counter[int | None] = Counter()
        """Of each array, the members that have not ended."""
        self.last_members: dict[int | None, list[Job]] = defaultdict(list)
        """The last job of each array in each lane; jobs in no array count as one array."""
        self.last_entries: dict[LaneKey, Entry] = {}
        self._lanes = list(live.queue.lanes())
        self._order = Order(live, now)
        self._events: list[tuple[float, int, tuple[str, Hold, Tenancy] | Job]] = []
        self._serial = count()
        self._children: dict[Parent, list[Job]] = defaultdict(list)
        self._waits: Counter[Job] = Counter()

    def load(self) -> Steps:
        for lane in self._lanes:
            if lane.entries:
                self.board.queue.copy_lane(lane)
                self.last_entries[lane.key] = lane.entries[-1]
                self.members.update(lane.members)
                for job in lane.last_jobs():
                    self.last_members[job.array_id].append(job)
            yield 8 + len(lane.entries) / 100 + 2 * len(lane.members)
        for host, room in list(self.board.fleet.rooms.items()):
            for hold in room.holds:
                self._load_hold(host, hold)
                yield 15

    def warm(self, live: Board) -> Steps:
        """Works out in small steps what the first pass would otherwise do in one."""
        for need, group in list(self.board.queue.groups.items()):
            # The live fleet's answer is kept for the next forecast.
            for rooms in (live.fleet.emptied, self.board.fleet.emptied, self.board.fleet.rooms):
                yield len(rooms.spots(need)) / 100
            for lane in group.values():
                self._order.of_head(lane)
                yield 3

    def block(self, blocked: Blocked) -> None:
        job = blocked.job
        parents = [("job", id_) for id_ in blocked.parents]
        parents += [("array", id_) for id_ in blocked.arrays]
        for parent in parents:
            self._children[parent].append(job)
        self._waits[job] = len(parents) + 1
        heappush(self._events, (max(blocked.until or 0, self.now), next(self._serial), job))

    def play(self) -> Steps:
        lanes = sum(map(len, self.board.queue.groups.values()))
        for _ in range(min(_MOST_PASSES, _LEAST_PASSES + _MOST_LOOKS // (lanes + 1))):
            self._fire_events()
            round_ = Round(self.board, self.now)
            for start in round_.starts():
                self._start(start)
                yield 80
                if len(self.planned) >= MOST_STARTS:
                    self.cut_short = bool(self.board.queue.groups or self._waits)
                    return
            self.board.awaited = round_.awaited or self.board.awaited
            yield 40 + round_.looked_at + 2 * len(self.board.queue.groups)
            if not self._events or not (self.board.queue.groups or self._waits):
                return
            self.now = self._events[0][0]
        self.cut_short = True

    def spot_in_first_pass(self, job: Job) -> Spot | None:
        for _ in self.load():
            pass
        for start in Round(self.board, self.now).starts():
            if start.job is job:
                return start.spot
            self._start(start)
            if len(self.planned) >= MOST_STARTS:
                break
        return None

    def _load_hold(self, host: str, hold: Hold) -> None:
        attempt, now = hold.attempt, self.now
        if attempt is None:
            return
        end = self.board.ends[hold] = self.board.lengths.end(attempt, now, SHOWN_FOR_S)
        if not attempt.given_up:
            indices, start = tuple(attempt.task.claim.gpu_indices), expected_start(attempt, now)
            self.live[attempt.job.id] = Planned(attempt.job, host, indices, start, end)
            self.members[attempt.job.array_id] += 1
        self._end_at(end, host, hold, tenancy_of(attempt.job, attempt.task.gpu_share, hold.cpus))

    def _start(self, start: Start) -> None:
        job, lane, spot = start
        board, now, shape = self.board, self.now, lane.key.need.shape
        self.served.append((lane.key, self._order.of_head(lane), now))
        board.queue.pop(lane)
        lane.note_start(now)
        room = board.fleet.rooms[spot.host]
        cards = [room.frame.cards[at] for at in spot.cards]
        model = cards[0].model if cards else None
        estimate = board.lengths.estimate(job, self.began, model, SHOWN_FOR_S)
        hold = hold_at(spot, room.frame, shape, job, now)
        end = board.ends[hold] = None if estimate is None else now + estimate.p50_s
        board.fleet.rooms.put(room.copy().add(hold))
        tenancy = tenancy_of(job, gpu_share(spot, room.frame, shape), shape.cpus)
        board.ledger.open(tenancy, now, now)
        self._end_at(end, spot.host, hold, tenancy)
        indices = tuple(card.number for card in cards)
        self.planned[job.id] = Planned(job, spot.host, indices, now, end)

    def _end_at(self, end: float | None, host: str, hold: Hold, tenancy: Tenancy) -> None:
        end = self.now if end is None and self._hopeful else end
        if end is not None:
            heappush(self._events, (end, next(self._serial), (host, hold, tenancy)))

    def _fire_events(self) -> None:
        while self._events and self._events[0][0] <= self.now:
            event = heappop(self._events)[2]
            if isinstance(event, Job):
                self._release(event)
            else:
                self._end(*event)

    def _end(self, host: str, hold: Hold, tenancy: Tenancy) -> None:
        rooms = self.board.fleet.rooms
        rooms.put(rooms[host].copy().remove(hold))
        self.board.ledger.close(tenancy, self.now)
        self.members[tenancy.array_id] -= 1
        children = self._children.pop(("job", hold.job.id), []) if hold.job else []
        if tenancy.array_id is not None and self.members[tenancy.array_id] <= 0:
            children += self._children.pop(("array", tenancy.array_id), [])
        for child in children:
            self._release(child)

    def _release(self, job: Job) -> None:
        self._waits[job] -= 1
        if self._waits[job] <= 0:
            del self._waits[job]
            self.board.queue.push(job, self.now)
