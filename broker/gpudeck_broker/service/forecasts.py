"""Keeps the forecast of the queue fresh, using at most a tenth of the broker's time."""

import asyncio
import logging
import time
from contextlib import suppress

from gpudeck.errors import Unreachable
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.scheduler import Forecast
from gpudeck_broker.service.background_queue import BackgroundQueue
from gpudeck_broker.service.writer import BULK_BACKOFF_S, Writer

log = logging.getLogger(__name__)

_MAX_INLINE_SLICES = 3
_COOLDOWN_FACTOR = 9
_FRESH_FOR_S = 1
# A broker that is falling behind pauses between the slices, and leaves that time to its agents.
_PAUSE_WHEN_BEHIND_S = 0.02


class ForecastCache:
    """Holds the latest forecast, and computes the next when a reader finds it out of date.

    A forecast is computed in slices. One of a few slices is finished on the spot. A larger one is
    finished between requests, and readers get the previous forecast until then.
    """

    def __init__(self, writer: Writer, background: BackgroundQueue) -> None:
        self._writer = writer
        self._background = background
        self._latest: Forecast | None = None
        self._latest_slices = 0
        self._cluster_changed = True
        self._cooldown_until = 0.0
        self._task: asyncio.Task[None] | None = None

    def current(self, cluster: Cluster) -> Forecast | None:
        """Return the latest finished forecast, if any, after starting a new one if that is due."""
        is_outdated = self._cluster_changed or self.age_s(cluster) > _FRESH_FOR_S
        if is_outdated and self._task is None and not self._is_cooling_down():
            self._start(cluster)
        return self._latest

    def age_s(self, cluster: Cluster) -> float:
        """Return the age of the latest forecast, which is infinite if there is none."""
        return abs(cluster.now - self._latest.made_at) if self._latest else float("inf")

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        self._cluster_changed = True

    def reset(self) -> None:
        """Drop the latest forecast, and any that is being computed."""
        if self._task:
            self._task.cancel()
        self._task = None
        self._latest = None
        self._latest_slices = 0
        self._cluster_changed = True

    def _is_cooling_down(self) -> bool:
        # A forecast of one slice is cheap enough to make for every reader.
        if self._latest_slices <= 1 or (self._latest and self._latest.is_obsolete):
            return False
        return time.monotonic() < self._cooldown_until

    def _start(self, cluster: Cluster) -> None:
        began = time.monotonic()
        self._cluster_changed = False
        forecast = cluster.scheduler.forecast(cluster.now, cluster.waiting.blocked)
        inline_slices = _MAX_INLINE_SLICES if self._latest_slices <= _MAX_INLINE_SLICES else 0
        for slices in range(1, inline_slices + 1):
            if forecast.advance():
                self._publish(forecast, slices, time.monotonic() - began)
                return
        self._task = asyncio.create_task(self._finish_in_background(forecast, inline_slices))

    async def _finish_in_background(self, forecast: Forecast, slices: int) -> None:
        spent_s = 0.0
        finished = False
        try:
            with suppress(Unreachable):
                while not finished:
                    await asyncio.sleep(self._pause_between_slices_s())
                    await self._writer.read()
                    if forecast.is_obsolete:
                        break
                    began = time.monotonic()
                    finished = forecast.advance()
                    slices += 1
                    spent_s += time.monotonic() - began
                if finished:
                    self._publish(forecast, slices, spent_s)
        except Exception:
            log.exception("The forecast failed; the last one stays.")
        self._task = None

    def _pause_between_slices_s(self) -> float:
        if self._writer.bulk_operations:
            return BULK_BACKOFF_S
        return _PAUSE_WHEN_BEHIND_S if self._background.is_behind else 0

    def _publish(self, forecast: Forecast, slices: int, spent_s: float) -> None:
        self._latest = forecast
        self._latest_slices = slices
        self._cooldown_until = time.monotonic() + _COOLDOWN_FACTOR * spent_s
