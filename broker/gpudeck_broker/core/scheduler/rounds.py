"""One scheduling pass: in order, with reservations for those that cannot start, then backfill."""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler import caps
from gpudeck_broker.core.scheduler.board import Awaited, Board, Cap
from gpudeck_broker.core.scheduler.fit import Spot, fit
from gpudeck_broker.core.scheduler.lanes import Lane, LaneKey, key_of
from gpudeck_broker.core.scheduler.lengths import NO_SPAN, Span
from gpudeck_broker.core.scheduler.order import Order
from gpudeck_broker.core.scheduler.placement import gpu_share
from gpudeck_broker.core.scheduler.reservation import (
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
    """Changes nothing. The caller puts each start on the board before asking for the next."""

    def __init__(self, board: Board, now: float) -> None:
        self.reserved: dict[str, Reservation] = {}
        self.awaited: dict[Job, Awaited] = {}
        self.under_caps: dict[caps.CapName, Job] = {}
        """The first job in line under each GPU cap that is full."""
        self.looked_at = 0
        """A count of the work done."""
        self._board, self._now = board, now
        self._order = Order(board, now)
        self._blocked: list[Lane] = []
        self._tries_left = _MOST_RESERVATIONS
        self._capped_tries_left = _MOST_RESERVATIONS
        self._held_back: list[Lane] = []
        self._contested = True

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
            if lane and spot and not board.cap_at(lane.key, spot):
                yield Start(job, lane, spot)
        for job, host in board.promises.items():
            lane = board.queue.lane_of(job)
            waits = lane and host in board.fleet.rooms and host not in self.reserved
            if lane and waits and job not in once_cleared(board, host, self._now)[1]:
                self.reserved[host] = Promise(board, job, lane.key.need, host, self._now)

    def _in_order(self) -> Iterator[Start]:
        """Each need has a heap of its lanes, and is dropped whole once nothing fits it."""
        groups = self._board.queue.groups.values()
        self._contested = sum(map(len, groups)) > 1
        heaps = [self._heap(list(group.values())) for group in groups]
        tops = [(heap[0][0], heap[0][1], heap) for heap in heaps]
        heapify(tops)
        while tops:
            heap = heappop(tops)[2]
            yield from self._serve(heap)
            if heap:
                heappush(tops, (heap[0][0], heap[0][1], heap))

    def _serve(self, heap: list[Ranked]) -> Iterator[Start]:
        rank, _, lane = heappop(heap)
        if (ranked := self._ranked(lane))[0] > rank:
            heappush(heap, ranked)
        elif self._is_capped(lane):
            return
        elif not self._board.fleet.rooms.spots(lane.key.need):
            self._blocked.append(lane)
            heap.clear()
        elif spot := self._spot_in_turn(lane):
            if self._within_caps(lane, spot):
                yield Start(lane.head, lane, spot)
                if lane.entries:
                    heappush(heap, self._ranked(lane))
        else:
            if len(self._held_back) >= _MOST_BACKFILL_LANES:
                heap.clear()
            self._held_back.append(lane)

    def _spot_in_turn(self, lane: Lane) -> Spot | None:
        """Room on a reserved host is left to the backfill, unless that has plenty to do."""
        self._reserve()
        spots = self._board.fleet.rooms.spots(lane.key.need)
        if self.reserved.keys().isdisjoint(spots.keys()):
            return self._best_for(lane, spots.values())
        if len(self._held_back) >= _MOST_BACKFILL_LANES:
            return self._spot_beside(lane, NO_SPAN)
        return self._best_for(lane, (s for host, s in spots.items() if host not in self.reserved))

    def _backfill(self) -> Iterator[Start]:
        """Jobs that take nothing reserved, or should be gone in time; short ones first."""
        spots = self._board.fleet.rooms.spots
        heap = [self._backfill_ranked(lane) for lane in self._held_back if spots(lane.key.need)]
        heapify(heap)
        while heap:
            _, rank, _, lane = heappop(heap)
            if (ranked := self._backfill_ranked(lane))[1] > rank:
                heappush(heap, ranked)
                continue
            spot = self._spot_beside(lane, self._board.lengths.span(lane.head, self._now))
            if spot and self._within_caps(lane, spot):
                yield Start(lane.head, lane, spot)
                if lane.entries:
                    heappush(heap, self._backfill_ranked(lane))

    def _spot_beside(self, lane: Lane, span: Span) -> Spot | None:
        """The best spot that delays no reservation."""
        need = lane.key.need
        spots = (
            fit(need, kept.spare)
            if (kept := self.reserved.get(host)) and not kept.lends_to(span)
            else spot
            for host, spot in self._board.fleet.rooms.spots(need).items()
        )
        return self._best_for(lane, filter(None, spots))

    def _best_for(self, lane: Lane, spots: Iterable[Spot]) -> Spot | None:
        """Choose the tightest spot, avoiding the hosts where the job failed, above all the latest.

        Those hosts are not part of the job's shape, or each retry would need a lane of its own.
        """
        board, key, failed_on = self._board, lane.key, lane.head.adjustments.failed_on
        if not key.need.shape.exclusive and key.need.shape.gpus and board.gpu_cap(key) is not None:
            # A share counts for less on a larger card, so a cap may allow only some of the spots.
            spots = list(spots)
            spots = [spot for spot in spots if not board.cap_at(key, spot)] or spots
        if not failed_on:
            return min(spots, default=None)
        recency = {host: at for at, host in enumerate(failed_on, start=1)}
        return min(spots, key=lambda spot: (recency.get(spot.host, 0), spot), default=None)

    def _is_capped(self, lane: Lane) -> bool:
        """Whether a cap keeps the lane's first job from starting anywhere."""
        if self.under_caps and self.ahead_under_cap(lane.key):
            return True
        if (cap := self._board.cap_on(lane.key)) is None:
            return False
        if self._take_first_place(lane, cap) and not self._board.fleet.rooms.spots(lane.key.need):
            self._blocked.append(lane)
        return True

    def _take_first_place(self, lane: Lane, cap: Cap) -> bool:
        """Keep later jobs under the same GPU cap from passing this one, if it could ever start.

        Otherwise smaller jobs would take each part of the cap as it came free.
        """
        board, key = self._board, lane.key
        if cap[0] not in ("owner", "project") or not caps.fits_once_others_end(board, key, cap):
            return False
        return self.under_caps.setdefault(caps.name_of(cap, key), lane.head) is lane.head

    def reserving_under_cap(self, job: Job, key: LaneKey, spot: Spot) -> Job | None:
        """Return a job with a reservation that would lose its part of a cap if `job` started."""
        board = self._board
        if not key.need.shape.gpus or board.gpu_cap(key) is None:
            return None
        needs = {other: key_of(other).need for other in board.promises}
        for kept in self.reserved.values():
            if not kept.lends_to(board.lengths.span(job, self._now)):
                needs[kept.job] = kept.need
        needs.pop(job, None)
        uses = [caps.Use(other, board.fleet.gpu_range(need).most) for other, need in needs.items()]
        gpus = gpu_share(spot, board.fleet.rooms[spot.host].frame, key.need.shape)
        over = caps.excess(board, key, gpus, uses)
        return next((u.job for u in uses if u.gpus and over.keys() & caps.names_of(u.job)), None)

    def ahead_under_cap(self, key: LaneKey) -> Job | None:
        if not key.need.shape.gpus:
            return None
        firsts = self.under_caps
        return firsts.get(("owner", key.owner)) or firsts.get(("project", key.project))

    def _reserve(self) -> None:
        """Put off until a later job could start, since until then nobody needs keeping out."""
        board, now = self._board, self._now
        for lane in self._blocked:
            job, need = lane.head, lane.key.need
            if not self._tries_left or len(self.reserved) == len(board.fleet.rooms):
                break
            if job in board.promises:
                continue
            capped = board.cap_on(lane.key) is not None
            if capped and not self._capped_tries_left:
                continue
            self._capped_tries_left -= capped
            if choice := host_to_await(board, job, need, now, self.reserved):
                kept = Reservation(board, job, need, choice.host, now)
                if not capped or self._cap_frees_in_time(lane.key, kept):
                    self._tries_left -= 1
                    self.awaited[job], self.reserved[choice.host] = choice, kept
        self._blocked.clear()

    def _cap_frees_in_time(self, key: LaneKey, kept: Reservation) -> bool:
        """Whether the ends that free the host also free the cap. If not, cards would stand idle."""
        gpus = self._board.fleet.gpu_range(key.need).least
        return not caps.excess(self._board, key, gpus, caps.freed_by(kept.holds_in_the_way))

    def _within_caps(self, lane: Lane, spot: Spot) -> bool:
        if cap := self._board.cap_at(lane.key, spot):
            self._take_first_place(lane, cap)
            return False
        return not self.reserving_under_cap(lane.head, lane.key, spot)

    def _heap(self, lanes: list[Lane]) -> list[Ranked]:
        self.looked_at += len(lanes)
        if not self._contested:
            return [self._ranked(lanes[0])]
        rank = self._order.of_head
        heap = [(rank(lane), lane.entries[0][1], lane) for lane in lanes]
        heapify(heap)
        return heap

    def _ranked(self, lane: Lane) -> Ranked:
        return self._order.of_head(lane) if self._contested else 0, lane.entries[0][1], lane

    def _backfill_ranked(self, lane: Lane) -> tuple[int, float, int, Lane]:
        rank, job_id, _ = self._ranked(lane)
        return -lane.key.priority, rank + self._order.for_length(lane.head), job_id, lane
