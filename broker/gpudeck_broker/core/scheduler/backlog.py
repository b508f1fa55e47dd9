"""The queue beyond a forecast's horizon, treated as work that flows through the fleet."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from math import ceil, inf, log

from gpudeck_broker.core.model import Job, Shape
from gpudeck_broker.core.scheduler.board import Board
from gpudeck_broker.core.scheduler.fit import SLACK, Need, fitting_cards
from gpudeck_broker.core.scheduler.lanes import FRONT, Entry, Lane, LaneKey
from gpudeck_broker.core.scheduler.lengths import SHOWN_FOR_S
from gpudeck_broker.core.scheduler.order import Order
from gpudeck_broker.core.scheduler.room import Room
from gpudeck_broker.core.scheduler.simulation import Steps

_MOST_BATCHES = 500
_HOSTS_SAMPLED = 16

PoolKey = tuple[bool, str | None]


def pool_of(key: LaneKey) -> PoolKey:
    """Jobs in different pools are taken not to be in each other's way."""
    return bool(key.need.shape.gpus), key.need.shape.host


@dataclass(slots=True)
class Pool:
    at: float
    """When the work so far is handed out; infinite once that cannot be told."""
    clogged: float = 0
    """The part of the pool that jobs of unknown length have taken."""
    ranks: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def note(self, rank: float, at: float) -> None:
        self.ranks.append(max([rank, *self.ranks[-1:]]))
        self.times.append(at)


@dataclass(slots=True)
class _Course:
    """From each position in a lane on: when that job starts, and the time between starts."""

    lane: Lane
    positions: list[int] = field(default_factory=list)
    paces: list[tuple[float, float]] = field(default_factory=list)

    def start(self, position: int) -> float:
        batch = bisect_right(self.positions, position) - 1
        at, step_s = self.paces[batch]
        return at + step_s * (position - self.positions[batch])


class Backlog:
    def __init__(self, board: Board, began: float) -> None:
        self.pools: dict[PoolKey, Pool] = defaultdict(lambda: Pool(inf))
        self._board, self._began = board, began
        self._courses: dict[LaneKey, _Course] = {}
        self._slots: dict[Need, float] = {}

    def start(self, key: LaneKey, entry: Entry) -> float | None:
        """None if the job is not part of the backlog."""
        course = self._courses.get(key)
        if course is None or entry[:2] > course.lane.entries[-1][:2]:
            return None
        return course.start(course.lane.position(entry))

    def after(self, key: LaneKey) -> float | None:
        """When one more job at the end of that lane would start."""
        course = self._courses.get(key)
        return None if course is None else course.start(len(course.lane.entries))

    def length_s(self, job: Job) -> float:
        estimate = self._board.lengths.estimate(job, self._began, None, SHOWN_FOR_S)
        return inf if estimate is None else estimate.p50_s

    def width(self, key: LaneKey) -> float:
        """How many jobs of the lane can run at once."""
        shape, cap = key.need.shape, self._board.gpu_cap(key)
        under_cap = inf
        if cap is not None and shape.gpus:
            under_cap = (cap + SLACK) // self._board.fleet.gpu_range(key.need).least
        return min(self.slots(key.need), key.max_parallel or inf, under_cap)

    def slots(self, need: Need) -> float:
        if need not in self._slots:
            rooms = self._board.fleet.emptied
            hosts = list(rooms.spots(need))
            sample = hosts[:: ceil(len(hosts) / _HOSTS_SAMPLED) or 1]
            found = sum(_slots_in(need.shape, rooms[host]) for host in sample)
            self._slots[need] = found * len(hosts) / len(sample) if sample else 0
        return self._slots[need]

    def spread(self, now: float, *, moving: bool) -> Steps:
        """Hands out the board's queue in batches. If not `moving`, no known end makes room."""
        lanes = list(self._board.queue.lanes())
        size = ceil(sum(len(lane.entries) for lane in lanes) / _MOST_BATCHES)
        order, heap = Order(self._board, now), []
        opened: set[PoolKey] = set()
        for lane in lanes:
            if moving and pool_of(lane.key) not in opened:
                opened.add(pool_of(lane.key))
                self.pools[pool_of(lane.key)].at = self._first_end(lane.key.need.shape, now)
                yield len(self._board.ends) / 4
            self._courses[lane.key] = _Course(lane)
            heap.append((order.of_head(lane), lane.head.id, 0, order[lane.key.owner], lane))
            yield 5
        heapify(heap)
        while heap:
            rank, job_id, position, handicap, lane = heappop(heap)
            owner = lane.key.owner
            if order[owner] > handicap:
                rank += order[owner] - handicap
                heappush(heap, (rank, job_id, position, order[owner], lane))
                yield 3
                continue
            self._hand_out(lane, position, min(size, len(lane.entries) - position), rank, order)
            if (position := position + size) < len(lane.entries):
                rank = self._rank(lane, position, order)
                heappush(heap, (rank, lane.entries[position][1], position, order[owner], lane))
            yield 30

    def _rank(self, lane: Lane, position: int, order: Order) -> float:
        since, _, job = lane.entries[position]
        course = self._courses[lane.key]
        front_since = course.start(position - FRONT) if position >= FRONT else lane.front_since
        return order.rank(lane.key, job, since, front_since)

    def _hand_out(self, lane: Lane, position: int, count: int, rank: float, order: Order) -> None:
        key, course = lane.key, self._courses[lane.key]
        pool, width = self.pools[pool_of(key)], self.width(key)
        length_s = self.length_s(lane.entries[position][2])
        at = max(pool.at, course.start(position) if position else 0) if width else inf
        course.positions.append(position)
        course.paces.append((at, length_s / width if width and length_s < inf else 0))
        if not width:
            return
        pool.note(rank, pool.at)
        part = count / self.slots(key.need)
        if length_s < inf:
            pool.at += part * length_s
            gain = part * length_s * log(2) / self._board.policy.fair_share_half_life_s
            order[key.owner] = min(order[key.owner] + gain * order.most_s, order.most_s)
            return
        pool.clogged += part
        if pool.clogged >= 1 - SLACK:
            pool.at = inf
        if position + count > width:
            course.paces[-1] = (inf, 0)

    def _first_end(self, shape: Shape, now: float) -> float:
        ends = [
            self._board.ends.get(hold)
            for host, room in self._board.fleet.rooms.items()
            if shape.host in (None, host)
            for hold in room.holds
            if hold.cards or not shape.gpus
        ]
        return min((inf if end is None else end for end in ends), default=now)


def _slots_in(shape: Shape, room: Room) -> float:
    if slurm := room.frame.site.slurm:
        return slurm.max_pending
    cards = fitting_cards(shape, room)
    shared = shape.vram_gb and not shape.exclusive
    places = (
        sum(max(room.free_gb[at] // shape.vram_gb, 1) for at in cards) if shared else len(cards)
    )
    wants = ((places, shape.gpus), (room.cpus, shape.cpus), (room.ram_gb, shape.ram_gb))
    return max(min(((has + SLACK) // each for has, each in wants if each), default=1000), 1)
