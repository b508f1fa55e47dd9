"""How much a past run says about a job, and what it says."""

from math import exp, inf, sqrt

from gpudeck_broker.core.estimator.history import Run
from gpudeck_broker.core.estimator.profile import Profile

# Each factor multiplies the weight of a run that differs in that way.
_ANY_DIFFERENCE = 0.5
_OTHER_OWNER = 0.05
_OTHER_NAME = 0.55
_OTHER_PLACE = 0.3
_OTHER_CARD = 0.1
_SOME_ARGUMENTS, _ALL_ARGUMENTS = 0.12, 0.02
_ONE_LIMIT_ONLY = 0.5
_CUT_SHORT = 0.7
# Each power applies to a ratio.
_SIZE_POWER = 0.4
_LIMIT_POWER = 0.7
_REPEAT_RANK_POWER = 0.9
_RANK_POWER = 0.6

_LONGEST_STOP_S = 60


def weights(job: Profile, runs: list[Run]) -> list[float]:
    """For runs in the order newest first. The last run of the very same job weighs 1."""
    repeats = [run for run in runs if run.job.identity == job.identity]
    repeats.sort(key=lambda run: run.submitted_at, reverse=True)
    repeat_ranks = {run.serial: rank for rank, run in enumerate(repeats, start=1)}
    result, rank = [], 0
    for run in runs:
        past = run.job
        rank += past.owner == job.owner
        if past.identity == job.identity:
            weight = repeat_ranks[run.serial] ** -_REPEAT_RANK_POWER
        else:
            standing = rank**-_RANK_POWER if past.owner == job.owner else _OTHER_OWNER
            weight = standing * _likeness(job, past)
        result.append(weight * _circumstances(job, run))
    return result


def _circumstances(job: Profile, run: Run) -> float:
    past, weight = run.job, 1.0
    if past.card_model != job.card_model and job.card_model and past.card_model:
        weight *= _OTHER_CARD
    if not run.completed and run.run_s < (past.limit_s or inf):
        weight *= _CUT_SHORT
    return weight


def _likeness(job: Profile, past: Profile) -> float:
    weight = _ANY_DIFFERENCE
    if past.log_size != job.log_size:
        weight *= exp(-_SIZE_POWER * abs(job.log_size - past.log_size))
    if past.name_stem != job.name_stem:
        weight *= _OTHER_NAME
    if past.place != job.place:
        weight *= _OTHER_PLACE
    if past.arguments != job.arguments:
        changed = len(past.arguments ^ job.arguments) / (len(past.arguments) + len(job.arguments))
        weight *= _SOME_ARGUMENTS * (_ALL_ARGUMENTS / _SOME_ARGUMENTS) ** changed
    if past.limit_s != job.limit_s:
        weight *= _limit_likeness(job.limit_s, past.limit_s)
    return weight


def _limit_likeness(one: float | None, other: float | None) -> float:
    if one is None or other is None:
        return _ONE_LIMIT_ONLY
    return float((one / other if one < other else other / one) ** _LIMIT_POWER)


def is_lower_bound(job: Profile, run: Run) -> bool:
    """Whether the run shows only that the job takes at least that long.

    A run that met its time limit says more to a job that has a limit too: it will meet its own.
    """
    met_limit = run.run_s >= (run.job.limit_s or inf)
    return job.limit_s is None if met_limit else run.partial or not run.completed


def implied_s(job: Profile, run: Run) -> float:
    """How long the job would run if it went as that run did."""
    past, run_s, limit_s = run.job, run.run_s, job.limit_s
    if job.work and past.work and job.work != past.work and run.completed:
        run_s *= job.work / past.work
    elif limit_s and past.limit_s:
        used = run_s / past.limit_s
        if used >= 1:
            # A job takes a moment to stop at its limit.
            return limit_s + min(run_s - past.limit_s, _LONGEST_STOP_S)
        if limit_s != past.limit_s:
            # The more of its limit a run used, the more that limit was a statement of its length.
            run_s *= (limit_s / past.limit_s) ** sqrt(used)
    return limit_s if limit_s and run_s > limit_s else run_s
