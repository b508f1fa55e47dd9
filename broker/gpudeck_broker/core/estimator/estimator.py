"""Learning from runs that have ended, and estimating the run time of new jobs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from math import exp, inf, isfinite
from statistics import NormalDist

from gpudeck.units import plural
from gpudeck_broker.core.estimator.distribution import (
    PredictionInterval,
    RuntimeDistribution,
    is_lower_bound,
)
from gpudeck_broker.core.estimator.history import (
    MIN_RUN_S,
    JobFeatures,
    PastRun,
    RunHistory,
    Traits,
    extract_features,
)

_QUANTILE_LEVELS = tuple((step + 0.5) / 40 for step in range(40))
# The z-score of each level, scaled so that the p10 is at -1 and the p90 at 1.
_SCALED_Z_SCORES = tuple(
    NormalDist().inv_cdf(level) / NormalDist().inv_cdf(0.9) for level in _QUANTILE_LEVELS
)
# A job that is this much later than a past run may still be a run of that sort.
_LATENESS_TOLERANCE = 1.1

# Predictions within one step of the clock are the same, and so can be cached.
_CLOCK_STEP_S = 60
_MAX_CACHED_PREDICTIONS = 4096
# A run is counted in an estimate's basis if it has this fraction of the heaviest run's weight.
_NOTABLE_WEIGHT = 0.05
_RUNS_FOR_PEAK_VRAM = 10
_MAX_KINDS_TRACKED = 4000

_CALIBRATE_EVERY_N_RUNS = 5
_TARGET_MISS_RATE = 0.1
_CALIBRATION_STEP = 0.05
_MIN_TAIL = 0.005
_MAX_TAIL = 0.2


class Estimator:
    """Predicts a job's run time and peak VRAM from similar jobs that have ended.

    The basis of a run time is, in order: CTest's record of a command that has not run here yet,
    past runs, and the job's time limit. With none of these, there is no estimate.
    """

    def __init__(self) -> None:
        self.version = 0
        """Rises with each `learn`, so that callers can tell when a prediction may have changed."""
        self._version_by_kind: dict[str, int] = {}
        """The version at the last run of each program."""
        self._version_of_other_kinds = 0
        self._history = RunHistory()
        self._low_tail = _CalibratedTail()
        self._high_tail = _CalibratedTail()
        self._cache: dict[tuple[Traits, float, float | None], Estimate | None] = {}

    def learn(
        self,
        traits: Traits,
        run_s: float,
        completed: bool,
        submitted_at: float,
        ended_at: float,
        peak_vram_gb: float | None = None,
        *,
        partial: bool = False,
    ) -> None:
        """Remember an ended run. A `partial` run was cancelled or continued earlier work."""
        self.version += 1
        self._cache.clear()
        if not isfinite(run_s):
            return
        job = extract_features(traits)
        if len(self._version_by_kind) >= _MAX_KINDS_TRACKED:
            self._version_by_kind.clear()
            self._version_of_other_kinds = self.version
        self._version_by_kind[job.kind] = self.version
        run_s = max(run_s, MIN_RUN_S)
        run = PastRun(
            job=job,
            run_s=run_s,
            completed=completed,
            submitted_at=submitted_at,
            ended_at=ended_at,
            peak_vram_gb=peak_vram_gb,
            serial=self.version,
            partial=partial,
            crashed=not (completed or partial) and run_s < (job.limit_s or inf),
        )
        if self.version % _CALIBRATE_EVERY_N_RUNS == 0 and not partial:
            self._calibrate(run)
        self._history.add(run)

    def has_learned_of(self, kind: str, *, since: int) -> bool:
        """Whether a run of a program may have been learned after a given `version`."""
        return self._version_by_kind.get(kind, self._version_of_other_kinds) > since

    def predict(self, traits: Traits, now: float, hint_s: float | None = None) -> Estimate | None:
        """Return the estimate of a job's run time, or None if there is no basis.

        `hint_s` is CTest's own record of the command's cost.
        """
        now -= now % _CLOCK_STEP_S
        key = (traits, now, hint_s)
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHED_PREDICTIONS:
                self._cache.clear()
            self._cache[key] = self._predict(extract_features(traits), now, hint_s)
        return self._cache[key]

    def peak_vram_gb(self, traits: Traits) -> float | None:
        """Return the highest recent VRAM peak among the owner's most similar runs.

        At least one of those runs must have completed: crashes alone say nothing of the need.
        """
        for runs in self._history.owner_runs_by_similarity(extract_features(traits)):
            if any(run.completed and run.peak_vram_gb for run in runs):
                peaks = [run.peak_vram_gb for run in runs if run.peak_vram_gb]
                return max(peaks[-_RUNS_FOR_PEAK_VRAM:])
        return None

    def _predict(self, job: JobFeatures, now: float, hint_s: float | None) -> Estimate | None:
        runs = _relevant_runs(job, self._history.similar_runs(job))
        if hint_s and 0 < hint_s < inf and not any(_is_same_work(job, run) for run in runs):
            return _estimate_from_hint(hint_s, job.limit_s)
        if not runs:
            return _estimate_from_limit(job.limit_s, at_least_s=0)
        distribution = RuntimeDistribution(job, runs, now)
        lower_bound_s = distribution.dominant_lower_bound_s()
        if lower_bound_s is not None:
            return _estimate_from_limit(job.limit_s, at_least_s=lower_bound_s)
        return Estimate(
            *self._interval(job, distribution),
            basis=_describe_basis(job, runs, distribution.weights),
            limit_s=job.limit_s,
            quantiles=distribution.quantiles(_QUANTILE_LEVELS),
            crash_free_quantiles=distribution.crash_free_quantiles(_QUANTILE_LEVELS),
        )

    def _interval(self, job: JobFeatures, distribution: RuntimeDistribution) -> PredictionInterval:
        """Return the calibrated p10, p50 and p90, cut off at the job's time limit."""
        interval = distribution.interval(self._low_tail.weight, self._high_tail.weight)
        limit_s = job.limit_s or inf
        return PredictionInterval(
            low_s=min(interval.low_s, limit_s),
            best_s=min(interval.best_s, limit_s),
            high_s=min(interval.high_s, max(limit_s, distribution.longest_s)),
        )

    def _calibrate(self, run: PastRun) -> None:
        """Check a run against the interval that would have been predicted at its submit."""
        job = run.job
        known = [
            each for each in self._history.similar_runs(job) if each.ended_at < run.submitted_at
        ]
        if known:
            distribution = RuntimeDistribution(job, _relevant_runs(job, known), run.submitted_at)
            interval = self._interval(job, distribution)
            self._low_tail.record(missed=run.run_s < interval.low_s)
            self._high_tail.record(missed=run.run_s > interval.high_s)


@dataclass(frozen=True, slots=True)
class Estimate:
    """A job's whole run time as three quantiles, with the basis of the estimate in words."""

    p10_s: float
    p50_s: float
    p90_s: float
    basis: str
    limit_s: float | None = None
    quantiles: tuple[float, ...] = field(default=(), compare=False, repr=False)
    """The run time at 40 evenly spaced levels, if the basis is history."""
    crash_free_quantiles: tuple[float, ...] = field(default=(), compare=False, repr=False)
    """The same if the job does not crash; infinite where no run and no limit gives a bound."""

    def remaining(self, elapsed_s: float) -> tuple[float, float]:
        """Return the p50 and p90 of the time left, for a job that has already run `elapsed_s`."""
        elapsed_s = max(elapsed_s, 0.0)
        p50_s, p90_s = self._total_given_elapsed(elapsed_s)
        # Of a job that has outlived its history only its age is known, so its time left grows.
        overrun_s = elapsed_s - p50_s
        left_p50_s = max(p50_s - elapsed_s, 0.02 * elapsed_s, 0.5 * overrun_s)
        left_p90_s = max(p90_s - elapsed_s, 0.1 * elapsed_s, 4 * overrun_s, left_p50_s)
        until_limit_s = inf if self.limit_s is None else max(self.limit_s - elapsed_s, 0.0)
        return min(left_p50_s, until_limit_s), min(left_p90_s, until_limit_s)

    def _total_given_elapsed(self, elapsed_s: float) -> tuple[float, float]:
        """Return the p50 and p90 of the whole run time, among the outcomes still possible."""
        times = self.quantiles or _log_normal_quantiles(self.p10_s, self.p50_s, self.p90_s)
        ruled_out = min(bisect_left(times, elapsed_s / _LATENESS_TOLERANCE), len(times) - 1)
        if ruled_out == 0:
            return self.p50_s, self.p90_s
        # The best guess need not be the median; it gives way to the median as time passes.
        guess_index = max(bisect_left(times, self.p50_s) + bisect_right(times, self.p50_s), 1) / 2
        level = 0.5 + (guess_index / len(times) - 0.5) * max(1 - ruled_out / guess_index, 0.0)
        possible = len(times) - ruled_out
        middle_s = times[ruled_out + int(possible * level)]
        high_s = times[ruled_out + int(possible * 0.9)]
        return max(middle_s, self.p50_s), max(high_s, self.p90_s)


class _CalibratedTail:
    """One bound of the prediction interval, moved until one job in ten falls beyond it."""

    def __init__(self) -> None:
        self.weight = _TARGET_MISS_RATE
        """How much of a distribution's weight to leave beyond the bound."""

    def record(self, missed: bool) -> None:
        """Move the bound outwards after a miss, and a little inwards otherwise."""
        weight = self.weight * exp(_CALIBRATION_STEP * (_TARGET_MISS_RATE - missed))
        self.weight = min(max(weight, _MIN_TAIL), _MAX_TAIL)


def _estimate_from_hint(hint_s: float, limit_s: float | None) -> Estimate:
    low_s, best_s, high_s = (min(hint_s * scale, limit_s or inf) for scale in (0.5, 1, 2))
    return Estimate(low_s, best_s, high_s, "CTest's cost file", limit_s)


def _estimate_from_limit(limit_s: float | None, at_least_s: float) -> Estimate | None:
    if not limit_s:
        return None
    at_least_s = min(at_least_s, limit_s)
    low_s = max(limit_s / 100, at_least_s)
    return Estimate(low_s, (at_least_s + limit_s) / 2, limit_s, "time limit", limit_s)


def _relevant_runs(job: JobFeatures, similar: list[PastRun]) -> list[PastRun]:
    """Choose the runs to go by. Once a member of an array has completed, only members count."""
    members = [run for run in similar if run.job.array_id == job.array_id] if job.array_id else []
    return members if any(run.completed and not run.partial for run in members) else similar


def _is_same_work(job: JobFeatures, run: PastRun) -> bool:
    """Whether a run did all of the job's work: the same arguments in the same place, to the end."""
    return (
        job.location_hash == run.job.location_hash
        and job.argument_hashes == run.job.argument_hashes
        and not is_lower_bound(job, run)
    )


def _describe_basis(job: JobFeatures, runs: list[PastRun], weights: list[float]) -> str:
    if job.array_id and all(run.job.array_id == job.array_id for run in runs):
        return _describe_runs(runs, "array member")
    min_weight = max(weights) * _NOTABLE_WEIGHT
    notable = [run for run, weight in zip(runs, weights, strict=True) if weight >= min_weight]
    return f"{_describe_runs(notable, 'run')} of {job.kind}"


def _describe_runs(runs: list[PastRun], noun: str) -> str:
    if not any(run.completed for run in runs):
        noun = f"failed {noun}"
    return plural(len(runs), noun)


@lru_cache(maxsize=1024)
def _log_normal_quantiles(p10_s: float, p50_s: float, p90_s: float) -> tuple[float, ...]:
    """Interpolate three quantiles: each side of the median is half of a log-normal curve."""
    low_s, median_s, high_s = (max(time_s, MIN_RUN_S) for time_s in (p10_s, p50_s, p90_s))
    return tuple(
        median_s * (high_s / median_s if z_score > 0 else median_s / low_s) ** z_score
        for z_score in _SCALED_Z_SCORES
    )
