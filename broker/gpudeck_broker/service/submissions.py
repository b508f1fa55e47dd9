"""A request's way through the preflight and into the queue.

A request's inline files and its snapshot, as one manifest in the blob store.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from gpudeck.errors import Refused
from gpudeck.models.agent import Probe
from gpudeck.models.job import Timing
from gpudeck.models.preflight import Preflight
from gpudeck.models.request import JobRequest
from gpudeck.models.staging import Manifest, StagedFile
from gpudeck.models.validation import refusal, validated
from gpudeck_broker.core import preflight, submission
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.service import timings
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.idempotency import IdempotencyKey
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.timings import Stopwatch
from gpudeck_broker.service.views import View
from gpudeck_broker.store import Blobs


def store_files(blobs: Blobs, request: JobRequest, *, dry: bool) -> tuple[str, dict[str, str]]:
    """The manifest's digest, and by path the digests that replace the inline text."""
    put = _digest if dry else blobs.put
    base = blobs.manifest(request.snapshot) if request.snapshot else Manifest(files=[])
    if request.snapshot and not request.files:
        return request.snapshot, {}
    contents = {path: text.encode() for path, text in request.files.items()}
    digests = {path: put(data) for path, data in contents.items()}
    inline = [
        StagedFile(path=path, digest=digests[path], size=len(data), executable=data[:2] == b"#!")
        for path, data in contents.items()
    ]
    files = [file for file in base.files if file.path not in contents] + inline
    manifest = validated(Manifest, {"files": files, "workdir": base.workdir})
    return put(manifest.model_dump_json().encode()), digests


def inline_text(blobs: Blobs, digests: dict[str, str]) -> dict[str, str]:
    """Undoes `store_files`, for an edit or a rerun."""
    try:
        return {path: blobs.path(digest).read_bytes().decode() for path, digest in digests.items()}
    except FileNotFoundError:
        raise Refused("Its files are no longer kept on the broker; submit them again.") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


# Storing this many takes long enough that readers should not wait for it.
_LARGE_ARRAY = min(2000, submission.JOBS_PER_PART)


@dataclass(frozen=True, slots=True)
class Queued:
    first_id: int
    warnings: Sequence[str]


async def submit(
    broker: Broker,
    request: JobRequest,
    owner: str,
    idempotency_key: IdempotencyKey | None,
    watch: Stopwatch,
) -> View | Preflight:
    if not request.dry_run and (earlier := await repeated(broker, idempotency_key)):
        return await show(broker, earlier)
    draft = await prepare(broker, request, owner, watch)
    return await conclude(broker, draft, request.dry_run, idempotency_key, watch)


async def repeated(broker: Broker, idempotency_key: IdempotencyKey | None) -> Queued | None:
    receipt = idempotency_key.redeemed(await broker.writer.settled()) if idempotency_key else None
    return Queued(receipt.first_job_id, receipt.warnings) if receipt else None


async def prepare(broker: Broker, request: JobRequest, owner: str, watch: Stopwatch) -> Draft:
    """All that takes waiting. What is left of the preflight is done in one go."""
    watch.lap("validate")
    cluster = await broker.writer.readable()
    draft = preflight.begin(cluster, broker.config.settings.presets, request, owner)
    watch.lap("resolve settings")
    if request.files or request.snapshot:
        await _store_files(broker, draft, dry=request.dry_run)
    watch.lap("store files")
    draft.answers = await broker.probes.ask(_questions(await broker.writer.readable(), draft))
    watch.lap("probe hosts")
    # Last, since parents that were found before a reload would never be seen to end.
    draft.parents = await broker.records.parents(draft.spec.request)
    return draft


async def conclude(
    broker: Broker,
    draft: Draft,
    dry: bool,
    idempotency_key: IdempotencyKey | None,
    watch: Stopwatch,
) -> View | Preflight:
    if dry:
        return await dry_run(broker, draft, watch)
    queued = await enqueue(broker, draft, idempotency_key, watch)
    view = await show(broker, queued)
    watch.lap("forecast")
    broker.metrics.submitted(watch.laps_ms)
    return view


async def dry_run(broker: Broker, draft: Draft, watch: Stopwatch) -> Preflight:
    cluster = await broker.writer.readable()
    forecast = broker.forecasts.current(cluster)
    watch.lap("forecast")
    preflight.review(cluster, draft, broker.config.broker.max_queued_jobs)
    for fault in filter(None, (broker.writer.fault, broker.logs.fault)):
        draft.refuse(None, fault)
    if broker.config.fault:
        draft.warn(None, broker.config.fault)
    answer = preflight.answer(cluster, draft, forecast)
    watch.lap("match")
    answer.timings = [Timing(**timings.branch("submit", timings.SUBMIT_STAGES, watch.laps_ms))]
    return answer


async def enqueue(
    broker: Broker, draft: Draft, idempotency_key: IdempotencyKey | None, watch: Stopwatch
) -> Queued:
    async def change(cluster: Cluster) -> Queued:
        if idempotency_key and (receipt := idempotency_key.redeemed(cluster)):
            return Queued(receipt.first_job_id, receipt.warnings)
        check(broker, cluster, draft)
        watch.lap("match")
        draft.spec.timings = watch.stages()
        parts = submission.submit_in_parts(cluster, draft)
        first = next(parts)[0]
        for _ in parts:
            await asyncio.sleep(0)
        first.spec.derived.late_timings_ms = watch.laps_ms
        queued = Queued(first.id, draft.messages("warning"))
        if idempotency_key:
            idempotency_key.redeem(cluster, first.id, queued.warnings)
        return queued

    broker.logs.check()
    queued = await broker.writer.add_jobs(change, many=len(draft.indices) >= _LARGE_ARRAY)
    watch.lap("commit")
    return queued


def check(broker: Broker, cluster: Cluster, draft: Draft) -> None:
    preflight.review(cluster, draft, broker.config.broker.max_queued_jobs)
    if not draft.ok:
        raise refusal(draft.problems)


async def show(broker: Broker, queued: Queued) -> View:
    job = await broker.records.job(queued.first_id)
    view: View = {}
    # An array of one is answered in both ways: to some clients a count of 1 means no array.
    if job.array_size in (None, 1):
        view = show_job(broker, job)
        view["warning"] = " ".join(queued.warnings) or view["warning"]
        view = broker.first_answers.first(job.id, view)
    if job.array_size:
        ids = list(range(job.id, job.id + job.array_size))
        members = {"array_id": job.id, "count": len(ids), "job_ids": ids}
        view = view | members | {"warnings": queued.warnings}
    return view


async def _store_files(broker: Broker, draft: Draft, *, dry: bool) -> None:
    request = draft.spec.request
    try:
        stored = await asyncio.to_thread(store_files, broker.blobs, request, dry=dry)
    except Refused as error:
        draft.refuse("snapshot" if request.snapshot else "files", str(error))
        return
    draft.spec.manifest = stored[0]
    draft.spec.request = draft.spec.request.model_copy(update={"files": stored[1]})


def _questions(cluster: Cluster, draft: Draft) -> list[tuple[Probe, list[str]]]:
    workers = preflight.hosts_to_ask(cluster, draft)
    groups = [[worker] for worker in workers if worker.facts.partition]
    groups.append([worker for worker in workers if not worker.facts.partition])
    questions = [(preflight.question(draft, g[0]), [w.host for w in g]) for g in groups if g]
    return [(p, hosts) for p, hosts in questions if p.cmd or p.cwd or p.folders or p.claim]
