"""Learns from ended jobs and predicts new ones."""

from math import inf, isfinite

from gpudeck_broker.core.estimator.band import LEVELS, Estimate
from gpudeck_broker.core.estimator.calibration import Tail
from gpudeck_broker.core.estimator.history import History, Run
from gpudeck_broker.core.estimator.likeness import is_lower_bound
from gpudeck_broker.core.estimator.profile import SHORTEST_RUN_S, Profile, profile_of
from gpudeck_broker.core.estimator.sample import Sample
from gpudeck_broker.core.estimator.traits import Traits

_CHECK_EVERY = 5
_CLOCK_STEP_S = 60
_MOST_CACHED = 4096
_NOTABLE_WEIGHT = 0.05
_VRAM_RUNS = 10


class Estimator:
    def __init__(self) -> None:
        self.version = 0
        """Rises with each `learn`."""
        self._history = History()
        self._low, self._high = Tail(), Tail()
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
        """Remember an ended run. It is `partial` if it was cancelled or continued earlier work."""
        self.version += 1
        self._cache.clear()
        if not isfinite(run_s):
            return
        job, run_s = profile_of(traits), max(run_s, SHORTEST_RUN_S)
        crashed = not (completed or partial) and run_s < (job.limit_s or inf)
        times = submitted_at, ended_at
        run = Run(job, run_s, completed, *times, peak_vram_gb, self.version, partial, crashed)
        if self.version % _CHECK_EVERY == 0 and not partial:
            self._calibrate(run)
        self._history.add(run)

    def predict(self, traits: Traits, now: float, hint_s: float | None = None) -> Estimate | None:
        """None where there is no basis. `hint_s` is CTest's own record of the command's cost."""
        now -= now % _CLOCK_STEP_S
        key = (traits, now, hint_s)
        if key not in self._cache:
            if len(self._cache) >= _MOST_CACHED:
                self._cache.clear()
            self._cache[key] = self._predict(profile_of(traits), now, hint_s)
        return self._cache[key]

    def peak_vram_gb(self, traits: Traits) -> float | None:
        """The highest recent peak of the closest kin. Crashes alone say nothing of the need."""
        job = profile_of(traits)
        for runs in self._history.circles(job):
            peaks = [(run.peak_vram_gb, run.completed) for run in runs if run.peak_vram_gb]
            if any(completed for _, completed in peaks):
                return max(peak for peak, _ in peaks[-_VRAM_RUNS:])
        return None

    def _predict(self, job: Profile, now: float, hint_s: float | None) -> Estimate | None:
        runs, limit_s = _evidence(job, self._history.kin(job)), job.limit_s
        if hint_s and 0 < hint_s < inf and not any(_is_same_work(job, run) for run in runs):
            low, guess, high = (min(hint_s * scale, limit_s or inf) for scale in (0.5, 1, 2))
            return Estimate(low, guess, high, "CTest's cost file", limit_s)
        sample = Sample(job, runs, now) if runs else None
        least_s = sample.lower_bound_s() if sample else 0
        if sample and least_s is None:
            basis = _basis(job, runs, sample.weights)
            curves = sample.quantiles(LEVELS), sample.full_quantiles(LEVELS)
            return Estimate(*self._band(job, sample), basis, limit_s, *curves)
        if limit_s:
            least_s = min(least_s or 0, limit_s)
            low, guess = max(limit_s / 100, least_s), (least_s + limit_s) / 2
            return Estimate(low, guess, limit_s, "time limit", limit_s)
        return None

    def _band(self, job: Profile, sample: Sample) -> tuple[float, float, float]:
        low, guess, high = sample.band(self._low.share, self._high.share)
        limit_s = job.limit_s or inf
        return min(low, limit_s), min(guess, limit_s), min(high, max(limit_s, sample.longest_s))

    def _calibrate(self, run: Run) -> None:
        """Checks the band that the job would have been given when it was submitted."""
        known = [past for past in self._history.kin(run.job) if past.ended_at < run.submitted_at]
        if known:
            sample = Sample(run.job, _evidence(run.job, known), run.submitted_at)
            low, _, high = self._band(run.job, sample)
            self._low.record(missed=run.run_s < low)
            self._high.record(missed=run.run_s > high)


def _evidence(job: Profile, kin: list[Run]) -> list[Run]:
    """Once a member of an array has completed, its members say more than any other run."""
    members = [run for run in kin if run.job.array_id == job.array_id] if job.array_id else []
    return members if any(run.completed and not run.partial for run in members) else kin


def _is_same_work(job: Profile, run: Run) -> bool:
    same = job.place == run.job.place and job.arguments == run.job.arguments
    return same and not is_lower_bound(job, run)


def _basis(job: Profile, runs: list[Run], weights: list[float]) -> str:
    if job.array_id and all(run.job.array_id == job.array_id for run in runs):
        return _counted(runs, "array member")
    least = max(weights) * _NOTABLE_WEIGHT
    notable = [run for run, weight in zip(runs, weights, strict=True) if weight >= least]
    return f"{_counted(notable, 'run')} of {job.kind}"


def _counted(runs: list[Run], noun: str) -> str:
    unfinished = "" if any(run.completed for run in runs) else "failed "
    return f"{len(runs)} {unfinished}{noun}{'s' * (len(runs) > 1)}"
