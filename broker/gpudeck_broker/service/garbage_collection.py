"""Tunes Python's cycle collector for the broker, and runs collections on a timer.

Left to itself the collector walks the whole queue and every reading again and again, and each walk
stops all requests. The broker has no need of that. What it keeps for long is freed by reference
counting: code that ties such objects into a cycle must untie them when they are done with. The
cycles that libraries make last for one request, and a frequent look at the new objects frees them.

A full collection is therefore only a safety net. It runs when memory has grown by half, so a broker
of steady size never pauses for one. Automatic collection is off from the start, which also halves
the time that loading a large queue takes.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable
from math import inf

from gpudeck_broker.core.cluster import Changes, Cluster

_YOUNG_INTERVAL_S = 0.05
_GROWTH_CHECK_INTERVAL_S = 3600
_MAX_GROWTH = 1.5
_FULL_AFTER_RELOAD_S = 30

# This many new objects are a large array or a restart, and no garbage.
_MAX_YOUNG_OBJECTS = 50_000


class GarbageCollector:
    """Takes over cycle collection for the whole process, as soon as an instance exists."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        gc.disable()
        self._clock = clock
        self._check_at = clock() + _GROWTH_CHECK_INTERVAL_S
        self._max_blocks = inf
        """How many blocks of memory may be in use at a check. The first check sets the limit."""

    def collect_periodically(self) -> None:
        """Collect what is due now, and again at intervals for as long as the event loop runs."""
        if self._clock() >= self._check_at:
            self._collect_all_if_grown()
        elif gc.get_count()[0] > _MAX_YOUNG_OBJECTS:
            # This moves the new objects to the oldest generation without walking them.
            gc.freeze()
            gc.unfreeze()
        else:
            gc.collect(1)
        asyncio.get_running_loop().call_later(_YOUNG_INTERVAL_S, self.collect_periodically)

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Do nothing: reference counting frees ended jobs."""

    def reset(self) -> None:
        """Have a full collection run soon, since a discarded cluster has cycles."""
        self._max_blocks = 0
        self._check_at = min(self._check_at, self._clock() + _FULL_AFTER_RELOAD_S)

    def _collect_all_if_grown(self) -> None:
        has_grown = sys.getallocatedblocks() > self._max_blocks
        if has_grown:
            gc.collect()
        if has_grown or self._max_blocks == inf:
            self._max_blocks = _MAX_GROWTH * sys.getallocatedblocks()
        self._check_at = self._clock() + _GROWTH_CHECK_INTERVAL_S
