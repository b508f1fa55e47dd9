"""Keeps a job on the host where its earlier attempts left their files.

A job's checkpoint folder and private folder lie on the host where it ran, so a job with files in
either waits for that host. It goes elsewhere only with its files, as `transfers` arranges after a
preemption, or through `leave_behind`, which tells the user what was left and where.
Each rank of a multi-node job is tied to its own host in the same way.

`rerun --resume` gives the old job's folders to the new job instead of copying them: checkpoints
are large, and trainers store absolute paths in them.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from gpudeck.models.agent import End, ProbeResult
from gpudeck.models.state import State
from gpudeck_broker.core import admission
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.host_health import FAST_FAILURE_S, failed_fast
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Adjustments, Attempt, Job

_MOVED_BY_EDIT = "because an edit moves the job to {}"


# From one attempt to the next


def record_files(cluster: Cluster, attempt: Attempt, end: End) -> None:
    """Note on the job what a closed attempt left on its host.

    An end that reports no files changes nothing, since the agent may have been unable to look.

    A job that crashes as it starts often leaves a log or an empty run folder, and such files must
    not tie it to a broken host for all its retries. So it may move after the second such crash in
    a row, or at once if the host is drained. A checkpoint, or a longer run, always ties it.
    """
    # A move that was cut short has left only a part of the files on the new host.
    if not (end.checkpointed or end.wrote_files) or attempt.job.adjustments.moves_to:
        return
    if attempt.peers:
        _record_files_of_rank(cluster, attempt, end)
        return
    job, before = attempt.job, attempt.job.adjustments
    from_crashes = (
        not end.checkpointed
        and failed_fast(attempt)
        and (before.resume_on is None or before.from_crashes)
    )
    drained = cluster.workers[attempt.task.host].drain_reason is not None
    job.adjustments = replace(
        before,
        resume_on=attempt.task.host,
        checkpoint_dir=end.checkpoint_dir if end.checkpointed else None,
        files_only=not end.checkpointed,
        move_failed=False,
        from_crashes=from_crashes,
        may_move=from_crashes and (before.from_crashes or drained),
    )
    cluster.mark_job_changed(job)


def _record_files_of_rank(cluster: Cluster, attempt: Attempt, end: End) -> None:
    """Tie one rank to its host, unless it has only ever crashed there, and not just this once."""
    job, host, rank = attempt.job, attempt.task.host, attempt.task.rank
    before = job.adjustments
    hosts = [before.host_with_files(each) for each in range(len(attempt.peers))]
    is_crash = not end.checkpointed and failed_fast(attempt)
    only_crashes = (
        not end.checkpointed and _ended_soon(attempt) and (before.from_crashes or not any(hosts))
    )
    is_suspect = host in before.failed_on or cluster.workers[host].drain_reason is not None
    hosts[rank] = None if is_crash and only_crashes and is_suspect else host
    checkpoint_dir = before.checkpoint_dir
    if end.checkpointed and (rank == 0 or not checkpoint_dir):
        checkpoint_dir = end.checkpoint_dir
    job.adjustments = replace(
        _with_rank_hosts(before, hosts),
        checkpoint_dir=checkpoint_dir,
        files_only=checkpoint_dir is None,
        from_crashes=only_crashes,
    )
    cluster.mark_job_changed(job)


def _ended_soon(attempt: Attempt) -> bool:
    return (attempt.finished_at or 0) - attempt.assigned_at <= FAST_FAILURE_S


def _with_rank_hosts(adjustments: Adjustments, hosts: Sequence[str | None]) -> Adjustments:
    first = next(filter(None, hosts), None)
    return replace(adjustments, rank_hosts=tuple(hosts) if first else (), resume_on=first)


def _leave_rank_behind(cluster: Cluster, job: Job, host: str, why: str) -> None:
    """Untie the rank whose files are on a host. The other ranks keep theirs."""
    hosts = job.adjustments.rank_hosts
    left = f"The files of rank {hosts.index(host)} ({job_key(job)}) stay behind on {host}, {why}"
    _set_warning(cluster, job, f"{left}; on another host that rank starts without them.")
    job.adjustments = _with_rank_hosts(job.adjustments, [None if h == host else h for h in hosts])


def leave_behind(cluster: Cluster, job: Job, why: str) -> None:
    """Untie a job from the host that has its files, with a warning that names them.

    `why` is a clause about the host. The job must not be in the scheduler's queue.
    """
    _set_warning(cluster, job, _left_behind_warning(job, why))
    job.adjustments = replace(
        job.adjustments,
        resume_on=None,
        rank_hosts=(),
        moves_to=None,
        checkpoint_dir=None,
        resumed_from=None,
        files_only=False,
        from_crashes=False,
        may_move=False,
    )


def warn_of_unknown_files(cluster: Cluster, attempt: Attempt) -> None:
    """Tell the user that a lost attempt may have saved files that the next one will not find."""
    job = attempt.job
    folders = f"{job_key(job)}, under the agent's checkpoints and work folders"
    lost = f"Anything that attempt {attempt.number} saved is on {attempt.task.host} ({folders})"
    _set_warning(cluster, job, f"{lost}; on another host the job starts from scratch.")


def release_waiting_jobs(cluster: Cluster, host: str) -> None:
    """Stop jobs from waiting for their files on a host that was given up.

    That includes a multi-node job which has just lost its rank there, and will be queued only once
    its other ranks have stopped.
    """
    for attempt in cluster.workers[host].attempts.values():
        job = attempt.job
        is_tied = host in job.adjustments.rank_hosts and job.spec.request.host_pin != host
        if is_tied and job.live in attempt.peers:
            _leave_rank_behind(cluster, job, host, "which is lost")
    jobs = [
        job for job in _queued_with_files_on(cluster, host) if job.spec.request.host_pin != host
    ]
    admission.withdraw(cluster, jobs)
    for job in jobs:
        if job.adjustments.rank_hosts:
            _leave_rank_behind(cluster, job, host, "which is lost")
        else:
            leave_behind(cluster, job, "which is lost")
    admission.admit(cluster, jobs)


def release_crashed_jobs(cluster: Cluster, host: str) -> None:
    """Let the queued jobs that only ever crashed on a broken host run on another."""
    jobs = [
        job
        for job in _queued_with_files_on(cluster, host)
        if job.adjustments.from_crashes and not job.adjustments.rank_hosts
    ]
    admission.withdraw(cluster, jobs)
    for job in jobs:
        job.adjustments = replace(job.adjustments, may_move=True)
        cluster.mark_job_changed(job)
    admission.admit(cluster, jobs)


def _queued_with_files_on(cluster: Cluster, host: str) -> list[Job]:
    queued = (job for job in cluster.jobs.values() if job.state is State.QUEUED)
    return [
        job for job in queued if host in (job.adjustments.resume_on, *job.adjustments.rank_hosts)
    ]


def _left_behind_warning(job: Job, why: str) -> str:
    """Word the warning for a job that goes on without its files."""
    adjustments = job.adjustments
    if adjustments.files_only:
        what = f"The files in its private folder ({_describe_folder(job, 'work')}) stay"
    else:
        folder = adjustments.checkpoint_dir or _describe_folder(job, "checkpoints")
        what = f"Its checkpoint ({folder}) stays"
    left = f"{what} behind on {adjustments.resume_on}, {why}"
    return f"{left}; on another host the job starts from scratch."


def _describe_folder(job: Job, parent: str) -> str:
    return f"{parent}/{job_key(job)} in the agent's folder"


def _set_warning(cluster: Cluster, job: Job, text: str) -> None:
    """Put a warning on a job, and in an event, which outlasts the job's next warning."""
    job.warning = text
    cluster.mark_job_changed(job)
    cluster.emit("job_warning", job, warning=text)


# From an ended job to its `rerun --resume`


def host_with_files(job: Job) -> str | None:
    """Return the host that may have an ended job's folders, or None if the job never ran.

    A lost attempt reports nothing about its files, so the last host counts even without a report.
    """
    return job.adjustments.resume_on or job.worker


def _hosts_with_files(job: Job) -> tuple[str | None, ...]:
    """Return `host_with_files` for each rank of a job."""
    if job.spec.request.nodes == 1:
        return (host_with_files(job),)
    last = [task.host if task.state is State.ORPHANED else None for task in job.tasks]
    recorded = job.adjustments.rank_hosts or (None,) * job.spec.request.nodes
    hosts = tuple(known or lost for known, lost in zip_longest(recorded, last))
    return hosts if any(hosts) else (job.worker, *hosts[1:])


def _list_hosts(hosts: Sequence[str | None]) -> str:
    return ", ".join(filter(None, hosts))


def plan_resume(draft: JobDraft, jobs: Sequence[Job], found: ProbeResult | None) -> None:
    """Make the draft's jobs continue in the folders of `jobs`, one for one.

    `found` is the host's answer about those folders, when there is one job and the host answered.
    """
    is_empty = found is not None and found.has_checkpoint is False and not found.has_private_folder
    if is_empty and jobs[0].adjustments.resume_on:
        text = f"The files of job {jobs[0].id} are no longer on {host_with_files(jobs[0])}."
        draft.refuse("resume", f"{text} Rerun it without --resume.")
    elif is_empty or not any(map(host_with_files, jobs)):
        text = f"Job {jobs[0].id} left nothing in a checkpoint folder or a private folder."
        draft.warn("resume", f"{text} The new job starts without either.")
    else:
        draft.resumes = jobs


def check_resume(cluster: Cluster, draft: JobDraft) -> None:
    """Refuse a resume whose folders are in use, or whose host cannot run the new job."""
    by_folder = {job_key(job): job for job in cluster.jobs.values() if job.adjustments.resumed_key}
    by_folder |= {job_key(attempt.job): attempt.job for attempt in cluster.attempts.values()}
    for old in draft.resumes:
        occupant = cluster.jobs.get(old.id) or by_folder.get(job_key(old))
        if occupant and occupant.id == old.id:
            text = f"Job {old.id} may still write to its folders; cancel it, or wait for it to end."
            draft.refuse("resume", text)
            return
        if occupant:
            text = f"Job {occupant.id} is already resuming in the folders of job {old.id}."
            draft.refuse("resume", f"{text} Cancel that job, or wait for it to end.")
            return
    for hosts, old in {_hosts_with_files(job): job for job in draft.resumes}.items():
        if any(hosts) and not _could_run_on(cluster, draft, hosts):
            where = _list_hosts(hosts)
            text = f"The files of job {old.id} are on {where}, which cannot run this request."
            fix = "Change the request, or rerun it without --resume."
            draft.refuse("resume", f"{text} {fix}")
            return


def resumed_adjustments(old: Job) -> Adjustments:
    """Return what a new job needs to know to continue in the old job's folders."""
    host = host_with_files(old)
    if host is None:
        return NO_ADJUSTMENTS
    return Adjustments(
        resume_on=host,
        rank_hosts=_hosts_with_files(old) if old.spec.request.nodes > 1 else (),
        checkpoint_dir=old.adjustments.checkpoint_dir,
        files_only=old.adjustments.files_only,
        resumed_from=old.id,
        resumed_key=job_key(old),
    )


# Edits of a queued job that has files


def check_queued_edit(cluster: Cluster, draft: JobDraft, jobs: Sequence[Job]) -> None:
    """Warn of an edit that leaves a checkpoint behind, and refuse one that strands its job."""
    host_pin = draft.spec.request.host_pin
    by_hosts = {job.adjustments.rank_hosts or (job.adjustments.resume_on,): job for job in jobs}
    for hosts, job in by_hosts.items():
        if not any(hosts):
            continue
        if _is_moved(host_pin, hosts):
            if host_pin not in cluster.workers and not draft.spec.request.force:
                return  # the preflight refuses an unknown host
            draft.warn("host_pin", _left_behind_warning(job, _MOVED_BY_EDIT.format(host_pin)))
        elif not job.adjustments.may_move and not _could_run_on(cluster, draft, hosts):
            where = _list_hosts(hosts)
            text = f"Job {job.id} resumes from its files on {where}, which cannot run this request."
            draft.refuse(
                None, f"{text} Ask for less, or name another host to start from scratch there."
            )


def follow_new_host(cluster: Cluster, job: Job) -> None:
    """Untie an edited job from the host with its files, if the edit named another host."""
    hosts = job.adjustments.rank_hosts or (job.adjustments.resume_on,)
    host_pin = job.spec.request.host_pin
    if any(hosts) and _is_moved(host_pin, hosts):
        leave_behind(cluster, job, _MOVED_BY_EDIT.format(host_pin))


def _is_moved(host_pin: str, hosts: Sequence[str | None]) -> bool:
    """Whether a pin, which is for rank 0, disagrees with where the ranks have their files."""
    first, *others = hosts
    return host_pin in others or (first is not None and host_pin not in ("any", first))


def _could_run_on(cluster: Cluster, draft: JobDraft, hosts: tuple[str | None, ...]) -> bool:
    """Whether a draft could run with each rank on the host that has that rank's files."""
    request = draft.spec.request
    if len(hosts) != request.nodes or _is_moved(request.host_pin, hosts):
        return False
    if request.nodes > 1:
        shape = draft.shape()._replace(rank_hosts=hosts)
    else:
        shape = draft.shape()._replace(host=hosts[0])
    return request.force or bool(cluster.scheduler.eligible_hosts(shape, request.max_wall_s))
