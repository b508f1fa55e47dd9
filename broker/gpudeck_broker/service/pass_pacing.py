"""Keeps the scheduling passes of a long queue from holding up requests.

No request is answered during a pass. A short queue has quick passes and none of the rules below, so
its jobs start in the commit that adds them. In a long queue:

- A slow pass is followed by a cooldown, in which further passes are put off. Many changes thus
  share a pass, and passes leave most of the time to requests.
- A pass that has used up its time stops after its next start. Requests then get as much time as the
  pass took, and a new pass follows. Like any other pass, that one ranks the queue afresh.

All of this goes by CPU time. By the wall clock, a quick pass seems slow whenever another process
takes the core.
"""

import asyncio
from collections.abc import Callable

from gpudeck_broker.core import lifecycle
from gpudeck_broker.core.cluster import Cluster

LONG_QUEUE = 1000
"""The rules apply to a cluster with more live jobs than this."""

# A cooldown delays starts, so the ordinary passes of a few milliseconds must not have one.
_SLOW_PASS_S = 0.01
_COOLDOWN_FACTOR = 15
# A longer cooldown would gather more changes, and so make the next pass a longer pause.
_MAX_COOLDOWN_S = 0.5

_FIRST_TIME_LIMIT_S = 0.025
# Only a pass that runs to its end preempts. So the limit grows until one does, even if jobs keep
# ending as fast as others start.
_TIME_LIMIT_GROWTH = 1.05


class PassPacer:
    """Runs scheduling passes, and calls `request_pass` when one that was put off is due."""

    def __init__(self, request_pass: Callable[[], None], cpu_clock: Callable[[], float]) -> None:
        self.is_cooling_down = False
        self.is_pass_owed = False
        """A pass was put off or stopped early, so there may be jobs that could start now."""
        self._request_pass = request_pass
        self._cpu_clock = cpu_clock
        self._time_limit_s = _FIRST_TIME_LIMIT_S

    def try_pass(self, cluster: Cluster, backoff_s: float | None = None) -> bool:
        """Run a pass and return True, or during a cooldown put the pass off and return False.

        During a bulk operation, `backoff_s` is the longest cooldown, and even a pass that stopped
        early is followed by a cooldown of the usual length.
        """
        if self.is_cooling_down:
            self.is_pass_owed = True
            return False
        self.is_pass_owed = False
        if len(cluster.jobs) <= LONG_QUEUE:
            lifecycle.schedule(cluster)
            return True

        began = self._cpu_clock()
        is_done = lifecycle.schedule(
            cluster, should_stop=lambda: self._cpu_clock() - began > self._time_limit_s
        )
        spent_s = self._cpu_clock() - began
        cooldown_s = min(_COOLDOWN_FACTOR * spent_s, backoff_s or _MAX_COOLDOWN_S)
        if is_done:
            self._time_limit_s = _FIRST_TIME_LIMIT_S
            if spent_s > _SLOW_PASS_S:
                self._cool_down(cooldown_s)
        else:
            self._time_limit_s *= _TIME_LIMIT_GROWTH
            self.is_pass_owed = True
            self._cool_down(cooldown_s if backoff_s else spent_s)
        return True

    def _cool_down(self, seconds: float) -> None:
        self.is_cooling_down = True
        asyncio.get_running_loop().call_later(seconds, self._end_cooldown)

    def _end_cooldown(self) -> None:
        self.is_cooling_down = False
        if self.is_pass_owed:
            self._request_pass()
