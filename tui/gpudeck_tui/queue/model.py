"""The queue as the user has arranged it: filter, order, folds, marks and the cursor."""

from collections.abc import Iterator

from gpudeck_tui.feed import Change, Feed, Row
from gpudeck_tui.queue.listing import Entry, Listing
from gpudeck_tui.queue.query import Query

_JOBS_IN_A_STEP = 200


class QueueModel:
    """The cursor follows its job. Until the user moves it, it keeps to one that is live."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.marks: set[Entry] = set()
        self.selected: Entry | None = None
        self.index = 0
        self._chosen = False
        self._awaited: int | None = None
        self._unfolded: dict[int, bool] = {}
        self.listing = Listing(feed, Query("", feed), "state", False, self._unfolded)
        self.wanted = self.listing
        """The listing last asked for, which may still be filling."""

    def apply(self, change: Change) -> None:
        for listing in {self.listing, self.wanted}:
            listing.update(change.jobs, change.arrays)
        self.marks -= {id for id in change.jobs if id not in self.feed.jobs}
        self.marks -= {-id for id in change.arrays if id not in self.feed.arrays}
        if self._awaited:
            self.reveal(self._awaited)
        self._find_cursor()

    def arrange(self, text: str, order: str, reverse: bool) -> Iterator[None]:
        """Works in small steps, so that keys are answered while 100,000 jobs are sorted."""
        is_refiltered = text.strip() != self.listing.query.text
        self.wanted = Listing(self.feed, Query(text, self.feed), order, reverse, self._unfolded)
        return self._fill(self.wanted, is_refiltered)

    def move_to(self, index: int) -> None:
        if len(self.listing):
            self.index = max(0, min(index, len(self.listing) - 1))
            self.selected, self._chosen = self.listing.at(self.index), True
            self._awaited = None

    def reveal(self, job_id: int) -> None:
        """Selects the job or its folded array, as soon as the stream has brought it."""
        self._awaited = job_id
        index = self._index_of(job_id)
        if index is not None and self.wanted is self.listing:
            self.move_to(index)

    def unfold(self, array_id: int, is_open: bool) -> None:
        self._unfolded[array_id] = is_open
        self.apply(Change(arrays={array_id}))

    def row(self, entry: Entry) -> Row:
        """Of an array, the member that speaks for it: if all wait, the first in line."""
        if entry > 0:
            return self.feed.jobs[entry]
        face = self.feed.face(self.feed.arrays[-entry])
        first = self.feed.jobs[self.listing.first_member(-entry)]
        return first if first.standing == face.standing else face

    def samples(self) -> list[Row]:
        """The job under the cursor, or of an array one member of each kind."""
        if self.selected is None or self.selected > 0:
            return [] if self.selected is None else [self.row(self.selected)]
        array = self.feed.arrays[-self.selected]
        return [self.feed.face(array), *([array.sample] if array.queued else [])]

    def job_to_watch(self, watched: int | None) -> int | None:
        """Of an array, the member already watched for as long as it runs."""
        if self.selected is None or self.selected > 0:
            return self.selected
        array = self.feed.arrays[-self.selected]
        if watched in array.active:
            return watched
        return self.listing.first_member(array.id) if not array.active else min(array.active)

    def chosen_entries(self) -> list[Entry]:
        """What an action is for: the marked lines, or else the one under the cursor."""
        if self.marks:
            return sorted(self.marks, key=abs)
        # Keys typed after a submit or a filter must not hit the job that was selected before.
        is_unsettled = self._awaited or self.wanted is not self.listing
        return [] if self.selected is None or is_unsettled else [self.selected]

    def _fill(self, listing: Listing, is_refiltered: bool) -> Iterator[None]:
        ids = list(self.feed.jobs)
        for start in range(0, len(ids), _JOBS_IN_A_STEP):
            listing.update(ids[start : start + _JOBS_IN_A_STEP])
            yield
            if listing is not self.wanted:
                return
        self.listing = listing
        if is_refiltered and listing.index(self.selected or 0) is None:
            self.selected, self.index = None, 0
        self.apply(Change())

    def _index_of(self, entry: Entry) -> int | None:
        index, row = self.listing.index(entry), self.feed.jobs.get(entry)
        if index is None and row and row.array_id and self.listing.query.matches(row):
            return self.listing.index(-row.array_id)
        return index

    def _find_cursor(self) -> None:
        count = len(self.listing)
        index = None if self.selected is None else self._index_of(self.selected)
        if index is None:
            index = max(0, min(self.index, count - 1))
        elif not self._chosen and not self.row(self.listing.at(index)).is_active:
            index = 0
        self.index, self.selected = index, self.listing.at(index) if count else None
