"""What a broker does unasked, and the span of its life.

Erases and deletes what has been kept as long as the config says.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial

from gpudeck.errors import GpudeckError, Unreachable
from gpudeck.models.state import State
from gpudeck_broker.core import timers, workers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Worker
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.idempotency import RECEIPTS_KEPT_S
from gpudeck_broker.service.leadership import STANDBY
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


log = logging.getLogger(__name__)

_TICK_S = 0.2
_OLDEST_FORECAST_S = 10


@asynccontextmanager
async def running(broker: Broker) -> AsyncIterator[None]:
    tasks: list[asyncio.Task[None]] = []
    try:
        await broker.leadership.start()
        loops = [
            broker.writer.run(),
            broker.leadership.run(),
            broker.leadership.notice_freezes(),
            _count_time(broker),
            _every(_TICK_S, broker, _ring_alarms),
            _every(_TICK_S, broker, _reload_config),
            _every(2 * _TICK_S, broker, _notice_silence),
            _every(1, broker, _look_ahead),
            _every(1, broker, _keep_books),
            _tidy(broker),
        ]
        tasks = [asyncio.create_task(loop) for loop in loops]
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.to_thread(broker.writer.close)


async def stop(broker: Broker) -> None:
    """Lets a commit finish, then turns every open request away."""
    with suppress(GpudeckError):
        await broker.telemetry.save(everything=True)
        await broker.writer.settled()
    broker.leadership.resign()


async def _every(
    seconds: float, broker: Broker, chore: Callable[[Broker], Awaitable[None]]
) -> None:
    while True:
        await asyncio.sleep(seconds)
        await _try(broker, chore)


async def _try(broker: Broker, chore: Callable[[Broker], Awaitable[None]]) -> None:
    try:
        await chore(broker)
    except Unreachable:
        pass
    except GpudeckError as error:
        log.warning("%s", error)
    except Exception:
        log.exception("A chore failed; it will be tried again.")


async def _count_time(broker: Broker) -> None:
    loop = asyncio.get_running_loop()
    while True:
        before = loop.time()
        await asyncio.sleep(_TICK_S)
        if broker.writer.fault == STANDBY:
            broker.sessions.forget_all()
        elif not broker.writer.fault:
            broker.sessions.pass_time(loop.time() - before)


async def _tidy(broker: Broker) -> None:
    last = broker.writer.clock() - pause_s(broker.config.broker) * 0.9
    while True:
        await asyncio.sleep(0.5)
        due = abs(broker.writer.clock() - last) >= pause_s(broker.config.broker)
        if due and broker.writer.cluster:
            last = broker.writer.clock()
            for step in STEPS:
                await _try(broker, step)


async def _ring_alarms(broker: Broker) -> None:
    cluster = broker.writer.peek()
    if cluster.waiting.alarms and cluster.waiting.alarms[0][0] <= cluster.now:
        await broker.writer.write(timers.pass_time)


async def _reload_config(broker: Broker) -> None:
    if broker.config.reload():
        broker.leadership.configure(await broker.writer.settled())
        broker.worker_views.reset()
        broker.writer.want_pass()


async def _look_ahead(broker: Broker) -> None:
    """Waiting alone changes who may start, and the next reader should find a recent forecast."""
    cluster = await broker.writer.settled()
    if len(cluster.jobs) <= len(cluster.attempts) and all(j.live for j in cluster.jobs.values()):
        return
    broker.writer.want_pass()
    if cluster.waiting.spillable:
        forecast = broker.forecasts.current(cluster)
        await broker.writer.write(partial(timers.spill, forecast=forecast))
    elif broker.forecasts.age_s(cluster) > _OLDEST_FORECAST_S:
        broker.forecasts.current(cluster)


async def _keep_books(broker: Broker) -> None:
    broker.metrics.catch_up()
    await broker.logs.check_room()
    broker.writer.check()
    await broker.telemetry.save()


async def _notice_silence(broker: Broker) -> None:
    def change(cluster: Cluster) -> None:
        for worker in list(cluster.workers.values()):
            if step := _next_step(broker, worker):
                step(cluster)

    if any(_next_step(broker, worker) for worker in broker.writer.peek().workers.values()):
        await broker.writer.write(change)


def _next_step(broker: Broker, worker: Worker) -> Callable[[Cluster], None] | None:
    settings, silent_s = broker.config.broker, broker.sessions.silent_s(worker.host)
    if silent_s < settings.stale_after_s:
        return None
    if worker.state == "online":
        return partial(workers.fall_silent, worker=worker, state="stale")
    if worker.state == "stale" and silent_s >= settings.offline_after_s:
        return partial(workers.fall_silent, worker=worker, state="offline")
    awaited = any(not attempt.given_up for attempt in worker.attempts.values())
    if silent_s >= settings.give_up_after_s and (
        awaited or not broker.sessions.is_given_up(worker.host)
    ):
        return partial(_give_up, broker, worker, silent_s)
    return None


def _give_up(broker: Broker, worker: Worker, silent_s: float, cluster: Cluster) -> None:
    workers.give_up_after_silence(cluster, worker, silent_s)
    broker.sessions.give_up(worker.host)
