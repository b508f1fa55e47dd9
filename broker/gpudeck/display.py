"""Wording that the command line and the cockpit share."""

from gpudeck.models.job import Job

Fact = tuple[str, str | None]
"""A label and its value. One with no value is not shown."""


def checkpoint_facts(job: Job) -> list[Fact]:
    """Say where a job's saved state lies, and how the job has continued from it so far."""
    requeued = f"{job.timeout_retries} of {job.max_timeout_retries} times at its time limit"
    in_private_folder = job.resume_on and not job.checkpoint_dir and not job.cwd
    return [
        ("Checkpoint", job.checkpoint_dir and f"{job.resume_on}:{job.checkpoint_dir}"),
        ("Wrote files", f"in its private folder on {job.resume_on}" if in_private_folder else None),
        ("Resumes", f"job {job.resumed_from}" if job.resumed_from else None),
        ("Requeued", requeued if job.timeout_retries else None),
    ]


def commit_fact(job: Job) -> Fact:
    """Name the git commit that a snapshot was taken at."""
    changes = ", with uncommitted changes" if job.git_dirty else ""
    return "Commit", job.git_commit and f"{job.git_commit[:12]}{changes}"
