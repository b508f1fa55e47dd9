"""Whose turn it is in a scheduling pass: the subqueues, in order of rank.

`AllTurns` ranks every subqueue, and defines the order. `IndexedTurns` is for a long queue. It skips
the turns in which nothing would happen, and leads to the same decisions. Read `AllTurns` first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import islice
from math import inf
from typing import NamedTuple, cast

from gpudeck_broker.core.scheduler.bitmaps import Bitmap, bitmap_of, rows_of
from gpudeck_broker.core.scheduler.blocked_jobs import BlockedJobs
from gpudeck_broker.core.scheduler.capacity import HostCapacity
from gpudeck_broker.core.scheduler.fair_share import Ranking
from gpudeck_broker.core.scheduler.fit import Demand
from gpudeck_broker.core.scheduler.head_indexes import RankedRow
from gpudeck_broker.core.scheduler.host_groups import select_hosts
from gpudeck_broker.core.scheduler.queue import Subqueue
from gpudeck_broker.core.scheduler.queue_index import GpuCapping, QueueIndex
from gpudeck_broker.core.scheduler.reservations import Reservation
from gpudeck_broker.core.scheduler.state import CapScope, SchedulerState
from gpudeck_broker.core.scheduler.timeline import Terms

# Heap items are plain tuples, for speed: a subqueue's first job's rank and id, and the subqueue.
RankedSubqueue = tuple[float, int, Subqueue]

BackfillPlace = tuple[int, float, int]
"""A job's place in the order of backfill: minus its priority, its rank with run time, its id."""

_AFTER_ALL = RankedRow(inf, 0, 0)
# After this many rows that have ceased to matter, it is quicker to order the others afresh.
_MAX_ROWS_PASSED_OVER = 16


class AllTurns:
    """Gives each subqueue a turn, from the lowest rank up.

    Each demand has a heap of its subqueues, and an outer heap orders those heaps. Once a demand
    fits nowhere, all of its subqueues are dropped in one go.
    """

    def __init__(self, state: SchedulerState, ranked: Callable[[Subqueue], RankedSubqueue]) -> None:
        self._state = state
        self._ranked = ranked
        self._outer_heap: list[tuple[float, int, list[RankedSubqueue]]] = []
        self._current: list[RankedSubqueue] = []
        """The heap of the demand whose turn it is."""
        self._dropped: set[Demand] = set()
        for group in state.queue.by_demand.values():
            heap = [ranked(subqueue) for subqueue in group.values()]
            heapify(heap)
            heappush(self._outer_heap, (*heap[0][:2], heap))

    def next(self, *, backfill_is_full: bool) -> Subqueue | None:
        """Return the subqueue whose turn it is, or None after the last."""
        while self._current or self._outer_heap:
            if self._current:
                heappush(self._outer_heap, (*self._current[0][:2], self._current))
            _, _, self._current = heappop(self._outer_heap)
            old_rank, _, subqueue = heappop(self._current)
            rank, job_id, _ = self._ranked(subqueue)
            if rank <= old_rank:
                return subqueue
            # Another job of the same owner has started since, so it may be someone else's turn.
            heappush(self._current, (rank, job_id, subqueue))
        return None

    def started(self, subqueue: Subqueue) -> None:
        """Note that the job whose turn it is has started, and give the next of its kind a turn."""
        if subqueue.entries:
            heappush(self._current, self._ranked(subqueue))

    def drop_demand(self, subqueue: Subqueue) -> None:
        """Take the turns from the later subqueues with the present demand, which fit no better.

        Under bookings they may fit better, on cards that are closed to this job. So there they keep
        a turn in which they may start, but not reserve a host or join backfill; see `is_dropped`.
        """
        if subqueue.key.terms:
            self._dropped.add(subqueue.key.demand)
        else:
            self._current = []

    def is_dropped(self, subqueue: Subqueue) -> bool:
        """Whether a subqueue has its turn under bookings although its demand was dropped."""
        return subqueue.key.demand in self._dropped

    def skip_in_demand(self, subqueue: Subqueue, is_pointless: Callable[[Subqueue], bool]) -> None:
        """Leave out the turns of the present demand in which a job could not start or reserve.

        This only saves time. A job under a GPU cap keeps its turn, since it may claim the cap.
        """
        lowest_gpu_cap = self._state.lowest_gpu_cap
        self._current = [
            item
            for item in self._current
            if not is_pointless(item[2]) or lowest_gpu_cap(item[2].key) is not None
        ]
        heapify(self._current)

    def skip_those_without_room(self, subqueue: Subqueue) -> None:
        """Leave out the present demand's turns that have no room, once no more can reserve."""
        admits = self._state.availability.room(subqueue.key.demand).admits
        self.skip_in_demand(subqueue, lambda other: not admits(cast(Terms, other.key.terms)))

    def cap_claimed(self, scope: CapScope) -> None:
        """Note that a job is first in line under a GPU cap, which holds back all later jobs."""

    def next_for_backfill(self, before: BackfillPlace | None) -> Subqueue | None:
        """Return a subqueue that would have joined backfill in its turn. None was skipped here."""
        return None

    def backfilled(self, subqueue: Subqueue, place: BackfillPlace) -> None:
        """Note that backfill has started a job, which had that place in its order."""


@dataclass(slots=True)
class _Skip:
    """A record of skipped turns: those of `rows` that came before `until`.

    Which turns those were is worked out only if it matters, since that takes the rows' ranks.
    """

    rows: Bitmap
    penalties_s: Mapping[str, float]
    """The owners' penalties at that moment, which are part of the ranks."""
    until: RankedRow
    backfill_was_full: bool
    with_room: Bitmap
    """The rows that may have had room then, less those whose demand had been dropped."""
    capacities: Mapping[str, HostCapacity]
    """Under bookings, the hosts as they were then."""


class _BackfillStart(NamedTuple):
    """The place of a job that backfill has started, under the penalties of that moment."""

    place: BackfillPlace
    penalties_s: Mapping[str, float]


class IndexedTurns:
    """Gives a turn only to the subqueues that may start, reserve a host or claim a cap.

    The methods are those of `AllTurns`. A skipped turn still has one effect: in `AllTurns` that job
    would have dropped the other subqueues of its demand and, if it had room, joined backfill. So
    skips are recorded, and `_first_skipped` works out that effect for the few demands that matter.

    Under bookings a job with no room drops no others, so a skip also records what room there was.
    """

    def __init__(
        self,
        state: SchedulerState,
        index: QueueIndex,
        ranking: Ranking,
        blocked: BlockedJobs,
        now: float,
    ) -> None:
        self._state = state
        self._index = index
        self._ranking = ranking
        self._blocked = blocked
        self._now = now
        index.update()
        index.ranks.refresh(ranking, now)
        self._penalties_s = {each: ranking.owner_penalty_s(each) for each in index.ranks.owners()}
        """Replaced after each start, and never changed, since the records below refer to it."""
        self._waiting = index.all_rows & ~index.by_gpu_capping.equal_to(GpuCapping.TOO_LARGE)
        """The rows that have had no turn, and have not been dropped or held back by a cap."""
        self._dropped: Bitmap = 0
        """Under bookings, the rows of dropped demands. They stay in `_waiting`."""
        self._with_room = index.fitting_now()
        """Includes every row that has room now, and may include others."""
        nominated = filter(None, map(state.queue.subqueue_of, state.nominated_hosts))
        self._nominated = bitmap_of([index.row_of(each) for each in nominated])
        self._order: Iterator[RankedRow] | None = None
        """Yields `_rows_in_order` by rank, and perhaps other rows, until the next start."""
        self._rows_in_order: Bitmap = 0
        self._skips: list[_Skip] = []
        self._ever_skipped: Bitmap = 0

        # Caches, which are filled when first needed.
        self._blocked_by_caps: Bitmap | None = None
        """Each start adds the rows of the caps that the start counts towards."""
        self._free_to_start: Bitmap | None = None
        """The answer of `_may_start`, until the next start or reservation."""
        self._fitting_spare: dict[Reservation, Bitmap] = {}
        """Never out of date, since a start on a reserved host replaces its reservation."""
        self._fitting_unreserved_when_empty: Bitmap | None = None
        """Holds until the next reservation, which shows as a change of `_hosts_reserved`."""
        self._hosts_reserved = 0

        self._for_backfill: Bitmap | None = None
        """The skipped rows that backfill has not been given yet."""
        self._backfill_order: Iterator[tuple[int, RankedRow]] | None = None
        self._next_in_backfill: tuple[int, RankedRow] | None = None
        self._backfill_starts: list[_BackfillStart] = []

    # Rank order

    def next(self, *, backfill_is_full: bool) -> Subqueue | None:
        """Return the next subqueue whose turn may matter, or None if no more jobs can start."""
        while self._waiting & self._with_room:
            # Only the reservations tell whether more blocked jobs need a turn.
            self._blocked.reserve_provisionally()
            wanted = self._rows_that_matter(backfill_is_full)
            turn = self._first_of(wanted)
            self._record_skip(self._waiting & ~wanted, turn or _AFTER_ALL, backfill_is_full)
            if turn is None:
                break
            self._waiting ^= 1 << turn.row
            subqueue = self._index.subqueues[turn.row]
            is_dropped = self._first_skipped(subqueue) is not None
            if is_dropped:
                self.drop_demand(subqueue)
            # Under bookings, a subqueue of a dropped demand still has a turn, but only one.
            has_lost_turn = self._was_skipped(turn.row) if subqueue.key.terms else is_dropped
            if not has_lost_turn:
                # If the job starts, the row gets another job, to which no earlier skip applies.
                for skip in self._skips if self._ever_skipped >> turn.row & 1 else ():
                    skip.rows &= ~(1 << turn.row)
                return subqueue
        return None

    def started(self, subqueue: Subqueue) -> None:
        """Note that the job whose turn it is has started, and give the next of its kind a turn."""
        self._take_in_start(subqueue)
        self._order = None
        if subqueue.entries:
            self._waiting |= 1 << self._index.row_of(subqueue)
        if self._blocked_by_caps is not None:
            key = subqueue.key
            scopes = CapScope("owner", key.owner), CapScope("project", key.project)
            self._blocked_by_caps |= self._index.blocked_by_caps(scopes)

    def drop_demand(self, subqueue: Subqueue) -> None:
        """Take the turns from the later subqueues with the present demand, as `AllTurns` does."""
        rows = self._index.by_demand.equal_to(subqueue.key.demand)
        if subqueue.key.terms:
            self._dropped |= rows
        else:
            self._waiting &= ~rows

    def is_dropped(self, subqueue: Subqueue) -> bool:
        """Whether a subqueue has its turn under bookings although its demand was dropped."""
        return bool(self._dropped >> self._index.row_of(subqueue) & 1)

    def skip_in_demand(self, subqueue: Subqueue, is_pointless: Callable[[Subqueue], bool]) -> None:
        """Leave out the turns of the present demand in which a job could not start or reserve."""
        rows, subqueues = rows_of(self._uncapped_like(subqueue)), self._index.subqueues
        self._waiting ^= bitmap_of([row for row in rows if is_pointless(subqueues[row])])

    def skip_those_without_room(self, subqueue: Subqueue) -> None:
        """Leave out the present demand's turns that have no room, once no more can reserve."""
        self._waiting ^= self._uncapped_like(subqueue) & ~self._with_room

    def _uncapped_like(self, subqueue: Subqueue) -> Bitmap:
        rows = self._waiting & self._index.by_demand.equal_to(subqueue.key.demand)
        return rows & self._index.by_gpu_capping.equal_to(GpuCapping.NONE)

    def cap_claimed(self, scope: CapScope) -> None:
        """Note that a job is first in line under a GPU cap, which holds back all later jobs."""
        self._waiting &= ~self._index.under_cap(scope)

    def _rows_that_matter(self, backfill_is_full: bool) -> Bitmap:
        """Return the waiting rows whose turn may do more than drop a demand or join backfill."""
        index, blocked = self._index, self._blocked
        if self._hosts_reserved != len(blocked.reservations):
            self._hosts_reserved = len(blocked.reservations)
            self._free_to_start = self._fitting_unreserved_when_empty = None
        may_reserve = self._may_reserve() & ~self._dropped
        if may_reserve == self._waiting:
            return may_reserve
        wanted = may_reserve | self._nominated
        if backfill_is_full and not blocked.provisional:
            wanted |= self._may_start()
        else:
            # Any job with room would take a place in the backfill list, or confirm a reservation.
            wanted |= self._with_room
        # A job that a cap holds back neither drops its demand nor joins backfill, as a skip would.
        may_be_held_back = self._with_room & index.by_has_array_cap.equal_to(True)
        capped = index.by_gpu_capping.equal_to(GpuCapping.CAPPED)
        if capped & self._waiting & (self._with_room | may_reserve):
            if self._blocked_by_caps is None:
                self._blocked_by_caps = index.blocked_by_caps(index.caps_in_use())
            may_be_held_back |= self._blocked_by_caps | index.by_has_array_cap.equal_to(True)
        return (wanted | may_be_held_back & ~self._dropped) & self._waiting

    def _may_reserve(self) -> Bitmap:
        """Return the waiting rows that may get a reservation if they are blocked."""
        blocked, empty = self._blocked, self._state.fleet.when_empty
        if not blocked.can_reserve_more:
            return 0
        # Asking about every host pays only after as many jobs have looked for one in vain.
        if blocked.found_no_host < len(empty):
            return self._waiting
        if self._fitting_unreserved_when_empty is None:
            self._fitting_unreserved_when_empty = 0
            for host, capacity in empty.items():
                if host not in blocked.reservations and not capacity.inventory.spec.slurm:
                    self._fitting_unreserved_when_empty |= self._index.fitting(capacity)
        return self._waiting & self._fitting_unreserved_when_empty

    def _may_start(self) -> Bitmap:
        """Return the rows that may fit an unreserved host, or what a reservation leaves spare."""
        if self._free_to_start is None:
            index, reservations = self._index, self._blocked.reservations
            rows = index.fitting_now(excluded_hosts=reservations)
            for each in reservations.values():
                if index.fitting_on(each.host) & self._with_room:
                    if each not in self._fitting_spare:
                        self._fitting_spare[each] = index.fitting(each.spare_capacity)
                    rows |= self._fitting_spare[each]
            self._free_to_start = rows & self._with_room
        return self._free_to_start

    def _first_of(self, rows: Bitmap) -> RankedRow | None:
        """Return the best-ranked of some rows.

        Most calls ask about a subset of the last call's rows, and go on through the same order.
        """
        is_subset = not rows & ~self._rows_in_order
        self._rows_in_order = rows
        if self._order and is_subset:
            for turn in islice(self._order, _MAX_ROWS_PASSED_OVER):
                if rows >> turn.row & 1:
                    return turn
        self._order = self._index.ranks.in_order(rows, self._penalties_s)
        return next(self._order, None)

    def _take_in_start(self, subqueue: Subqueue) -> None:
        """Bring the index, the ranks and the room up to date after a job's start."""
        index, owner = self._index, subqueue.key.owner
        index.update()
        index.ranks.refresh(self._ranking, self._now)
        self._penalties_s = {**self._penalties_s, owner: self._ranking.owner_penalty_s(owner)}
        self._with_room = index.fitting_now()
        self._free_to_start = None

    # Skipped turns

    def _record_skip(self, rows: Bitmap, until: RankedRow, backfill_is_full: bool) -> None:
        """Record that some rows get no turn before `until`, extending the last record if alike."""
        if not rows:
            return
        state, with_room = self._state, rows & self._with_room & ~self._dropped
        last = self._skips[-1] if self._skips else None
        if (
            last
            and last.penalties_s is self._penalties_s
            and (last.rows, last.with_room) == (rows, with_room)
            and last.backfill_was_full == backfill_is_full
        ):
            last.until = max(last.until, until)
        else:
            capacities = (
                dict(state.fleet.capacities) if with_room and state.queue.with_terms else {}
            )
            self._skips.append(
                _Skip(rows, self._penalties_s, until, backfill_is_full, with_room, capacities)
            )
            self._ever_skipped |= rows

    def _was_skipped(self, row: int) -> bool:
        """Whether a row's own turn has come and was skipped."""
        if not self._ever_skipped >> row & 1:
            return False
        ranked = self._index.ranks.ranked
        return any(
            skip.rows >> row & 1 and ranked(row, skip.penalties_s) < skip.until
            for skip in self._skips
        )

    def _first_skipped(self, subqueue: Subqueue) -> Subqueue | None:
        """Return the subqueue, perhaps this one, whose skipped turn dropped this one's demand."""
        index = self._index
        like = self._ever_skipped and index.by_demand.equal_to(subqueue.key.demand)
        for skip in self._skips if like & self._ever_skipped else ():
            rows = like & skip.rows
            if subqueue.key.terms:
                rows &= skip.with_room
            for turn in index.ranks.in_order(rows, skip.penalties_s):
                if turn >= skip.until:
                    break
                other = index.subqueues[turn.row]
                if not other.key.terms or self._had_room(other, skip):
                    return other
        return None

    def _had_room(self, subqueue: Subqueue, skip: _Skip) -> bool:
        """Whether a job had room at a skip. Since then, starts can only have taken room away."""
        state, now = self._state, self._now
        demand, terms = subqueue.key.demand, subqueue.key.terms
        if state.has_room(demand, terms, now):
            return True
        candidates = state.candidates(demand, terms, now)
        hosts = (
            then.inventory
            for host, then in skip.capacities.items()
            if host in candidates
            or (
                then is not state.fleet.capacities[host]
                and state.availability.fit(demand, then, terms, now)
            )
        )
        return bool(select_hosts(demand.shape, hosts))

    # Backfill

    def next_for_backfill(self, before: BackfillPlace | None) -> Subqueue | None:
        """Return a subqueue that would have joined backfill in its turn, and that may start there.

        Returns None once no such subqueue can have a place before the given one.
        """
        index = self._index
        if self._for_backfill is None:
            self._for_backfill = 0
            for skip in self._skips:
                self._for_backfill |= skip.rows if skip.backfill_was_full else 0
        if self._backfill_order is None:
            self._backfill_order = _by_priority_and_rank(
                index, self._may_be_backfilled(), self._penalties_s
            )
            self._next_in_backfill = next(self._backfill_order, None)
        while self._next_in_backfill:
            priority, turn = self._next_in_backfill
            # Run time only adds to a rank, so no later row can come before this place either.
            if before and before < (-priority, turn.rank, turn.job_id):
                break
            self._next_in_backfill = next(self._backfill_order, None)
            if not self._for_backfill >> turn.row & 1:
                continue
            subqueue = index.subqueues[turn.row]
            key = subqueue.key
            if key.terms and not self._state.has_room(key.demand, key.terms, self._now):
                continue
            # Only the first of a demand joins backfill.
            first = self._first_skipped(subqueue)
            dropped = index.by_demand.equal_to(key.demand)
            if first and first is not subqueue:
                dropped ^= 1 << index.row_of(first)
            self._for_backfill &= ~dropped
            if first is subqueue and not self._was_passed_in_backfill(turn.row):
                return subqueue
        return None

    def backfilled(self, subqueue: Subqueue, place: BackfillPlace) -> None:
        """Note that backfill has started a job, which had that place in its order."""
        if self._for_backfill:
            self._backfill_starts.append(_BackfillStart(place, self._penalties_s))
            self._take_in_start(subqueue)
            self._backfill_order = None

    def _may_be_backfilled(self) -> Bitmap:
        """Return the skipped rows that may start now, in spare capacity or by ending in time."""
        index, skipped = self._index, (self._for_backfill or 0) & self._with_room
        if not skipped:
            return 0
        self._free_to_start = None
        rows = skipped & self._may_start()
        for host, reservation in self._blocked.reservations.items():
            if fitting := skipped & index.fitting_on(host):
                rows |= index.runtimes.ending_by(reservation.deadlines, fitting, self._now)
        return rows

    def _was_passed_in_backfill(self, row: int) -> bool:
        """Whether a row had its place in backfill before a start, when it could not yet start."""
        subqueue = self._index.subqueues[row]
        for start in self._backfill_starts:
            rank = self._index.ranks.ranked(row, start.penalties_s).rank
            if backfill_place(subqueue, rank, self._ranking) < start.place:
                return True
        return False


def _by_priority_and_rank(
    index: QueueIndex, rows: Bitmap, penalties_s: Mapping[str, float]
) -> Iterator[tuple[int, RankedRow]]:
    for priority in sorted(index.by_priority.values(), reverse=True) if rows else ():
        for turn in index.ranks.in_order(rows & index.by_priority.equal_to(priority), penalties_s):
            yield priority, turn


def backfill_place(subqueue: Subqueue, rank: float, ranking: Ranking) -> BackfillPlace:
    """Return the place of a subqueue's first job in backfill: short jobs first, by priority."""
    job = subqueue.head
    return -subqueue.key.priority, rank + ranking.runtime_penalty_s(job), job.id
