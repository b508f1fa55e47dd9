"""How long jobs run and have left: the estimator's answers, kept while they are good enough."""

from dataclasses import dataclass, replace
from math import inf

from gpudeck_broker.core.estimate import Estimate, Estimator
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.shape import traits_of

SHOWN_FOR_S = 30

# A progress bar that has not moved for this long past its own end says nothing any more.
_OVERDUE_S = 60


@dataclass(slots=True)
class _Kept:
    estimate: Estimate | None
    version: int
    at: float
    good_for_s: float


class Lengths:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self.predictions = 0
        """A count of the work done."""

    def estimate(
        self, job: Job, now: float, card_model: str | None = None, oldest_s: float = inf
    ) -> Estimate | None:
        spec, version = job.spec, self._estimator.version
        memo: dict[str | None, _Kept] = spec.memo.setdefault("estimates", {})
        kept = memo.get(card_model)
        if kept and (kept.version == version or now - kept.at < min(kept.good_for_s, oldest_s)):
            return kept.estimate
        self.predictions += 1
        traits = replace(traits_of(job), card_model=card_model) if card_model else traits_of(job)
        estimate = self._estimator.predict(traits, now, spec.expected_run_s)
        from_history = estimate is not None and estimate.curve
        good_for_s = (
            max(estimate.p50_s / 4, now - job.submitted_at) if estimate and from_history else 0
        )
        memo[card_model] = _Kept(estimate, version, now, good_for_s)
        return estimate

    def remaining(
        self, attempt: Attempt, now: float, oldest_s: float = inf
    ) -> tuple[float, float, str] | None:
        elapsed_s = 0 if attempt.started_at is None else max(now - attempt.started_at, 0)
        if own := _from_progress(attempt, elapsed_s, now):
            return own
        estimate = self.estimate(attempt.job, now, attempt.card_model, oldest_s)
        return None if estimate is None else (*estimate.remaining(elapsed_s), estimate.basis)

    def end(self, attempt: Attempt, now: float, oldest_s: float = inf) -> float | None:
        """When its cards should be free."""
        if attempt.given_up:
            return None
        left = self.remaining(attempt, now, oldest_s)
        if attempt.stop:
            return now + min(attempt.job.spec.request.checkpoint_grace_s, left[0] if left else inf)
        return None if left is None else max(expected_start(attempt, now), now) + left[0]


def expected_start(attempt: Attempt, now: float) -> float:
    if attempt.started_at is not None:
        return attempt.started_at
    wait_s = attempt.usage.start_in_s if attempt.usage else None
    return now if wait_s is None else max(attempt.usage_at + wait_s, now)


def _from_progress(
    attempt: Attempt, elapsed_s: float, now: float
) -> tuple[float, float, str] | None:
    usage = attempt.usage
    if usage is None or usage.remaining_s is None:
        return None
    left_s = usage.remaining_s - max(now - attempt.usage_at, 0)
    if left_s < -_OVERDUE_S:
        return None
    left_s = max(left_s, 0)
    doubt = 1.1 + 0.4 * (1 - (usage.progress or 0))
    limit_s = attempt.job.spec.request.max_wall_s
    most_s = inf if limit_s is None else max(limit_s - elapsed_s, 0)
    basis = f"its own progress ({usage.progress_source})" if usage.progress_source else None
    return min(left_s, most_s), min(left_s * doubt, most_s), basis or "its own progress"
