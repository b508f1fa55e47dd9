"""Weighted run times, and the points that sum them up."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from math import sqrt

from gpudeck_broker.core.estimate.history import Run
from gpudeck_broker.core.estimate.likeness import implied_s, weights
from gpudeck_broker.core.estimate.profile import Profile

_FADING_POWER = 0.15
_DOUBT = 0.3
_MOST_DOUBT = 4.0


class Sample:
    def __init__(self, job: Profile, runs: list[Run], now: float) -> None:
        self.weights = weights(job, runs)
        # A run fades with its age counted in its own lengths. Short jobs end first and in numbers,
        # and would otherwise crowd out the long ones that were submitted with them.
        self._points = sorted(
            (
                implied_s(job, run),
                weight * (1 + max(now - run.ended_at, 0) / run.run_s) ** -_FADING_POWER,
            )
            for run, weight in zip(runs, self.weights, strict=True)
        )
        self._totals = list(accumulate(weight for _, weight in self._points))

    @property
    def longest_s(self) -> float:
        return self._points[-1][0]

    def quantiles(self, levels: Iterable[float]) -> tuple[float, ...]:
        points, totals = self._points, self._totals
        return tuple(points[bisect_left(totals, level * totals[-1])][0] for level in levels)

    def best_guess(self) -> float:
        """The time whose expected ratio to the outcome, shorter over longer, is the highest."""
        shorter, longer = 0.0, sum(weight / time_s for time_s, weight in self._points)
        best_s, best_score = 0.0, -1.0
        for time_s, weight in self._points:
            score = shorter / time_s + longer * time_s
            if score > best_score:
                best_s, best_score = time_s, score
            shorter += weight * time_s
            longer -= weight / time_s
        return best_s

    def band(self, low_tail: float, high_tail: float) -> tuple[float, float, float]:
        """The best guess between two quantiles. Thin evidence widens the band."""
        low, high = self.quantiles((low_tail, 1 - high_tail))
        guess = self.best_guess()
        doubt = min(1 + _DOUBT / self._worth() ** 2, _MOST_DOUBT)
        return min(low, guess / doubt), guess, max(high, guess * doubt)

    def _worth(self) -> float:
        """About how many runs of the very same job the sample is worth."""
        effective_count = sum(self.weights) ** 2 / sum(weight**2 for weight in self.weights)
        return float(min(effective_count, sum(map(sqrt, self.weights))))
