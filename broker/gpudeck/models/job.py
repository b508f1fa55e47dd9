"""A job, its attempts and its array, as the broker shows them."""

from datetime import datetime
from typing import Any

from pydantic import Field, field_validator

from gpudeck.models.base import Message
from gpudeck.models.request import JobOptions
from gpudeck.models.state import State, wait_code


class Etas(Message):
    """The estimates of a job's run time, start and finish. Null means that there is none."""

    eta_p10_s: float | None = None
    eta_p50_s: float | None = Field(
        None, description="The median estimate of the total run time, in seconds."
    )
    eta_p90_s: float | None = None
    eta_remaining_p50_s: float | None = None
    eta_remaining_p90_s: float | None = None
    eta_start_p50_s: float | None = Field(None, description="Seconds until the expected start.")
    eta_finish_p50_s: float | None = Field(None, description="Seconds until the expected end.")
    eta_basis: str | None = None


class Outlook(Etas):
    """The fields of a job that change without an event, such as its progress and ETAs."""

    wait_reason: str | None = None
    warning: str | None = None
    progress: float | None = Field(None, description="From 0 to 1.")
    position: str | None = Field(
        None, description='The latest epoch or step that the job printed, like "epoch 3".'
    )
    quiet_s: float | None = Field(
        None, description="Seconds since the job's last output; set only if far longer than usual."
    )
    idle_s: float | None = Field(
        None,
        description="Seconds that the job has not used its GPUs; set once it is flagged as idle.",
    )
    stuck_s: float | None = Field(
        None,
        description="Seconds that the job has looked stuck, as in a hung collective operation.",
    )
    unreachable: bool = Field(
        False, description="The job's host is not responding; the job may still be running."
    )


TASK_USAGE_FIELDS = ("gpu_percent", "vram_gb", "cpu_percent", "ram_gb", "ports")


class Task(Message):
    """The part of a job that runs on one host. Its use of the host is known while it runs."""

    rank: int
    worker: str
    gpu_indices: list[int] = []
    state: State
    exit_code: int | None = None
    is_cause: bool = Field(False, description="The job failed because this task did.")
    gpu_percent: float | None = None
    vram_gb: float | None = Field(
        None, description="VRAM in use, in GiB, on the GPU where the task uses most."
    )
    cpu_percent: float | None = None
    ram_gb: float | None = None
    ports: list[int] | None = Field(
        None, description="The TCP ports that the task listens on, if any."
    )


class LatestMetrics(Message):
    """The part of a job that says where its metrics stand."""

    metrics: dict[str, float | None] = Field(
        {}, description="The latest value of each metric, by name; null for NaN."
    )
    main_metric: str | None = Field(None, description="The name of the training loss.")
    trend: list[float | None] = Field(
        [],
        description="For a sparkline: up to 16 means of the main metric over the latest attempt.",
    )


class JobStatus(Message):
    """The part of a job that the broker sets: its state, place, times and end."""

    id: int
    state: State
    owner: str
    priority: int
    held: bool = False
    held_by: str | None = Field(
        None, description="The admin who held the job; only an admin can release it."
    )
    private: bool = Field(
        False, description="The job's command and output are hidden from this caller."
    )
    stopping: str | None = Field(None, description="Why the job has been told to stop.")
    worker: str | None = None
    gpu_indices: list[int] | None = None
    tasks: list[Task] = Field(
        [],
        description=(
            "The latest attempt's tasks, by rank. `worker` and `gpu_indices` are those of rank 0."
        ),
    )
    gpu_count: int = Field(0, description="The number of GPUs that the job needs on each host.")
    whole_gpus: bool = Field(False, description="Whether the job has those GPUs to itself.")
    attempt: int = 0
    submitted_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    exit_code: int | None = Field(None, description="The exit code; 128+N after signal N.")
    termination_reason: str | None = None
    termination_detail: str | None = Field(
        None, description="The reason for the job's end, as a sentence."
    )
    array_id: int | None = None
    array_index: int | None = None
    array_size: int | None = None
    sweep_values: dict[str, str] = Field(
        {}, description="For an array member, its value of each sweep key."
    )

    @property
    def cause_rank(self) -> int:
        """The rank whose log tells most about the job's end: the one that failed first, or 0."""
        return next((task.rank for task in self.tasks if task.is_cause), 0)

    @property
    def wait_code(self) -> int:
        return wait_code(self.state, self.exit_code)


class Job(LatestMetrics, Outlook, JobOptions, JobStatus):
    """A job's request, status and outlook.

    The values of `env` and the text of `files` are masked. An array member shows its own command.
    """

    simulated: bool = Field(False, description="The job's GPUs are simulated.")
    checkpoint_dir: str | None = Field(
        None, description="The checkpoint folder; set once an attempt has saved there."
    )
    resume_on: str | None = Field(
        None, description="The host that has the files left by the job's earlier run."
    )
    resumed_from: int | None = Field(
        None, description="The job whose folders this job continues in."
    )
    timeout_retries: int = Field(
        0, description="How many times the job was requeued at its time limit."
    )

    # Without a request's limits: a member's values may have made them longer.
    name: str | None = None
    project: str | None = None
    cwd: str | None = None
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None

    @field_validator("project", mode="before")
    @classmethod
    def _read_no_project(cls, project: Any) -> Any:
        """In a list, a job with no project has an empty one."""
        return project or None


class JobPage(Message):
    """One page of a list of jobs, and the number of jobs that match."""

    jobs: list[Job]
    total: int


class Attempt(Message):
    """One run of a job on a worker. A multi-node run is listed once for each rank."""

    job_id: int
    number: int
    rank: int = 0
    worker: str
    gpu_indices: list[int] = []
    pid: int | None = None
    assigned_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    exit_code: int | None = None
    termination_reason: str | None = None
    termination_detail: str | None = None
    peak_vram_gb: float | None = None
    peak_ram_gb: float | None = None
    log_bytes: int = 0


class JobSubmitted(Message):
    """The id and the warning of a new job, read from an answer that is a whole `Job`."""

    id: int
    warning: str | None = None


class ArraySubmitted(Message):
    """The answer to a submit that made an array."""

    array_id: int
    count: int
    job_ids: list[int]
    warnings: list[str] = []


class ArrayStatus(Message):
    """The number of an array's members in each state.

    A rerun counts in place of a member that did not complete. The live stream sends only the
    original members' states, without `progress` and `reruns`.
    """

    array_id: int
    count: int
    states: dict[State, int]
    eta_finish_p50_s: float | None = None
    progress: float | None = Field(
        None, description="The members' mean progress; a member that ended counts as 1."
    )
    reruns: dict[int, int] = Field(
        {}, description="Maps the id of each rerun member to the id of its latest run."
    )

    @property
    def is_final(self) -> bool:
        return all(state.is_final for state, count in self.states.items() if count)


class Output(Message):
    """The end of a job's log, as text."""

    tail: str
    size_bytes: int
    returned_bytes: int
    truncated: bool
    pruned: bool = False
    state: State | None = None


class LogChunk(Message):
    """Exact bytes of one attempt's log, from `offset` on."""

    data: bytes
    offset: int
    attempt: int
    size: int = Field(description="The size of the whole log so far, in bytes.")
    complete: bool = Field(description="This attempt's log will not grow.")
    latest_attempt: int
    state: State
    pruned: bool = False


class Timing(Message):
    """How long one stage took, with the stages inside that stage."""

    name: str
    ms: float
    children: list["Timing"] = []
