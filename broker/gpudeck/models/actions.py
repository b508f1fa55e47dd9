"""Models for acting on jobs that exist: cancels, signals, and bulk actions with their results."""

from typing import Annotated, Any, Literal

from pydantic import Field

from gpudeck import limits
from gpudeck.models.base import Message, StrictModel
from gpudeck.models.fields import Label
from gpudeck.models.request import Parent, SignalName

Action = Literal["cancel", "hold", "release", "preempt", "requeue", "edit", "rerun", "signal"]


class Cancel(StrictModel):
    """A request to cancel a job."""

    reason: Annotated[str, Field(max_length=1000)] | None = None


class Selection(Cancel):
    """The jobs that a bulk action is for, and how to do it."""

    jobs: list[Parent] = Field([], max_length=limits.ARRAY_SIZE, description="7, '3-9', 'A42'.")
    owner: Label | None = Field(
        None, description="Only this person's queued and running jobs: all, or those in `jobs`."
    )
    changes: dict[str, Any] = Field({}, description="For edit and rerun: the fields to change.")
    failed: bool = Field(False, description="For rerun: only the jobs that did not complete.")
    skip_cancelled: bool = Field(
        False, description="For rerun: leave out the jobs that were cancelled."
    )
    failed_on: Label | None = Field(
        None, description="For rerun: the jobs that most recently failed on this host."
    )
    chain: bool = Field(
        False,
        description="For rerun: also the dependent jobs that were cancelled because of these.",
    )
    resume: bool = Field(
        False, description="For rerun: continue in the old job's checkpoint and private folders."
    )
    signal: SignalName | None = Field(None, description="For signal: a name such as USR1.")


class SignalRequest(StrictModel):
    """A signal to send to a running job."""

    signal: SignalName = Field(description="A name such as USR1.")


class Skipped(Message):
    """A job that a bulk action left alone, and why."""

    job_id: int
    detail: str


class Outcome(Message):
    """The result of a bulk action."""

    job_ids: list[int] = Field(description="The jobs changed; for rerun, the new ones.")
    array_ids: list[int] = Field([], description="For rerun, the new arrays.")
    skipped: list[Skipped] = Field(
        [], description="The first 100 jobs that the action did not apply to."
    )
    skipped_count: int = 0
