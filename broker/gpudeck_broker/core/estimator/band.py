"""A run time as three quantiles, and what they say about a job that is under way."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from statistics import NormalDist

LEVELS = tuple((step + 0.5) / 40 for step in range(40))

_REACHES = tuple(NormalDist().inv_cdf(level) / NormalDist().inv_cdf(0.9) for level in LEVELS)
_SHORTEST_S = 0.001
# A job that is this much later than a past run may still be a run of that sort.
_LATENESS = 1.1


@dataclass(frozen=True, slots=True)
class Estimate:
    p10_s: float
    p50_s: float
    p90_s: float
    basis: str
    limit_s: float | None = None
    curve: tuple[float, ...] = field(default=(), compare=False, repr=False)
    """The run time at each of `LEVELS`, where history gave more than three points."""
    full_curve: tuple[float, ...] = field(default=(), compare=False, repr=False)
    """The same if the job does not crash; infinite where no run and no limit gives a bound."""

    def remaining(self, elapsed_s: float) -> tuple[float, float]:
        """The p50 and p90 of the time left, for a job that has already run `elapsed_s`."""
        elapsed_s = max(elapsed_s, 0.0)
        p50_s, p90_s = self._totals(elapsed_s)
        # Of a job that has outlived its history only its age is known, so its time left grows.
        left_p50 = max(p50_s - elapsed_s, 0.02 * elapsed_s, 0.5 * (elapsed_s - p50_s))
        left_p90 = max(p90_s - elapsed_s, 0.1 * elapsed_s, 4 * (elapsed_s - p50_s), left_p50)
        room = inf if self.limit_s is None else max(self.limit_s - elapsed_s, 0.0)
        return min(left_p50, room), min(left_p90, room)

    def _totals(self, elapsed_s: float) -> tuple[float, float]:
        """The whole run time, among the outcomes that are still possible."""
        curve = self.curve or _log_normal(self.p10_s, self.p50_s, self.p90_s)
        ended = min(bisect_left(curve, elapsed_s / _LATENESS), len(curve) - 1)
        if ended == 0:
            return self.p50_s, self.p90_s
        # The best guess need not be the middle one; it gives way to the middle as time passes.
        guess = max(bisect_left(curve, self.p50_s) + bisect_right(curve, self.p50_s), 1) / 2
        level = 0.5 + (guess / len(curve) - 0.5) * max(1 - ended / guess, 0.0)
        alive = len(curve) - ended
        middle, high = (curve[ended + int(alive * share)] for share in (level, 0.9))
        return max(middle, self.p50_s), max(high, self.p90_s)


@lru_cache(maxsize=1024)
def _log_normal(p10_s: float, p50_s: float, p90_s: float) -> tuple[float, ...]:
    """Each side of the median is half of a log-normal curve through that side's edge."""
    low, middle, high = (max(time_s, _SHORTEST_S) for time_s in (p10_s, p50_s, p90_s))
    return tuple(
        middle * (high / middle if reach > 0 else middle / low) ** reach for reach in _REACHES
    )
