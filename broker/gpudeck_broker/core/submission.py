"""Accepts a draft that has passed its checks: as new jobs, or as the new spec of edited jobs.

A stored spec is never changed by an edit, because other members of an array may share it. The
edited jobs get a new one. `adopt` makes a job of a process that was started outside the queue.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from gpudeck import limits
from gpudeck.models.agent import Claim, FoundProcess
from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck.models.worker import Adopt, CardReading
from gpudeck_broker.core import admission, bookings, checkpoints, lifecycle, multi_node, transfers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import Parents, failure_from_members, failure_from_parents
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.edit_log import edit_payload
from gpudeck_broker.core.errors import Conflict
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Job, JobArray, RunOutcome, Spec
from gpudeck_broker.core.rules import overruling_admin
from gpudeck_broker.core.scheduler import Placement
from gpudeck_broker.core.scheduler.timeline import Party
from gpudeck_broker.core.workers import find_worker

JOBS_PER_PART = 5000

# An adopted process's command is only shown, so it is cut to what any request may hold.
_ADOPTED_MAX_WORDS = 200
_ADOPTED_MAX_WORD_CHARS = 1000


def submit(cluster: Cluster, draft: JobDraft) -> list[Job]:
    """Queue all the jobs of a draft, and return them."""
    return [job for part in submit_in_parts(cluster, draft) for job in part]


def submit_in_parts(cluster: Cluster, draft: JobDraft) -> Iterator[list[Job]]:
    """Queue the jobs of a draft, and pause after each `JOBS_PER_PART` to yield them.

    The pauses let the broker answer readers while it builds a large array. Between two parts the
    cluster may be read, but not changed.
    """
    spec = _add_spec(cluster, draft.spec, cluster.nonce())
    first_id, size = cluster.next_job_id, len(draft.indices)
    cluster.next_job_id += size
    cluster.state_counts[State.QUEUED] += size
    if draft.is_array:
        cluster.arrays[first_id] = JobArray(first_id, size, Counter({State.QUEUED: size}))

    failure = failure_from_parents(spec.request, draft.parents)
    # Jobs that are cancelled at once make a single part, and so end together.
    part_size = size if failure else JOBS_PER_PART
    payload: dict[str, Any] = {"owner": spec.owner, "priority": spec.priority}
    if draft.caller and draft.caller.name != spec.owner:
        payload["by"] = draft.caller.name
    if draft.caller and draft.caller.job_id:
        payload["by_job"] = draft.caller.job_id
    if draft.rerun_of:
        payload["rerun_of"] = draft.rerun_of

    new_jobs = _create_jobs(draft, spec, first_id, cluster.now)
    submitted: list[Job] = []
    while len(submitted) < size:
        part = list(islice(new_jobs, part_size))
        by_id = {job.id: job for job in part}
        cluster.jobs.update(by_id)
        cluster.changes.new_jobs.update(by_id)
        submitted += part
        if len(submitted) == size:
            cluster.emit_for_jobs("job_submitted", submitted, **payload)
        _admit_or_cancel(cluster, part, draft.parents, failure)
        yield part


def edit_queued(
    cluster: Cluster, jobs: Sequence[Job], draft: JobDraft, fields: Sequence[str]
) -> None:
    """Give queued jobs that share a spec their new spec, in which `fields` were edited."""
    spec = _add_spec(cluster, draft.spec, jobs[0].spec.nonce)
    warning = draft.job_warning()
    payload = edit_payload(jobs[0], draft, fields)
    admin = overruling_admin(draft.caller, spec.owner) if draft.caller else None
    admission.withdraw(cluster, jobs)
    for job in jobs:
        job.spec = spec
        job.warning = warning
        if "hold" in fields:
            job.held = spec.request.hold
            job.held_by = admin if job.held else None
        if job.adjustments is not NO_ADJUSTMENTS:
            _drop_outdated_adjustments(job, fields)
            checkpoints.follow_new_host(cluster, job)
        cluster.mark_job_changed(job)
    cluster.emit_for_jobs("job_edited", jobs, **payload)
    failure = failure_from_parents(spec.request, draft.parents)
    _admit_or_cancel(cluster, jobs, draft.parents, failure)


def edit_running(
    cluster: Cluster, jobs: Sequence[Job], draft: JobDraft, fields: Sequence[str]
) -> None:
    """Give running jobs their new spec. A new time limit goes out with the host's next orders."""
    spec = _add_spec(cluster, draft.spec, jobs[0].spec.nonce)
    payload = edit_payload(jobs[0], draft, fields)
    for job in jobs:
        assert job.live
        job.spec = spec
        cluster.mark_job_changed(job)
        for attempt in multi_node.live_ranks(job.live):
            cluster.mark_attempt_changed(attempt)
            cluster.scheduler.attempt_running(attempt)
    cluster.emit_for_jobs("job_edited", jobs, **payload)


def adopt(cluster: Cluster, adoption: Adopt, process: FoundProcess, owner: str) -> Job:
    """Make a job of a running process, on the host and cards that the process is using.

    The job gets whole cards, since nobody knows how far its memory will grow.
    """
    worker = find_worker(cluster, adoption.host)
    for attempt in worker.attempts.values():
        if adoption.pid in (attempt.task.pid, attempt.job.spec.adopt_pid):
            raise Conflict(f"Process {adoption.pid} on {adoption.host} is job {attempt.job.id}.")
    party = Party(owner, adoption.project.casefold() if adoption.project else None)
    why_not = bookings.why_cannot_adopt(cluster, worker, party, process)
    if why_not:
        raise Conflict(why_not)
    cards = [card for card in worker.reading.cards if card.uuid in process.cards]
    request = JobRequest(
        cmd=_adopted_command(process, adoption.pid),
        cwd=process.cwd[: limits.PATH_CHARS] if process.cwd and process.cwd[0] == "/" else None,
        name=adoption.name,
        project=adoption.project,
        gpus=len(cards) or None,
        host_pin=adoption.host,
        submitted_via="adopt",
    )
    given = frozenset({"cmd", "cwd", "name", "project", "gpus", "host_pin"})
    spec = Spec(id=0, nonce="", owner=owner, request=request, given=given, adopt_pid=adoption.pid)
    spec.account = process.user
    [job] = submit(cluster, JobDraft(spec, indices=[None], is_array=False))
    lifecycle.dispatch(cluster, job, _place_on_whole_cards(adoption.host, cards, request.cpus))
    return job


def _add_spec(cluster: Cluster, drafted: Spec, nonce: str) -> Spec:
    """Return a copy of a draft's spec with the next id, and have the next commit store it."""
    spec = replace(drafted, id=cluster.next_spec_id, nonce=nonce)
    cluster.next_spec_id += 1
    cluster.changes.specs.append(spec)
    if spec.rerun_of_array:
        cluster.rerun_array_ids.add(spec.rerun_of_array)
    return spec


def _create_jobs(draft: JobDraft, spec: Spec, first_id: int, now: float) -> Iterator[Job]:
    array_id = first_id if draft.is_array else None
    array_size = len(draft.indices) if draft.is_array else None
    held = spec.request.hold
    warning = draft.job_warning()
    for job_id, index in enumerate(draft.indices, first_id):
        job = Job(
            job_id, spec, now, State.QUEUED, array_id, index, array_size, held, warning=warning
        )
        if draft.resumes:
            job.adjustments = checkpoints.resumed_adjustments(draft.resumes[job_id - first_id])
        yield job


def _admit_or_cancel(
    cluster: Cluster, jobs: Sequence[Job], parents: Parents, failure: RunOutcome | None
) -> None:
    """Admit jobs, but cancel any that `failure` or the end of its own parent rules out."""
    if failure:
        lifecycle.finish_jobs(cluster, jobs, failure)
        return
    transfers.note_inputs(jobs, parents)
    admission.admit(cluster, jobs)
    for job in jobs if parents.members else ():
        own_failure = failure_from_members(parents, job.array_index)
        if own_failure:
            lifecycle.finish_jobs(cluster, [job], own_failure)


def _drop_outdated_adjustments(job: Job, fields: Sequence[str]) -> None:
    """Forget what earlier attempts showed about the settings that an edit has replaced."""
    adjustments = replace(job.adjustments, lacking=frozenset(), spilled=False, moves_to=None)
    if "vram_gb" in fields:
        adjustments = replace(adjustments, vram_gb=None)
    job.adjustments = adjustments


def _adopted_command(process: FoundProcess, pid: int) -> list[str]:
    words = [word[:_ADOPTED_MAX_WORD_CHARS] for word in process.cmd[:_ADOPTED_MAX_WORDS]]
    return words if words and words[0].strip() else [f"process {pid}"]


def _place_on_whole_cards(host: str, cards: Sequence[CardReading], cpus: float) -> Placement:
    claim = Claim(
        gpus=len(cards),
        cards=[card.uuid for card in cards],
        gpu_indices=[card.index for card in cards],
        exclusive=bool(cards),
        cpus=cpus,
    )
    card_model = cards[0].model if cards else None
    total_gb = sum(card.total_gb or 0 for card in cards)
    return Placement(host, claim, card_model, len(cards), total_gb)
