"""Slurm's conventions for tasks: their layout on hosts, their variables, and their files' names.

The broker uses these for a job from `sbatch`, and `srun` for each step inside such a job.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby

_PATTERN = re.compile(r"%([0-9]{0,4})([%AabJjNnstux])")
_WIDEST = 10
# What Slurm writes for the array index of a job that is in no array.
_NO_INDEX = str(2**32 - 2)


def spread_tasks(tasks: int, nodes: int) -> list[int]:
    """Return the number of tasks on each node: equal shares, with any rest on the first nodes."""
    share, rest = divmod(tasks, nodes)
    return [share + (node < rest) for node in range(nodes)]


def format_counts(counts: Sequence[int]) -> str:
    """Write a count for each node as Slurm does: [4, 4, 3] is "4(x2),3"."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{length})" if length > 1 else str(count) for count, length in runs)


def step_variables(step: int, hosts: Sequence[str], counts: Sequence[int]) -> dict[str, str]:
    """Return the variables that all tasks of a step share. `counts` has each host's tasks."""
    tasks, nodes, layout = str(sum(counts)), str(len(hosts)), format_counts(counts)
    return {
        "SLURM_STEP_ID": str(step),
        "SLURM_STEPID": str(step),
        "SLURM_STEP_NODELIST": ",".join(hosts),
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_STEP_TASKS_PER_NODE": layout,
        "SLURM_NNODES": nodes,
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_TASKS_PER_NODE": layout,
    }


def fill_pattern(pattern: str, variables: Mapping[str, str]) -> str:
    """Fill in a file name such as `%x-%j.out`, from the SLURM_* variables of a job or a task.

    As in Slurm, `%4j` pads with zeros, and a backslash anywhere turns all of this off.
    """
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job, step = variables.get("SLURM_JOB_ID", ""), variables.get("SLURM_STEP_ID")
    index = variables.get("SLURM_ARRAY_TASK_ID", _NO_INDEX)
    numbers = {
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": index,
        "b": index[-1:],
        "j": job,
        "J": job,
        "n": variables.get("SLURM_NODEID", "0"),
        "t": variables.get("SLURM_PROCID", "0"),
        **({"s": step} if step else {}),
    }
    words = {
        "%": "%",
        "s": "batch",
        "N": variables.get("SLURMD_NODENAME", "%N"),
        "u": variables.get("SLURM_JOB_USER", ""),
        "x": variables.get("SLURM_JOB_NAME", ""),
    }

    def fill(match: re.Match[str]) -> str:
        if match[2] not in numbers:
            return words[match[2]]
        number = numbers[match[2]].zfill(min(int(match[1] or 0), _WIDEST))
        return f"{number}.{step}" if match[2] == "J" and step else number

    return _PATTERN.sub(fill, pattern)
