"""Keeps a forecast that is as fresh as a tenth of the broker's time can make it."""

import asyncio
import logging
import time
from contextlib import suppress

from gpudeck.errors import Unreachable
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.scheduler import Forecast
from gpudeck_broker.service.writer import PAUSE_IN_A_RUSH_S, Writer

log = logging.getLogger(__name__)

_INLINE_SLICES = 3
_REST_PER_WORK = 9
_GOOD_FOR_S = 1


class Forecasts:
    """A small forecast is made on the spot. A large one is made between requests."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._latest: Forecast | None = None
        self._outdated = True
        self._slices = 0
        self._rest_until = 0.0
        self._task: asyncio.Task[None] | None = None

    def current(self, cluster: Cluster) -> Forecast | None:
        due = self._outdated or self.age_s(cluster) > _GOOD_FOR_S
        if due and self._task is None and self._is_rested():
            self._begin(cluster)
        return self._latest

    def age_s(self, cluster: Cluster) -> float:
        return abs(cluster.now - self._latest.made_at) if self._latest else float("inf")

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        self._outdated = True

    def reset(self) -> None:
        if self._task:
            self._task.cancel()
        self._latest, self._outdated, self._task, self._slices = None, True, None, 0

    def _is_rested(self) -> bool:
        return self._slices <= 1 or time.monotonic() >= self._rest_until

    def _begin(self, cluster: Cluster) -> None:
        began, self._outdated = time.monotonic(), False
        forecast = cluster.scheduler.forecast(cluster.now, cluster.waiting.blocked)
        inline = _INLINE_SLICES if self._slices <= _INLINE_SLICES else 0
        for done in range(inline):
            if forecast.advance():
                self._keep(forecast, done + 1, time.monotonic() - began)
                return
        self._task = asyncio.create_task(self._finish(forecast, inline))

    async def _finish(self, forecast: Forecast, slices: int) -> None:
        spent_s, finished = 0.0, False
        try:
            with suppress(Unreachable):
                while not finished:
                    await asyncio.sleep(PAUSE_IN_A_RUSH_S if self._writer.rushes else 0)
                    await self._writer.readable()
                    began = time.monotonic()
                    finished = forecast.advance()
                    slices, spent_s = slices + 1, spent_s + time.monotonic() - began
                self._keep(forecast, slices, spent_s)
        except Exception:
            log.exception("The forecast failed; the last one stays.")
        self._task = None

    def _keep(self, forecast: Forecast, slices: int, spent_s: float) -> None:
        self._latest, self._slices = forecast, slices
        self._rest_until = time.monotonic() + _REST_PER_WORK * spent_s
