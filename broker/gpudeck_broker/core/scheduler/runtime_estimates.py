"""How long queued jobs will run and running jobs have left, in the forms that scheduling needs.

A running job's own progress is used where there is any, and otherwise the estimator's prediction.
"""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gpudeck_broker.core.estimator import Estimate, Estimator
from gpudeck_broker.core.model import Attempt, Job, Spec
from gpudeck_broker.core.shape import command_kind_of, traits_of

DISPLAY_MAX_AGE_S = 30
"""How out of date an estimate may be if users see it. Scheduling accepts older ones."""

_MIN_TTL_S = 1
# A progress bar that has not moved for this long past its own end says nothing any more.
_PROGRESS_OVERDUE_S = 60


class ExpectedRuntime(NamedTuple):
    """How long a queued job would hold its resources. A time that is not known is infinite."""

    mean_s: float
    """The mean of runs that do not crash."""
    longest_s: float
    typical_s: float | None
    """The mean with crashes included, if history tells. Backfill must not rely on this."""
    limit_s: float = inf


UNKNOWN_RUNTIME = ExpectedRuntime(inf, inf, None)


class RemainingTime(NamedTuple):
    """The time that a running job has left, and the basis of that estimate in words."""

    p50_s: float
    p90_s: float
    basis: str


@dataclass(slots=True)
class _CachedEstimate:
    """A prediction, good until the estimator has learned more and `ttl_s` has passed."""

    estimate: Estimate | None
    runtime: ExpectedRuntime
    estimator_version: int
    made_at: float
    ttl_s: float
    is_watched: bool = False


class RuntimeEstimates:
    """The estimator's predictions, cached by spec and card model.

    A prediction is costly, and every job that ends changes the estimator. So a prediction is kept
    for a quarter of the job's run time or for as long as the job has waited, whichever is longer.
    The methods' `max_age_s` shortens that. A prediction that had no history to go by is also made
    again as soon as a run of the same program has ended.
    """

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator
        self._cache: WeakKeyDictionary[Spec, dict[str | None, _CachedEstimate]] = (
            WeakKeyDictionary()
        )
        self.prediction_count = 0
        """The predictions so far, by which a forecast measures its work."""
        self._changed_specs: set[int] = set()

    def estimate(
        self, job: Job, now: float, card_model: str | None = None, max_age_s: float = inf
    ) -> Estimate | None:
        """Return the estimate of a job's whole run time, or None if there is no basis."""
        return self._lookup(job, now, card_model, max_age_s).estimate

    def expected_runtime(self, job: Job, now: float) -> ExpectedRuntime:
        """Return the run times by which a queued job is ranked and backfilled."""
        return self._lookup(job, now, None, inf).runtime

    def watch(self, job: Job, now: float) -> float:
        """Return when a job's `expected_runtime` expires, and report any earlier renewal."""
        cached = self._lookup(job, now, None, inf)
        cached.is_watched = True
        return cached.made_at + cached.ttl_s

    def take_changed_specs(self) -> set[int]:
        """Return the ids of the specs whose watched prediction was renewed since the last call."""
        changed, self._changed_specs = self._changed_specs, set()
        return changed

    def remaining(
        self, attempt: Attempt, now: float, max_age_s: float = inf
    ) -> RemainingTime | None:
        """Return the time that an attempt has left, or None if there is no basis."""
        elapsed_s = _elapsed_s(attempt, now)
        from_progress = _remaining_from_progress(attempt, elapsed_s, now)
        if from_progress:
            return from_progress
        estimate = self.estimate(attempt.job, now, attempt.task.card_model, max_age_s)
        if estimate is None:
            return None
        return RemainingTime(*estimate.remaining(elapsed_s), estimate.basis)

    def expected_end(
        self, attempt: Attempt, now: float, max_age_s: float = inf, *, latest: bool = False
    ) -> float | None:
        """Return when an attempt's resources should be free, or None if that is not known.

        With `latest`, return when they almost surely are.
        """
        if attempt.given_up:
            return None
        left_s = self._time_left_s(attempt, now, max_age_s, latest=latest)
        if attempt.stop:
            return now + min(attempt.job.spec.request.checkpoint_grace_s, left_s)
        if left_s == inf:
            return None
        return max(expected_start(attempt, now), now) + left_s

    def _time_left_s(
        self, attempt: Attempt, now: float, max_age_s: float, *, latest: bool
    ) -> float:
        elapsed_s = _elapsed_s(attempt, now)
        from_progress = _remaining_from_progress(attempt, elapsed_s, now)
        if from_progress:
            return from_progress.p50_s
        cached = self._lookup(attempt.job, now, attempt.task.card_model, max_age_s)
        if cached.estimate is None:
            return inf
        p50_s, p90_s = cached.estimate.remaining(elapsed_s)
        if not latest:
            return p50_s
        # A p90 that is high only for want of evidence is no reason to count on a late end.
        left_of_longest_s = cached.runtime.longest_s - elapsed_s
        if left_of_longest_s > 0:
            p90_s = min(p90_s, left_of_longest_s)
        return max(p90_s, p50_s)

    def _lookup(
        self, job: Job, now: float, card_model: str | None, max_age_s: float
    ) -> _CachedEstimate:
        version = self.estimator.version
        by_card_model = self._cache.setdefault(job.spec, {})
        cached = by_card_model.get(card_model)
        if cached and cached.estimator_version == version:
            return cached
        if cached and now - cached.made_at < min(cached.ttl_s, max_age_s):
            has_history = cached.runtime.typical_s is not None
            kind, since = command_kind_of(job.spec), cached.estimator_version
            if has_history or not self.estimator.has_learned_of(kind, since=since):
                return cached
        if cached and cached.is_watched:
            self._changed_specs.add(job.spec.id)
        self.prediction_count += 1
        traits = replace(traits_of(job), card_model=card_model) if card_model else traits_of(job)
        estimate = self.estimator.predict(traits, now, job.spec.expected_run_s)
        runtime = _expected_runtime(estimate)
        ttl_s = max(_MIN_TTL_S, (runtime.typical_s or 0) / 4, now - job.submitted_at)
        cached = by_card_model[card_model] = _CachedEstimate(estimate, runtime, version, now, ttl_s)
        return cached


def expected_start(attempt: Attempt, now: float) -> float:
    """Return when an attempt started or, while pending in Slurm, Slurm's expected start."""
    if attempt.started_at is not None:
        return attempt.started_at
    wait_s = attempt.usage.start_in_s if attempt.usage else None
    return now if wait_s is None else max(attempt.usage_at + wait_s, now)


def _expected_runtime(estimate: Estimate | None) -> ExpectedRuntime:
    if estimate is None:
        return UNKNOWN_RUNTIME
    limit_s = estimate.limit_s or inf
    if not estimate.quantiles:
        return ExpectedRuntime(estimate.p90_s, estimate.p90_s, None, limit_s)
    crash_free = estimate.crash_free_quantiles
    return ExpectedRuntime(
        mean_s=min(sum(crash_free) / len(crash_free), limit_s),
        longest_s=min(crash_free[-1], limit_s),
        typical_s=min(sum(estimate.quantiles) / len(estimate.quantiles), limit_s),
        limit_s=limit_s,
    )


def _elapsed_s(attempt: Attempt, now: float) -> float:
    return 0 if attempt.started_at is None else max(now - attempt.started_at, 0)


def _remaining_from_progress(
    attempt: Attempt, elapsed_s: float, now: float
) -> RemainingTime | None:
    """Return the time left by the progress that the job prints, if that is still credible."""
    source = attempt.progress_rank
    usage = source.usage
    if usage is None or usage.remaining_s is None:
        return None
    left_s = usage.remaining_s - max(now - source.usage_at, 0)
    if left_s < -_PROGRESS_OVERDUE_S:
        return None
    left_s = max(left_s, 0)
    # The p90 is 50% above the p50 at the start of a run, and 10% above it at the end.
    p90_factor = 1.1 + 0.4 * (1 - (usage.progress or 0))
    limit_s = attempt.job.spec.request.max_wall_s
    until_limit_s = inf if limit_s is None else max(limit_s - elapsed_s, 0)
    basis = "the job's own progress"
    if usage.progress_source:
        basis += f" ({usage.progress_source})"
    return RemainingTime(min(left_s, until_limit_s), min(left_s * p90_factor, until_limit_s), basis)
