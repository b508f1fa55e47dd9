"""Turns a draft that has passed the preflight into queued jobs, or into their new spec."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpudeck.wire.state import State
from gpudeck_broker.core import readiness
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.ending import emit_each, finish
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Array, Job, Spec
from gpudeck_broker.core.parents import doom


def submit(cluster: Cluster, draft: Draft) -> list[Job]:
    spec = _store_spec(cluster, draft.spec, cluster.nonce())
    first, size = cluster.next_job_id, len(draft.indices)
    array_id, array_size = (first, size) if draft.is_array else (None, None)
    now, held, warning = cluster.now, spec.request.hold, " ".join(draft.lasting_warnings()) or None
    jobs = [
        Job(job_id, spec, now, State.QUEUED, array_id, index, array_size, held, warning=warning)
        for job_id, index in enumerate(draft.indices, first)
    ]
    by_id = {job.id: job for job in jobs}
    cluster.next_job_id += size
    cluster.jobs.update(by_id)
    cluster.changes.new_jobs.update(by_id)
    cluster.state_counts[State.QUEUED] += size
    if draft.is_array:
        cluster.arrays[first] = Array(first, size, Counter({State.QUEUED: size}))
    origin = {"rerun_of": draft.rerun_of} if draft.rerun_of else {}
    emit_each(cluster, "job_submitted", jobs, owner=spec.owner, priority=spec.priority, **origin)
    _file(cluster, jobs, draft)
    return jobs


def edit(cluster: Cluster, jobs: Sequence[Job], draft: Draft, fields: Sequence[str]) -> None:
    """The jobs are queued and share a spec."""
    spec = _store_spec(cluster, draft.spec, jobs[0].spec.nonce)
    warning = " ".join(draft.lasting_warnings()) or None
    readiness.withdraw(cluster, jobs)
    for job in jobs:
        job.spec, job.warning = spec, warning
        job.held = spec.request.hold if "hold" in fields else job.held
        if job.adjustments is not NO_ADJUSTMENTS:
            resume_on = None if "host_pin" in fields else job.adjustments.resume_on
            vram_gb = None if "vram_gb" in fields else job.adjustments.vram_gb
            job.adjustments = replace(NO_ADJUSTMENTS, resume_on=resume_on, vram_gb=vram_gb)
        cluster.touch(job)
    emit_each(cluster, "job_edited", jobs, fields=list(fields))
    _file(cluster, jobs, draft)


def _store_spec(cluster: Cluster, draft: Spec, nonce: str) -> Spec:
    spec = replace(draft, id=cluster.next_spec_id, nonce=nonce, memo={})
    cluster.next_spec_id += 1
    cluster.changes.specs.append(spec)
    return spec


def _file(cluster: Cluster, jobs: Sequence[Job], draft: Draft) -> None:
    if fate := doom(draft.spec.request, draft.parents):
        finish(cluster, jobs, fate)
    else:
        readiness.admit(cluster, jobs)
