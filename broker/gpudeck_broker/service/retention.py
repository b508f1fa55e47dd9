"""Erases and deletes what has been kept as long as the config says."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from gpudeck.wire.state import State
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.receipts import RECEIPTS_KEPT_S
from gpudeck_broker.service.settings import BrokerSettings

_LONGEST_PAUSE_S = 600
_UPLOAD_GRACE_S = 3600
_WORKER_SAMPLES_KEPT_S = 30 * 86400


def pause_s(settings: BrokerSettings) -> float:
    times = (settings.keep_env_s, settings.keep_files_s, settings.keep_logs_s, settings.keep_jobs_s)
    return max(1, min(_LONGEST_PAUSE_S, *(time / 10 for time in times if time is not None)))


async def _prune_logs(broker: Broker) -> None:
    database, run = broker.writer.database, broker.writer.between_commits
    before = broker.writer.clock() - broker.config.broker.keep_logs_s
    while logs := await run(database.logs_to_prune, before):
        await asyncio.to_thread(_remove_logs, broker, logs)
        await run(database.mark_pruned, [key for _, key in logs])
        broker.records.reset()


async def _prune_records(broker: Broker) -> None:
    now, database = broker.writer.clock(), broker.writer.database
    run = broker.writer.between_commits
    while await run(database.prune_receipts, now - RECEIPTS_KEPT_S):
        pass
    while await run(database.prune_worker_samples, now - _WORKER_SAMPLES_KEPT_S):
        pass


async def _collect_blobs(broker: Broker) -> None:
    now, kept_s = broker.writer.clock(), broker.config.broker.keep_files_s
    in_use = await asyncio.to_thread(broker.history.manifests_in_use, now - kept_s)
    await asyncio.to_thread(broker.blobs.collect, in_use, now - _UPLOAD_GRACE_S)


async def _erase_env(broker: Broker) -> None:
    writer = broker.writer
    before = writer.clock() - broker.config.broker.keep_env_s
    while erased := set(await writer.between_commits(writer.database.erase_env, before)):
        broker.records.reset()
        for spec in {job.spec for job in (await writer.settled()).recent.values()}:
            if spec.id in erased:
                spec.request.env, spec.env_erased = dict.fromkeys(spec.request.env, ""), True


async def _prune_jobs(broker: Broker) -> None:
    writer, kept_s = broker.writer, broker.config.broker.keep_jobs_s
    if kept_s is None:
        return
    before = writer.clock() - kept_s
    while True:
        cluster = await writer.settled()
        counted = Counter(cluster.state_counts)
        # One call on the writing thread, so that no commit falls between it and `counted`.
        logs, left = await writer.between_commits(_prune_batch, broker, before)
        counted.subtract(left)
        cluster.state_counts.subtract(counted)
        await asyncio.to_thread(_remove_logs, broker, logs)
        if not any(counted.values()):
            return
        broker.records.reset()
        recent = list((await writer.settled()).recent)
        kept = {job.id for job in await asyncio.to_thread(broker.history.jobs, recent)}
        for job_id in set(recent) - kept:
            cluster.recent.pop(job_id, None)


def _prune_batch(broker: Broker, before: float) -> tuple[list[tuple[int, str]], Counter[State]]:
    return broker.writer.database.prune_jobs(before), broker.history.state_counts()


def _remove_logs(broker: Broker, logs: Iterable[tuple[int, str]]) -> None:
    for _, key in logs:
        broker.logs.files.remove(key)


STEPS = (_erase_env, _prune_logs, _prune_jobs, _prune_records, _collect_blobs)
"""Each is tried though another fails: on a full disk, removing files may be what makes room."""
