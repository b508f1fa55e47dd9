"""How long jobs run and have left: the estimator's answers, kept while they are good enough."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gpudeck_broker.core.estimator import Estimate, Estimator
from gpudeck_broker.core.model import Attempt, Job, Spec
from gpudeck_broker.core.shape import traits_of

SHOWN_FOR_S = 30
_LEAST_KEPT_S = 1

# A progress bar that has not moved for this long past its own end says nothing any more.
_OVERDUE_S = 60


class Span(NamedTuple):
    """How long a queued job would keep its room, if it did not crash."""

    likely_s: float
    longest_s: float
    usual_s: float | None
    """Its mean run time, crashes included, if history tells. Backfill must not rely on this."""


NO_SPAN = Span(inf, inf, None)


@dataclass(slots=True)
class _Kept:
    estimate: Estimate | None
    span: Span
    version: int
    at: float
    good_for_s: float


class Lengths:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._by_spec: WeakKeyDictionary[Spec, dict[str | None, _Kept]] = WeakKeyDictionary()
        self.predictions = 0
        """A count of the work done."""

    def estimate(
        self, job: Job, now: float, card_model: str | None = None, oldest_s: float = inf
    ) -> Estimate | None:
        return self._kept(job, now, card_model, oldest_s).estimate

    def span(self, job: Job, now: float) -> Span:
        return self._kept(job, now, None, inf).span

    def remaining(
        self, attempt: Attempt, now: float, oldest_s: float = inf
    ) -> tuple[float, float, str] | None:
        elapsed_s = _elapsed_s(attempt, now)
        if own := _from_progress(attempt, elapsed_s, now):
            return own
        estimate = self.estimate(attempt.job, now, attempt.task.card_model, oldest_s)
        return None if estimate is None else (*estimate.remaining(elapsed_s), estimate.basis)

    def end(
        self, attempt: Attempt, now: float, oldest_s: float = inf, *, late: bool = False
    ) -> float | None:
        """When its cards should be free; if `late`, when they nearly surely are."""
        if attempt.given_up:
            return None
        left_s = self._left_s(attempt, now, oldest_s, late=late)
        if attempt.stop:
            return now + min(attempt.job.spec.request.checkpoint_grace_s, left_s)
        return None if left_s == inf else max(expected_start(attempt, now), now) + left_s

    def _left_s(self, attempt: Attempt, now: float, oldest_s: float, *, late: bool) -> float:
        elapsed_s = _elapsed_s(attempt, now)
        if own := _from_progress(attempt, elapsed_s, now):
            return own[0]
        kept = self._kept(attempt.job, now, attempt.task.card_model, oldest_s)
        if kept.estimate is None:
            return inf
        p50_s, p90_s = kept.estimate.remaining(elapsed_s)
        # A band that is wide only for want of evidence is no reason to count on a late end.
        seen_s = kept.span.longest_s - elapsed_s
        return max(min(p90_s, seen_s if seen_s > 0 else inf), p50_s) if late else p50_s

    def _kept(self, job: Job, now: float, card_model: str | None, oldest_s: float) -> _Kept:
        spec, version = job.spec, self._estimator.version
        memo = self._by_spec.setdefault(spec, {})
        kept = memo.get(card_model)
        if kept and (kept.version == version or now - kept.at < min(kept.good_for_s, oldest_s)):
            return kept
        self.predictions += 1
        traits = replace(traits_of(job), card_model=card_model) if card_model else traits_of(job)
        estimate = self._estimator.predict(traits, now, spec.expected_run_s)
        span, good_for_s = _span(estimate), 0.0
        if span.usual_s is not None:
            good_for_s = max(_LEAST_KEPT_S, span.usual_s / 4, now - job.submitted_at)
        kept = memo[card_model] = _Kept(estimate, span, version, now, good_for_s)
        return kept


def _span(estimate: Estimate | None) -> Span:
    if estimate is None:
        return NO_SPAN
    if not estimate.curve:
        return Span(estimate.p90_s, estimate.p90_s, None)
    usual, full, limit_s = estimate.curve, estimate.full_curve, estimate.limit_s or inf
    mean_s, usual_s = sum(full) / len(full), sum(usual) / len(usual)
    return Span(min(mean_s, limit_s), min(full[-1], limit_s), min(usual_s, limit_s))


def _elapsed_s(attempt: Attempt, now: float) -> float:
    return 0 if attempt.started_at is None else max(now - attempt.started_at, 0)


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
