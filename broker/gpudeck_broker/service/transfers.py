"""Relays a job's files from the agent that has them to the agent that is about to start a job."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from gpudeck.errors import Refused, Unreachable
from gpudeck.models.access import Caller
from gpudeck.models.agent import Probe, ProbeResult
from gpudeck.units import GIB, format_size
from gpudeck_broker.core import lifecycle, transfers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.model import Attempt, FileSource
from gpudeck_broker.service.auth import check_host
from gpudeck_broker.service.broker import Broker

_MEASURE_TIMEOUT_S = 40
_HOST_CHECK_S = 0.5
_EMPTY_TAR = bytes(1024)


class Download(NamedTuple):
    """A tar stream, and the total size of the files in it."""

    chunks: AsyncIterator[bytes]
    size: int


async def open_download(
    broker: Broker, caller: Caller, key: str, job_id: int, *, checkpoint: bool
) -> Download:
    """Stream to an attempt's agent the outputs of one of its inputs, or its own job's files.

    `Unreachable` tells the agent to try again, and `Refused` that the job cannot start.
    """
    cluster = await broker.writer.read_committed()
    attempt = cluster.attempts.get(key)
    if attempt is None:
        raise NotFound("The broker has no such live attempt.")
    check_host(caller, attempt.task.host)
    source = _source_for(attempt, job_id, checkpoint=checkpoint)
    is_move = job_id == attempt.job.id
    found = await _measure(broker, attempt, source)
    if found.refusal:
        raise Refused(f"Cannot get the files of job {job_id} from {source.host}. {found.refusal}")
    sizes = [found.private_bytes, found.checkpoint_bytes if is_move else None]
    if sizes == [None, None]:
        cause = found.account_flaw or "it wrote none, or they expired"
        raise NotFound(f"{source.host} has no files of job {job_id}: {cause}.")
    total_gb = sum(filter(None, sizes)) / GIB
    limit_gb = broker.config.broker.max_transfer_gb
    if total_gb > limit_gb:
        raise Refused(
            f"The files of job {job_id} are {format_size(total_gb)}, over the limit of "
            f"{format_size(limit_gb)}; raise max_transfer_gb in the broker's config."
        )
    size = found.checkpoint_bytes if checkpoint else found.private_bytes
    if size is None:
        return Download(_no_files(), 0)
    try:
        chunks = await broker.fetches.open(
            source.host, source.job_key, None, checkpoint=checkpoint, account=source.account
        )
    except Conflict as timeout:
        raise Unreachable(str(timeout)) from None
    return Download(chunks, size)


def _source_for(attempt: Attempt, job_id: int, *, checkpoint: bool) -> FileSource:
    """Return the files that an agent asks for, if its attempt was granted them."""
    job = attempt.job
    if job_id == job.id and job.adjustments.moves_to == attempt.task.host:
        source = transfers.source_of(job)
    else:
        granted = () if checkpoint else job.adjustments.inputs
        source = next((each for each in granted if each.job_id == job_id), None)
    if source is None or attempt.started_at is not None:
        raise Refused(f"Job {job.id} takes no files from job {job_id}.", 403)
    return source


async def _measure(broker: Broker, attempt: Attempt, source: FileSource) -> ProbeResult:
    """Ask a host for the size of a job's files, for as long as that host is online."""
    await _check_source_host(broker, attempt, source)
    probe = Probe(id="", job_key=source.job_key, account=source.account, measure=True)
    answer = asyncio.create_task(broker.probes.ask_host(source.host, probe, _MEASURE_TIMEOUT_S))
    try:
        while not answer.done():
            await asyncio.wait([answer], timeout=_HOST_CHECK_S)
            await _check_source_host(broker, attempt, source)
    finally:
        answer.cancel()
    found = answer.result()
    if found is None:
        raise Unreachable(f"{source.host} has not answered.")
    return found


async def _check_source_host(broker: Broker, attempt: Attempt, source: FileSource) -> None:
    """Check that a host can send files, and put the job back in the queue if the host is away."""
    worker = broker.writer.peek().workers.get(source.host)
    if worker and worker.state == "online":
        if not transfers.can_transfer(worker):
            raise Refused(f"The agent on {source.host} is too old to send files; upgrade it.")
        return

    def give_back_cards(cluster: Cluster) -> None:
        # An attempt that is preempted before it starts is undone, and does not count.
        live = cluster.attempts.get(attempt.key)
        if live and live.stop is None:
            lifecycle.preempt(cluster, live, f"the absence of {source.host}")

    await broker.writer.write(give_back_cards)
    raise Unreachable(f"{source.host} is not responding.")


async def _no_files() -> AsyncIterator[bytes]:
    yield _EMPTY_TAR
