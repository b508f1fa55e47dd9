"""What each tool takes. `submit` takes the API's own request."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from gpudeck import limits
from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Digest, Label, Name, PathText
from gpudeck.models.request import Cancel as Reason
from gpudeck.models.request import GitCommit, JobRequest, Parent, SignalName
from gpudeck.models.state import State
from gpudeck.models.worker import WorkerState
from gpudeck.submitting.slurm_script import script_warnings

LONGEST_WAIT_S = 300


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):  # it would be read as job 1
        raise ValueError("give an id, not true or false")
    return value


Id = Annotated[int, Field(ge=1, le=limits.LARGEST_ID), BeforeValidator(_not_a_switch)]
Ref = Annotated[Parent, BeforeValidator(_not_a_switch)]
Jobs = Annotated[Ref, Field(description='An id (7), a range ("3-9") or an array ("A42").')]
Wait = Annotated[
    float, Field(ge=0, le=LONGEST_WAIT_S, description="Wait at most this long for the end.")
]
PageSize = Annotated[int, Field(ge=1, le=100)]
Offset = Annotated[int, Field(ge=0, le=limits.LARGEST_ID, description="How many to skip.")]


class Submit(JobRequest):
    wait_s: Wait = 0

    # Accepted, but of no use to a model, so not worth their room in the schema.
    snapshot: SkipJsonSchema[Digest | None] = None
    snapshot_root: SkipJsonSchema[PathText | None] = None
    git_commit: SkipJsonSchema[GitCommit | None] = None
    git_dirty: SkipJsonSchema[bool | None] = None
    local_warnings: SkipJsonSchema[list[str]] = []
    session_id: SkipJsonSchema[Label | None] = None
    submitted_via: SkipJsonSchema[Label | None] = None
    fast_path: SkipJsonSchema[bool | None] = None

    def request(self) -> JobRequest:
        given = {name: getattr(self, name) for name in self.model_fields_set - {"wait_s"}}
        given.setdefault("submitted_via", "mcp")
        if self.cwd and (warnings := script_warnings(given)):
            given["local_warnings"] = warnings
        return JobRequest.model_construct(**given)


class Status(StrictModel):
    job_id: Ref = Field(description='An id (7) or an array ("A42").')
    wait_s: Wait = 0


class Logs(StrictModel):
    job_id: Id
    lines: int = Field(50, ge=1, le=500)
    attempt: int | None = Field(None, ge=0, le=10**9, description="From 0; unset, the latest.")


class Listing(StrictModel):
    states: list[State] = Field([], description="Unset: all.")
    project: Label | None = None
    owner: Label | None = None
    worker: Label | None = None
    array_id: Id | None = None
    limit: PageSize = 20
    offset: Offset = 0


class OneJob(StrictModel):
    job_id: Id


class Cancel(Reason):
    job_id: Jobs


class Preempt(StrictModel):
    job_id: Jobs


class Signal(StrictModel):
    job_id: Jobs
    signal: SignalName = Field(description="Like USR1.")


class Edit(StrictModel):
    job_id: Jobs
    changes: dict[str, Any] = Field(description="Fields of submit to change; null resets one.")


class Rerun(StrictModel):
    job_id: Jobs
    changes: dict[str, Any] = Field({}, description="Fields of submit to change; null resets one.")
    failed: bool = Field(False, description="Only those that did not complete.")
    resume: bool = Field(False, description="Continue from the old job's checkpoint and files.")
    dry_run: bool = Field(False, description="For one job: say what would happen.")
    wait_s: Wait = 0


class Events(StrictModel):
    job_id: Id | None = None
    project: Label | None = None
    event: Label | None = Field(None, description="One kind, like job_completed.")
    since: Label | None = Field(None, description='Like "2h", or an ISO date.')
    after_id: int | None = Field(
        None, ge=0, le=limits.LARGEST_ID, description="Go on after this event."
    )
    limit: PageSize = 20


class Workers(StrictModel):
    host: Label | None = Field(None, description="One host, card by card.")
    state: WorkerState | None = None
    limit: PageSize = 20
    offset: Offset = 0


class WorkerDelete(StrictModel):
    host: Name
