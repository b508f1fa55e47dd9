"""The rules for a job that continues from files left on one host.

A checkpoint folder and a private folder lie on the host where the job ran, so the job that needs
them must run there. `rerun --resume` gives the old job's folders to the new job instead of copying
them: checkpoints are large, and trainers store absolute paths in them.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpudeck.wire.agent import ProbeResult
from gpudeck_broker.core import saved_files
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Adjustments, Job

_MOVED = "as an edit moves the job to {}"


def host_of_files(job: Job) -> str | None:
    """Return the host that may have an ended job's folders, or None if the job never ran.

    A lost attempt reports nothing about its files, so the last host counts even without a report.
    """
    return job.adjustments.resume_on or job.worker


def plan_resume(draft: Draft, jobs: Sequence[Job], found: ProbeResult | None) -> None:
    """Make the draft's jobs continue in the folders of `jobs`, one for one.

    `found` is the host's answer about those folders, when there is one job and the host answered.
    """
    is_empty = found is not None and found.has_checkpoint is False and not found.has_private_folder
    if is_empty and jobs[0].adjustments.resume_on:
        text = f"The files of job {jobs[0].id} are no longer on {host_of_files(jobs[0])}."
        draft.refuse("resume", f"{text} Rerun it without --resume.")
    elif is_empty or not any(map(host_of_files, jobs)):
        text = f"Job {jobs[0].id} left nothing in a checkpoint folder or a private folder."
        draft.warn("resume", f"{text} The new job starts without either.")
    else:
        draft.resumes = jobs


def resumed_adjustments(old: Job) -> Adjustments:
    """Return what a new job needs to know to continue in the old job's folders."""
    host = host_of_files(old)
    if host is None:
        return NO_ADJUSTMENTS
    return Adjustments(
        resume_on=host,
        checkpoint_dir=old.adjustments.checkpoint_dir,
        files_only=old.adjustments.files_only,
        resumed_from=old.id,
        resumed_key=job_key(old),
    )


def check_resume(cluster: Cluster, draft: Draft) -> None:
    """Refuse a resume whose folders are in use, or whose host cannot run the new job."""
    users = {job_key(job): job for job in cluster.jobs.values() if job.adjustments.resumed_key}
    users |= {job_key(attempt.job): attempt.job for attempt in cluster.attempts.values()}
    for old in draft.resumes:
        user = cluster.jobs.get(old.id) or users.get(job_key(old))
        if user and user.id == old.id:
            text = f"Job {old.id} may still write to its folders; cancel it or wait for its end."
            draft.refuse("resume", text)
            return
        if user:
            text = f"Job {user.id} already continues in the folders of job {old.id}."
            draft.refuse("resume", f"{text} Cancel it or wait for its end.")
            return
    for host, old in {host_of_files(job): job for job in draft.resumes}.items():
        if host and not _could_run_on(cluster, draft, host):
            text = f"The files of job {old.id} are on {host}, which cannot run this request."
            fix = "Change the request, or rerun it without --resume."
            draft.refuse("resume", f"{text} {fix}")
            return


def check_edit(cluster: Cluster, draft: Draft, jobs: Sequence[Job]) -> None:
    """Warn of an edit that leaves a checkpoint behind, and refuse one that strands its job."""
    host_pin = draft.spec.request.host_pin
    for host, job in {job.adjustments.resume_on: job for job in jobs}.items():
        if host and _moves_away(host_pin, host):
            if host_pin not in cluster.workers and not draft.spec.request.force:
                return  # the preflight refuses an unknown host
            draft.warn("host_pin", saved_files.left_behind_warning(job, _MOVED.format(host_pin)))
        elif host and job.adjustments.required_host and not _could_run_on(cluster, draft, host):
            text = f"Job {job.id} resumes from its files on {host}, which cannot run this request."
            draft.refuse(None, f"{text} Ask for less, or name another host to start afresh there.")


def follow_new_host(cluster: Cluster, job: Job) -> None:
    """Untie an edited job from the host with its files, if the edit named another host."""
    host, host_pin = job.adjustments.resume_on, job.spec.request.host_pin
    if host and _moves_away(host_pin, host):
        saved_files.leave_behind(cluster, job, _MOVED.format(host_pin))


def _moves_away(host_pin: str, host: str) -> bool:
    return host_pin not in ("any", host)


def _could_run_on(cluster: Cluster, draft: Draft, host: str) -> bool:
    request = draft.spec.request
    if _moves_away(request.host_pin, host):
        return False
    shape = replace(draft.shape(), host=host)
    return request.force or bool(cluster.scheduler.could_run(shape, request.max_wall_s))
