"""Jobs that ended before the snapshot: their totals, and pages of them on demand."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from gpudeck.errors import GpudeckError
from gpudeck.models.state import State
from gpudeck_tui.feed.fleet import Change
from gpudeck_tui.feed.live import Feed
from gpudeck_tui.feed.row import Row

PAGE = 100
ENDED = tuple(state for state in State if state.is_final)
_RECOUNT_S = 300


@dataclass(frozen=True)
class Scope:
    """As much of a filter as the broker can apply."""

    states: tuple[State, ...] = ENDED
    owner: str | None = None
    project: str | None = None
    worker: str | None = None
    array_id: int | None = None
    before_id: int | None = None


class Pager:
    """Walks back through one scope, newest first."""

    def __init__(self, feed: Feed, scope: Scope) -> None:
        self._feed, self._scope = feed, scope
        self._before_id = scope.before_id
        self.has_more = bool(scope.states)

    async def load(self) -> None:
        scope = self._scope
        page = await self._feed.client.jobs(
            states=scope.states,
            owner=scope.owner,
            project=scope.project,
            worker=scope.worker,
            array_id=scope.array_id,
            before_id=self._before_id,
            limit=PAGE,
        )
        self.has_more = page.total > len(page.jobs) > 0
        if page.jobs:
            self._before_id = page.jobs[-1].id
        self._feed.publish(self._feed.add_history(map(Row.of, page.jobs)))


class Totals:
    """How many jobs completed and failed. Counted now and then, and kept up from the stream."""

    def __init__(self, feed: Feed) -> None:
        self.counts: Counter[State] = Counter()
        self._feed = feed
        self._due = asyncio.Event()
        feed.subscribe(self._note)

    def _note(self, change: Change) -> None:
        self.counts.update(row.state for row in change.ended)
        if change.is_snapshot:
            self._due.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _RECOUNT_S)
            self._due.clear()
            with suppress(GpudeckError):
                for state in (State.COMPLETED, State.FAILED):
                    page = await self._feed.client.jobs(states=[state], limit=1)
                    self.counts[state] = page.total
                self._feed.publish(Change())
