"""ETAs, progress and wait reasons, asked for only the rows that are on screen."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from gpudeck.errors import GpudeckError
from gpudeck.models.job import Outlook
from gpudeck.models.stream import Outlooks
from gpudeck_tui.feed.fleet import Change
from gpudeck_tui.feed.live import Feed
from gpudeck_tui.feed.row import Row

_LEAST_PAUSE_S = 0.3
_PAUSE_S = 1.7
_UNKNOWN = Outlook.model_construct()


class OutlookPoll:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._rows: list[Row] = []
        self._array_ids: set[int] = set()
        self._answer = Outlooks()
        self._asked: dict[int, Row] = {}
        self._asked_arrays: set[int] = set()
        self._answered_at = 0.0
        self._due = asyncio.Event()

    def watch(self, rows: Iterable[Row], array_ids: Iterable[int]) -> None:
        self._rows = [row for row in rows if not row.state.is_final]
        self._array_ids = set(array_ids)
        is_known = all(self._asked.get(row.id) == row for row in self._rows)
        if not (is_known and self._array_ids <= self._asked_arrays):
            self._due.set()

    def of(self, row: Row) -> Outlook:
        """What was said of a job while it waited no longer holds once it runs."""
        asked = self._asked.get(row.id)
        is_current = asked and (asked.state, asked.held) == (row.state, row.held)
        return self._answer.jobs.get(row.id, _UNKNOWN) if is_current else _UNKNOWN

    def moment(self, seconds_ahead: float | None) -> float | None:
        """An ETA of the latest answer, as a time on the broker's clock."""
        return None if seconds_ahead is None else self._answered_at + seconds_ahead

    def array_ends_at(self, array_id: int) -> float | None:
        status = self._answer.arrays.get(array_id)
        return self.moment(status.eta_finish_p50_s) if status else None

    def drains_at(self) -> float | None:
        return self.moment(self._answer.drains_in_s)

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _PAUSE_S)
            is_awaited = self._due.is_set()
            self._due.clear()
            if self._feed.connected and self._feed.live_counts.total():
                with suppress(GpudeckError):
                    await self._ask()
                if is_awaited:  # Otherwise the screen's next tick is soon enough.
                    self._feed.publish(Change())
                await asyncio.sleep(_LEAST_PAUSE_S)

    async def _ask(self) -> None:
        rows, array_ids = {row.id: row for row in self._rows}, self._array_ids
        self._answer = await self._feed.client.outlooks(rows, array_ids)
        self._asked, self._asked_arrays = rows, array_ids
        self._answered_at = self._feed.now()
