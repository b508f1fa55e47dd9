"""What passes between memory and the database."""

from collections import Counter
from dataclasses import dataclass, field

from gpudeck.wire.state import State
from gpudeck_broker.core.model import Array, Attempt, Event, Job, Receipt, Spec, Token, Worker


@dataclass
class Changes:
    """One transaction. While it is being committed, only readings change in what it names."""

    specs: list[Spec] = field(default_factory=list)
    new_jobs: dict[int, Job] = field(default_factory=dict)
    jobs: dict[int, Job] = field(default_factory=dict)
    """Changed jobs that are not in `new_jobs`."""
    new_attempts: dict[str, Attempt] = field(default_factory=dict)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    workers: dict[str, Worker | None] = field(default_factory=dict)
    """None deletes."""
    tokens: dict[str, Token | None] = field(default_factory=dict)
    receipts: list[Receipt] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    """Already numbered."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Stored:
    """What a broker starts from. A job or spec that appears twice is the same object."""

    next_job_id: int = 1
    next_spec_id: int = 1
    next_event_id: int = 1
    jobs: list[Job] = field(default_factory=list)
    """Every live job, by id."""
    open_attempts: list[Attempt] = field(default_factory=list)
    """Those with no `finished_at`, given up or not."""
    recent_attempts: list[Attempt] = field(default_factory=list)
    """The last 5,000 to end, oldest first, for estimates and fair share."""
    recent_jobs: list[Job] = field(default_factory=list)
    """The last 500 to end, oldest first."""
    arrays: list[Array] = field(default_factory=list)
    """Those of `jobs` and `recent_jobs`."""
    workers: list[Worker] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    state_counts: Counter[State] = field(default_factory=Counter)
    """Of every job that has not been pruned, live or ended."""
