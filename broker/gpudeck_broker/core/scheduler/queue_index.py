"""An index of a long queue, by which a pass finds the few subqueues worth examining.

Each subqueue has a row, and every answer is a bitmap of rows. An answer may include a row that
turns out not to qualify, but never leaves out one that does. The index only narrows a search:
`fit`, the caps and the reservations still make each decision.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cache, reduce
from heapq import heappop, heappush
from operator import or_

from gpudeck_broker.core.model import Booking, Shape
from gpudeck_broker.core.scheduler.bitmaps import (
    Bitmap,
    RangeIndex,
    ValueIndex,
    bitmap_of,
    rows_of,
    to_steps,
)
from gpudeck_broker.core.scheduler.capacity import HostCapacity
from gpudeck_broker.core.scheduler.fair_share import Ranking
from gpudeck_broker.core.scheduler.fit import (
    EPSILON,
    Demand,
    available_ram_gb,
    fit,
    fitting_cards,
    most_vram_on_card_gb,
    vram_upper_bound_gb,
)
from gpudeck_broker.core.scheduler.head_indexes import RankIndex, RuntimeIndex
from gpudeck_broker.core.scheduler.queue import Subqueue, SubqueueKey
from gpudeck_broker.core.scheduler.state import CapScope, SchedulerState
from gpudeck_broker.core.scheduler.timeline import HostTimeline, Window, holds

# With fewer subqueues than this, looking at all of them is quicker than keeping an index.
_MIN_SUBQUEUES = 64
_ROWS_PER_STEP = 16
# More than the tolerance of `fit`, so that rounding cannot leave out a job that just fits.
_MARGIN = 2 * EPSILON


class GpuCapping(Enum):
    """How the GPU caps of its owner and project bear on a job."""

    NONE = auto()
    CAPPED = auto()
    TOO_LARGE = auto()
    """The job exceeds a cap by itself, so it cannot start."""


class QueueIndex:
    """Indexes the subqueues by their requests, by their owners, and by the hosts that may fit.

    `update` takes in what has changed in the queue and the fleet, at a cost that follows those
    changes. A change of the caps or of the fleet's card sizes needs a new index.
    """

    def __init__(self, state: SchedulerState) -> None:
        self.subqueues: dict[int, Subqueue] = {}
        """By row."""
        self.all_rows: Bitmap = 0
        self.by_demand: ValueIndex[Demand] = ValueIndex()
        self.by_priority: ValueIndex[int] = ValueIndex()
        self.by_gpu_capping: ValueIndex[GpuCapping] = ValueIndex()
        self.by_has_array_cap: ValueIndex[bool] = ValueIndex()
        self._by_owner: ValueIndex[str] = ValueIndex()
        self._by_project: ValueIndex[str | None] = ValueIndex()
        self._by_smallest_shape: ValueIndex[Shape] = ValueIndex()
        self._vram, self._cpus, self._ram = RangeIndex(), RangeIndex(), RangeIndex()
        self._capped_gpus = RangeIndex()
        """For a job under a cap, the fewest GPUs that it counts as, rounded up."""
        self._hold = RangeIndex()
        """While there are bookings, `Terms.hold_s` in whole seconds."""
        self._by_preemptible: ValueIndex[bool] = ValueIndex()
        self.ranks = RankIndex(self.subqueues, self._by_owner)
        self.runtimes = RuntimeIndex(self.subqueues, state)

        self._state = state
        self._queue = state.queue
        self._card_sizes_gb = state.fleet.card_sizes_gb()
        self._rows: dict[Subqueue, int] = {}
        self._free_rows: list[int] = []
        """A heap, since low rows keep the bitmaps short."""
        self._fitting_by_host: dict[str, Bitmap] = {}
        """Only the hosts that some job may fit. The bits of `_newest_rows` mean nothing."""
        self._newest_rows: Bitmap = 0
        """The rows that the last update added. They count as fitting every host until the next
        update, since most have started by then."""
        self._fleet_version = 0
        state.queue.track_changes()

    def is_usable(self) -> bool:
        """Whether the index still describes the state's queue, and counts shares rightly."""
        state = self._state
        return state.queue is self._queue and state.fleet.card_sizes_gb() == self._card_sizes_gb

    def update(self) -> None:
        """Take in the subqueues and the hosts that have changed."""
        new = []
        for subqueue in self._queue.take_changes():
            row = self._rows.get(subqueue)
            if row is None:
                new.append(subqueue)
            elif subqueue.entries:
                self.ranks.head_changed(row)
                self.runtimes.discard(row)
            else:
                self._remove(subqueue)
        self._enter_newest_rows_by_host()
        self._newest_rows = self._add([each for each in new if each.entries])

        capacities = self._state.fleet.capacities
        if self._newest_rows.bit_count() > len(capacities):
            # Testing each host against the index is now less work than each row against the hosts.
            self._newest_rows = self._fleet_version = 0
        for host in capacities.changed_since(self._fleet_version):
            self._update_host(host)
        self._fleet_version = capacities.version

    def build_in_steps(self, ranking: Ranking, now: float) -> Iterator[float]:
        """Fill a simulation's new index in steps, each of which yields its rough microseconds."""
        subqueues, capacities = self._queue.take_changes(), self._state.fleet.capacities
        for first in range(0, len(subqueues), _ROWS_PER_STEP):
            rows = self._add(subqueues[first : first + _ROWS_PER_STEP])
            self.ranks.refresh(ranking, now)
            self.runtimes.add(rows, now)
            yield 50 * _ROWS_PER_STEP
        for host in capacities:
            self._update_host(host)
            yield 80
        self._fleet_version = capacities.version

    def row_of(self, subqueue: Subqueue) -> int:
        """Return the row of a subqueue that was in the queue at the last update."""
        return self._rows[subqueue]

    def subqueues_in(self, rows: Bitmap) -> Iterator[Subqueue]:
        """Yield the subqueues of some rows, in no particular order."""
        return map(self.subqueues.__getitem__, rows_of(rows))

    # Where jobs may fit. Time can only close a host to a job, so an old answer still has every row.

    def fitting(self, capacity: HostCapacity, among: Bitmap | None = None) -> Bitmap:
        """Return the rows that may fit a capacity, which need not be a host's present one."""
        among = self.all_rows if among is None else among
        host, is_slurm = capacity.inventory.host, capacity.inventory.spec.slurm is not None
        rows_by_vram_gb: dict[float, Bitmap] = {}
        for shape in self._by_smallest_shape.values():
            rows = shape.host in (None, host) and among & self._by_smallest_shape.equal_to(shape)
            if rows and fit(Demand(shape), capacity):
                vram_gb = vram_upper_bound_gb(shape, capacity)
                rows_by_vram_gb[vram_gb] = rows_by_vram_gb.get(vram_gb, 0) | rows
        found = 0
        for vram_gb, rows in rows_by_vram_gb.items():
            found |= self._vram.at_most(to_steps(vram_gb + _MARGIN), rows)
        if not found or is_slurm:
            return found
        found = self._cpus.at_most(to_steps(max(capacity.free_cpus, 0) + _MARGIN), found)
        found = self._ram.at_most(to_steps(max(available_ram_gb(capacity), 0) + _MARGIN), found)
        timeline = self._state.availability.timelines.get(host)
        if timeline and found and self._queue.with_terms:
            return self._let_in(timeline, capacity, found)
        return found

    def fitting_on(self, host: str) -> Bitmap:
        """Return the rows that may fit a host as it was at the last update."""
        return (self._fitting_by_host.get(host, 0) | self._newest_rows) & self.all_rows

    def fitting_now(self, excluded_hosts: Container[str] = ()) -> Bitmap:
        """Return the rows that may fit some host as it was at the last update."""
        found = 0
        for host, rows in self._fitting_by_host.items():
            if host not in excluded_hosts:
                found |= rows
        found &= self.all_rows & ~self._newest_rows
        state = self._state
        for row in rows_of(self._newest_rows):
            key = self.subqueues[row].key
            if state.has_room(key.demand, key.terms, state.availability.now):
                found |= 1 << row
        return found

    # Bookings and maintenance: the rule of `timeline`, for many rows at once

    def holding(self, booking: Booking) -> Bitmap:
        """Return the rows of a booking's owner and of its project."""
        rows = self._by_owner.equal_to(booking.owner)
        return (
            rows | self._by_project.equal_to(booking.project.casefold())
            if booking.project
            else rows
        )

    def fitting_holders(self) -> Bitmap:
        """Return the rows that may fit a host where their holder has a booking in progress."""
        booked_now, found = self._state.availability.booked_now, self._newest_rows
        for host in self._fitting_by_host.keys() & booked_now.keys():
            for window in booked_now[host]:
                found |= self._fitting_by_host[host] & self.holding(window.booking)
        return found & self.all_rows

    def _let_in(self, timeline: HostTimeline, capacity: HostCapacity, rows: Bitmap) -> Bitmap:
        """Narrow the rows that fit a host to those that may use enough of its free cards."""
        cards, now = capacity.inventory.cards, self._state.availability.now
        allowed_on = cache(lambda card: self._allowed(timeline.upcoming(card, now), rows))
        found = 0
        for shape in self._by_smallest_shape.values():
            of_shape = rows & self._by_smallest_shape.equal_to(shape)
            if of_shape and not shape.gpus:
                found |= of_shape & allowed_on(None)
            elif of_shape:
                # The rows that may use at least 0, 1, 2... of the cards so far.
                at_least = [of_shape] + [0] * shape.gpus
                for position in fitting_cards(shape, capacity):
                    usable = of_shape & allowed_on(timeline.first_card_like(cards[position].uuid))
                    if usable:
                        most_gb = most_vram_on_card_gb(shape, capacity, position)
                        usable = self._vram.at_most(to_steps(most_gb + _MARGIN), usable)
                        for count in range(shape.gpus, 0, -1):
                            at_least[count] |= at_least[count - 1] & usable
                found |= at_least[-1]
        return found

    def _allowed(self, windows: Iterable[Window], rows: Bitmap) -> Bitmap:
        """Return the rows that would be gone before the first window that is closed to them."""
        now, gone_in_time = self._state.availability.now, 0
        for window in windows:
            closed = rows
            if not window.booking.is_maintenance:
                closed &= self._by_preemptible.equal_to(False) & ~self.holding(window.booking)
            if closed and window.start > now:
                gone_in_time |= self._hold.at_most(
                    _whole_seconds(window.start - now + _MARGIN), closed
                )
            rows ^= closed
        return gone_in_time | rows

    # Caps

    def under_cap(self, scope: CapScope) -> Bitmap:
        """Return the rows that count towards an owner's or a project's GPU cap."""
        if scope.kind == "owner" and scope.name is not None:
            rows = self._by_owner.equal_to(scope.name)
        else:
            rows = self._by_project.equal_to(scope.name)
        return rows & self.by_gpu_capping.equal_to(GpuCapping.CAPPED)

    def caps_in_use(self) -> list[CapScope]:
        """Return the owners and projects that have queued jobs, and may be holding GPUs."""
        projects = self._by_project.values() & self._state.usage.projects_with_gpus()
        owners = self._by_owner.values()
        return [CapScope("owner", name) for name in owners] + [
            CapScope("project", name) for name in projects
        ]

    def blocked_by_caps(self, scopes: Iterable[CapScope]) -> Bitmap:
        """Return the rows that may need more GPUs than one of some caps has left."""
        rows_by_steps_left: dict[int, Bitmap] = {}
        for scope in scopes:
            gpus_left = self._state.gpus_left_under(scope)
            if gpus_left is not None:
                steps = to_steps(gpus_left + EPSILON / 2)
                rows_by_steps_left[steps] = rows_by_steps_left.get(steps, 0) | self.under_cap(scope)
        found = 0
        for steps, rows in rows_by_steps_left.items():
            found |= rows & ~self._capped_gpus.at_most(steps, rows)
        return found

    # Adding and removing rows

    def _add(self, subqueues: list[Subqueue]) -> Bitmap:
        """Give each subqueue a row, and return those rows."""
        if not subqueues:
            return 0
        vram, cpus, ram, gpus, hold = {}, {}, {}, {}, {}
        for subqueue in subqueues:
            row = heappop(self._free_rows) if self._free_rows else len(self.subqueues)
            self._rows[subqueue], self.subqueues[row] = row, subqueue
            key, shape = subqueue.key, subqueue.key.demand.shape
            capping = self._gpu_capping(key)
            self.by_demand.add(row, key.demand)
            self.by_priority.add(row, key.priority)
            self.by_gpu_capping.add(row, capping)
            self.by_has_array_cap.add(row, bool(key.max_parallel or key.pausable_array_id))
            self._by_owner.add(row, key.owner)
            self._by_project.add(row, key.project)
            self._by_smallest_shape.add(row, _smallest(shape))
            self.ranks.head_changed(row)
            vram[row] = to_steps(shape.vram_gb)
            cpus[row] = to_steps(shape.cpus)
            ram[row] = to_steps(shape.ram_gb)
            if key.terms:
                self._by_preemptible.add(row, key.terms.party.preemptible)
                hold[row] = _whole_seconds(key.terms.hold_s)
            if capping is GpuCapping.CAPPED:
                gpus[row] = (
                    to_steps(self._state.fleet.gpu_range(key.demand).least - EPSILON / 4) + 1
                )
        self._vram.update(vram)
        self._cpus.update(cpus)
        self._ram.update(ram)
        self._capped_gpus.update(gpus)
        if hold:
            self._hold.update(hold)
        rows = bitmap_of(vram.keys())
        self.all_rows |= rows
        return rows

    def _remove(self, subqueue: Subqueue) -> None:
        row = self._rows.pop(subqueue)
        for index in (
            self.by_demand,
            self.by_priority,
            self.by_gpu_capping,
            self.by_has_array_cap,
            self._by_owner,
            self._by_project,
            self._by_smallest_shape,
            self._by_preemptible,
            self.ranks,
            self.runtimes,
        ):
            index.discard(row)
        del self.subqueues[row]
        self.all_rows ^= 1 << row
        heappush(self._free_rows, row)

    def _update_host(self, host: str) -> None:
        capacity = self._state.fleet.capacities.get(host)
        self._fitting_by_host.pop(host, None)
        if capacity and (rows := self.fitting(capacity)):
            self._fitting_by_host[host] = rows

    def _enter_newest_rows_by_host(self) -> None:
        """Correct each host's bits for the newest rows that are still queued."""
        newest = self._newest_rows & self.all_rows
        if not newest:
            return
        others = self.all_rows & ~newest
        kept = ((host, rows & others) for host, rows in self._fitting_by_host.items())
        self._fitting_by_host = {host: rows for host, rows in kept if rows}
        for row in rows_of(newest):
            for host in self._hosts_with_room(self.subqueues[row].key):
                self._fitting_by_host[host] = self._fitting_by_host.get(host, 0) | 1 << row

    def _hosts_with_room(self, key: SubqueueKey) -> Iterable[str]:
        fitting = self._state.fleet.capacities.candidates(key.demand)
        if fitting and key.terms:
            return self._state.availability.room(key.demand).hosts(key.terms)
        return fitting

    def _gpu_capping(self, key: SubqueueKey) -> GpuCapping:
        if not key.demand.shape.gpus or self._state.lowest_gpu_cap(key) is None:
            return GpuCapping.NONE
        return GpuCapping.TOO_LARGE if self._state.cap_exceeded_alone(key) else GpuCapping.CAPPED


class IndexWhenLong:
    """Keeps an index of a state's queue for as long as the queue has many subqueues."""

    def __init__(self, state: SchedulerState) -> None:
        self.min_subqueues = _MIN_SUBQUEUES
        self._state = state
        self._index: QueueIndex | None = None

    def get(self) -> QueueIndex | None:
        """Return the index for a pass that is about to begin, or None if the queue is short."""
        count = self._state.queue.subqueue_count
        # Halved, so that a queue near the limit is not indexed again and again.
        if self._index and (count < self.min_subqueues // 2 or not self._index.is_usable()):
            self.discard()
        if self._index is None and count >= self.min_subqueues:
            self._index = QueueIndex(self._state)
        return self._index

    def may_fit(
        self, capacity: HostCapacity, priority: int | None = None, holding: Sequence[Booking] = ()
    ) -> Iterator[Subqueue]:
        """Yield the subqueues that fit a capacity, and perhaps a few more. Not for use in a pass.

        They can be narrowed to one priority, and to the holders of some bookings.
        """
        index = self._updated()
        if index:
            rows = reduce(or_, map(index.holding, holding)) if holding else index.all_rows
            rows &= rows if priority is None else index.by_priority.equal_to(priority)
            yield from index.subqueues_in(rows and index.fitting(capacity, rows))
            return
        availability = self._state.availability
        for subqueue in self._state.queue.subqueues():
            key, terms = subqueue.key, subqueue.key.terms
            is_holder = terms and any(holds(terms.party, booking) for booking in holding)
            is_wanted = priority in (None, key.priority) and (is_holder or not holding)
            if is_wanted and availability.fit(key.demand, capacity, terms, availability.now):
                yield subqueue

    def priorities(self) -> Iterable[int]:
        """Return the priorities of the queued jobs. Not for use in a pass."""
        index = self._updated()
        if index:
            return index.by_priority.values()
        return {each.key.priority for each in self._state.queue.subqueues()}

    def _updated(self) -> QueueIndex | None:
        index = self.get()
        if index:
            index.update()
        return index

    def discard(self) -> None:
        """Drop the index, as is needed after a change of the settings."""
        self._index = None
        self._state.queue.track_changes(on=False)


def _whole_seconds(seconds: float) -> int:
    """Round a time down for a `RangeIndex`. Times beyond half a year all count as the same."""
    return int(min(seconds, 2**24 - 1))


def _smallest(shape: Shape) -> Shape:
    """Return a shape without its amounts, which fits every host that the original shape fits.

    However much the jobs differ in size, they have few such shapes.
    """
    return shape._replace(vram_gb=0, cpus=0, ram_gb=0, nodes=min(shape.nodes, 2), rank_hosts=())
