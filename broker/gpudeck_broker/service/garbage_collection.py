"""The broker's tuning of Python's cycle collector, which it runs on a timer.

Left to itself the collector walks the whole queue and every reading again and again, and each walk
stops all requests. The broker makes few cycles, so it looks often at new objects, and seldom at
all of them. Automatic collection is off from the start, which also halves the time that loading
a large queue takes.
"""

import asyncio
import gc
import time

from gpudeck_broker.core.cluster import Changes, Cluster

_YOUNG_INTERVAL_S = 0.05
_FULL_INTERVAL_S = 3600
_FULL_AFTER_RELOAD_S = 30

# While young collections free fewer objects than this, they get only a share of the time. What
# they skip waits for the next full collection.
_MIN_USEFUL_YIELD = 20
_TIME_SHARE = 0.005
_MAX_BACKOFF_S = 1

# This many new objects are a large array or a restart, and no garbage.
_MAX_YOUNG_OBJECTS = 50_000


class GarbageCollector:
    """Takes over cycle collection for the whole process, from the moment that it is created."""

    def __init__(self) -> None:
        gc.disable()
        self._backoff_until = 0.0
        self._full_due_at = time.monotonic() + _FULL_INTERVAL_S

    def collect_periodically(self) -> None:
        """Collect what is due now, and again at intervals for as long as the event loop runs."""
        if time.monotonic() >= self._full_due_at:
            gc.collect()
            self._full_due_at = time.monotonic() + _FULL_INTERVAL_S
        elif gc.get_count()[0] > _MAX_YOUNG_OBJECTS or time.monotonic() < self._backoff_until:
            # This moves the new objects to the oldest generation without walking them.
            gc.freeze()
            gc.unfreeze()
        else:
            self._collect_young()
        asyncio.get_running_loop().call_later(_YOUNG_INTERVAL_S, self.collect_periodically)

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Do nothing: reference counting frees ended jobs."""

    def reset(self) -> None:
        """Bring the next full collection forward, since a discarded cluster has cycles."""
        self._full_due_at = min(self._full_due_at, time.monotonic() + _FULL_AFTER_RELOAD_S)

    def _collect_young(self) -> None:
        began = time.monotonic()
        if gc.collect(1) < _MIN_USEFUL_YIELD:
            spent_s = time.monotonic() - began
            self._backoff_until = began + min(spent_s / _TIME_SHARE, _MAX_BACKOFF_S)
