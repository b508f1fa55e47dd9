"""Indexes of the first job of each subqueue: by its rank, and by how long it should run.

Both values come from caches that expire. So each index notes which rows are out of date, and works
out only those again, when a pass next needs them. `QueueIndex` gives each subqueue its row.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, KeysView, Mapping
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.bitmaps import (
    FEW_ROWS,
    Bitmap,
    RangeIndex,
    ValueIndex,
    bitmap_of,
    rows_of,
    to_steps,
)
from gpudeck_broker.core.scheduler.fair_share import MAX_EXTRA_AGEING_RATE, MAX_RANK_TTL_S, Ranking
from gpudeck_broker.core.scheduler.queue import CachedRank, Subqueue
from gpudeck_broker.core.scheduler.reservations import BackfillDeadlines
from gpudeck_broker.core.scheduler.runtime_estimates import ExpectedRuntime
from gpudeck_broker.core.scheduler.state import SchedulerState
from gpudeck_broker.core.shape import command_kind_of
from gpudeck_broker.core.timer_queue import TimerQueue

# Keeps a bound below the value that it bounds, however the sums are rounded.
_ROUNDING_S = 0.001


class RankedRow(NamedTuple):
    """A subqueue's place in the order of jobs: the lower rank goes first, then the lower id."""

    rank: float
    job_id: int
    row: int


class RankIndex:
    """Yields subqueues in order of rank, without ranking those that the caller never gets to.

    An owner's penalty moves with every start, but by the same amount for all the owner's jobs. So
    each owner has a list that is sorted by rank without that penalty, and the lists are merged.

    Wide jobs age faster than others, which slowly unsorts a list. A rank falls by at most
    `MAX_EXTRA_AGEING_RATE` each second, so the merge looks that much further down each list. The
    lists are sorted again once such looking has cost as much as a sort does.

    A rank needs an estimate of the job's run time, which is costly and can only set the job back.
    So a new or expired row is listed without one, and is estimated when the merge comes to it.
    """

    def __init__(self, subqueues: Mapping[int, Subqueue], by_owner: ValueIndex[str]) -> None:
        self._subqueues = subqueues
        self._by_owner = by_owner
        self._outdated: set[int] = set()
        self._expiries = TimerQueue()
        self._ranks: dict[int, CachedRank] = {}
        self._lists: dict[str, list[RankedRow]] = {}
        """By owner, with the ranks as of `_sorted_at`."""
        self._ranking: Ranking
        """Set by `refresh`."""
        self._now = self._sorted_at = -inf
        self._extra_ageing_from = inf
        self._looks_since_sort = 0

    def owners(self) -> KeysView[str]:
        """Return the owners that have a ranked subqueue."""
        return self._lists.keys()

    def head_changed(self, row: int) -> None:
        """Note that a row is new, or may have a new first job."""
        self.discard(row)
        self._outdated.add(row)

    def discard(self, row: int) -> None:
        """Forget a row."""
        self._outdated.discard(row)
        cached = self._ranks.get(row)
        if cached:
            entries = self._lists[cached.owner]
            del entries[bisect_left(entries, self._entry(row))]
            if not entries:
                del self._lists[cached.owner]
            del self._ranks[row]
            self._expiries.cancel(row)

    def refresh(self, ranking: Ranking, now: float) -> None:
        """Rank the rows that are new or have expired. Call this before the methods below."""
        self._ranking, self._now = ranking, now
        for row in self._expiries.pop_due(ranking.estimated_at):
            self.head_changed(row)
        for row in self._outdated:
            cached = self._ranks[row] = ranking.lowest_head_rank(self._subqueues[row])
            insort(self._lists.setdefault(cached.owner, []), self._entry(row))
            # A rank with no penalty stays a lower bound, unless the fleet changes its job's width.
            latest = ranking.estimated_at + MAX_RANK_TTL_S
            self._expiries.set(row, cached.expires_at if cached.is_set_back else latest)
            self._extra_ageing_from = min(self._extra_ageing_from, cached.extra_ageing_from)
        self._outdated.clear()
        if self._looks_since_sort > len(self._ranks):
            self._sort()

    def ranked(self, row: int, penalties_s: Mapping[str, float]) -> RankedRow:
        """Return a row's present place in the order, given each owner's penalty."""
        cached, subqueue = self._ranks[row], self._subqueues[row]
        is_expired = cached.expires_at < self._ranking.estimated_at
        if is_expired and subqueue.entries and subqueue.head is cached.job:
            cached = self._ranking.cached_head_rank(subqueue)
            self._expiries.set(row, -inf)  # so that the next refresh lists it in its place
        return RankedRow(cached.at(self._now) + penalties_s[cached.owner], cached.job.id, row)

    def in_order(self, rows: Bitmap, penalties_s: Mapping[str, float]) -> Iterator[RankedRow]:
        """Yield some rows in order of rank. The iterator is good until the index changes."""
        if rows.bit_count() <= FEW_ROWS:
            yield from sorted(self.ranked(row, penalties_s) for row in rows_of(rows))
            return
        unsorted_for_s = self._now - max(self._sorted_at, self._extra_ageing_from)
        drift_s = MAX_EXTRA_AGEING_RATE * unsorted_for_s + _ROUNDING_S if unsorted_for_s > 0 else 0
        # For each owner, a bound below every row that has not been read from the owner's list.
        unread = [
            (entries[0].rank + penalties_s[owner] - drift_s, 0, owner)
            for owner, entries in self._lists.items()
        ]
        heapify(unread)
        readers: dict[str, Iterator[RankedRow]] = {}
        read: list[RankedRow] = []
        while unread or read:
            if read and (not unread or read[0][:2] <= unread[0][:2]):
                yield heappop(read)
                continue
            _, _, owner = heappop(unread)
            if owner not in readers:
                readers[owner] = self._entries_among(rows, owner)
            entry = next(readers[owner], None)
            if entry:
                heappush(read, self.ranked(entry.row, penalties_s))
                heappush(unread, (entry.rank + penalties_s[owner] - drift_s, entry.job_id, owner))
                self._looks_since_sort += drift_s > 0

    def _entries_among(self, rows: Bitmap, owner: str) -> Iterator[RankedRow]:
        """Return the entries of an owner's list that are among some rows, in the list's order."""
        rows &= self._by_owner.equal_to(owner)
        if rows.bit_count() <= FEW_ROWS:
            return iter(sorted(map(self._entry, rows_of(rows))))
        # Testing a bit of an integer copies the integer, which testing a bit of a byte does not.
        flags = rows.to_bytes(rows.bit_length() // 8 + 1, "little")
        end = rows.bit_length()
        return (e for e in self._lists[owner] if e.row < end and flags[e.row // 8] >> e.row % 8 & 1)

    def _entry(self, row: int) -> RankedRow:
        cached = self._ranks[row]
        return RankedRow(cached.at(self._sorted_at), cached.job.id, row)

    def _sort(self) -> None:
        self._sorted_at, self._looks_since_sort = self._now, 0
        for entries in self._lists.values():
            entries[:] = sorted(self._entry(entry.row) for entry in entries)
        starts = (cached.extra_ageing_from for cached in self._ranks.values())
        self._extra_ageing_from = min(starts, default=inf)


class RuntimeIndex:
    """Finds the subqueues whose first job is short enough for backfill.

    A row is in `_current` only while `RuntimeEstimates` would still answer with the indexed times.
    A simulation keeps the times that it first read.
    """

    def __init__(self, subqueues: Mapping[int, Subqueue], state: SchedulerState) -> None:
        self._subqueues = subqueues
        self._state = state
        self._runtimes = state.runtimes
        self._is_live = state.simulated_from is None
        self._estimator_version = state.runtimes.estimator.version
        self._current: Bitmap = 0
        self._means, self._longest, self._limits = RangeIndex(), RangeIndex(), RangeIndex()
        self._in_limits: Bitmap = 0
        """The rows whose time limit is indexed, which takes no estimate."""
        self._expiries = TimerQueue()
        self._expired: Bitmap = 0
        """The rows whose prediction has expired, but stands until the estimator learns more."""
        self._by_spec: ValueIndex[int] = ValueIndex()
        self._without_history_by_kind: ValueIndex[str] = ValueIndex()

    def discard(self, row: int) -> None:
        """Forget a row that is gone, or that may have a new first job."""
        self._in_limits &= ~(1 << row)
        if self._current >> row & 1:
            self._current ^= 1 << row
            self._expired &= ~(1 << row)
            self._expiries.cancel(row)
            self._by_spec.discard(row)
            self._without_history_by_kind.discard(row)

    def ending_by(self, deadlines: BackfillDeadlines, among: Bitmap, now: float) -> Bitmap:
        """Return the given rows whose job, if started now, may meet one of the deadlines."""
        by_mean, by_longest, by_limit = (to_steps(each - now + _ROUNDING_S) for each in deadlines)
        found = 0
        if by_limit >= 0:
            self._add_limits(among & ~self._in_limits)
            found |= self._limits.at_most(by_limit, among)
        if by_mean >= 0 or by_longest >= 0:
            if self._is_live:
                self._discard_outdated(now)
            self.add(among & ~self._current, now)
            found |= self._means.at_most(by_mean, among) | self._longest.at_most(by_longest, among)
        return found

    def _add_limits(self, rows: Bitmap) -> None:
        requests = ((row, self._subqueues[row].head.spec.request) for row in rows_of(rows))
        self._limits.update({row: to_steps(request.max_wall_s or inf) for row, request in requests})
        self._in_limits |= rows

    def _discard_outdated(self, now: float) -> None:
        estimator = self._runtimes.estimator
        outdated = bitmap_of(self._expiries.pop_due(now))
        for spec_id in self._runtimes.take_changed_specs():
            outdated |= self._by_spec.equal_to(spec_id)
        if estimator.version != self._estimator_version:
            outdated |= self._expired
            for kind in self._without_history_by_kind.values():
                if estimator.has_learned_of(kind, since=self._estimator_version):
                    outdated |= self._without_history_by_kind.equal_to(kind)
            self._estimator_version = estimator.version
        for row in rows_of(outdated):
            self.discard(row)

    def add(self, rows: Bitmap, now: float) -> None:
        """Index the run times of some rows that are not current."""
        means, longest = {}, {}
        for row in rows_of(rows):
            job = self._subqueues[row].head
            runtime = self._state.expected_runtime(job, now)
            means[row] = to_steps(runtime.mean_s)
            longest[row] = to_steps(runtime.longest_s)
            if self._is_live:
                self._watch(row, job, runtime, now)
        self._means.update(means)
        self._longest.update(longest)
        self._current |= rows

    def _watch(self, row: int, job: Job, runtime: ExpectedRuntime, now: float) -> None:
        """Record what would renew a row's prediction, for `_discard_outdated`."""
        expires_at = self._runtimes.watch(job, now)
        if expires_at > now:
            self._expiries.set(row, expires_at)
        else:
            self._expired |= 1 << row
        self._by_spec.add(row, job.spec.id)
        if runtime.typical_s is None:
            self._without_history_by_kind.add(row, command_kind_of(job.spec))
