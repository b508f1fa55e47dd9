"""What a job that came through `sbatch` or `srun` keeps of its Slurm options.

Its resources, limits and dependencies are ordinary fields of the request. The model here holds the
rest, from which come the job's SLURM_* variables and the answers of `squeue` and `scontrol`.
"""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from gpudeck import limits
from gpudeck.errors import BadValue
from gpudeck.models.base import Message
from gpudeck.models.fields import Label, PathText

CLUSTER_NAME = "gpudeck"
DEFAULT_PARTITION = "all"
"""The partition of every host. Any other partition is a tag."""

LARGEST_TASK_ID = 4_000_000
MOST_TASKS = 65_536

_TASK_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")
_Count = Annotated[int, Field(ge=1, le=MOST_TASKS)]
_Text = Annotated[str, Field(max_length=limits.ARGUMENT_BYTES)]


class SlurmJob(Message):
    """A job's Slurm options. A count that is null was not given, and sets no variable."""

    batch: bool = Field(
        True, description="True for a job from `sbatch`, false for one from `srun`."
    )
    ntasks: _Count | None = None
    ntasks_per_node: _Count | None = None
    cpus_per_task: _Count | None = None
    gpus_per_task: _Count | None = None
    array: _Text | None = Field(None, description='The members\' indices: "1,5-9:2".')
    partition: Label = DEFAULT_PARTITION
    account: Label | None = None
    qos: Label | None = None
    comment: _Text | None = None
    dependency: _Text | None = None
    submit_dir: PathText | None = None
    submit_host: Label | None = None
    open_mode: Literal["append", "truncate"] | None = None
    signal_script: bool = Field(
        False, description="Send `warn_signal` only to the batch script (Slurm's B: prefix)."
    )

    @field_validator("array")
    @classmethod
    def _check_array(cls, array: str | None) -> str | None:
        if array is not None:
            array_task_ids(array)
        return array

    def task_count(self, nodes: int) -> int:
        """Return the number of tasks on all of a job's hosts together."""
        return self.ntasks or nodes * (self.ntasks_per_node or 1)


def array_task_ids(array: str) -> list[int]:
    """Return in order the indices of an array that is written like "0-15:4,20". Raises BadValue."""
    ranges = []
    for part in array.split(","):
        match = _TASK_RANGE.fullmatch(part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not match or first > last or not int(match[3] or 1):
            raise BadValue(f"{part[:40]!r} is not an index or a range, like 7, 0-9 or 0-9:2.")
        if last > LARGEST_TASK_ID:
            raise BadValue(f"The largest index of an array is {LARGEST_TASK_ID:,}.")
        ranges.append(range(first, last + 1, int(match[3] or 1)))
    if sum(map(len, ranges)) > limits.ARRAY_SIZE:
        raise BadValue(f"An array has at most {limits.ARRAY_SIZE:,} members.")
    return sorted(set().union(*ranges))
