"""The arguments of each tool, and the JSON schemas that a model is shown of them."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from gpudeck import limits
from gpudeck.models.actions import Cancel
from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Digest, Label, Name, PathText
from gpudeck.models.request import GitCommit, JobRequest, Parent, ScriptText, SignalName
from gpudeck.models.slurm import SlurmJob
from gpudeck.models.state import State
from gpudeck.models.worker import WorkerState
from gpudeck.submitting.job_file import read_job_file
from gpudeck.submitting.slurm_script import script_warnings

_MAX_WAIT_S = 300
# Higher limits are left out of a schema: no real request nears them, and an error would name them.
_MAX_SHOWN_LIMIT = 1000
_LIMIT_KEYWORDS = ("maximum", "maxLength", "maxItems")
_OMITTED_KEYWORDS = ("title", "minLength", "$defs")

_Schema = dict[str, Any]


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):  # True would be read as job 1
        raise ValueError("give an id, not true or false")
    return value


_Id = Annotated[int, Field(ge=1, le=limits.LARGEST_ID), BeforeValidator(_reject_bool)]
_Ref = Annotated[Parent, BeforeValidator(_reject_bool)]
_Jobs = Annotated[_Ref, Field(description='An id (7), a range ("3-9") or an array ("A42").')]
_Wait = Annotated[
    float, Field(ge=0, le=_MAX_WAIT_S, description="Seconds to wait for the job to end.")
]
_PageSize = Annotated[int, Field(ge=1, le=100)]
_Offset = Annotated[int, Field(ge=0, le=limits.LARGEST_ID, description="How many to skip.")]


class SubmitArguments(JobRequest):
    """The API's own job request, with a time to wait for the job's end."""

    cmd: list[str] = Field([], min_length=1, description="An argument list, run without a shell.")
    config: PathText | None = Field(
        None, description="A TOML file of these fields; yours override it."
    )
    wait_s: _Wait = 0

    # Accepted, but of no use to a model, so not worth their room in the schema.
    snapshot: SkipJsonSchema[Digest | None] = None
    snapshot_root: SkipJsonSchema[PathText | None] = None
    git_commit: SkipJsonSchema[GitCommit | None] = None
    git_dirty: SkipJsonSchema[bool | None] = None
    literal_env: SkipJsonSchema[list[str]] = []
    local_warnings: SkipJsonSchema[list[str]] = []
    session_id: SkipJsonSchema[Label | None] = None
    submitted_via: SkipJsonSchema[Label | None] = None
    script: SkipJsonSchema[ScriptText | None] = None
    slurm: SkipJsonSchema[SlurmJob | None] = None
    fast_path: SkipJsonSchema[bool | None] = None

    @model_validator(mode="before")
    @classmethod
    def _lay_over_job_file(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if isinstance(data.get("config"), str):
            job_file = read_job_file(data["config"])
            if job_file.files or job_file.snapshot:
                raise ValueError("the job file uploads files, so use `gpudeck submit --config`")
            data = job_file.under({k: v for k, v in data.items() if v is not None})
        # An empty list is refused with the other faults, whereas a default would not be checked.
        return data if data.get("cmd") is not None else data | {"cmd": []}

    def to_request(self) -> JobRequest:
        """Return the request to send, with only the fields that were given."""
        given = {name: getattr(self, name) for name in self.model_fields_set - {"wait_s", "config"}}
        given.setdefault("submitted_via", "mcp")
        warnings = script_warnings(given) if self.cwd else []
        if warnings:
            given["local_warnings"] = warnings
        return JobRequest.model_construct(**given)


class StatusArguments(StrictModel):
    """The job or array to show, and how long to wait for its end."""

    job_id: _Ref = Field(description='An id (7) or an array ("A42").')
    wait_s: _Wait = 0


class LogsArguments(StrictModel):
    """The attempt whose output to show, and how much of it."""

    job_id: _Id
    lines: int = Field(50, ge=1, le=500)
    attempt: int | None = Field(None, ge=0, le=10**9, description="From 0; default: the latest.")
    rank: int = Field(0, ge=0, description="Which host, from 0.")


class MetricsArguments(StrictModel):
    """The job whose curves to show, or the array to rank."""

    job_id: _Ref
    metric: Label | None = None
    reverse: bool = False
    limit: int = Field(20, ge=1, le=50)


class ListArguments(StrictModel):
    """Filters on jobs, and the page to show."""

    states: list[State] = Field([], description="Default: all.")
    project: Label | None = None
    owner: Label | None = None
    worker: Label | None = None
    array_id: _Id | None = None
    limit: _PageSize = 20
    offset: _Offset = 0


class WhyArguments(StrictModel):
    """The job to explain."""

    job_id: _Id


class CancelArguments(Cancel):
    """The jobs to cancel, with the API's optional reason."""

    job_id: _Ref | None = Field(None, description='An id (7), a range ("3-9") or an array ("A42").')
    owner: Label | None = Field(None, description="All this person's unfinished jobs.")


class PreemptArguments(StrictModel):
    """The jobs to stop and queue again."""

    job_id: _Jobs


class SignalArguments(StrictModel):
    """The jobs to signal, and the signal."""

    job_id: _Jobs
    signal: SignalName = Field(description="Like USR1.")


class EditArguments(StrictModel):
    """The jobs to change, and the changes."""

    job_id: _Jobs
    changes: dict[str, Any] = Field(description="Fields of submit to change; null resets one.")


class RerunArguments(StrictModel):
    """The jobs to queue again, and how the new jobs are to differ."""

    job_id: _Jobs
    changes: dict[str, Any] = Field({}, description="Fields of submit to change; null resets one.")
    failed: bool = Field(False, description="Only those that did not complete.")
    skip_cancelled: bool = False
    resume: bool = Field(False, description="Continue from the old job's checkpoint and files.")
    dry_run: bool = Field(False, description="For one job: say what would happen.")
    wait_s: _Wait = 0


class EventsArguments(StrictModel):
    """Filters on events, and the page to show."""

    job_id: _Id | None = None
    project: Label | None = None
    event: Label | None = Field(None, description="One kind, like job_completed.")
    since: Label | None = Field(None, description='Like "2h", or an ISO date.')
    after_id: int | None = Field(
        None, ge=0, le=limits.LARGEST_ID, description="Only events after this id."
    )
    limit: _PageSize = 20


class WorkersArguments(StrictModel):
    """One host to show in full, or a filter on hosts and the page to show."""

    host: Label | None = Field(None, description="Show this host's GPUs.")
    state: WorkerState | None = None
    limit: _PageSize = 20
    offset: _Offset = 0


class BookingsArguments(StrictModel):
    """Whose bookings to list, and the page to show."""

    owner: Label | None = None
    limit: _PageSize = 20
    offset: _Offset = 0


class BookingCancelArguments(StrictModel):
    """The booking to cancel."""

    booking_id: _Id


class WorkerDeleteArguments(StrictModel):
    """The silent worker to delete."""

    host: Name


def input_schema(model: type[BaseModel]) -> _Schema:
    """Return a model's JSON schema in few words, without references, which some clients refuse."""
    schema = model.model_json_schema()
    schema.pop("description", None)
    return _simplify(schema, schema.get("$defs", {}))


def _simplify(schema: _Schema, definitions: _Schema) -> _Schema:
    """Inline a schema's references, drop null from its unions, and omit keywords of little use."""
    schema = dict(schema)
    options = schema.pop("anyOf", None)
    if options:
        options = [
            _simplify(option, definitions) for option in options if option != {"type": "null"}
        ]
        schema = (options[0] if len(options) == 1 else {"anyOf": options}) | schema
    reference = schema.pop("$ref", None)
    if reference:
        schema = definitions[reference.rpartition("/")[2]] | schema
    if "properties" in schema:
        fields = schema["properties"].items()
        schema["properties"] = {name: _simplify(field, definitions) for name, field in fields}
    if "items" in schema:
        schema["items"] = _simplify(schema["items"], definitions)
    return {key: value for key, value in schema.items() if not _is_omitted(key, value)}


def _is_omitted(key: str, value: Any) -> bool:
    if key == "default":
        return value is False or value in (None, [], {})
    return key in _OMITTED_KEYWORDS or (key in _LIMIT_KEYWORDS and value > _MAX_SHOWN_LIMIT)
