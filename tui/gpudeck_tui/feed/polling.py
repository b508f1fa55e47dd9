"""What the stream does not carry and the cockpit asks for: older jobs, totals and ETAs."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from gpudeck.errors import GpudeckError
from gpudeck.models.job import ArrayStatus, Outlook
from gpudeck.models.state import FINAL_STATES, State
from gpudeck.models.stream import Outlooks
from gpudeck_tui.feed.cache import CachedRow, FeedChange
from gpudeck_tui.feed.stream import Feed

PAGE_SIZE = 100
_RECOUNT_S = 300
_MIN_POLL_PAUSE_S = 0.3
_POLL_INTERVAL_S = 1.7
_NO_OUTLOOK = Outlook.model_construct()


@dataclass(frozen=True)
class HistoryScope:
    """The part of a queue filter that the broker can apply to its history."""

    states: tuple[State, ...] = FINAL_STATES
    owner: str | None = None
    project: str | None = None
    worker: str | None = None
    array_id: int | None = None
    before_id: int | None = None


class HistoryPager:
    """Loads the ended jobs that match one filter into the feed, a page at a time, newest first."""

    def __init__(self, feed: Feed, scope: HistoryScope) -> None:
        self._feed = feed
        self._scope = scope
        self._before_id = scope.before_id
        self.has_more = bool(scope.states)

    async def load(self) -> None:
        """Load the next page."""
        scope = self._scope
        page = await self._feed.client.jobs(
            states=scope.states,
            owner=scope.owner,
            project=scope.project,
            worker=scope.worker,
            array_id=scope.array_id,
            before_id=self._before_id,
            limit=PAGE_SIZE,
        )
        self.has_more = page.total > len(page.jobs) > 0
        if page.jobs:
            self._before_id = page.jobs[-1].id
        self._feed.publish(self._feed.add_history(map(CachedRow.of, page.jobs)))


class EndedTotals:
    """Counts how many jobs have ever completed and failed.

    The broker is asked now and then; in between, the stream keeps the counts current.
    """

    def __init__(self, feed: Feed) -> None:
        self.counts: Counter[State] = Counter()
        self._feed = feed
        self._due = asyncio.Event()
        feed.subscribe(self._count_ended)

    def _count_ended(self, change: FeedChange) -> None:
        self.counts.update(row.state for row in change.ended)
        if change.is_snapshot:
            self._due.set()

    async def run(self) -> None:
        """Recount after each snapshot and at intervals, until cancelled."""
        while True:
            await wait_at_most(self._due, _RECOUNT_S)
            self._due.clear()
            with suppress(GpudeckError):
                for state in (State.COMPLETED, State.FAILED):
                    page = await self._feed.client.jobs(states=[state], limit=1)
                    self.counts[state] = page.total
                self._feed.publish(FeedChange())


class EtaPoller:
    """Polls the broker for the ETAs, progress and wait reasons of the rows on screen.

    These move for the whole queue at once, so the stream does not carry them.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._rows: list[CachedRow] = []
        self._array_ids: set[int] = set()
        self._answer = Outlooks()
        self._asked: dict[int, CachedRow] = {}
        self._asked_arrays: set[int] = set()
        self._answered_at = 0.0
        self._due = asyncio.Event()
        feed.subscribe(self._note_ended)

    def _note_ended(self, change: FeedChange) -> None:
        """Ask again when a rerun may have ended, which changes its array's tally."""
        if change.ended and any(status.reruns for status in self._answer.arrays.values()):
            self._due.set()

    def watch(self, rows: Iterable[CachedRow], array_ids: Iterable[int]) -> None:
        """Set the rows and arrays to ask about, and ask at once if any is new or changed."""
        self._rows = [row for row in rows if not row.state.is_final]
        self._array_ids = set(array_ids)
        is_known = all(row.equals_apart_from_metrics(self._asked.get(row.id)) for row in self._rows)
        if not (is_known and self._array_ids <= self._asked_arrays):
            self._due.set()

    def outlook(self, row: CachedRow) -> Outlook:
        """Return a job's latest outlook, or an empty one if its state has changed since."""
        asked = self._asked.get(row.id)
        is_current = asked and (asked.state, asked.held) == (row.state, row.held)
        return self._answer.jobs.get(row.id, _NO_OUTLOOK) if is_current else _NO_OUTLOOK

    def moment(self, seconds_ahead: float | None) -> float | None:
        """Convert an ETA of the latest answer to a time on the broker's clock."""
        return None if seconds_ahead is None else self._answered_at + seconds_ahead

    def array_status(self, array_id: int) -> ArrayStatus | None:
        """Return an array's status with its progress and reruns, which the stream leaves out."""
        return self._answer.arrays.get(array_id)

    def array_ends_at(self, array_id: int) -> float | None:
        status = self._answer.arrays.get(array_id)
        return self.moment(status.eta_finish_p50_s) if status else None

    def queue_empty_at(self) -> float | None:
        return self.moment(self._answer.drains_in_s)

    async def run(self) -> None:
        """Poll at intervals, and sooner when new rows come into view, until cancelled."""
        while True:
            await wait_at_most(self._due, _POLL_INTERVAL_S)
            is_awaited = self._due.is_set()
            self._due.clear()
            has_news = self._feed.live_counts.total() or (is_awaited and self._array_ids)
            if self._feed.connected and has_news:
                with suppress(GpudeckError):
                    await self._poll()
                if is_awaited:  # Otherwise the screen's next tick is soon enough.
                    self._feed.publish(FeedChange())
                await asyncio.sleep(_MIN_POLL_PAUSE_S)

    async def _poll(self) -> None:
        rows = {row.id: row for row in self._rows}
        array_ids = self._array_ids
        self._answer = await self._feed.client.outlooks(rows, array_ids)
        self._asked = rows
        self._asked_arrays = array_ids
        self._answered_at = self._feed.now()


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    """Pause between two loads: for `seconds`, or until `event` says that the data is stale."""
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
