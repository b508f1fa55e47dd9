"""Takes a job request through the preflight checks and into the queue.

A submit has two phases. `prepare_draft` does all that involves waiting: it stores the request's
files, probes the hosts and looks up the parents. `enqueue` then runs the remaining checks and adds
the jobs inside one write, so that nothing can change between the two. Edits and reruns use the
same steps.
"""

import asyncio
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from zlib import crc32

from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.agent import Probe, ProbeResult
from gpudeck.models.job import Timing
from gpudeck.models.preflight import Preflight
from gpudeck.models.request import JobRequest
from gpudeck.models.staging import Manifest, StagedFile
from gpudeck.models.validation import refusal, validated
from gpudeck_broker.core import preflight, rules, submission
from gpudeck_broker.core.accounts import account_of
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.errors import NotFound
from gpudeck_broker.core.preflight import multi_node
from gpudeck_broker.core.submit_timings import SUBMIT_STAGES
from gpudeck_broker.service import job_tokens
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.idempotency import IdempotencyKey
from gpudeck_broker.service.metrics import Stopwatch, timing_branch
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.views import View
from gpudeck_broker.store import BlobStore

# Longer than an agent waits for a host that does not answer.
_CONNECT_PROBE_TIMEOUT_S = 3
_HOSTS_PROBED_FIRST = 50
# Storing this many jobs takes long enough that readers should not wait for it.
_LARGE_ARRAY = min(2000, submission.JOBS_PER_PART)


@dataclass(frozen=True, slots=True)
class SubmitResult:
    """What a submit created: a job, or an array whose ids run on from `first_id`."""

    first_id: int
    warnings: Sequence[str]


async def submit(
    broker: Broker,
    request: JobRequest,
    caller: Caller,
    idempotency_key: IdempotencyKey | None,
    stopwatch: Stopwatch,
) -> View | Preflight:
    """Queue a job or an array, or for a dry run say what would happen."""
    if not request.dry_run:
        earlier = await replay_response(broker, idempotency_key)
        if earlier:
            return earlier
    draft = await prepare_draft(broker, request, caller.name, stopwatch)
    apply_callers_rules(broker, draft, caller)
    if request.dry_run:
        return await preview(broker, draft, stopwatch)
    return await enqueue_and_respond(broker, draft, idempotency_key, stopwatch)


async def replay_response(broker: Broker, idempotency_key: IdempotencyKey | None) -> View | None:
    """Return the response to an earlier submit with this key, if there was one."""
    if idempotency_key is None:
        return None
    earlier = _earlier_result(await broker.writer.read_committed(), idempotency_key)
    return await _response(broker, earlier) if earlier else None


async def prepare_draft(
    broker: Broker,
    request: JobRequest,
    owner: str,
    stopwatch: Stopwatch,
    earlier_account: str | None = None,
) -> JobDraft:
    """Resolve a request's settings, and gather all that the preflight has to wait for."""
    stopwatch.lap("validate")
    cluster = await broker.writer.read()
    draft = preflight.create_draft(cluster, broker.config.settings.presets, request, owner)
    draft.spec.account = account_of(cluster, owner, earlier_account)
    stopwatch.lap("resolve settings")
    if request.files or request.snapshot:
        await _stage_files(broker, draft, dry_run=request.dry_run)
    stopwatch.lap("store files")
    await _probe_hosts(broker, draft, ask_all=request.dry_run)
    if draft.spec.request.nodes > 1:
        draft.connections = await _test_network(broker, draft)
    stopwatch.lap("probe hosts")
    # Last, since parents that were found before a reload would never be seen to end.
    draft.parents = await broker.records.parents(draft.spec.request)
    return draft


def apply_callers_rules(
    broker: Broker, draft: JobDraft, caller: Caller, fields: Collection[str] = ()
) -> None:
    """Record who asks for a draft, and apply that caller's rules to the draft and its `fields`."""
    settings = broker.config.settings
    draft.caller = caller
    rules.apply_rules(draft, caller, settings.limits, settings.presets, fields)
    job_tokens.prepare_spec(broker.writer.peek(), draft, caller)


async def preview(broker: Broker, draft: JobDraft, stopwatch: Stopwatch) -> Preflight:
    """Answer a dry run: the draft's problems, and where and when its job would start."""
    cluster = await broker.writer.read_scheduled()
    forecast = broker.forecasts.current(cluster)
    stopwatch.lap("forecast")
    preflight.check_draft(cluster, draft, broker.config.broker.max_queued_jobs)
    for fault in (broker.writer.fault, broker.logs.fault):
        if fault:
            draft.refuse(None, fault)
    if broker.config.fault:
        draft.warn(None, broker.config.fault)
    response = preflight.dry_run_result(cluster, draft, forecast)
    stopwatch.lap("match")
    stages = timing_branch("submit", SUBMIT_STAGES, stopwatch.timings.by_stage())
    response.timings = [Timing(**stages)]
    return response


async def enqueue_and_respond(
    broker: Broker, draft: JobDraft, idempotency_key: IdempotencyKey | None, stopwatch: Stopwatch
) -> View:
    """Queue a draft's jobs, and return the response to their submit."""
    result = await enqueue(broker, draft, idempotency_key, stopwatch)
    response = await _response(broker, result)
    stopwatch.lap("forecast")
    broker.metrics.record_submit(stopwatch.timings.by_stage())
    return response


async def enqueue(
    broker: Broker, draft: JobDraft, idempotency_key: IdempotencyKey | None, stopwatch: Stopwatch
) -> SubmitResult:
    """Check a draft and add its jobs in one write, and return once they are committed."""

    async def change(cluster: Cluster) -> SubmitResult:
        # A retry of the same request may have overtaken this one while it was being prepared.
        earlier = _earlier_result(cluster, idempotency_key) if idempotency_key else None
        if earlier:
            return earlier
        check_draft(broker, cluster, draft)
        stopwatch.lap("match")
        # Shared and not copied, so that it gains the stages that end after this write.
        draft.spec.timings = stopwatch.timings
        parts = submission.submit_in_parts(cluster, draft)
        first_job = next(parts)[0]
        for _ in parts:  # each step adds more members of a large array
            await asyncio.sleep(0)
        result = SubmitResult(first_job.id, draft.messages("warning"))
        if idempotency_key:
            idempotency_key.add_record(cluster, first_job.id, result.warnings)
        return result

    broker.logs.check_writable()
    result = await broker.writer.add_jobs(change, large=len(draft.indices) >= _LARGE_ARRAY)
    stopwatch.lap("commit")
    return result


def check_draft(broker: Broker, cluster: Cluster, draft: JobDraft) -> None:
    """Run the preflight checks, and refuse the draft with all its problems if any is an error."""
    preflight.check_draft(cluster, draft, broker.config.broker.max_queued_jobs)
    if not draft.ok:
        raise refusal(draft.problems)


def read_inline_files(blobs: BlobStore, digests: dict[str, str]) -> dict[str, str]:
    """Return by path the text of a stored request's inline files, for an edit or a rerun."""
    try:
        return {path: blobs.path(digest).read_bytes().decode() for path, digest in digests.items()}
    except FileNotFoundError:
        raise Refused(
            "The job's files are no longer kept on the broker; submit them again."
        ) from None


def _earlier_result(cluster: Cluster, idempotency_key: IdempotencyKey) -> SubmitResult | None:
    record = idempotency_key.find_record(cluster)
    return SubmitResult(record.first_job_id, record.warnings) if record else None


async def _response(broker: Broker, result: SubmitResult) -> View:
    """Describe what a submit created: the job, or the array's ids."""
    job = await broker.records.job(result.first_id)
    view: View = {}
    # An array of one is answered in both ways: to some clients a count of 1 means no array.
    if job.array_size in (None, 1):
        view = show_job(broker, job)
        view["warning"] = " ".join(result.warnings) or view["warning"]
        view = broker.submit_responses.first_response(job.id, view)
    if job.array_size:
        view = view | {
            "array_id": job.id,
            "count": job.array_size,
            "job_ids": list(range(job.id, job.id + job.array_size)),
            "warnings": result.warnings,
        }
    return view


async def _probe_hosts(broker: Broker, draft: JobDraft, *, ask_all: bool) -> None:
    """Ask the hosts about a draft's files, and keep the answers in the draft.

    Each answer costs the broker two requests, so in a large fleet a sample of the hosts is asked
    first. If all of those have the files, the others are taken to have them too. A job that is
    sent to a host without them is put back in the queue, and avoids that host.
    """
    cluster = await broker.writer.read()
    probes = _probes_for(cluster, draft)
    if not ask_all and any(len(hosts) > _HOSTS_PROBED_FIRST for _, hosts in probes):
        first = [(probe, _hosts_to_ask_first(cluster, probe, hosts)) for probe, hosts in probes]
        draft.answers = await broker.probes.ask(first)
        if not preflight.some_host_lacks_files(draft):
            return
    draft.answers = await broker.probes.ask(probes)


def _hosts_to_ask_first(cluster: Cluster, probe: Probe, hosts: list[str]) -> list[str]:
    """Return a sample of the hosts, and those that would not notice a missing environment later.

    An agent of the first release, which lists no features, does not look for the job's Python
    environment at the start. It would run the job under some other Python.
    """
    sample = _sample(hosts)
    if not probe.folders:
        return sample
    older = [host for host in hosts if not cluster.workers[host].facts.features]
    return list(dict.fromkeys([*sample, *older]))


def _sample(hosts: list[str]) -> list[str]:
    """Pick hosts from all over a fleet, and the same each time, so that answers can be reused."""
    return sorted(hosts, key=lambda host: crc32(host.encode()))[:_HOSTS_PROBED_FIRST]


async def _test_network(broker: Broker, draft: JobDraft) -> dict[str, ProbeResult]:
    """Have the hosts that a multi-node job would get call each other, and return their results."""
    hosts = multi_node.hosts_to_test(await broker.writer.read_scheduled(), draft)
    listening = await broker.probes.ask([(Probe(id="", listen=True), hosts)])
    probes = multi_node.connection_probes(await broker.writer.read(), hosts, listening)
    return await broker.probes.ask(probes, _CONNECT_PROBE_TIMEOUT_S)


def _probes_for(cluster: Cluster, draft: JobDraft) -> list[tuple[Probe, list[str]]]:
    """Return the probes that the preflight needs, each with the hosts to send it to.

    Each Slurm partition gets a probe of its own, and ordinary hosts of one mode share one.
    """
    workers = preflight.workers_to_probe(cluster, draft)
    groups = [[worker] for worker in workers if worker.facts.partition]
    ordinary_hosts = [worker for worker in workers if not worker.facts.partition]
    for as_owner in {worker.facts.run_as_owner for worker in ordinary_hosts}:
        groups.append([each for each in ordinary_hosts if each.facts.run_as_owner == as_owner])
    probes = []
    for group in groups:
        probe = preflight.build_probe(draft, group[0])
        if probe.cmd or probe.cwd or probe.folders or probe.claim or probe.account:
            probes.append((probe, [worker.host for worker in group]))
    return probes


class _StoredFiles(NamedTuple):
    """Where a request's files are in the blob store."""

    manifest_digest: str
    inline_digests: dict[str, str]
    """By path. These take the place of the files' text in the stored request."""


async def _stage_files(broker: Broker, draft: JobDraft, *, dry_run: bool) -> None:
    """Store a draft's files and link them to the draft. A failure is added as a problem."""
    request = draft.spec.request
    try:
        stored = await asyncio.to_thread(_store_files, broker.blobs, request, dry_run=dry_run)
    except (Refused, NotFound) as error:
        draft.refuse("snapshot" if request.snapshot else "files", str(error))
        return
    draft.spec.manifest = stored.manifest_digest
    draft.spec.request = request.model_copy(update={"files": stored.inline_digests})


def _store_files(blobs: BlobStore, request: JobRequest, *, dry_run: bool) -> _StoredFiles:
    """Store a request's snapshot and inline files as one manifest. A dry run only hashes them."""
    put = _sha256 if dry_run else blobs.put
    snapshot = blobs.manifest(request.snapshot) if request.snapshot else Manifest(files=[])
    if request.snapshot and not request.files:
        return _StoredFiles(request.snapshot, {})
    contents = {path: text.encode() for path, text in request.files.items()}
    digests = {path: put(data) for path, data in contents.items()}
    files = [file for file in snapshot.files if file.path not in contents]
    for path, data in contents.items():
        is_script = data.startswith(b"#!")
        files.append(
            StagedFile(path=path, digest=digests[path], size=len(data), executable=is_script)
        )
    manifest = validated(Manifest, {"files": files, "workdir": snapshot.workdir})
    return _StoredFiles(put(manifest.model_dump_json().encode()), digests)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
