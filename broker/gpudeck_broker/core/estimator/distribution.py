"""The distribution of a job's run time, from past runs weighted by their similarity to the job."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from math import exp, inf, sqrt
from typing import NamedTuple

from gpudeck_broker.core.estimator.history import JobFeatures, PastRun

# Each factor multiplies the weight of a run that differs from the job in that way.
_ANY_DIFFERENCE = 0.5
_OTHER_OWNER = 0.05
_OTHER_NAME = 0.55
_OTHER_LOCATION = 0.3
_OTHER_CARD_MODEL = 0.1
_FEW_ARGUMENTS_DIFFER = 0.12
_ALL_ARGUMENTS_DIFFER = 0.02
_ONLY_ONE_HAS_A_LIMIT = 0.5
_CUT_SHORT = 0.7
# Each exponent applies to a ratio: of sizes, of time limits, of places in the order from newest to
# oldest, and of a run's age to its length.
_SIZE_EXPONENT = 0.4
_LIMIT_EXPONENT = 0.7
_REPEAT_RECENCY_EXPONENT = 0.9
_RECENCY_EXPONENT = 0.6
_AGE_EXPONENT = 0.15

# Evidence worth one run widens the interval to 30% either side, and less evidence up to fourfold.
_WIDENING_FOR_ONE_RUN = 0.3
_MAX_WIDENING = 4.0
_MAX_STOP_DELAY_S = 60

# A run time and its weight. A plain tuple, since each prediction makes hundreds.
_WeightedTime = tuple[float, float]


class PredictionInterval(NamedTuple):
    """A best guess at a run time, between a low and a high bound."""

    low_s: float
    best_s: float
    high_s: float


class _Observation(NamedTuple):
    """The run time that one past run suggests for the job."""

    time_s: float
    is_lower_bound: bool
    weight: float


class RuntimeDistribution:
    """The weighted run times that past runs suggest for one job.

    A run that was cut short is only a lower bound (it is censored). One exception makes the
    estimates better: where runs crash repeatedly, the next may well crash too, so those crashes
    count at their length. Backfill must not rely on a crash, and uses `crash_free_quantiles`, which
    has no such exception.
    """

    def __init__(self, job: JobFeatures, runs: list[PastRun], now: float) -> None:
        """`runs` are in order from the newest, and there is at least one."""
        self.weights = _similarity_weights(job, runs)
        self._limit_s = job.limit_s
        # A run fades with its age counted in its own lengths. Short jobs end first and in numbers,
        # and would otherwise crowd out the long ones that were submitted with them.
        self._observations = [
            _Observation(
                _implied_runtime_s(job, run),
                is_lower_bound(job, run),
                weight * (1 + max(now - run.ended_at, 0) / run.run_s) ** -_AGE_EXPONENT,
            )
            for run, weight in zip(runs, self.weights, strict=True)
        ]
        observations = self._observations
        if sum(run.crashed for run in runs) > 1:
            observations = [
                _Observation(each.time_s, False, each.weight) if run.crashed else each
                for each, run in zip(observations, runs, strict=True)
            ]
        self._times = _kaplan_meier(observations, job.limit_s)
        self._cumulative_weights = _cumulative_weights(self._times)

    @property
    def longest_s(self) -> float:
        """The longest run time that has any weight."""
        time_s, _ = self._times[-1]
        return time_s

    def quantiles(self, levels: Iterable[float]) -> tuple[float, ...]:
        """Return the run time at each of some levels between 0 and 1."""
        return _quantiles(self._times, self._cumulative_weights, levels)

    def crash_free_quantiles(self, levels: Iterable[float]) -> tuple[float, ...]:
        """Return quantiles of the job's run time, assuming that nothing ends the job early."""
        times = _kaplan_meier(self._observations, self._limit_s or inf)
        return _quantiles(times, _cumulative_weights(times), levels)

    def interval(self, low_tail: float, high_tail: float) -> PredictionInterval:
        """Return the best guess between two quantiles. Thin evidence widens the interval."""
        low_s, high_s = self.quantiles((low_tail, 1 - high_tail))
        best_s = self._best_guess_s()
        widening = min(1 + _WIDENING_FOR_ONE_RUN / self._effective_runs() ** 2, _MAX_WIDENING)
        return PredictionInterval(
            min(low_s, best_s / widening), best_s, max(high_s, best_s * widening)
        )

    def dominant_lower_bound_s(self) -> float | None:
        """Return a lower bound if that is all there is to say, or else None.

        That is so when most of the weight is on runs that were cut short later than any that
        finished.
        """
        observations = self._observations
        finished = [each.time_s for each in observations if not each.is_lower_bound]
        longest_finished_s = max(finished, default=0)
        beyond = [each for each in observations if each.time_s > longest_finished_s]
        if 2 * sum(each.weight for each in beyond) <= sum(each.weight for each in observations):
            return None
        return max(beyond, key=lambda each: each.weight).time_s

    def _best_guess_s(self) -> float:
        """Return the time whose expected ratio to the outcome, shorter over longer, is highest.

        Two running sums give each time's expected ratio in one sweep.
        """
        sum_of_shorter = 0.0
        sum_of_inverse_longer = sum(weight / time_s for time_s, weight in self._times)
        best_s, best_score = 0.0, -1.0
        for time_s, weight in self._times:
            score = sum_of_shorter / time_s + sum_of_inverse_longer * time_s
            if score > best_score:
                best_s, best_score = time_s, score
            sum_of_shorter += weight * time_s
            sum_of_inverse_longer -= weight / time_s
        return best_s

    def _effective_runs(self) -> float:
        """Return about how many runs of the very same job the evidence is worth."""
        effective_size = sum(self.weights) ** 2 / sum(weight**2 for weight in self.weights)
        return float(min(effective_size, sum(map(sqrt, self.weights))))


def is_lower_bound(job: JobFeatures, run: PastRun) -> bool:
    """Whether a past run shows only that the job takes at least that long.

    A run that met its time limit says more to a job that has a limit too: it will meet its own.
    """
    if run.run_s >= (run.job.limit_s or inf):
        return job.limit_s is None
    return run.partial or not run.completed


def _implied_runtime_s(job: JobFeatures, run: PastRun) -> float:
    """Return the job's run time as one past run would predict it."""
    past, run_s, limit_s = run.job, run.run_s, job.limit_s
    if job.iterations and past.iterations and job.iterations != past.iterations and run.completed:
        run_s *= job.iterations / past.iterations
    elif limit_s and past.limit_s:
        fraction_used = run_s / past.limit_s
        if fraction_used >= 1:
            # A job takes a moment to stop at its limit.
            return limit_s + min(run_s - past.limit_s, _MAX_STOP_DELAY_S)
        if limit_s != past.limit_s:
            # The more of its limit a run used, the more that limit was a statement of its length.
            run_s *= (limit_s / past.limit_s) ** sqrt(fraction_used)
    return limit_s if limit_s and run_s > limit_s else run_s


def _similarity_weights(job: JobFeatures, runs: list[PastRun]) -> list[float]:
    """Weigh runs, given newest first, by similarity and recency.

    The last run of the very same job weighs 1.
    """
    repeats = [run for run in runs if run.job.identity == job.identity]
    repeats.sort(key=lambda run: run.submitted_at, reverse=True)
    repeat_places = {run.serial: place for place, run in enumerate(repeats, start=1)}
    weights = []
    owners_runs_seen = 0
    for run in runs:
        past = run.job
        same_owner = past.owner == job.owner
        if same_owner:
            owners_runs_seen += 1
        if past.identity == job.identity:
            weight = repeat_places[run.serial] ** -_REPEAT_RECENCY_EXPONENT
        elif same_owner:
            weight = owners_runs_seen**-_RECENCY_EXPONENT * _similarity(job, past)
        else:
            weight = _OTHER_OWNER * _similarity(job, past)
        weights.append(weight * _run_factor(job, run))
    return weights


def _similarity(job: JobFeatures, past: JobFeatures) -> float:
    """Return the weight of a past job that is not the very same as the job."""
    weight = _ANY_DIFFERENCE
    if past.log_size != job.log_size:
        weight *= exp(-_SIZE_EXPONENT * abs(job.log_size - past.log_size))
    if past.name_without_digits != job.name_without_digits:
        weight *= _OTHER_NAME
    if past.location_hash != job.location_hash:
        weight *= _OTHER_LOCATION
    ours, theirs = job.argument_hashes, past.argument_hashes
    if ours != theirs:
        changed = len(ours ^ theirs) / (len(ours) + len(theirs))
        weight *= _FEW_ARGUMENTS_DIFFER * (_ALL_ARGUMENTS_DIFFER / _FEW_ARGUMENTS_DIFFER) ** changed
    if past.limit_s != job.limit_s:
        weight *= _limit_similarity(job.limit_s, past.limit_s)
    return weight


def _limit_similarity(one_s: float | None, other_s: float | None) -> float:
    if one_s is None or other_s is None:
        return _ONLY_ONE_HAS_A_LIMIT
    ratio = one_s / other_s if one_s < other_s else other_s / one_s
    return float(ratio**_LIMIT_EXPONENT)


def _run_factor(job: JobFeatures, run: PastRun) -> float:
    """Return the factor for where and how a run went, which applies to the very same job too."""
    past = run.job
    factor = 1.0
    if past.card_model != job.card_model and job.card_model and past.card_model:
        factor *= _OTHER_CARD_MODEL
    if not run.completed and run.run_s < (past.limit_s or inf):
        factor *= _CUT_SHORT
    return factor


def _kaplan_meier(observations: list[_Observation], max_s: float | None) -> list[_WeightedTime]:
    """Pass the weight of each lower bound on to the longer runs, in proportion to theirs.

    If the longest is itself a lower bound, its weight goes to `max_s`, where that is given. The
    result is sorted by time.
    """
    *shorter, longest = sorted(
        observations, key=lambda each: (each.time_s, not each.is_lower_bound)
    )
    from_longest = accumulate((each.weight for each in reversed(shorter)), initial=longest.weight)
    weights_beyond = reversed(list(from_longest)[:-1])
    times = []
    scale = 1.0
    for observation, weight_beyond in zip(shorter, weights_beyond, strict=True):
        if observation.is_lower_bound:
            scale *= 1 + observation.weight / weight_beyond
        else:
            times.append((observation.time_s, observation.weight * scale))
    last_s = max(max_s or 0, longest.time_s) if longest.is_lower_bound else longest.time_s
    return [*times, (last_s, longest.weight * scale)]


def _cumulative_weights(times: list[_WeightedTime]) -> list[float]:
    return list(accumulate(weight for _, weight in times))


def _quantiles(
    times: list[_WeightedTime], cumulative_weights: list[float], levels: Iterable[float]
) -> tuple[float, ...]:
    total = cumulative_weights[-1]
    chosen = [times[bisect_left(cumulative_weights, level * total)] for level in levels]
    return tuple([time_s for time_s, _ in chosen])
