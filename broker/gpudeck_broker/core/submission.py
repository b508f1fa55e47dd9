"""Turns a draft that has passed the preflight into queued jobs, or into their new spec.

Makes a job of a process that was started outside the queue.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from gpudeck import limits
from gpudeck.models.agent import Claim, FoundProcess
from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck.models.worker import Adopt
from gpudeck_broker.core import checkpoints, dependencies, lifecycle
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import doom
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.errors import Conflict
from gpudeck_broker.core.lifecycle import emit_each, finish
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Array, Job, RunOutcome, Spec
from gpudeck_broker.core.scheduler import Placement
from gpudeck_broker.core.workers import find_worker

JOBS_PER_PART = 5000


def submit(cluster: Cluster, draft: Draft) -> list[Job]:
    return [job for part in submit_in_parts(cluster, draft) for job in part]


def submit_in_parts(cluster: Cluster, draft: Draft) -> Iterator[list[Job]]:
    """Between two parts the cluster may be read, but not changed."""
    spec = _store_spec(cluster, draft.spec, cluster.nonce())
    first, size = cluster.next_job_id, len(draft.indices)
    cluster.next_job_id += size
    cluster.state_counts[State.QUEUED] += size
    if draft.is_array:
        cluster.arrays[first] = Array(first, size, Counter({State.QUEUED: size}))
    outcome = doom(spec.request, draft.parents)
    unmade = _jobs(draft, spec, first, cluster.now)
    facts = {"owner": spec.owner, "priority": spec.priority}
    origin = {"rerun_of": draft.rerun_of} if draft.rerun_of else {}
    jobs: list[Job] = []
    while part := _enter(cluster, islice(unmade, None if outcome else JOBS_PER_PART)):
        jobs += part
        if len(jobs) == size:
            emit_each(cluster, "job_submitted", jobs, **facts, **origin)
        _file(cluster, part, outcome)
        yield part


def edit(cluster: Cluster, jobs: Sequence[Job], draft: Draft, fields: Sequence[str]) -> None:
    """The jobs are queued and share a spec."""
    spec = _store_spec(cluster, draft.spec, jobs[0].spec.nonce)
    warning = " ".join(draft.lasting_warnings()) or None
    dependencies.withdraw(cluster, jobs)
    for job in jobs:
        job.spec, job.warning = spec, warning
        job.held = spec.request.hold if "hold" in fields else job.held
        if job.adjustments is not NO_ADJUSTMENTS:
            _readjust(job, fields)
            checkpoints.follow_new_host(cluster, job)
        cluster.touch(job)
    emit_each(cluster, "job_edited", jobs, fields=list(fields))
    _file(cluster, jobs, doom(spec.request, draft.parents))


def edit_running(
    cluster: Cluster, jobs: Sequence[Job], draft: Draft, fields: Sequence[str]
) -> None:
    """Give running jobs their new spec. A new time limit goes out with the host's next orders."""
    spec = _store_spec(cluster, draft.spec, jobs[0].spec.nonce)
    for job in jobs:
        assert job.live
        job.spec = spec
        cluster.touch(job)
        cluster.touch_attempt(job.live)
        cluster.scheduler.running(job.live)
    emit_each(cluster, "job_edited", jobs, fields=list(fields))


def _readjust(job: Job, fields: Sequence[str]) -> None:
    """Forget what earlier attempts showed about the settings that an edit has replaced."""
    learned = replace(job.adjustments, lacking=frozenset(), spilled=False)
    if "vram_gb" in fields:
        learned = replace(learned, vram_gb=None)
    job.adjustments = learned


def _store_spec(cluster: Cluster, draft: Spec, nonce: str) -> Spec:
    spec = replace(draft, id=cluster.next_spec_id, nonce=nonce)
    cluster.next_spec_id += 1
    cluster.changes.specs.append(spec)
    return spec


def _jobs(draft: Draft, spec: Spec, first: int, now: float) -> Iterator[Job]:
    array_id, size = (first, len(draft.indices)) if draft.is_array else (None, None)
    held, warning = spec.request.hold, " ".join(draft.lasting_warnings()) or None
    for job_id, index in enumerate(draft.indices, first):
        job = Job(job_id, spec, now, State.QUEUED, array_id, index, size, held, warning=warning)
        if draft.resumes:
            job.adjustments = checkpoints.resumed_adjustments(draft.resumes[job_id - first])
        yield job


def _enter(cluster: Cluster, jobs: Iterable[Job]) -> list[Job]:
    by_id = {job.id: job for job in jobs}
    cluster.jobs.update(by_id)
    cluster.changes.new_jobs.update(by_id)
    return list(by_id.values())


def _file(cluster: Cluster, jobs: Sequence[Job], outcome: RunOutcome | None) -> None:
    if outcome:
        finish(cluster, jobs, outcome)
    else:
        dependencies.admit(cluster, jobs)


_MOST_WORDS, _WORD_CHARS = 200, 1000


def adopt(cluster: Cluster, wish: Adopt, process: FoundProcess, owner: str) -> Job:
    """It gets whole cards: nobody knows how far its memory will grow."""
    worker = find_worker(cluster, wish.host)
    for attempt in worker.attempts.values():
        if wish.pid in (attempt.task.pid, attempt.job.spec.adopt_pid):
            raise Conflict(f"Process {wish.pid} on {wish.host} is job {attempt.job.id}.")
    cards = [card for card in worker.reading.cards if card.uuid in process.cards]
    request = JobRequest(
        cmd=_command(process, wish.pid),
        cwd=process.cwd[: limits.PATH_CHARS] if process.cwd and process.cwd[0] == "/" else None,
        name=wish.name,
        project=wish.project,
        gpus=len(cards) or None,
        host_pin=wish.host,
        submitted_via="adopt",
    )
    given = frozenset({"cmd", "cwd", "name", "project", "gpus", "host_pin"})
    spec = Spec(0, "", owner, request, given, adopt_pid=wish.pid)
    [job] = submit(cluster, Draft(spec, [None], is_array=False))
    claim = Claim(
        gpus=len(cards),
        cards=[card.uuid for card in cards],
        gpu_indices=[card.index for card in cards],
        exclusive=bool(cards),
        cpus=request.cpus,
    )
    model, total_gb = cards[0].model if cards else None, sum(c.total_gb or 0 for c in cards)
    lifecycle.dispatch(cluster, job, Placement(wish.host, claim, model, len(cards), total_gb))
    return job


def _command(process: FoundProcess, pid: int) -> list[str]:
    """It is only shown, so it is cut to what any request may hold."""
    words = [word[:_WORD_CHARS] for word in process.cmd[:_MOST_WORDS]]
    return words if words and words[0].strip() else [f"process {pid}"]
