"""A run time as three quantiles, and what they say about a job that is under way."""

from dataclasses import dataclass
from math import exp, inf, log
from statistics import NormalDist

_NORMAL = NormalDist()
_Z90 = _NORMAL.inv_cdf(0.9)
_LEAST_SPREAD = 0.02
_SHORTEST_S = 1e-3
# A job that has outlived its band is of another kind than the history. All that is known is its
# age: half of such jobs end within a share of that age again.
_OVERDUE_P50, _OVERDUE_P90 = 0.5, 4.0


@dataclass(frozen=True, slots=True)
class Estimate:
    p10_s: float
    p50_s: float
    p90_s: float
    basis: str
    limit_s: float | None = None

    def remaining(self, elapsed_s: float) -> tuple[float, float]:
        """The p50 and p90 of the time left, for a job that has already run `elapsed_s`."""
        elapsed_s = max(elapsed_s, 0.0)
        room = inf if self.limit_s is None else max(self.limit_s - elapsed_s, 0.0)
        if elapsed_s == 0:
            return min(self.p50_s, room), min(self.p90_s, room)
        alive = 1 - self._share_ended(elapsed_s)
        p50 = self._left(alive * 0.5, elapsed_s)
        p90 = self._left(alive * 0.1, elapsed_s)
        overdue_s = max(elapsed_s - self.p90_s, 0.0)
        p50, p90 = max(p50, overdue_s * _OVERDUE_P50), max(p90, overdue_s * _OVERDUE_P90)
        return min(p50, room), min(p90, room)

    def _spread(self, edge_s: float) -> float:
        """Each side of the median is half of a log-normal curve through that side's edge."""
        ratio = max(edge_s, _SHORTEST_S) / max(self.p50_s, _SHORTEST_S)
        return max(abs(log(ratio)) / _Z90, _LEAST_SPREAD)

    def _share_ended(self, elapsed_s: float) -> float:
        distance = log(elapsed_s) - log(max(self.p50_s, _SHORTEST_S))
        return _NORMAL.cdf(distance / self._spread(self.p90_s if distance > 0 else self.p10_s))

    def _left(self, still_running: float, elapsed_s: float) -> float:
        if still_running < 1e-12:
            return 0.0
        z = -_NORMAL.inv_cdf(still_running)
        total_s = self.p50_s * exp(z * self._spread(self.p90_s))
        return max(total_s - elapsed_s, 0.0)
