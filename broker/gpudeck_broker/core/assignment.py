"""What an agent is told to run: a job's request, resolved for one attempt."""

from collections.abc import Mapping
from functools import partial
from math import ceil

from gpudeck.models.agent import Assignment, NodeGroup
from gpudeck.models.request import JobRequest, execution_fields
from gpudeck_broker.core import slurm_jobs
from gpudeck_broker.core.arrays import ArrayMember
from gpudeck_broker.core.dependencies import input_ids
from gpudeck_broker.core.model import Attempt, Job, Spec, Worker
from gpudeck_broker.core.multi_node import runs_command


def job_key(job: Job) -> str:
    """Return the name of the job's folders on a host. A resumed job keeps the old job's."""
    return job.adjustments.resumed_key or f"{job.id}.{job.spec.nonce}"


def build_assignment(
    attempt: Attempt, workers: Mapping[str, Worker], log_cap_bytes: int
) -> Assignment:
    """Describe an attempt to its agent, with an array member's placeholders filled in."""
    job = attempt.job
    request = job.spec.request
    member = ArrayMember(job.spec, job.array_index)
    resolve_path = partial(slurm_jobs.job_path, job) if request.slurm else member.text
    assignment = Assignment(
        **execution_fields(request, resolve_path),
        key=attempt.key,
        job_id=job.id,
        attempt=attempt.number,
        job_key=job_key(job),
        account=job.spec.login,
        resumes=bool(job.adjustments.host_with_files(attempt.task.rank)),
        array_index=job.array_index,
        name=member.text(request.name) if request.name else None,
        cmd=member.command(),
        cwd=member.text(request.cwd) if request.cwd else None,
        env=_thread_count(job.spec) | member.env() | _git_variables(request),
        python_environment=job.spec.python_environment,
        snapshot_root=request.snapshot_root if request.snapshot else None,
        claim=attempt.task.claim,
        default_cpus=_has_default_cpus(job.spec),
        grace_s=request.checkpoint_grace_s,
        log_cap_bytes=log_cap_bytes,
        manifest=job.spec.manifest,
        inputs=input_ids(request) if request.input_from else [],
        moves_from=job.adjustments.resume_on if job.adjustments.moves_to else None,
        image=request.image,
        adopt_pid=job.spec.adopt_pid,
    )
    if request.slurm:
        assignment.slurm = request.slurm
        assignment.env |= slurm_jobs.attempt_variables(attempt)
    if attempt.peers:
        _add_group(assignment, attempt, workers)
    return assignment


def _add_group(assignment: Assignment, attempt: Attempt, workers: Mapping[str, Worker]) -> None:
    """Add a rank's peers to its order, and separate output files, since a folder may be shared."""
    rank, hosts = attempt.task.rank, [task.host for task in attempt.tasks]
    addresses = [workers[host].facts.address or host for host in hosts]
    holds_only = not runs_command(attempt)
    assignment.group = NodeGroup(rank=rank, hosts=hosts, addresses=addresses, holds_only=holds_only)
    for stream in ("stdout", "stderr"):
        path = getattr(assignment, stream)
        if rank and path and not path.startswith("/dev/"):
            setattr(assignment, stream, f"{path}.rank{rank}")


def _thread_count(spec: Spec) -> dict[str, str]:
    """Limit numeric libraries, which by default use every core, to the requested CPUs.

    A job that only has the default of one CPU is left alone, as it would be in a shell.
    """
    if _has_default_cpus(spec):
        return {}
    request = spec.request
    tasks = ceil(request.slurm.task_count(request.nodes) / request.nodes) if request.slurm else 1
    return {"OMP_NUM_THREADS": str(max(1, int(request.cpus / tasks)))}


def _has_default_cpus(spec: Spec) -> bool:
    default = JobRequest.model_fields["cpus"].default
    return "cpus" not in spec.given and spec.request.cpus == default


def _git_variables(request: JobRequest) -> dict[str, str]:
    """Tell a snapshot job its commit, since its copy of the work tree has no `.git`."""
    if not (request.snapshot and request.git_commit):
        return {}
    dirty = "1" if request.git_dirty else "0"
    return {"GPUDECK_GIT_COMMIT": request.git_commit, "GPUDECK_GIT_DIRTY": dirty}
