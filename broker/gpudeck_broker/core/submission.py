"""Turns a draft that has passed the preflight into queued jobs, or into their new spec."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from gpudeck.wire.state import State
from gpudeck_broker.core import readiness, resuming
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.ending import Fate, emit_each, finish
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Array, Job, Spec
from gpudeck_broker.core.parents import doom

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
    fate = doom(spec.request, draft.parents)
    unmade = _jobs(draft, spec, first, cluster.now)
    facts = {"owner": spec.owner, "priority": spec.priority}
    origin = {"rerun_of": draft.rerun_of} if draft.rerun_of else {}
    jobs: list[Job] = []
    while part := _enter(cluster, islice(unmade, None if fate else JOBS_PER_PART)):
        jobs += part
        if len(jobs) == size:
            emit_each(cluster, "job_submitted", jobs, **facts, **origin)
        _file(cluster, part, fate)
        yield part


def edit(cluster: Cluster, jobs: Sequence[Job], draft: Draft, fields: Sequence[str]) -> None:
    """The jobs are queued and share a spec."""
    spec = _store_spec(cluster, draft.spec, jobs[0].spec.nonce)
    warning = " ".join(draft.lasting_warnings()) or None
    readiness.withdraw(cluster, jobs)
    for job in jobs:
        job.spec, job.warning = spec, warning
        job.held = spec.request.hold if "hold" in fields else job.held
        if job.adjustments is not NO_ADJUSTMENTS:
            _readjust(job, fields)
            resuming.follow_new_host(cluster, job)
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
    spec = replace(draft, id=cluster.next_spec_id, nonce=nonce, memo={})
    cluster.next_spec_id += 1
    cluster.changes.specs.append(spec)
    return spec


def _jobs(draft: Draft, spec: Spec, first: int, now: float) -> Iterator[Job]:
    array_id, size = (first, len(draft.indices)) if draft.is_array else (None, None)
    held, warning = spec.request.hold, " ".join(draft.lasting_warnings()) or None
    for job_id, index in enumerate(draft.indices, first):
        job = Job(job_id, spec, now, State.QUEUED, array_id, index, size, held, warning=warning)
        if draft.resumes:
            job.adjustments = resuming.resumed_adjustments(draft.resumes[job_id - first])
        yield job


def _enter(cluster: Cluster, jobs: Iterable[Job]) -> list[Job]:
    by_id = {job.id: job for job in jobs}
    cluster.jobs.update(by_id)
    cluster.changes.new_jobs.update(by_id)
    return list(by_id.values())


def _file(cluster: Cluster, jobs: Sequence[Job], fate: Fate | None) -> None:
    if fate:
        finish(cluster, jobs, fate)
    else:
        readiness.admit(cluster, jobs)
