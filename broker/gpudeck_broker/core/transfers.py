"""Decides which files travel between hosts: a parent's outputs, and a preempted job's checkpoint.

Both stay on the host that wrote them until the receiving agent asks for them, just before it
starts the job. The broker relays the bytes and stores none.

- A job with `input_from` notes where each parent's outputs are as that parent completes. Their
  host keeps them until the job has ended, since a retry on another host needs them again. While
  that host is away the job stays queued, and holds no cards.
- A preempted job waits for the host with its files, unless another host could start it at once.
  It is then tied to that host until the next review. If the move fails, the files are still where
  they were, and the job goes back to waiting for them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck_broker.core import admission
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import Parents, input_ids
from gpudeck_broker.core.model import Attempt, FileSource, Job, Worker

MOVE_CHECKS_PER_REVIEW = 50


def can_transfer(worker: Worker) -> bool:
    """Whether a host's agent is new enough to send, receive and keep a job's files."""
    return "input_from" in worker.facts.features


def source_of(job: Job) -> FileSource | None:
    """Return where a job's files are, or None before its first run. Only rank 0's files count."""
    host = job.adjustments.host_with_files(0) or job.worker
    return FileSource(job.id, host, job_key(job), job.spec.login) if host else None


# A parent's outputs


def completed_inputs(request: JobRequest, parents: Parents) -> tuple[FileSource, ...]:
    """Return the location of the outputs of each completed job among a new request's inputs."""
    found = (parents.jobs.get(job_id) for job_id in input_ids(request))
    completed = (job for job in found if isinstance(job, Job) and job.state is State.COMPLETED)
    return tuple(filter(None, map(source_of, completed)))


def note_inputs(jobs: Sequence[Job], parents: Parents) -> None:
    """Set the inputs of new or edited jobs, which share a spec and are not yet admitted."""
    if jobs[0].spec.request.input_from or jobs[0].adjustments.inputs:
        inputs = completed_inputs(jobs[0].spec.request, parents)
        for job in jobs:
            job.adjustments = replace(job.adjustments, inputs=inputs)


def parent_completed(cluster: Cluster, parent: Job) -> None:
    """Give the location of a parent's outputs to the jobs that wait for the outputs."""
    source = source_of(parent) if cluster.waiting.with_inputs else None
    if source is None:
        return
    for child in cluster.waiting.children_of(parent).values():
        if parent.id in input_ids(child.spec.request):
            inputs = (*child.adjustments.inputs, source)
            child.adjustments = replace(child.adjustments, inputs=inputs)
            cluster.mark_job_changed(child)


def folders_to_keep(cluster: Cluster, host: str) -> list[str]:
    """Return the job keys whose folders a host must not let expire, as live jobs need them.

    Every heartbeat asks. Whatever changes the answer also logs an event, so one search of the jobs
    serves all hosts until the next event.
    """
    waiting = cluster.waiting
    if waiting.input_folders_as_of != cluster.next_event_id:
        waiting.input_folders = _input_folders_by_host(cluster)
        waiting.input_folders_as_of = cluster.next_event_id
    return waiting.input_folders.get(host, [])


def _input_folders_by_host(cluster: Cluster) -> dict[str, list[str]]:
    keys: dict[str, set[str]] = {}
    for job in filter(None, (next(jobs, None) for jobs in _jobs_by_inputs(cluster))):
        # A parent that still runs counts too, so that there is no gap at its end.
        live_parents = filter(None, map(cluster.jobs.get, input_ids(job.spec.request)))
        for source in (*job.adjustments.inputs, *filter(None, map(source_of, live_parents))):
            keys.setdefault(source.host, set()).add(source.job_key)
    return {host: sorted(on_host) for host, on_host in keys.items()}


def _jobs_by_inputs(cluster: Cluster) -> Iterator[Iterator[Job]]:
    """Yield the live jobs that take inputs, in groups that take the same."""
    for named, jobs in cluster.waiting.with_inputs.items():
        yield (job for job in jobs.values() if _still_takes(cluster, job, named))


def _still_takes(cluster: Cluster, job: Job, named: tuple[int | str, ...]) -> bool:
    return job.id in cluster.jobs and tuple(job.spec.request.input_from) == named


def _follow_input_hosts(cluster: Cluster) -> None:
    """Block the queued jobs whose inputs' host has gone, and unblock them on the host's return."""
    waiting = cluster.waiting
    for named, group in list(waiting.with_inputs.items()):
        jobs = {n: job for n, job in group.items() if _still_takes(cluster, job, named)}
        if not jobs:
            del waiting.with_inputs[named]
            continue
        waiting.with_inputs[named] = jobs
        reason = admission.wait_for_inputs(cluster, next(iter(jobs.values())))
        outdated = []
        for job in jobs.values():
            blocked = waiting.blocked.get(job.id)
            if blocked.reason not in (None, reason) if blocked else reason and _is_ready(job):
                outdated.append(job)
        admission.withdraw(cluster, outdated)
        for job in outdated:
            cluster.mark_job_changed(job)  # so that its new wait reason is published
        admission.admit(cluster, outdated)


def _is_ready(job: Job) -> bool:
    return job.state is State.QUEUED and not job.held


# A preempted job's own files


def review(cluster: Cluster) -> None:
    """Follow the hosts that have inputs, and send preempted jobs to hosts that are free."""
    _follow_input_hosts(cluster)
    # Round robin: a job that is checked now goes to the back.
    for job in list(islice(cluster.waiting.movable.values(), MOVE_CHECKS_PER_REVIEW)):
        cluster.waiting.movable[job.id] = cluster.waiting.movable.pop(job.id)
        # A job that is still queued a review later has lost its new host to another job.
        host = None if job.adjustments.moves_to else _free_host_for(cluster, job)
        if host != job.adjustments.moves_to:
            admission.withdraw(cluster, [job])
            job.adjustments = replace(job.adjustments, moves_to=host)
            cluster.mark_job_changed(job)
            admission.admit(cluster, [job])


def _free_host_for(cluster: Cluster, job: Job) -> str | None:
    """Return another host that could start a job now with its files, unless its own could.

    The ranks of a multi-node job never move.
    """
    own = cluster.workers.get(job.adjustments.resume_on or "")
    if not (own and own.state == "online" and can_transfer(own)):
        return None
    if job.adjustments.rank_hosts or cluster.scheduler.preview_placements(job, cluster.now):
        return None
    if cluster.scheduler.is_clearing_hosts_for(job):
        return None  # the trial below would give up that host, and jobs were stopped in vain
    unable = {
        host
        for host, worker in cluster.workers.items()
        if not can_transfer(worker) or worker.facts.partition
    }
    lacking = job.adjustments.lacking | unable | {own.host}
    untied = replace(job, adjustments=replace(job.adjustments, may_move=True, lacking=lacking))
    # The queue knows a job by its id, so the real one has to make way for the trial.
    cluster.scheduler.dequeue([job])
    placements = cluster.scheduler.preview_placements(untied, cluster.now)
    cluster.scheduler.enqueue([job])
    return placements[0].host if placements else None


def finish_move(cluster: Cluster, attempt: Attempt) -> None:
    """Record that a job has started on its new host, which therefore has its files."""
    job, host = attempt.job, attempt.task.host
    cluster.emit("job_files_moved", job, from_worker=job.adjustments.resume_on, worker=host)
    job.adjustments = replace(job.adjustments, resume_on=host, moves_to=None, checkpoint_dir=None)


def call_off_move(job: Job) -> None:
    """Untie from its new host a job whose attempt there was undone, until the next review.

    It would otherwise go straight back to that host, even while the one with its files is away.
    """
    if job.adjustments.moves_to:
        job.adjustments = replace(job.adjustments, moves_to=None)


def abandon_move(cluster: Cluster, job: Job, detail: str | None) -> None:
    """Make a job wait for the host with its files, after a failed start on another host."""
    old, new = job.adjustments.resume_on, job.adjustments.moves_to
    job.warning = f"The job could not move to {new}, so it waits for {old}. {detail or ''}".strip()
    job.adjustments = replace(job.adjustments, moves_to=None, move_failed=True)
    cluster.emit("job_warning", job, warning=job.warning)
