"""The live stream: a snapshot, then numbered changes."""

from datetime import datetime
from typing import Self

from pydantic import Field

from gpudeck.models.access import Caller
from gpudeck.models.base import Message
from gpudeck.models.job import (
    TASK_USAGE_FIELDS,
    ArrayStatus,
    Job,
    JobStatus,
    LatestMetrics,
    Outlook,
)
from gpudeck.models.worker import Worker

KEEPALIVE_S = 2.0


class JobRow(LatestMetrics, JobStatus):
    """As much of a job as a line in the queue needs."""

    cmd: list[str]
    name: str | None = None
    project: str | None = None
    nodes: int = 1
    gpus: int | None = None
    vram_gb: float | None = None
    exclusive: bool | None = None
    cpus: float = 1
    ram_gb: float | None = None
    priority_delta: int = 0
    preemptible: bool = False
    tty: bool = False

    @classmethod
    def of(cls, job: Job) -> Self:
        """Return a job's row. A row lists tasks only if there are several, and not their use."""
        row = cls.model_validate(job, from_attributes=True)
        unused = dict.fromkeys(TASK_USAGE_FIELDS)
        row.tasks = [task.model_copy(update=unused) for task in job.tasks if len(job.tasks) > 1]
        return row


class Update(Message):
    """One message of the live stream, in which each item replaces the one with its id.

    Update 0 begins a snapshot: the workers, the jobs that run, and those that ended last. The queue
    follows in parts while `loading` is true. An empty update comes every two seconds.
    """

    seq: int
    now: datetime
    loading: bool = False
    caller: Caller | None = Field(
        None, description="The token's name and role; sent only in update 0."
    )
    jobs: list[JobRow] = []
    arrays: list[ArrayStatus] = []
    workers: list[Worker] = []
    removed_workers: list[str] = []


class Outlooks(Message):
    """The ETAs of some jobs and arrays.

    ETAs move for the whole queue at once, so a screen asks only for the rows that it shows.
    """

    jobs: dict[int, Outlook] = {}
    arrays: dict[int, ArrayStatus] = {}
    drains_in_s: float | None = None
