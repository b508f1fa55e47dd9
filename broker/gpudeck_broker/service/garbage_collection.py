"""Runs Python's cycle collector by the clock.

Left to itself it walks the whole queue and every reading again and again, and each walk stops all
requests. The broker makes few cycles, so it looks often at new objects, and seldom at all of them.
"""

import asyncio
import gc
import time

from gpudeck_broker.core.cluster import Changes, Cluster

_YOUNG_EVERY_S = 0.05
# While walks find less than this, they get only a share of the time; the rest waits for the hour.
_WORTH_A_WALK, _SHARE, _LONGEST_REST_S = 20, 0.005, 1
_ALL_EVERY_S = 3600
_AFTER_A_RELOAD_S = 30
# This many new objects are an array or a restart, and no garbage.
_TOO_MANY_TO_WALK = 50_000


class Sweeper:
    """It takes over the collector of the whole process."""

    def __init__(self) -> None:
        gc.disable()
        self._rest_until = 0.0
        self._all_due = time.monotonic() + _ALL_EVERY_S

    def sweep(self) -> None:
        """Goes on for as long as the event loop does."""
        if time.monotonic() >= self._all_due:
            gc.collect()
            self._all_due = time.monotonic() + _ALL_EVERY_S
        elif gc.get_count()[0] > _TOO_MANY_TO_WALK or time.monotonic() < self._rest_until:
            gc.freeze()
            gc.unfreeze()  # which leaves them among the oldest
        else:
            self._sweep_young()
        asyncio.get_running_loop().call_later(_YOUNG_EVERY_S, self.sweep)

    def _sweep_young(self) -> None:
        began = time.monotonic()
        if gc.collect(1) < _WORTH_A_WALK:
            self._rest_until = began + min((time.monotonic() - began) / _SHARE, _LONGEST_REST_S)

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        """Ended jobs are freed without it."""

    def reset(self) -> None:
        """The old cluster has cycles."""
        self._all_due = min(self._all_due, time.monotonic() + _AFTER_A_RELOAD_S)
