"""What a user asks of the broker: a job to queue, with all its options, or an action on jobs."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from gpudeck import limits
from gpudeck.models.base import Message, StrictModel
from gpudeck.models.fields import (
    Digest,
    Gib,
    Label,
    PathText,
    RelativePath,
    Seconds,
    TimeLimit,
    checked_moment,
)
from gpudeck.models.slurm import SlurmJob, array_task_ids
from gpudeck.refs import parse_ref
from gpudeck.signals import DEFAULT_WARNING_S, parse_signal
from gpudeck.units import parse_moment

MASK = "***"

PARENT_FIELDS = ("depends_on", "after_end", "after_failure", "after_each", "input_from")
"""The fields of a request that name other jobs to wait for."""


def _read_moment(value: Any) -> Any:
    return parse_moment(value, time.time(), ahead=True) if isinstance(value, str) else value


def _read_parent(value: int | str) -> int | str:
    ref = parse_ref(value)
    return ref.first if ref.first == ref.last and not ref.is_array else str(ref)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [value] if type(value) in (int, str) else value


Moment = Annotated[datetime, BeforeValidator(_read_moment), AfterValidator(checked_moment)]
Parent = Annotated[int | str, AfterValidator(_read_parent)]
ParentList = Annotated[list[Parent], Field(max_length=limits.DEPENDENCIES)]
ExitCodes = Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(max_length=256)]
SignalName = Annotated[
    str,
    Field(max_length=32),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    AfterValidator(parse_signal),
]
GpuVendor = Annotated[
    Literal["nvidia", "amd"],
    BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value),
]
ArrayCount = Annotated[int, Field(ge=1, le=limits.ARRAY_SIZE)]
GitCommit = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
ScriptText = Annotated[str, Field(pattern=r"^#![ \t]*\S", max_length=limits.JOB_FILE_BYTES)]
ResourceName = Annotated[str, Field(pattern=r"^[A-Z]{1,16}$")]
SoftLimit = Annotated[int, Field(ge=-1, lt=2**63)]


class Requires(StrictModel):
    """What a host must be."""

    # Released clients refuse a job that has any other field here; add new ones to `JobOptions`.
    gpu: bool | None = Field(
        None, description="With no `gpus` or `vram_gb`, true asks for one whole GPU."
    )
    needs: list[Label] = Field([], max_length=100, description="Tags that the host must have.")
    arch: Label = "any"
    os: Label = "any"
    idempotent: bool = Field(False, description="Safe to run again if its host is lost.")


class SweepAxis(StrictModel):
    """Each value replaces {key} in one member of an array."""

    key: str = Field(pattern=r"^[^{}]+$", max_length=limits.LABEL_CHARS)
    values: list[str] = Field(min_length=1, max_length=limits.ARRAY_SIZE, fail_fast=True)

    @field_validator("values", mode="before")
    @classmethod
    def _numbers_as_text(cls, values: Any) -> Any:
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            return values
        return [
            str(v) if isinstance(v, Real) and not isinstance(v, bool) else _path_as_text(v)
            for v in islice(values, limits.ARRAY_SIZE + 1)
        ]


class ExecutionOptions(Message):
    """The part of `ExecutionSpec` that a job shows and that a profile may set."""

    max_wall_s: TimeLimit | None = None
    warn_signal: SignalName | None = Field(
        None, description="Signal to send before `max_wall_s`, like USR1."
    )
    warn_before_s: Seconds = Field(
        DEFAULT_WARNING_S, description="Seconds before `max_wall_s` to send it."
    )
    idle_timeout_s: TimeLimit | None = Field(
        None, description="Stop after this long without output."
    )
    stdin: PathText | None = None
    stdout: PathText | None = None
    stderr: PathText | None = None
    tty: bool = Field(False, description="Run on a pseudo-terminal, to which one can attach.")
    interactive: bool = Field(
        False,
        description=(
            "An interactive session: only its owner and admins see its output, and it is stopped "
            "when left disconnected with idle GPUs."
        ),
    )


class ExecutionSpec(ExecutionOptions):
    """The options that a job's supervisor acts on, declared once for their whole way there.

    `JobRequest` and `Assignment` inherit these fields, and the agent passes them all on in the
    supervisor's plan. So a new option needs only a field in `ExecutionOptions`, a row in
    gpudeck/submitting/options.py, and the code in the supervisor that reads `plan.<name>`.
    That code must take None for "off", since the plan of an older agent lacks the field.

    The fields below are captured from the submitter's shell, and a job does not show them.
    """

    umask: int | None = Field(None, ge=0, le=0o777, description="Default: the agent's umask.")
    rlimits: dict[ResourceName, SoftLimit] = Field(
        {}, max_length=32, description='Soft limits, like {"NOFILE": 4096}; -1 is unlimited.'
    )
    nice: int | None = Field(None, ge=0, le=19, description="Default: the agent's niceness.")
    script: ScriptText | None = Field(
        None, description="Script text to run instead of the file in `cmd`."
    )


_EXECUTION_FIELDS = tuple(ExecutionSpec.model_fields)


def execution_fields(spec: ExecutionSpec, resolve_path: Callable[[str], str]) -> dict[str, Any]:
    """Return a spec's fields by name, with `resolve_path` applied to the streams' paths."""
    fields = {name: getattr(spec, name) for name in _EXECUTION_FIELDS}
    for name in ("stdin", "stdout", "stderr"):
        if fields[name]:
            fields[name] = resolve_path(fields[name])
    return fields


class JobOptions(ExecutionOptions):
    """The fields that a request and the job made from it have in common."""

    cmd: list[str] = Field(
        min_length=1, fail_fast=True, description="An argument list, run without a shell."
    )
    cwd: PathText | None = Field(None, description="Default: a private folder on the host.")
    env: dict[str, str] = Field({}, description="Added to the agent's environment.")
    name: Label | None = None
    project: Label | None = None
    profile: Label | None = Field(None, description="Named settings from the broker's config.")

    nodes: int = Field(
        1, ge=1, le=1024, description="Number of hosts. GPUs, CPUs and RAM are per host."
    )
    first_node_only: bool = Field(
        False, description="Only rank 0 runs the command; the other hosts stay reserved."
    )
    gpus: int | None = Field(None, ge=0, le=1024, description="Whole GPUs on each host.")
    vram_gb: Gib | Literal["auto"] | None = Field(
        None,
        description="GiB. Without gpus: a share of one GPU. With gpus: each GPU's minimum size.",
    )
    exclusive: bool | None = Field(None, description="Do not share the GPUs with other jobs.")
    cpus: float = Field(1, ge=0, le=100_000)
    ram_gb: Gib | None = None
    gpu_vendor: GpuVendor | None = Field(None, description="Default: NVIDIA, if the fleet has any.")
    gpu_model: Label | None = Field(
        None, description='Words in the GPU\'s name: "a100", or "a100,h100" for either.'
    )
    host_pin: Label = Field("any", description="Run only on this host.")
    requires: Requires = Field(default_factory=Requires)
    spill_after_s: Seconds | None = Field(
        None, description="Send to Slurm if the forecast wait here is longer than this."
    )

    priority_delta: int = Field(0, ge=-1000, le=1000, description="Higher runs first.")
    preemptible: bool = False
    checkpoint_grace_s: Seconds = Field(30, description="Seconds from SIGTERM to SIGKILL.")
    requeue: bool = Field(True, description="Queue again after preemption.")

    hold: bool = False
    not_before: Moment | None = None
    depends_on: list[Parent] = Field(
        [], max_length=limits.DEPENDENCIES, description='Job ids, or arrays as "A42".'
    )
    depends_on_any_exit: bool = False
    after_end: ParentList = []
    after_failure: ParentList = []
    after_each: ParentList = Field([], description="Member i waits for member i of these arrays.")
    input_from: Annotated[ParentList, BeforeValidator(_as_list)] = Field(
        [], description="Start with the files that these jobs wrote."
    )

    count: ArrayCount | None = Field(None, description="Array size; {i} is a member's index.")
    sweep: list[SweepAxis] = Field([], max_length=256, description="One array member per value.")
    sweep_mode: Literal["product", "zip"] = Field(
        "product", description="product: every combination. zip: values paired by position."
    )
    max_parallel: ArrayCount | None = None
    max_failures: ArrayCount | None = Field(
        None, description="Hold the rest after this many failures."
    )

    scheduling_timeout_s: TimeLimit | None = Field(
        None, description="Give up if not started in this time."
    )

    max_retries: int = Field(0, ge=0, le=1000)
    max_timeout_retries: int = Field(
        0, ge=0, le=1000, description="Times to requeue after a stop at `max_wall_s`."
    )
    retry_delay_s: Seconds = 0
    retry_on_oom: bool = Field(False, description="After CUDA out-of-memory, ask for more VRAM.")
    stop_on_nan: bool = Field(False, description="Fail the job if its loss stays NaN.")
    success_codes: ExitCodes = [0]
    retry_codes: ExitCodes = Field([], description="Retry only these exit codes.")
    fail_codes: ExitCodes = Field([], description="Exit codes never to retry.")

    files: dict[RelativePath, str] = Field(
        {}, description="File text by path, for a private folder."
    )
    snapshot: Digest | None = Field(None, description="The digest of an uploaded manifest.")
    snapshot_root: PathText | None = Field(
        None,
        description=(
            "The path of the work tree that was sent. Paths under it in `env` are redirected to "
            "the job's copy."
        ),
    )
    git_commit: GitCommit | None = Field(None, description="HEAD when the snapshot was taken.")
    git_dirty: bool | None = Field(None, description="Whether the snapshot differs from HEAD.")
    image: Annotated[str, Field(pattern=r"^[^\s-]\S*$", max_length=limits.PATH_CHARS)] | None = None

    job_token: bool = Field(False, description="Give the job a token with its owner's rights.")
    slurm: SlurmJob | None = Field(None, description="Set by `sbatch` and `srun`.")

    session_id: Label | None = None
    submitted_via: Label | None = None
    fast_path: bool | None = None

    @property
    def parent_refs(self) -> list[int | str]:
        """The jobs, ranges and arrays that this one waits for in any way, each once."""
        return list(dict.fromkeys(ref for name in PARENT_FIELDS for ref in getattr(self, name)))


class JobRequest(JobOptions, ExecutionSpec, StrictModel):
    """A job to queue. Only `cmd` is required; null means "not given"."""

    dry_run: bool = Field(False, description="Say what would happen, and queue nothing.")
    force: bool = Field(False, description="Queue even if no known worker can run it.")

    literal_env: list[str] = Field(
        [],
        max_length=10_000,
        description="Variables in `env` whose {placeholders} stay as they are.",
    )
    local_warnings: list[Annotated[str, Field(max_length=10_000)]] = Field(
        [],
        max_length=100,
        description="Warnings that the client found in its own files; not stored.",
    )

    @property
    def array_count(self) -> int | None:
        """The number of members that `count` or `sweep` asks for; None for a single job."""
        if not self.sweep:
            return self.count
        sizes = [len(axis.values) for axis in self.sweep]
        return sizes[0] if self.sweep_mode == "zip" else math.prod(sizes)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}

    @field_validator("cmd", "env", "stdin", "stdout", "stderr", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [_path_as_text(word) for word in value]
        if isinstance(value, Mapping):
            if set(map(type, value.values())) == {str}:  # much quicker for a shell's variables
                return value
            return {name: _path_as_text(text) for name, text in value.items()}
        return _path_as_text(value)

    @field_validator("cwd", mode="before")
    @classmethod
    def _complete_local_path(cls, cwd: Any) -> Any:
        """Make a `Path` absolute, since a relative one is meant on this machine."""
        if isinstance(cwd, Path) and not str(cwd).startswith("~"):
            return os.path.abspath(cwd)
        return _path_as_text(cwd)

    @field_validator("files", mode="before")
    @classmethod
    def _read_local_files(cls, files: Any) -> Any:
        """Replace a `Path` with its file's text. JSON holds none, so a broker reads nothing."""
        if not isinstance(files, dict):
            return files
        return {
            _path_as_text(path): text.read_bytes() if isinstance(text, Path) else text
            for path, text in files.items()
        }

    @field_validator("sweep", mode="before")
    @classmethod
    def _axes_from_mapping(cls, sweep: Any) -> Any:
        if isinstance(sweep, Mapping):
            return [{"key": key, "values": values} for key, values in sweep.items()]
        return sweep

    @field_validator("cmd", mode="before")
    @classmethod
    def _refuse_a_line(cls, cmd: Any) -> Any:
        if isinstance(cmd, str):
            raise ValueError('give a list of words, like ["ls", "-l"] or ["bash", "-c", "ls | wc"]')
        return cmd

    @field_validator("cmd")
    @classmethod
    def _check_cmd(cls, cmd: list[str]) -> list[str]:
        if not cmd[0].strip():
            raise ValueError("the first word, the program, is empty")
        _check_fits(cmd, limits.COMMAND_BYTES, "pass long text in a file")
        return cmd

    @field_validator("env")
    @classmethod
    def _check_env(cls, env: dict[str, str]) -> dict[str, str]:
        if "" in env or "=" in "".join(env):
            raise ValueError("a variable's name cannot be empty or contain '='")
        _check_fits(list(map("=".join, env.items())), limits.ENV_BYTES, "try --no-env")
        return env

    @field_validator("cwd")
    @classmethod
    def _check_cwd(cls, cwd: str | None) -> str | None:
        if cwd is not None and not cwd.startswith(("/", "~")):
            raise ValueError(f"{cwd!r} is relative; give the folder's full path on the worker")
        return cwd

    @field_validator("files")
    @classmethod
    def _check_files(cls, files: dict[str, str]) -> dict[str, str]:
        if sum(map(len, files.values())) > limits.INLINE_FILE_BYTES or len(files) > 1000:
            raise ValueError(
                "at most 1,000 files and 16 MiB can be sent inline; send a snapshot instead"
            )
        return files

    @model_validator(mode="after")
    def _check_array(self) -> Self:
        keys = [axis.key for axis in self.sweep]
        if self.sweep and self.count not in (None, 1):
            raise ValueError("give count or sweep, not both")
        if len(set(keys)) < len(keys) or "i" in keys:
            raise ValueError("each sweep key must be used once, and 'i' is the member's index")
        if self.sweep_mode == "zip" and len({len(axis.values) for axis in self.sweep}) > 1:
            raise ValueError("with sweep_mode 'zip' every key needs the same number of values")
        if (count := self.array_count or 0) > limits.ARRAY_SIZE:
            size = f"{count:,}" if count < 10**15 else "over 10^15"
            raise ValueError(f"the sweep has {size} members; the most is {limits.ARRAY_SIZE:,}")
        return self

    @model_validator(mode="after")
    def _check_slurm(self) -> Self:
        slurm = self.slurm
        if slurm is None:
            return self
        if self.sweep or self.count != (slurm.array and len(array_task_ids(slurm.array))):
            raise ValueError(
                "a batch job's array is set by slurm.array; submit the job with sbatch"
            )
        if slurm.task_count(self.nodes) < self.nodes:
            raise ValueError(f"the job has {slurm.ntasks} tasks, too few for {self.nodes} nodes")
        return self


def _check_fits(strings: list[str], most: int, fix: str) -> None:
    """Refuse arguments or variables that are too large to pass to a process, naming the fix."""
    try:
        total = len("".join(strings).encode()) + len(strings)
    except UnicodeEncodeError:
        raise ValueError("it holds bytes that are not UTF-8 text") from None
    has_long_item = total > limits.ARGUMENT_BYTES and any(
        len(text.encode()) + 1 > limits.ARGUMENT_BYTES for text in strings
    )
    if total > most or has_long_item:
        raise ValueError(f"too large (at most {most // 1024} KiB, 128 KiB an item); {fix}")
