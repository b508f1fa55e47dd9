"""One scheduling pass: in order, with reservations for those that cannot start, then backfill."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduling.board import Board, Order
from gpudeck_broker.core.scheduling.fit import Need, Spot, fit
from gpudeck_broker.core.scheduling.lanes import Lane
from gpudeck_broker.core.scheduling.reservation import (
    Promise,
    Reservation,
    host_to_await,
    once_cleared,
)

_MOST_RESERVATIONS = 4
_MOST_BACKFILL_LANES = 48

Ranked = tuple[float, int, Lane]


class Start(NamedTuple):
    job: Job
    lane: Lane
    spot: Spot


class Round:
    """Changes nothing itself. The caller puts each start on the board before asking for the next."""

    def __init__(self, board: Board, now: float) -> None:
        self.reserved: dict[str, Reservation] = {}
        self.awaited: dict[Job, tuple[str, float]] = {}
        self.looked_at = 0
        """A count of the work done."""
        self._board, self._now = board, now
        self._order = Order(board, now)
        self._blocked: list[Lane] = []
        self._tries_left = _MOST_RESERVATIONS
        self._held_back: list[Lane] = []

    def starts(self) -> Iterator[Start]:
        for start in self._all_starts():
            yield start
            self._order.pop(start.lane.key.owner, None)
            if kept := self.reserved.get(start.spot.host):
                self.reserved[kept.host] = kept.renewed()

    def _all_starts(self) -> Iterator[Start]:
        board = self._board
        if board.promises:
            yield from self._promised()
        if any(map(board.fleet.rooms.spots, board.queue.groups)):
            yield from self._in_order()
            yield from self._backfill()

    def _promised(self) -> Iterator[Start]:
        board = self._board
        for job, host in list(board.promises.items()):
            lane = board.queue.lane_of(job)
            spot = lane and board.fleet.rooms.spots(lane.key.need).get(host)
            if lane and spot and self._within_caps(lane, spot):
                yield Start(job, lane, spot)
        for job, host in board.promises.items():
            lane = board.queue.lane_of(job)
            waits = lane and host in board.fleet.rooms and host not in self.reserved
            if lane and waits and job not in once_cleared(board, host, self._now)[1]:
                self.reserved[host] = Promise(board, job, lane.key.need, host, self._now)

    def _in_order(self) -> Iterator[Start]:
        """Each need has a heap of its lanes, and is dropped whole once nothing fits it."""
        heaps = [self._heap(list(group.values())) for group in self._board.queue.groups.values()]
        tops = [(heap[0][0], heap[0][1], heap) for heap in heaps]
        heapify(tops)
        while tops:
            heap = heappop(tops)[2]
            yield from self._serve(heap)
            if heap:
                heappush(tops, (heap[0][0], heap[0][1], heap))

    def _serve(self, heap: list[Ranked]) -> Iterator[Start]:
        rank, _, lane = heappop(heap)
        need = lane.key.need
        if (ranked := self._ranked(lane))[0] > rank:
            heappush(heap, ranked)
        elif self._board.cap_on(lane.key):
            return
        elif not self._board.fleet.rooms.spots(need):
            self._blocked.append(lane)
            heap.clear()
        elif (spot := self._clear_spot(need)) is None:
            self._held_back.append(lane)
            if len(self._held_back) >= _MOST_BACKFILL_LANES:
                heap.clear()
        elif self._within_caps(lane, spot):
            yield Start(lane.head, lane, spot)
            if lane.entries:
                heappush(heap, self._ranked(lane))

    def _backfill(self) -> Iterator[Start]:
        """Jobs that should be gone before the reserved room is wanted, the shorter first."""
        if not self._held_back:
            return
        spots = self._board.fleet.rooms.spots
        lanes = [lane for lane in self._held_back[:_MOST_BACKFILL_LANES] if spots(lane.key.need)]
        heap = [self._backfill_ranked(lane) for lane in lanes]
        heapify(heap)
        while heap:
            lane = heappop(heap)[2]
            end = self._now + self._length_s(lane.head)
            in_time = [
                spot
                for host, spot in spots(lane.key.need).items()
                if host not in self.reserved or end <= self.reserved[host].until
            ]
            if in_time and self._within_caps(lane, spot := min(in_time)):
                yield Start(lane.head, lane, spot)
                if lane.entries:
                    heappush(heap, self._backfill_ranked(lane))

    def _clear_spot(self, need: Need) -> Spot | None:
        """The best spot that takes nothing from a reservation."""
        self._reserve()
        spots = self._board.fleet.rooms.spots(need)
        if self.reserved.keys().isdisjoint(spots.keys()):
            return min(spots.values())
        clear = (
            fit(need, self.reserved[host].spare) if host in self.reserved else spot
            for host, spot in spots.items()
        )
        return min(filter(None, clear), default=None)

    def _reserve(self) -> None:
        """Put off until a later job could start, since until then nobody needs keeping out."""
        board, now = self._board, self._now
        for lane in self._blocked:
            job, need = lane.head, lane.key.need
            if not self._tries_left or len(self.reserved) == len(board.fleet.rooms):
                break
            if job in board.promises:
                continue
            if choice := host_to_await(board, job, need, now, self.reserved):
                self._tries_left -= 1
                self.awaited[job] = choice
                self.reserved[choice[0]] = Reservation(board, job, need, choice[0], now)
        self._blocked.clear()

    def _within_caps(self, lane: Lane, spot: Spot) -> bool:
        return not self._board.cap_at(lane.key, spot)

    def _heap(self, lanes: list[Lane]) -> list[Ranked]:
        self.looked_at += len(lanes)
        heap = [self._ranked(lane) for lane in lanes]
        heapify(heap)
        return heap

    def _ranked(self, lane: Lane) -> Ranked:
        since, job_id, _ = lane.entries[0]
        return self._order.rank(lane.key, since), job_id, lane

    def _backfill_ranked(self, lane: Lane) -> Ranked:
        rank, job_id, _ = self._ranked(lane)
        return rank + self._length_s(lane.head), job_id, lane

    def _length_s(self, job: Job) -> float:
        estimate = self._board.lengths.estimate(job, self._now)
        if estimate is None:
            return inf
        return estimate.p50_s if estimate.curve else estimate.p90_s
