"""The rules that make one run of a multi-node job's ranks. `lifecycle` carries them out.

    dispatch      every rank is assigned in one transaction, and its agent prepares it
    the barrier   no rank may start until all are ready; then `master_port` is set, and stored
    a rank ends   it frees its host; unless it succeeded, the other ranks are stopped
    the last end  the job goes on as a job of one host would, by the end of `deciding_rank`

Until the barrier opens nothing can have started, so a silent host only calls the start off.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import inf

from gpudeck.models.agent import End
from gpudeck.models.state import Ending, State
from gpudeck_broker.core.model import Attempt, RunOutcome, TaskStatus


def link_ranks(attempts: Iterable[Attempt]) -> None:
    """Tie together the records that belong to one run, by setting their `peers`."""
    runs: dict[tuple[int, int], list[Attempt]] = {}
    for attempt in attempts:
        # An attempt that was revoked shares its number with the next, but is no part of that run.
        if attempt.state is not State.QUEUED:
            runs.setdefault((attempt.job.id, attempt.number), []).append(attempt)
    for run in runs.values():
        if len(run) > 1:
            peers = tuple(sorted(run, key=lambda attempt: attempt.task.rank))
            for attempt in peers:
                attempt.peers = peers


def unlink_ended_runs(attempts: Iterable[Attempt]) -> None:
    """Untie the records of each run whose ranks have all ended, once that has been committed.

    The ranks refer to each other, so reference counting alone would never free them or their job.
    """
    for attempt in attempts:
        if attempt.peers and all(rank.finished_at is not None for rank in attempt.peers):
            for rank in attempt.peers:
                rank.peers = ()


def live_ranks(attempt: Attempt) -> list[Attempt]:
    """Return the ranks of an attempt's run whose end the job still waits for."""
    return [rank for rank in attempt.ranks if rank.is_live]


def is_at_barrier(attempt: Attempt) -> bool:
    """Whether an attempt is a rank of a run that has not been allowed to start."""
    return bool(attempt.peers) and attempt.master_port is None


def is_ready_to_start(attempt: Attempt) -> bool:
    """Whether the barrier of an attempt's run should open now."""
    ready = (rank.ready_port and rank.is_live and not rank.stop for rank in attempt.peers)
    return is_at_barrier(attempt) and all(ready)


def runs_command(attempt: Attempt) -> bool:
    """Whether a rank runs the job's command, instead of only holding its host."""
    return not (attempt.task.rank and _is_first_node_only(attempt))


def task_statuses(attempt: Attempt, deciding: Attempt | None = None) -> tuple[TaskStatus, ...]:
    """Return what the job's row keeps about each rank of an attempt's run."""
    cause = deciding if deciding and _failed_by_itself(deciding) else None
    return tuple(
        TaskStatus(
            rank.task.host,
            tuple(rank.task.claim.gpu_indices),
            rank.state,
            rank.exit_code,
            rank is cause,
        )
        for rank in attempt.peers
    )


def ends_the_run(attempt: Attempt) -> bool:
    """Whether the end of a rank leaves the other ranks with no reason to go on."""
    return attempt.state is not State.COMPLETED or _is_first_node_only(attempt)


def deciding_rank(attempt: Attempt) -> Attempt:
    """Return the rank whose end stands for the whole run, once no rank is live.

    That is the first to fail by itself. One failure brings others about, and a rank that has lost
    its peer can exit before the peer's own launcher does. So the kind of end counts before its
    time: a stop of the whole job, a rank's own failure, a silent host, and last a lost peer.
    """
    first = attempt.peers[0]
    if _is_first_node_only(first) and first.state is State.COMPLETED:
        return first
    unsuccessful = (rank for rank in attempt.peers if rank.state is not State.COMPLETED)
    return min(unsuccessful, key=_precedence, default=first)


def result_of_run(deciding: Attempt) -> tuple[End, RunOutcome]:
    """Return a run's end and outcome, from what is stored about its deciding rank."""
    end = End(exit_code=deciding.exit_code, reason=deciding.reason, detail=deciding.detail)
    outcome = RunOutcome(deciding.state, deciding.reason, deciding.detail)
    if _failed_by_itself(deciding):
        where = f"Rank {deciding.task.rank} on {deciding.task.host}"
        outcome = replace(outcome, detail=f"{where}: {outcome.detail}")
    return end, outcome


def _is_first_node_only(attempt: Attempt) -> bool:
    request = attempt.job.spec.request
    return request.first_node_only or request.interactive


def _precedence(rank: Attempt) -> tuple[int, float]:
    if rank.reason in (Ending.PEER_ENDED, Ending.SUPERSEDED):
        kind = 3
    elif rank.reason == Ending.PEER_LOST:
        kind = 2
    else:
        kind = 0 if _stopped_with_the_job(rank) else 1
    return kind, inf if rank.finished_at is None else rank.finished_at


def _failed_by_itself(rank: Attempt) -> bool:
    return rank.state is not State.COMPLETED and not _stopped_with_the_job(rank)


def _stopped_with_the_job(rank: Attempt) -> bool:
    """Whether a rank was ended by an order or a limit that applies to every rank."""
    is_limit = rank.reason in (Ending.WALL_TIMEOUT, Ending.IDLE_TIMEOUT)
    is_nan_stop = rank.stop == "nan" and rank.reason == Ending.NAN_LOSS
    return is_limit or is_nan_stop or rank.state in (State.CANCELLED, State.PREEMPTED)
