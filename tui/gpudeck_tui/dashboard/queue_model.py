"""The queue without a screen: its sorted and filtered lines, the cursor and the marks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace
from sortedcontainers import SortedList

from gpudeck.models.state import State
from gpudeck_tui.dashboard.queue_filter import QueueFilter
from gpudeck_tui.feed import CachedRow, Feed, FeedChange
from gpudeck_tui.feed.cache import ClusterCache

EntryId = int
"""A job's id, or an array's id negated."""

SortKey = tuple[Any, ...]
_JOBS_PER_STEP = 200


class QueueModel:
    """The user's arrangement of the queue: the filter, order, folds, marks and cursor.

    The cursor follows its job through changes. Until the user moves it, it keeps to a job that is
    running.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.marks: set[EntryId] = set()
        self.selected: EntryId | None = None
        self.index = 0
        self._user_moved_cursor = False
        self._job_to_reveal: int | None = None
        self._unfolded: dict[int, bool] = {}
        self.listing = QueueListing(feed, QueueFilter("", feed), "state", False, self._unfolded)
        self.requested = self.listing
        """The listing last asked for, which may still be filling."""

    def apply(self, change: FeedChange) -> None:
        """Update the listings, the marks and the cursor for a change in the feed."""
        for listing in {self.listing, self.requested}:
            listing.update(change.jobs, change.arrays)
        self.marks -= {id for id in change.jobs if id not in self.feed.jobs}
        self.marks -= {-id for id in change.arrays if id not in self.feed.arrays}
        if self._job_to_reveal:
            self.reveal(self._job_to_reveal)
        self._find_cursor()

    def arrange(self, text: str, order: str, reverse: bool) -> Iterator[None]:
        """Start a listing with a new filter or order, and return the steps that fill it.

        The work comes in small steps, so that keys are answered while 100,000 jobs are sorted. The
        old listing stays on screen until the last step.
        """
        is_refiltered = text.strip() != self.listing.queue_filter.text
        self.requested = QueueListing(
            self.feed, QueueFilter(text, self.feed), order, reverse, self._unfolded
        )
        return self._fill(self.requested, is_refiltered)

    def move_to(self, index: int) -> None:
        """Put the cursor on a line, as the user's own choice."""
        if len(self.listing):
            self.index = max(0, min(index, len(self.listing) - 1))
            self.selected = self.listing.at(self.index)
            self._user_moved_cursor = True
            self._job_to_reveal = None

    def reveal(self, job_id: int) -> None:
        """Select a job, or its folded array, as soon as the stream has brought the job."""
        self._job_to_reveal = job_id
        index = self._index_of(job_id)
        if index is not None and self.requested is self.listing:
            self.move_to(index)

    def unfold(self, array_id: int, is_open: bool) -> None:
        self._unfolded[array_id] = is_open
        self.apply(FeedChange(arrays={array_id}))

    def row(self, entry: EntryId) -> CachedRow:
        """Return an entry's job, or an array's representative: if all wait, the first in line."""
        if entry > 0:
            return self.feed.jobs[entry]
        representative = self.feed.representative(self.feed.arrays[-entry])
        first = self.feed.jobs[self.listing.first_member(-entry)]
        return first if first.status == representative.status else representative

    def sample_rows(self) -> list[CachedRow]:
        """Return the job under the cursor, or one member of each kind for an array."""
        if self.selected is None:
            return []
        if self.selected > 0:
            return [self.row(self.selected)]
        array = self.feed.arrays[-self.selected]
        return [self.feed.representative(array), *([array.sample] if array.queued else [])]

    def job_for_log(self, watched: int | None) -> int | None:
        """Return the job whose log to show. An array keeps its `watched` member while that runs."""
        if self.selected is None or self.selected > 0:
            return self.selected
        array = self.feed.arrays[-self.selected]
        if watched in array.active:
            return watched
        return self.listing.first_member(array.id) if not array.active else min(array.active)

    def chosen_entries(self) -> list[EntryId]:
        """Return what an action is for: the marked lines, or the one under the cursor."""
        if self.marks:
            return sorted(self.marks, key=abs)
        # Keys typed after a submit or a filter must not hit the job that was selected before.
        is_unsettled = self._job_to_reveal or self.requested is not self.listing
        return [] if self.selected is None or is_unsettled else [self.selected]

    def _fill(self, listing: QueueListing, is_refiltered: bool) -> Iterator[None]:
        ids = list(self.feed.jobs)
        for start in range(0, len(ids), _JOBS_PER_STEP):
            listing.update(ids[start : start + _JOBS_PER_STEP])
            yield
            if listing is not self.requested:
                return
        self.listing = listing
        if is_refiltered and listing.index(self.selected or 0) is None:
            self.selected = None
            self.index = 0
        self.apply(FeedChange())

    def _index_of(self, entry: EntryId) -> int | None:
        """Return an entry's line; for a member of a folded array, the array's line."""
        index = self.listing.index(entry)
        row = self.feed.jobs.get(entry)
        if index is None and row and row.array_id and self.listing.queue_filter.matches(row):
            return self.listing.index(-row.array_id)
        return index

    def _find_cursor(self) -> None:
        """Find the selected entry's line after a change, or select the nearest line."""
        count = len(self.listing)
        index = None if self.selected is None else self._index_of(self.selected)
        if index is None:
            index = max(0, min(self.index, count - 1))
        elif not self._user_moved_cursor and not self.row(self.listing.at(index)).is_active:
            index = 0
        self.index = index
        self.selected = self.listing.at(index) if count else None


class QueueListing:
    """The lines of the queue for one filter and one order, with arrays folded or unfolded.

    The top-level lines and each array's members are kept in sorted lists of their own. The cost of
    an update therefore grows with the size of the change, not with that of the queue.
    """

    def __init__(
        self,
        cache: ClusterCache,
        queue_filter: QueueFilter,
        order: str,
        reverse: bool,
        unfolded: dict[int, bool],
    ) -> None:
        self.queue_filter = queue_filter
        self.order = order
        self.reverse = reverse
        self.job_count = 0
        self._cache = cache
        self._unfolded = unfolded
        self._top: SortedList[SortKey] = SortedList()
        self._members: dict[int, SortedList[SortKey]] = {}
        self._keys: dict[EntryId, SortKey] = {}
        """Each sort key ends with the id of the entry's array (or 0), and then the entry."""
        self._open: set[int] = set()

    def __len__(self) -> int:
        return len(self._top) + sum(len(self._members[array_id]) for array_id in self._open)

    def update(self, job_ids: Iterable[int], array_ids: Iterable[int] = ()) -> None:
        """Add, move or remove the lines of these jobs and arrays, to match the cache."""
        touched = set(array_ids)
        for job_id in job_ids:
            touched.add(self._remove(job_id))
            row = self._cache.jobs.get(job_id)
            if row and self.queue_filter.matches(row):
                self._add((*SORT_ORDERS[self.order](row), row.array_id or 0, job_id))
                touched.add(row.array_id or 0)
        for array_id in touched - {0}:
            self._place_array(array_id)

    def is_open(self, array_id: int) -> bool:
        return array_id in self._open

    def member_count(self, array_id: int) -> int:
        return len(self._members.get(array_id, ()))

    def first_member(self, array_id: int) -> int:
        return self._entry(self._members[array_id], 0)

    def job_ids(self, entry: EntryId) -> list[int]:
        """Return the jobs of a line: the job itself, or an array's members that pass the filter."""
        return [entry] if entry > 0 else [key[-1] for key in self._members.get(-entry, ())]

    def top_entries(self) -> list[EntryId]:
        return [key[-1] for key in self._top]

    def at(self, index: int) -> EntryId:
        """Return the entry on line `index`."""
        for position, members in self._open_arrays():
            if index <= position:
                break
            if index <= position + len(members):
                return self._entry(members, index - position - 1)
            index -= len(members)
        return self._entry(self._top, index)

    def index(self, entry: EntryId) -> int | None:
        """Return the line of an entry, or None if the entry is filtered out or folded away."""
        key = self._keys.get(entry)
        if not key:
            return None
        array_id = key[-2]
        if array_id:
            head = self.index(-array_id) if array_id in self._open else None
            return None if head is None else head + 1 + self._position(self._members[array_id], key)
        position = self._position(self._top, key)
        return position + sum(len(members) for at, members in self._open_arrays() if at < position)

    def _open_arrays(self) -> list[tuple[int, SortedList[SortKey]]]:
        """Return the top-level position and the members of each unfolded array, in order."""
        positions = sorted((self._position(self._top, self._keys[-id]), id) for id in self._open)
        return [(position, self._members[id]) for position, id in positions]

    def _entry(self, keys: SortedList[SortKey], index: int) -> EntryId:
        entry: EntryId = keys[-1 - index if self.reverse else index][-1]
        return entry

    def _position(self, keys: SortedList[SortKey], key: SortKey) -> int:
        index = keys.bisect_left(key)
        return len(keys) - 1 - index if self.reverse else index

    def _keys_under(self, array_id: int) -> SortedList[SortKey]:
        """Return the sorted keys of an array's members, or the top level's keys for the id 0."""
        return self._members[array_id] if array_id else self._top

    def _add(self, key: SortKey) -> None:
        *_, array_id, entry = key
        if array_id and array_id not in self._members:
            self._members[array_id] = SortedList()
        self._keys_under(array_id).add(key)
        self._keys[entry] = key
        if entry > 0:
            self.job_count += 1

    def _remove(self, entry: EntryId) -> int:
        """Remove an entry if it is listed. Return the id of its array, or 0."""
        key = self._keys.pop(entry, None)
        if not key:
            return 0
        array_id: int = key[-2]
        self._keys_under(array_id).remove(key)
        if entry > 0:
            self.job_count -= 1
        return array_id

    def _place_array(self, array_id: int) -> None:
        """Sort an array's own line by its representative, and decide whether it is unfolded."""
        self._remove(-array_id)
        self._open.discard(array_id)
        array = self._cache.arrays.get(array_id)
        shown = self.member_count(array_id)
        if not (array and shown):
            self._members.pop(array_id, None)
            return
        representative = replace(
            self._cache.representative(array), id=array_id, name=array.name, command=array.command
        )
        self._add((*SORT_ORDERS[self.order](representative), 0, -array_id))
        # Where a filter picks out some members, they are what the user looks for.
        if self._unfolded.get(array_id, shown < array.members):
            self._open.add(array_id)


def _by_state(row: CachedRow) -> SortKey:
    """Sort running jobs first, then waiting ones by priority and age, then the latest to end."""
    if row.state is State.QUEUED:
        return (2 if row.held else 1, -row.priority, row.id)
    return (0, 0, row.id) if row.is_active else (3, -(row.finished_at or 0), -row.id)


def _by_elapsed(row: CachedRow) -> SortKey:
    """Sort the longest run first. Live runs stand apart, as their length changes with no event."""
    if row.started_at is None or row.state is State.QUEUED:
        return (2, 0, row.id)
    if row.finished_at is None:
        return (0, row.started_at, row.id)
    return (1, row.started_at - row.finished_at, row.id)


SORT_ORDERS: dict[str, Callable[[CachedRow], SortKey]] = {
    "state": _by_state,
    "id": lambda row: (-row.id,),
    "name": lambda row: (row.label[:60].casefold(), row.id),
    "owner": lambda row: (row.owner.casefold(), *_by_state(row)),
    "size": lambda row: (-row.gpu_count, -(row.vram_gb or 0), -row.cpus, row.id),
    "where": lambda row: (not row.worker, row.worker or "", row.gpu_indices, *_by_state(row)),
    "elapsed": _by_elapsed,
    "priority": lambda row: (-row.priority, *_by_state(row)),
}
