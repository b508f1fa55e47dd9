"""The agent's side of the API. Repeating any message is harmless.

POST /agent/v1/heartbeat   Heartbeat -> Welcome. It registers the worker, so it comes first.
POST /agent/v1/next-job    Report -> Orders. Held open until there is an order or `wait_s` passes.
                           An agent with news sends a new one at once, which releases the old one.
PUT  /agent/v1/log/{key}?offset=N    raw bytes -> LogSize. With a gap nothing is written.
PUT  /agent/v1/fetch/{id}            a tar stream, or no body and ?error=SENTENCE.
WS   /agent/v1/tunnel/{id}           the agent's end of a tunnel; see `gpudeck.models.tunnel`.
GET  /agent/v1/input/{key}?job_id=N  a tar of an input's files, with their size in X-Size.
GET  /blobs/{digest}                 a manifest or a staged file.

409 means that another agent has this name, 426 that the protocols differ, and 404 on next-job that
the broker wants a heartbeat first. None of them is a reason to stop a job.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from gpudeck.models.base import Message
from gpudeck.models.fields import Digest, Name
from gpudeck.models.metrics import MetricsReport
from gpudeck.models.request import ExecutionSpec
from gpudeck.models.slurm import SlurmJob
from gpudeck.models.tunnel import OpenTunnel
from gpudeck.models.worker import Amount, AttemptUsage, Count, HostFacts, HostReading

PROTOCOL = 1
START_DEADLINE = "start_deadline"
"""In `HostFacts.features`: the agent honours `start_within_s`."""
MISSED_START_DEADLINE = "missed_start_deadline"
"""As an `End.reason`: the process was not started, because `start_within_s` had passed."""
PREFETCH = "prefetch"
"""In `HostFacts.features`: the agent honours `host_cpus`."""
MAX_CPU_WAIT_S = 1
CPUS_STAYED_BUSY = "cpus_stayed_busy"
"""As an `End.reason`: the process was not started, after `MAX_CPU_WAIT_S` with no free CPUs."""

# JOB.NUMBER.RANDOM: the last part keeps apart the attempts of a database that was replaced.
AttemptKey = Annotated[str, Field(pattern=r"^[0-9]{1,15}\.[0-9]{1,9}\.[0-9a-f]{1,32}$")]


class Sender(Message):
    """The fields by which an agent identifies itself."""

    protocol: int = PROTOCOL
    host: Name
    agent_id: Name = Field(description="A random id that is kept in the agent's state folder.")
    instance: Name = Field(description="A random id that changes each time the agent starts.")


class Heartbeat(Sender):
    """A worker's facts and latest readings. The first heartbeat registers the worker."""

    clock: float = Field(
        description="The host's clock; used only to warn when that clock is wrong."
    )
    facts: HostFacts
    reading: HostReading
    usage: list[AttemptUsage] = []


class Welcome(Message):
    """The answer to a heartbeat."""

    version: str
    heartbeat_s: float
    keep: list[str] = Field([], description="Job keys whose folders must not expire yet.")
    drained: bool = Field(
        False, description="Release the GPU driver once the host's jobs have ended."
    )
    dismissed_faults: list[str] = Field(
        [], description="The ids of the GPU faults that the agent should clear."
    )
    resend_metrics: list[str] = Field(
        [], description="The attempts whose complete metric series the broker wants."
    )


class Claim(Message):
    """What an attempt has reserved. In Slurm it has `gpus` but no particular `cards`."""

    gpus: Count = 0
    cards: list[str] = Field([], description="UUIDs.")
    gpu_indices: list[Count] = []
    vram_gb: Amount = Field(0, description="VRAM on each GPU; for whole GPUs, their minimum size.")
    exclusive: bool = False
    cpus: Amount = 0
    ram_gb: Amount = 0


class NodeGroup(Message):
    """The hosts of a multi-node attempt, by rank, and this task's place among them."""

    rank: Count
    hosts: list[str]
    addresses: list[str]
    holds_only: bool = Field(
        False, description="Keep the host reserved, without running the command."
    )


class Assignment(ExecutionSpec):
    """An attempt to start, at most once. An array's placeholders are already replaced."""

    key: AttemptKey
    job_id: int
    attempt: int
    job_key: str = Field(description="Names the job's folders; the same for all its attempts.")
    account: str | None = Field(None, description="The Unix account of the job's owner.")
    resumes: bool = Field(False, description="An earlier run left files in the job's folders.")
    array_index: int | None = None
    name: str | None = None
    cmd: list[str]
    cwd: str | None = Field(
        None, description="The folder to run in, which may begin with ~. Null: a private folder."
    )
    env: dict[str, str] = {}
    python_environment: str | None = Field(
        None, description="A venv or conda folder. A host that lacks it must not start the job."
    )
    snapshot_root: str | None = Field(
        None,
        description=(
            "The work tree that the snapshot was taken from. Paths under it in `env` are "
            "redirected to the job's copy."
        ),
    )
    claim: Claim
    default_cpus: bool = Field(False, description="The job did not ask for a number of CPUs.")
    grace_s: float = 30
    log_cap_bytes: int
    manifest: Digest | None = None
    inputs: list[int] = Field(
        [], description="The jobs whose output files this job starts with, in order."
    )
    moves_from: str | None = Field(
        None, description="The host from which to copy the job's own folders."
    )
    image: str | None = None
    job_token: bool = Field(
        False, description="`env` has a job token, so the agent adds the broker's address."
    )
    slurm: SlurmJob | None = Field(
        None, description="The Slurm options, whose variables are already in `env`."
    )
    adopt_pid: int | None = Field(
        None, description="Watch this existing process instead of starting one."
    )
    group: NodeGroup | None = Field(None, description="If set, wait for an order to `launch`.")
    start_within_s: Amount | None = Field(
        None, description="Do not start the process later: it could run into a booking."
    )
    host_cpus: Amount | None = Field(
        None,
        description=(
            "Set if the job was assigned ahead of time. Start it only once the host's attempts, "
            "with this one, claim no more than this many CPUs."
        ),
    )

    @property
    def has_staged_files(self) -> bool:
        """Whether files that the job did not write are put in its private folder."""
        return bool(self.manifest or self.inputs)

    @field_validator(*ExecutionSpec.model_fields, mode="wrap")
    @classmethod
    def _lift_request_limits(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Accept a value that a request could not have, so that one job cannot void all orders.

        An array member's values may have made a path longer, and a broker of another release may
        have other limits.
        """
        try:
            return validate(value)
        except ValidationError:
            return value


class End(Message):
    """How an attempt ended. Reported once the broker has the whole log, but for `log_tail`."""

    exit_code: int | None = Field(
        None, ge=-(2**31), lt=2**31, description="The exit code; 128+N after signal N."
    )
    reason: str | None = Field(None, description="An `Ending`; None for a plain exit.")
    detail: str | None = Field(None, description="The reason for the end, as a sentence.")
    stopped: bool = Field(
        False, description="The attempt got a stop order before it ended by itself."
    )
    note: str | None = Field(
        None, description="A warning for the user, such as that leftover processes were stopped."
    )
    ended_ago_s: Amount = 0
    log_size: int = Field(0, ge=0, lt=2**53)
    log_tail: str = Field("", description="Base64 of the log's last bytes, up to 64 KiB.")
    checkpointed: bool = Field(False, description="The job's checkpoint folder is not empty.")
    checkpoint_dir: str | None = Field(
        None, description="The checkpoint folder's path, if `checkpointed`."
    )
    wrote_files: bool = Field(
        False, description="The job's private folder has files that it wrote."
    )
    peak_vram_gb: Amount | None = None
    peak_ram_gb: Amount | None = None
    metrics: MetricsReport | None = None
    nan_metric: str | None = Field(
        None, description="The name of the loss, if its last value was NaN or infinite."
    )
    error_line: str | None = Field(
        None, description="The line of output that says why the job failed."
    )


class AttemptReport(Message):
    """One attempt's state. Times are ages, so the host's time of day does not matter."""

    key: AttemptKey
    claim: Claim
    started_ago_s: Amount | None = Field(None, description="Null until the job's process starts.")
    pid: Count | None = None
    stopping: bool = Field(False, description="The agent has a stop order for this attempt.")
    accepts: list[str] = Field(
        default_factory=list,
        description=(
            'The orders that the attempt accepts once started: "signal", "time_limit", "tunnel".'
        ),
    )
    max_wall_s: float | None = Field(
        None, description='The time limit in force, if the attempt accepts "time_limit".'
    )
    start_within_s: Amount | None = Field(None, description="What is left of its time to start.")
    timings_ms: dict[str, Amount] = Field(
        default_factory=dict, description='"stage files", "get the image", "spawn", "first output".'
    )
    ready_port: Count | None = Field(
        None, description="A free port on the host; set while a task waits for its order to launch."
    )
    idle: bool = Field(False, description="The task has printed nothing for its `idle_timeout_s`.")
    end: End | None = None


class PeerAddress(Message):
    """Where another host's agent listens for a test of the network."""

    host: str
    address: str
    port: Count


class Probe(Message):
    """A question about a host from the preflight, or from `adopt` when there is a `pid`."""

    id: str
    cmd: list[str] = Field([], description="The program to look for; empty to skip that check.")
    cwd: str | None = None
    path: str | None = Field(None, description="The job's PATH; null for the agent's own.")
    folders: list[str] = Field(
        [], description="Other folders that the job needs, such as its venv."
    )
    job_key: str | None = Field(
        None, description="Check which files this job has left on the host."
    )
    measure: bool = Field(False, description="Also measure the size of that job's files.")
    claim: Claim | None = Field(
        None, description="The resources to check with Slurm's own dry run."
    )
    max_wall_s: float | None = None
    pid: int | None = None
    listen: bool = Field(
        False, description="Only open a port briefly, for other hosts to `connect` to."
    )
    connect: list[PeerAddress] = Field([], description="Only try to reach these hosts.")
    account: str | None = Field(
        None,
        description=(
            "The Unix account whose permissions are checked, where jobs run as their owners."
        ),
    )


class FoundProcess(Message):
    """A running process that could be adopted."""

    cmd: list[str]
    cwd: str | None = None
    user: str | None = None
    age_s: Amount = 0
    cards: list[str] = []
    vram_gb: Amount | None = None


class ProbeResult(Message):
    """The answer to a probe."""

    id: str
    folder_found: bool | None = None
    folder_denied_to: str | None = Field(
        None,
        description=(
            "The account that is denied access to the folder, if that is why it was not found."
        ),
    )
    account_flaw: str | None = Field(
        None, description="Why no job can run under `account` on this host."
    )
    program_found: bool | None = None
    program_path: str | None = Field(
        None, description="The program's path on PATH; links are not followed."
    )
    program_flaw: str | None = Field(
        None, description="Why the program cannot be run, although the file exists."
    )
    missing_folders: list[str] = Field(
        [], description="The entries of `folders` that do not exist on this host."
    )
    has_checkpoint: bool | None = Field(
        None, description="The answer for `job_key`; null if none was asked for."
    )
    has_private_folder: bool | None = None
    private_bytes: int | None = Field(
        None, description="The answer for `measure`; null if the job has no files."
    )
    checkpoint_bytes: int | None = None
    refusal: str | None = Field(
        None,
        description="Why Slurm would refuse the job, why the process cannot be adopted, "
        "or why the files cannot be measured.",
    )
    start_in_s: Amount | None = None
    expected_run_s: Amount | None = Field(
        None, description="The run time estimated from CTest's cost file."
    )
    process: FoundProcess | None = None
    port: Count | None = Field(None, description="For `listen`.")
    unreachable: dict[str, str] = Field(
        {}, description="For `connect`: the error for each host that could not be reached."
    )


class SendSignal(Message):
    """Asks for a signal to a running attempt. An agent acts on each `id` at most once."""

    id: str
    key: AttemptKey
    signal: str = Field(description="The signal's name, without SIG.")


class SignalResult(Message):
    """The outcome of an order for a signal."""

    id: str
    error: str | None = Field(None, description="Why the signal was not sent, as a sentence.")


class Report(Sender):
    """The state of every attempt that the agent holds, and its answers to earlier requests."""

    serial: int = Field(description="Increases with each report from this run of the agent.")
    attempts: list[AttemptReport] = []
    probe_results: list[ProbeResult] = []
    signal_results: list[SignalResult] = []
    ignoring: list[str] = Field(
        [], description="The attempt keys that the agent has been told to `ignore`."
    )
    wait_s: float = Field(0, ge=0, le=60)


class Stop(Message):
    """Stops an attempt. An agent that does not hold it reports it stopped, and never starts it."""

    key: str
    reason: Literal["cancelled", "preempted", "superseded"]


class Fetch(Message):
    """Asks for `path` in a job's private folder, or all that the job wrote there, as a tar."""

    id: str
    job_key: str
    path: str | None = None
    checkpoint: bool = Field(
        False, description="Send from the job's checkpoint folder instead of its private folder."
    )
    account: str | None = Field(None, description="The Unix account of the job's owner.")


class Orders(Message):
    """The answer to a report. An agent drops orders older than the last that it applied."""

    # Factories are far quicker than the deep copy that pydantic makes of a default like [].
    start: list[Assignment] = Field(default_factory=list)
    stop: list[Stop] = Field(default_factory=list)
    launch: dict[str, int] = Field(
        default_factory=dict,
        description="The tasks whose peers are all ready, each with the port of its rank 0.",
    )
    forget: list[str] = Field(
        default_factory=list,
        description="Attempts whose result and complete log the broker has stored.",
    )
    resend: dict[str, int] = Field(
        default_factory=dict,
        description="For each attempt, how many bytes of its log the broker has.",
    )
    ignore: list[str] = Field(
        default_factory=list,
        description=(
            "Attempts unknown to the broker: leave them running, keep their folders, send no log."
        ),
    )
    probes: list[Probe] = Field(default_factory=list)
    fetches: list[Fetch] = Field(default_factory=list)
    signals: list[SendSignal] = Field(default_factory=list)
    tunnels: list[OpenTunnel] = Field(default_factory=list)
    time_limits: dict[str, float | None] = Field(
        default_factory=dict,
        description="A new `max_wall_s` by key, repeated until a report shows it.",
    )
    start_deadlines: dict[str, Amount | None] = Field(
        default_factory=dict,
        description="A new `start_within_s` by key, repeated until a report shows it.",
    )
    held_s: Amount | None = Field(
        None, description="With any start deadline: how long the broker held the report."
    )

    @property
    def has_start_deadline(self) -> bool:
        """Whether any order gives a job a time within which to start."""
        return bool(self.start_deadlines) or any(
            each.start_within_s is not None for each in self.start
        )


class LogSize(Message):
    """How many bytes of a log the broker has."""

    size: int
    pause_s: float = Field(
        0,
        description="How long to hold back up to 64 KiB more of this log. The attempt's end, or an "
        "order to `resend`, ends the pause.",
    )
