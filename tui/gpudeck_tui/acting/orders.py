"""Sends what the user decided to the broker, in the order decided, and says how it went."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

from textual.app import App

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.errors import GpudeckError
from gpudeck.models.job import Outcome
from gpudeck.units import plural
from gpudeck_tui.acting.verbs import Verb, naming
from gpudeck_tui.feed import Row
from gpudeck_tui.text import place, runs

_PATIENCE_S = 5


class Orders:
    def __init__(self, app: App[Any], client: AsyncClient) -> None:
        self.cancelled: set[int] = set()
        """Asked for here, so their end is no news."""
        self._app, self._client = app, client
        self._turn = asyncio.Lock()
        self._pending: set[asyncio.Task[None]] = set()

    def act(self, verb: Verb, rows: Sequence[Row]) -> None:
        ids = [row.id for row in rows]
        if verb.action == "cancel":
            self.cancelled.update(ids)
        self._send(self._act(verb, ids))

    def shift_priority(self, rows: Sequence[Row], step: int) -> None:
        alike = defaultdict(list)
        for row in rows:
            alike[row.priority_delta].append(row.id)
        self._send(self._shift(list(alike.values()), step))

    def send_signal(self, ids: Sequence[int], name: str) -> None:
        self._send(self._signal(ids, name))

    def set_draining(self, host: str, card: int | None, draining: bool) -> None:
        self._send(self._drain(host, card, draining))

    async def settle(self) -> None:
        """Before quitting: `x y q` must cancel the job."""
        if self._pending:
            await asyncio.wait(self._pending, timeout=_PATIENCE_S)

    def _send(self, order: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(self._in_turn(order))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def _in_turn(self, order: Awaitable[None]) -> None:
        try:
            async with self._turn:
                await order
        except GpudeckError as error:
            self._app.notify(str(error), severity="error")

    async def _act(self, verb: Verb, ids: list[int]) -> None:
        outcome = await self._client.bulk(verb.action, runs(ids))
        if outcome.job_ids:
            self._app.notify(f"{verb.done} {naming(outcome.job_ids)}.")
        self._tell_skipped(outcome)

    async def _shift(self, groups: list[list[int]], step: int) -> None:
        for ids in groups:
            # The rows on screen lag behind a key that is pressed several times.
            delta = (await self._client.job(ids[0])).priority_delta + step
            changes = {"priority_delta": delta}
            self._tell_skipped(await self._client.bulk("edit", runs(ids), changes=changes))

    async def _signal(self, ids: Sequence[int], name: str) -> None:
        outcome = await self._client.bulk("signal", runs(ids), signal=name)
        if outcome.job_ids:
            self._app.notify(f"Sent SIG{name} to {naming(outcome.job_ids)}.")
        self._tell_skipped(outcome)

    async def _drain(self, host: str, card: int | None, draining: bool) -> None:
        await (self._client.drain if draining else self._client.undrain)(host, gpu=card)
        name = place(host, None if card is None else [card])
        self._app.notify(f"{name} takes no new jobs." if draining else f"{name} takes jobs again.")

    def _tell_skipped(self, outcome: Outcome) -> None:
        if outcome.skipped:
            others = outcome.skipped_count - 1
            more = f" It did not apply to {plural(others, 'more job')} either." * (others > 0)
            self._app.notify(outcome.skipped[0].detail + more, severity="warning")
