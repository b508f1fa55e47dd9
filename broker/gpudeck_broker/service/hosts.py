"""Carries out users' requests about workers: list, drain, delete, adopt a process, fetch files."""

from collections.abc import AsyncIterator

from msgspec import Raw

from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.agent import Probe, ProbeResult
from gpudeck.models.preflight import Choices
from gpudeck.models.worker import Adopt, Drain
from gpudeck_broker.core import bookings, rules, submission, workers
from gpudeck_broker.core.accounts import account_of
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict
from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.card_kinds import short_model
from gpudeck_broker.service.auth import check_owner
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.records import check_rank
from gpudeck_broker.service.views import View

_PROBE_TIMEOUT_S = 8


async def list_workers(broker: Broker) -> list[Raw]:
    """Return every known worker, in order of name."""
    cluster = await broker.writer.read()
    return [broker.worker_views.encoded(cluster, host) for host in sorted(cluster.workers)]


async def get_choices(broker: Broker) -> Choices:
    """Return the hosts, tags, projects and profiles that a request can name."""
    cluster = await broker.writer.read()
    presets = broker.config.settings.presets
    recent_projects = {job.spec.request.project for job in cluster.recent.values()}
    tags: set[str] = set()
    models: set[str] = set()
    for worker in cluster.workers.values():
        tags.update(worker.facts.tags)
        models.update(card.model for card in worker.reading.cards)
    return Choices(
        hosts=sorted(cluster.workers),
        tags=sorted(tags),
        gpu_models=sorted(set(map(short_model, models))),
        projects=sorted({*presets.projects, *filter(None, recent_projects)}),
        profiles=sorted(presets.profiles),
    )


async def drain(broker: Broker, caller: Caller, host: str, request: Drain) -> Raw:
    """Start no more jobs on a host or on one of its cards, and return the worker.

    With a time or a duration, plan maintenance instead.
    """
    if request.at or request.duration_s:
        await broker.writer.write(
            lambda cluster: bookings.plan_maintenance(cluster, host, request, caller)
        )
        return await _show_worker(broker, host)
    reason = request.reason or f"drained by {caller.name}"
    await broker.writer.write(
        lambda cluster: workers.drain(cluster, host, request.gpu, reason, by=caller.name)
    )
    return await _show_worker(broker, host)


async def undrain(broker: Broker, caller: Caller, host: str, request: Drain) -> Raw:
    """Use a drained host or card again, end maintenance in progress, and return the worker."""
    if request.at or request.duration_s:
        raise Refused("An undrain takes effect at once; leave out at and duration_s.")

    def change(cluster: Cluster) -> None:
        workers.undrain(cluster, host, request.gpu, by=caller.name)
        bookings.end_maintenance(cluster, host, request.gpu, caller.name)

    await broker.writer.write(change)
    return await _show_worker(broker, host)


async def delete_worker(broker: Broker, caller: Caller, host: str) -> None:
    """Forget a silent worker, and give up its jobs and cancel its bookings."""
    await broker.writer.write(
        lambda cluster: bookings.delete_worker(
            cluster, host, caller.name, is_connected=broker.sessions.is_connected(host)
        )
    )
    broker.sessions.forget(host)


async def adopt_process(broker: Broker, caller: Caller, request: Adopt) -> View:
    """Make a job of a process from outside the queue, once the host has found the process."""
    error = rules.why_not_a_member(caller, broker.config.settings.presets, request.project)
    if error:
        raise Refused(error, 403)
    _check_online(await broker.writer.read(), request.host)
    result = await _probe_host(broker, request.host, Probe(id="", pid=request.pid))
    process = result.process
    if result.refusal or process is None:
        raise Refused(result.refusal or f"{request.host} has no process {request.pid}.")
    account = account_of(broker.writer.peek(), caller.name)
    if caller.role != "admin" and process.user != account:
        raise Refused(
            f"Process {request.pid} on {request.host} does not belong to your account, {account}; "
            "ask its owner or an admin to adopt it.",
            403,
        )
    job = await broker.writer.write(
        lambda cluster: submission.adopt(cluster, request, process, caller.name)
    )
    return show_job(broker, await broker.records.job(job.id))


async def fetch_files(
    broker: Broker,
    caller: Caller,
    job_id: int,
    path: str | None,
    *,
    checkpoint: bool,
    rank: int = 0,
) -> AsyncIterator[bytes]:
    """Stream a tar of the job's private folder or of its checkpoint folder."""
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    cwd = job.spec.request.cwd
    if cwd and not checkpoint:
        hint = (
            " Use --checkpoint to fetch its checkpoint." if job.adjustments.checkpoint_dir else ""
        )
        raise Conflict(f"Job {job_id} has no private folder; what it wrote is in {cwd}.{hint}")
    host = await _host_with_files(broker, job, rank)
    _check_online(broker.writer.peek(), host)
    if checkpoint:
        # An agent that does not know checkpoint fetches would send the private folder instead.
        result = await _probe_host(
            broker, host, Probe(id="", job_key=job_key(job), account=job.spec.login)
        )
        if result.has_checkpoint is None:
            raise Conflict(f"The agent on {host} is too old to send a checkpoint; upgrade it.")
    return await broker.fetches.open(
        host, job_key(job), path, checkpoint=checkpoint, account=job.spec.login
    )


async def _host_with_files(broker: Broker, job: Job, rank: int) -> str:
    """Return the host where a rank of a job would resume, or else the rank's last host."""
    check_rank(job, rank)
    attempts = await broker.records.attempts(job)
    accepted = [each for each in attempts if each.accepted and each.task.rank == rank]
    resume_on = job.adjustments.host_with_files(rank)
    if resume_on:
        return resume_on
    if not accepted:
        raise Conflict(f"Job {job.id} has not run, so it has written nothing.")
    return accepted[-1].task.host


async def _probe_host(broker: Broker, host: str, probe: Probe) -> ProbeResult:
    result = await broker.probes.ask_host(host, probe, _PROBE_TIMEOUT_S)
    if result is None:
        raise Conflict(f"{host} did not answer in time; try again.")
    return result


async def _show_worker(broker: Broker, host: str) -> Raw:
    cluster = await broker.writer.read()
    worker = workers.find_worker(cluster, host)
    return broker.worker_views.encoded(cluster, worker.host)


def _check_online(cluster: Cluster, host: str) -> None:
    refusal = workers.why_not_online(workers.find_worker(cluster, host))
    if refusal:
        raise Conflict(refusal)
