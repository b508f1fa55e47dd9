"""The SLURM_* variables and file names of a job that came through `sbatch` or `srun`.

No other job gets any: with SLURM_NTASKS set, Lightning for one starts no workers of its own.
"""

from functools import lru_cache

from gpudeck.models.slurm import CLUSTER_NAME, array_task_ids
from gpudeck.slurm_tasks import fill_pattern, format_counts, spread_tasks, step_variables
from gpudeck_broker.core.model import Attempt, Job


def job_path(job: Job, pattern: str) -> str:
    """Return the name of one of a job's stream files. `%N` stays until the job has a host."""
    host = {"SLURMD_NODENAME": job.worker} if job.worker else {}
    return fill_pattern(pattern, _identity(job) | host)


def attempt_variables(attempt: Attempt) -> dict[str, str]:
    """Return the variables of an attempt on one of its hosts."""
    job, task = attempt.job, attempt.task
    request = job.spec.request
    slurm = request.slurm
    assert slurm
    hosts = [each.host for each in attempt.tasks]
    counts = spread_tasks(slurm.task_count(len(hosts)), len(hosts))
    cpus = max(1, int(request.cpus))
    named_tasks = sum(counts) if slurm.ntasks or slurm.ntasks_per_node else None
    started_at = int(attempt.assigned_at)
    values = {
        "SLURM_JOBID": job.id,
        "SLURM_CLUSTER_NAME": CLUSTER_NAME,
        "SLURM_JOB_PARTITION": slurm.partition,
        "SLURM_JOB_ACCOUNT": request.project,
        "SLURM_JOB_QOS": slurm.qos,
        "SLURM_JOB_DEPENDENCY": slurm.dependency,
        "SLURM_SUBMIT_DIR": slurm.submit_dir,
        "SLURM_SUBMIT_HOST": slurm.submit_host,
        "SLURM_RESTART_COUNT": attempt.number or None,
        "SLURM_JOB_START_TIME": started_at,
        "SLURM_JOB_END_TIME": request.max_wall_s and started_at + int(request.max_wall_s),
        "SLURM_OPEN_MODE": slurm.open_mode and slurm.open_mode[0],
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(hosts)),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), len(hosts)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), named_tasks),
        "SLURM_NTASKS_PER_NODE": slurm.ntasks_per_node,
        "SLURM_TASKS_PER_NODE": format_counts(counts),
        "SLURM_CPUS_PER_TASK": slurm.cpus_per_task,
        "SLURM_GPUS_PER_TASK": slurm.gpus_per_task,
        "SLURM_JOB_CPUS_PER_NODE": format_counts([cpus] * len(hosts)),
        "SLURM_CPUS_ON_NODE": cpus,
        "SLURM_GPUS_ON_NODE": task.claim.gpus or None,
        "SLURM_JOB_GPUS": ",".join(map(str, task.claim.gpu_indices)) or None,
        "SLURMD_NODENAME": task.host,
        "SLURM_NODEID": task.rank,
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), 0),
        "ENVIRONMENT": "BATCH" if slurm.batch else None,
    }
    variables = {name: str(value) for name, value in values.items() if value is not None}
    if slurm.array:
        variables |= _array_variables(slurm.array)
    if not slurm.batch and counts == [1]:
        # `srun` runs a lone task as the job's own command.
        variables |= step_variables(0, hosts, counts)
    return variables | _identity(job)


def _identity(job: Job) -> dict[str, str]:
    variables = {
        "SLURM_JOB_ID": str(job.id),
        "SLURM_JOB_NAME": job.spec.request.name or "",
        "SLURM_JOB_USER": job.spec.login,
    }
    if job.array_index is not None:
        variables["SLURM_ARRAY_JOB_ID"] = str(job.array_id or job.id)
        variables["SLURM_ARRAY_TASK_ID"] = str(job.array_index)
    return variables


@lru_cache(maxsize=64)
def _array_variables(array: str) -> dict[str, str]:
    ids = array_task_ids(array)
    is_stepped_range = ":" in array and "," not in array
    return {
        "SLURM_ARRAY_TASK_COUNT": str(len(ids)),
        "SLURM_ARRAY_TASK_MIN": str(ids[0]),
        "SLURM_ARRAY_TASK_MAX": str(ids[-1]),
        "SLURM_ARRAY_TASK_STEP": array.partition(":")[2] if is_stepped_range else "1",
    }
