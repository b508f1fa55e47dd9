"""Weighted run times, and the points that sum them up."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from math import inf, sqrt
from typing import NamedTuple

from gpudeck_broker.core.estimator.history import Run
from gpudeck_broker.core.estimator.likeness import implied_s, is_lower_bound, weights
from gpudeck_broker.core.estimator.profile import Profile

_FADING_POWER = 0.15
_DOUBT = 0.3
_MOST_DOUBT = 4.0

Point = tuple[float, float]
"""A run time and its weight."""


class _Observed(NamedTuple):
    time_s: float
    lower_bound: bool
    weight: float


class Sample:
    """The run times that past runs suggest for one job.

    A run that was cut short is only a lower bound. One exception makes the estimates better: where
    runs crash repeatedly, the next may well crash too, so those crashes count at their length.
    Backfill must not rely on a crash, and uses `full_quantiles`, which has no such exception.
    """

    def __init__(self, job: Profile, runs: list[Run], now: float) -> None:
        self.weights = weights(job, runs)
        self._limit_s = job.limit_s
        # A run fades with its age counted in its own lengths. Short jobs end first and in numbers,
        # and would otherwise crowd out the long ones that were submitted with them.
        self._observed = [
            _Observed(
                implied_s(job, run),
                is_lower_bound(job, run),
                weight * (1 + max(now - run.ended_at, 0) / run.run_s) ** -_FADING_POWER,
            )
            for run, weight in zip(runs, self.weights, strict=True)
        ]
        likely = self._observed
        if sum(run.crashed for run in runs) > 1:
            likely = [
                _Observed(seen.time_s, False, seen.weight) if run.crashed else seen
                for seen, run in zip(likely, runs, strict=True)
            ]
        self._points = _kaplan_meier(likely, job.limit_s)
        self._totals = list(accumulate(weight for _, weight in self._points))

    def lower_bound_s(self) -> float | None:
        """Return a lower bound if that is all there is to say, or else None.

        That is so when most of the weight is on runs that were cut short later than any that
        finished.
        """
        finished_s = max((s.time_s for s in self._observed if not s.lower_bound), default=0)
        beyond = [seen for seen in self._observed if seen.time_s > finished_s]
        if 2 * sum(seen.weight for seen in beyond) <= sum(s.weight for s in self._observed):
            return None
        return max(beyond, key=lambda seen: seen.weight).time_s

    def full_quantiles(self, levels: Iterable[float]) -> tuple[float, ...]:
        """Return quantiles of the time that the job takes if nothing cuts it short."""
        points = _kaplan_meier(self._observed, self._limit_s or inf)
        return _quantiles(points, list(accumulate(weight for _, weight in points)), levels)

    @property
    def longest_s(self) -> float:
        return self._points[-1][0]

    def quantiles(self, levels: Iterable[float]) -> tuple[float, ...]:
        return _quantiles(self._points, self._totals, levels)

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


def _kaplan_meier(observed: list[_Observed], most_s: float | None) -> list[Point]:
    """Pass the weight of each lower bound on to the longer runs, in proportion to theirs.

    If the longest is itself a lower bound, its weight goes to `most_s`, where that is given.
    """
    *shorter, longest = sorted(observed, key=lambda seen: (seen.time_s, not seen.lower_bound))
    later = list(accumulate((seen.weight for seen in reversed(shorter)), initial=longest.weight))
    points, scale = [], 1.0
    for seen, later_weight in zip(shorter, reversed(later[:-1]), strict=True):
        if seen.lower_bound:
            scale *= 1 + seen.weight / later_weight
        else:
            points.append((seen.time_s, seen.weight * scale))
    last_s = max(most_s or 0, longest.time_s) if longest.lower_bound else longest.time_s
    return [*points, (last_s, longest.weight * scale)]


def _quantiles(
    points: list[Point], totals: list[float], levels: Iterable[float]
) -> tuple[float, ...]:
    return tuple(points[bisect_left(totals, level * totals[-1])][0] for level in levels)
