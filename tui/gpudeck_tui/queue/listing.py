"""The lines of the queue: filtered, sorted, arrays folded. A change costs by its own size."""

from collections.abc import Iterable

from msgspec.structs import replace
from sortedcontainers import SortedList

from gpudeck_tui.feed.fleet import Fleet
from gpudeck_tui.queue.order import ORDERS, Key
from gpudeck_tui.queue.query import Query

Entry = int
"""A job's id, or an array's id negated."""


class Listing:
    def __init__(
        self, fleet: Fleet, query: Query, order: str, reverse: bool, unfolded: dict[int, bool]
    ) -> None:
        self.query, self.order, self.reverse = query, order, reverse
        self.job_count = 0
        self._fleet, self._unfolded = fleet, unfolded
        self._top: SortedList[Key] = SortedList()
        self._members: dict[int, SortedList[Key]] = {}
        self._keys: dict[Entry, Key] = {}
        """Each ends with the id of the entry's array, or 0, and the entry."""
        self._open: set[int] = set()

    def __len__(self) -> int:
        return len(self._top) + sum(len(self._members[array_id]) for array_id in self._open)

    def update(self, job_ids: Iterable[int], array_ids: Iterable[int] = ()) -> None:
        touched = set(array_ids)
        for job_id in job_ids:
            touched.add(self._remove(job_id))
            row = self._fleet.jobs.get(job_id)
            if row and self.query.matches(row):
                self._add((*ORDERS[self.order](row), row.array_id or 0, job_id))
                touched.add(row.array_id or 0)
        for array_id in touched - {0}:
            self._place_array(array_id)

    def is_open(self, array_id: int) -> bool:
        return array_id in self._open

    def member_count(self, array_id: int) -> int:
        return len(self._members.get(array_id, ()))

    def first_member(self, array_id: int) -> int:
        return self._entry(self._members[array_id], 0)

    def job_ids(self, entry: Entry) -> list[int]:
        """Of an array, the members that pass the filter."""
        return [entry] if entry > 0 else [key[-1] for key in self._members.get(-entry, ())]

    def top_entries(self) -> list[Entry]:
        return [key[-1] for key in self._top]

    def at(self, index: int) -> Entry:
        for place, members in self._open_arrays():
            if index <= place:
                break
            if index <= place + len(members):
                return self._entry(members, index - place - 1)
            index -= len(members)
        return self._entry(self._top, index)

    def index(self, entry: Entry) -> int | None:
        """None if it is filtered out or folded away."""
        if not (key := self._keys.get(entry)):
            return None
        if array_id := key[-2]:
            head = self.index(-array_id) if array_id in self._open else None
            return None if head is None else head + 1 + self._place(self._members[array_id], key)
        place = self._place(self._top, key)
        return place + sum(len(members) for at, members in self._open_arrays() if at < place)

    def _open_arrays(self) -> list[tuple[int, SortedList[Key]]]:
        places = sorted((self._place(self._top, self._keys[-id]), id) for id in self._open)
        return [(place, self._members[id]) for place, id in places]

    def _entry(self, keys: SortedList[Key], index: int) -> Entry:
        entry: Entry = keys[-1 - index if self.reverse else index][-1]
        return entry

    def _place(self, keys: SortedList[Key], key: Key) -> int:
        index = keys.bisect_left(key)
        return len(keys) - 1 - index if self.reverse else index

    def _add(self, key: Key) -> None:
        *_, array_id, entry = key
        if array_id and array_id not in self._members:
            self._members[array_id] = SortedList()
        (self._members[array_id] if array_id else self._top).add(key)
        self._keys[entry] = key
        self.job_count += entry > 0

    def _remove(self, entry: Entry) -> int:
        """Returns the id of its array, or 0."""
        if not (key := self._keys.pop(entry, None)):
            return 0
        array_id: int = key[-2]
        (self._members[array_id] if array_id else self._top).remove(key)
        self.job_count -= entry > 0
        return array_id

    def _place_array(self, array_id: int) -> None:
        self._remove(-array_id)
        self._open.discard(array_id)
        array, shown = self._fleet.arrays.get(array_id), self.member_count(array_id)
        if not (array and shown):
            self._members.pop(array_id, None)
            return
        face = replace(self._fleet.face(array), id=array_id, name=array.name, command=array.command)
        self._add((*ORDERS[self.order](face), 0, -array_id))
        # Where a filter picks out some members, they are what the user looks for.
        if self._unfolded.get(array_id, shown < array.members):
            self._open.add(array_id)
