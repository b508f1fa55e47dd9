"""What an agent is told to run: a job's request, resolved for one attempt."""

from gpudeck.wire.agent import Assignment
from gpudeck_broker.core.arrays import filler
from gpudeck_broker.core.model import Attempt, Job


def job_key(job: Job) -> str:
    """Return the name of the job's folders on a host. A resumed job keeps the old job's."""
    return job.adjustments.resumed_key or f"{job.id}.{job.spec.nonce}"


def build_assignment(attempt: Attempt, log_cap_bytes: int) -> Assignment:
    """Describe an attempt to its agent, with an array member's placeholders filled in."""
    job, request = attempt.job, attempt.job.spec.request
    fill = filler(request, job.array_index)
    return Assignment(
        key=attempt.key,
        job_id=job.id,
        attempt=attempt.number,
        job_key=job_key(job),
        resumes=bool(job.adjustments.resume_on),
        array_index=job.array_index,
        name=request.name and fill(request.name),
        cmd=[fill(word) for word in request.cmd],
        cwd=request.cwd and fill(request.cwd),
        env={name: fill(value) for name, value in request.env.items()},
        claim=attempt.claim,
        grace_s=request.checkpoint_grace_s,
        max_wall_s=request.max_wall_s,
        warn_signal=request.warn_signal,
        warn_before_s=request.warn_before_s,
        idle_timeout_s=request.idle_timeout_s,
        log_cap_bytes=log_cap_bytes,
        manifest=job.spec.manifest,
        image=request.image,
        stdin=request.stdin and fill(request.stdin),
        stdout=request.stdout and fill(request.stdout),
        stderr=request.stderr and fill(request.stderr),
        adopt_pid=job.spec.adopt_pid,
    )
