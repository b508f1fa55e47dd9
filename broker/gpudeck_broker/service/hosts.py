"""What users ask of workers: to list, drain or forget them, adopt a process, or send files."""

from collections.abc import AsyncIterator

from msgspec import Raw

from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.agent import Probe
from gpudeck.models.preflight import Choices
from gpudeck.models.worker import Adopt, Drain
from gpudeck_broker.core import submission, workers
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.service.auth import check_owner
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.views import View

_PROBE_PATIENCE_S = 8


async def list_workers(broker: Broker) -> list[Raw]:
    cluster = await broker.writer.readable()
    return [broker.worker_views.encoded(cluster, host) for host in sorted(cluster.workers)]


async def choices(broker: Broker) -> Choices:
    cluster, presets = await broker.writer.readable(), broker.config.settings.presets
    used = {job.spec.request.project for job in cluster.recent.values()}
    return Choices(
        hosts=sorted(cluster.workers),
        tags=sorted({tag for worker in cluster.workers.values() for tag in worker.facts.tags}),
        projects=sorted({*presets.projects, *filter(None, used)}),
        profiles=sorted(presets.profiles),
    )


async def drain(broker: Broker, caller: Caller, host: str, wish: Drain) -> Raw:
    reason = wish.reason or f"drained by {caller.name}"
    await broker.writer.write(lambda cluster: workers.drain(cluster, host, wish.gpu, reason))
    return await _show(broker, host)


async def undrain(broker: Broker, host: str, wish: Drain) -> Raw:
    await broker.writer.write(lambda cluster: workers.undrain(cluster, host, wish.gpu))
    return await _show(broker, host)


async def delete(broker: Broker, caller: Caller, host: str) -> None:
    await broker.writer.write(lambda cluster: workers.delete(cluster, host, caller.name))
    broker.sessions.forget(host)


async def adopt(broker: Broker, caller: Caller, wish: Adopt) -> View:
    _check_online(await broker.writer.readable(), wish.host)
    question = Probe(id="", pid=wish.pid), [wish.host]
    answer = (await broker.probes.ask([question], _PROBE_PATIENCE_S)).get(wish.host)
    if answer is None:
        raise Refused(f"{wish.host} did not answer in time; try again.", 409)
    process = answer.process
    if answer.refusal or process is None:
        raise Refused(answer.refusal or f"{wish.host} has no process {wish.pid}.")
    job = await broker.writer.write(lambda c: submission.adopt(c, wish, process, caller.name))
    return show_job(broker, await broker.records.job(job.id))


async def fetch(
    broker: Broker, caller: Caller, job_id: int, path: str | None, *, checkpoint: bool
) -> AsyncIterator[bytes]:
    """Stream a tar of the job's private folder or of its checkpoint folder."""
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    if not checkpoint and (cwd := job.spec.request.cwd):
        hint = " --checkpoint fetches its checkpoint." if job.adjustments.checkpoint_dir else ""
        raise Refused(f"Job {job_id} has no private folder; what it wrote is in {cwd}.{hint}", 409)
    hosts = [
        attempt.task.host for attempt in await broker.records.attempts(job) if attempt.accepted
    ]
    host = job.adjustments.resume_on or (hosts[-1] if hosts else None)
    if host is None:
        raise Refused(f"Job {job_id} has not run, so it has written nothing.", 409)
    _check_online(broker.writer.peek(), host)
    if checkpoint:
        await _check_sends_checkpoints(broker, host, job_key(job))
    return await broker.fetches.open(host, job_key(job), path, checkpoint=checkpoint)


async def _check_sends_checkpoints(broker: Broker, host: str, key: str) -> None:
    """An agent that does not know checkpoint fetches would send the private folder instead."""
    question = Probe(id="", job_key=key), [host]
    answer = (await broker.probes.ask([question], _PROBE_PATIENCE_S)).get(host)
    if answer is None:
        raise Refused(f"{host} did not answer in time; try again.", 409)
    if answer.has_checkpoint is None:
        raise Refused(f"The agent on {host} is too old to send a checkpoint; upgrade it.", 409)


async def _show(broker: Broker, host: str) -> Raw:
    cluster = await broker.writer.readable()
    return broker.worker_views.encoded(cluster, workers.find_worker(cluster, host).host)


def _check_online(cluster: Cluster, host: str) -> None:
    if (state := workers.find_worker(cluster, host).state) != "online":
        raise Refused(f"{host} is {state}; try again when its agent is back.", 409)
