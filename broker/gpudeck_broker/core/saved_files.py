"""Tracks the files that a job's attempts leave on a host, so that the next attempt finds them.

A job with a checkpoint, or with files in its private folder, waits for the host that has them.
It goes elsewhere only through `leave_behind`, which tells the user what was left and where.
"""

from dataclasses import replace

from gpudeck.wire.agent import End
from gpudeck.wire.state import State
from gpudeck_broker.core import readiness
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.suspects import failed_at_once


def record(cluster: Cluster, attempt: Attempt, end: End) -> None:
    """Note on the job what a closed attempt left on its host.

    An end that reports no files changes nothing, since the agent may have been unable to look.

    A job that crashes as it starts often leaves a log or an empty run folder, and such files must
    not tie it to a broken host for all its retries. So it may move after the second such crash in
    a row, or at once if the host is drained. A checkpoint, or a longer run, always ties it.
    """
    if not (end.checkpointed or end.wrote_files):
        return
    job, before = attempt.job, attempt.job.adjustments
    from_crashes = (
        not end.checkpointed
        and failed_at_once(attempt)
        and (before.resume_on is None or before.from_crashes)
    )
    drained = cluster.workers[attempt.host].drain_reason is not None
    job.adjustments = replace(
        before,
        resume_on=attempt.host,
        checkpoint_dir=end.checkpoint_dir if end.checkpointed else None,
        files_only=not end.checkpointed,
        from_crashes=from_crashes,
        may_move=from_crashes and (before.from_crashes or drained),
    )
    cluster.touch(job)


def leave_behind(cluster: Cluster, job: Job, why: str) -> None:
    """Untie a job from the host that has its files, with a warning that names them.

    `why` is a clause about the host. The job must not be in the scheduler's queue.
    """
    _warn(cluster, job, left_behind_warning(job, why))
    job.adjustments = replace(
        job.adjustments,
        resume_on=None,
        checkpoint_dir=None,
        resumed_from=None,
        files_only=False,
        from_crashes=False,
        may_move=False,
    )


def left_behind_warning(job: Job, why: str) -> str:
    """Word the warning for a job that goes on without its files."""
    saved = job.adjustments
    if saved.files_only:
        what = f"The files in its private folder ({_folder(job, 'work')}) stay"
    else:
        what = f"Its checkpoint ({saved.checkpoint_dir or _folder(job, 'checkpoints')}) stays"
    left = f"{what} behind on {saved.resume_on}, {why}"
    return f"{left}; on another host the job starts afresh."


def warn_of_unknown_files(cluster: Cluster, attempt: Attempt) -> None:
    """Tell the user that a lost attempt may have saved files that the next one will not find."""
    job = attempt.job
    folders = f"{job_key(job)}, under the agent's checkpoints and work folders"
    lost = f"Anything that attempt {attempt.number} saved is on {attempt.host} ({folders})"
    _warn(cluster, job, f"{lost}; on another host the job starts afresh.")


def release_all(cluster: Cluster, host: str) -> None:
    """Stop the queued jobs from waiting for their files on a host that was given up."""
    jobs = [job for job in _queued_for(cluster, host) if job.spec.request.host_pin != host]
    readiness.withdraw(cluster, jobs)
    for job in jobs:
        leave_behind(cluster, job, "which was given up")
    readiness.admit(cluster, jobs)


def release_crashed(cluster: Cluster, host: str) -> None:
    """Let the queued jobs that only ever crashed on a broken host run on another."""
    jobs = [job for job in _queued_for(cluster, host) if job.adjustments.from_crashes]
    readiness.withdraw(cluster, jobs)
    for job in jobs:
        job.adjustments = replace(job.adjustments, may_move=True)
        cluster.touch(job)
    readiness.admit(cluster, jobs)


def _queued_for(cluster: Cluster, host: str) -> list[Job]:
    jobs = cluster.jobs.values()
    return [job for job in jobs if job.adjustments.resume_on == host and job.state is State.QUEUED]


def _folder(job: Job, parent: str) -> str:
    return f"{parent}/{job_key(job)} in the agent's folder"


def _warn(cluster: Cluster, job: Job, text: str) -> None:
    """The event keeps the warning on record after a later one has replaced it on the job."""
    job.warning = text
    cluster.touch(job)
    cluster.emit("job_warning", job, warning=text)
