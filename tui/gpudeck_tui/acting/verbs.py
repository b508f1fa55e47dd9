"""Each action: which jobs it is offered for, and its words. The broker has the last say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpudeck.models.access import Caller
from gpudeck.models.request import Action
from gpudeck.models.state import State
from gpudeck.units import plural
from gpudeck_tui.feed import Row
from gpudeck_tui.text import runs

_MOST_RUNS_NAMED = 6


@dataclass(frozen=True)
class Verb:
    action: Action
    applies: Callable[[Row], bool]
    only_for: str
    done: str
    effect: str | None = None
    """Said in the question; an action with none is not asked about."""

    def among(self, rows: Sequence[Row], caller: Caller) -> list[Row]:
        return [row for row in rows if self.applies(row) and caller.may_change(row.owner)]


def _is_queued(row: Row) -> bool:
    return row.state is State.QUEUED


VERBS = {
    "cancel": Verb(
        "cancel",
        lambda row: not row.state.is_final or row.state is State.ORPHANED,
        "jobs that have not ended",
        "Cancelled",
        "A running job gets SIGTERM, and SIGKILL after its grace time.",
    ),
    "preempt": Verb(
        "preempt",
        lambda row: row.is_active and row.preemptible,
        "running jobs that were submitted as preemptible",
        "Preempted",
        "A preempted job gets SIGTERM and its grace time, and is queued again under its id "
        "unless it was submitted with --no-requeue.",
    ),
    "hold": Verb("hold", lambda row: _is_queued(row) and not row.held, "queued jobs", "Held"),
    "release": Verb("release", lambda row: _is_queued(row) and row.held, "held jobs", "Released"),
    "edit": Verb("edit", lambda row: not row.state.is_final, "jobs that have not ended", "Edited"),
    "signal": Verb("signal", lambda row: row.state is State.RUNNING, "running jobs", "Sent"),
    "rerun": Verb(
        "rerun",
        lambda row: True,
        "jobs",
        "Queued",
        "Each is queued again as a new job, with the same request.",
    ),
}


def naming(ids: Sequence[int]) -> str:
    """`job 7`, or `4 jobs (3-5, 9)`."""
    if len(ids) == 1:
        return f"job {ids[0]}"
    named = runs(ids)
    more = ", …" * (len(named) > _MOST_RUNS_NAMED)
    return f"{plural(len(ids), 'job')} ({', '.join(named[:_MOST_RUNS_NAMED])}{more})"
