"""Room that is kept for a job that cannot start yet, and what others may use meanwhile."""

from collections.abc import Container
from functools import cached_property
from heapq import nsmallest
from math import inf
from typing import NamedTuple, Self

from gpudeck_broker.core.model import Job, Shape
from gpudeck_broker.core.scheduler.board import Awaited, Board
from gpudeck_broker.core.scheduler.fit import Need, Spot, fit
from gpudeck_broker.core.scheduler.lanes import entry_of
from gpudeck_broker.core.scheduler.lengths import Span
from gpudeck_broker.core.scheduler.placement import hold_at
from gpudeck_broker.core.scheduler.room import Hold, Room

_HOSTS_COMPARED = 6
_CHOICE_KEPT_S = 60
# After this long a wait, a job takes no more chances on borrowers.
_PATIENCE_S = 86400
# A job of unknown length is counted on to last at least this part of its age again.
_UNKNOWN_LEFT = 0.25


class Opening(NamedTuple):
    """The first moment at which a job fits a room, if nothing else starts there."""

    at: float
    """If not `known`, a cautious guess."""
    known: bool
    awaits: dict[Hold, float]
    """What must end first, and when it should."""
    room: Room
    spot: Spot


def opening(
    board: Board, need: Need, room: Room, now: float, *, late: bool = False
) -> Opening | None:
    ends = {hold: board.end_of(hold, now, late=late) for hold in room.holds}

    def leaving_order(hold: Hold) -> tuple[float, bool, float]:
        end = ends[hold]
        return inf if end is None else end, not hold.cards, hold.since

    later, awaits, known = room.copy(), {}, True
    leaving = sorted(room.holds, key=leaving_order)[::-1]
    while (spot := fit(need, later)) is None:
        if not leaving:
            return None
        hold = leaving.pop()
        later.remove(hold)
        end = ends[hold]
        known = known and end is not None
        if end is None:
            end = now + _UNKNOWN_LEFT * (now - hold.since) * (hold.job is not None)
        awaits[hold] = end
    return Opening(max([now, *awaits.values()]), known, awaits, later, spot)


def first_opening(
    board: Board, need: Need, now: float, taken: Container[str] = ()
) -> Opening | None:
    """Looks closely only at the hosts that lack least."""
    rooms = board.fleet.rooms
    hosts = [
        rooms[host]
        for host in board.fleet.emptied.spots(need)
        if host not in taken and not rooms[host].frame.site.slurm
    ]
    nearest = nsmallest(_HOSTS_COMPARED, hosts, key=lambda room: _shortfall(need.shape, room))
    openings = filter(None, (opening(board, need, room, now) for room in nearest))
    return min(openings, key=lambda o: (o.at if o.known else inf, len(o.awaits)), default=None)


def _shortfall(shape: Shape, room: Room) -> float:
    if not shape.gpus:
        return -room.cpus
    return -len(room.idle) if shape.exclusive else min(room.users, default=0)


def host_to_await(
    board: Board, job: Job, need: Need, now: float, taken: Container[str]
) -> Awaited | None:
    """A job stays with the host that is being emptied for it, unless another is surely sooner."""
    host, chosen_at, first_at = board.awaited.get(job) or ("", now, now)
    still_good = host not in taken and host in board.fleet.emptied.spots(need)
    if still_good and (now - chosen_at < _CHOICE_KEPT_S or len(board.fleet.rooms) == 1):
        return Awaited(host, chosen_at, first_at)
    best = first_opening(board, need, now, taken)
    current = opening(board, need, board.fleet.rooms[host], now) if still_good else None
    if current and not (best and best.known and best.at < current.at):
        return Awaited(host, now, first_at)
    return None if best is None else Awaited(best.spot.host, now, first_at)


class Reservation:
    """For one state of the room: make another after a start there."""

    def __init__(self, board: Board, job: Job, need: Need, host: str, now: float) -> None:
        self.job, self.need, self.host = job, need, host
        self._board, self._now = board, now

    def renewed(self) -> Self:
        return type(self)(self._board, self.job, self.need, self.host, self._now)

    def lends_to(self, span: Span) -> bool:
        """Whether a job of that length should be gone before the room is wanted.

        A likely length is good enough only while jobs from before the reservation remain.
        Otherwise each borrower that overran would be cover for the next, with no end.
        """
        if span.likely_s == inf or self._opening is None:
            return False
        now = self._now
        patient = now - entry_of(self.job)[0] < _PATIENCE_S
        if patient and now + span.likely_s <= self._elders_end:
            return True
        return now + span.longest_s <= self._opening.at

    def leaves_room_for(self, need: Need) -> bool:
        """Whether both could run on the host at once."""
        room = Room.empty(self._board.fleet.rooms[self.host].frame)
        if spot := fit(self.need, room):
            room.add(hold_at(spot, room.frame, self.need.shape, self.job, self._now))
        return fit(need, room) is not None

    @cached_property
    def spare(self) -> Room:
        """What is free now and that the job will not need."""
        room, found = self._board.fleet.rooms[self.host], self._opening
        if found is None:
            return room
        hold = hold_at(found.spot, room.frame, self.need.shape, self.job, self._now)
        return room.shared_with(found.room.add(hold))

    @property
    def holds_in_the_way(self) -> list[Hold]:
        """What must end on the host before the job can start."""
        return list(self._opening.awaits) if self._opening else []

    @cached_property
    def _opening(self) -> Opening | None:
        room = self._board.fleet.rooms[self.host]
        return opening(self._board, self.need, room, self._now, late=True)

    @cached_property
    def _elders_end(self) -> float:
        awaited = self._board.awaited.get(self.job)
        first_at = awaited.first_at if awaited else self._now
        awaits = self._opening.awaits if self._opening else {}
        ends = (end for hold, end in awaits.items() if hold.since < first_at)
        return max(ends, default=-inf)


class Promise(Reservation):
    """Room that preemption is clearing, for one job or several. Nothing else may borrow it."""

    def lends_to(self, span: Span) -> bool:
        return False

    @cached_property
    def spare(self) -> Room:
        later, _ = once_cleared(self._board, self.host, self._now)
        return self._board.fleet.rooms[self.host].shared_with(later)


def once_cleared(board: Board, host: str, now: float) -> tuple[Room, list[Job]]:
    """The room when its stopping jobs have made way for the promised ones, and who is left out."""
    room, left_out = board.fleet.rooms[host].copy(), []
    for hold in [hold for hold in room.holds if hold.stopping]:
        room.remove(hold)
    for job, promised in board.promises.items():
        if promised == host and (lane := board.queue.lane_of(job)):
            need = lane.key.need
            if spot := fit(need, room):
                room.add(hold_at(spot, room.frame, need.shape, job, now))
            else:
                left_out.append(job)
    return room, left_out
