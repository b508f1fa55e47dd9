"""Starts and stops the broker's background tasks, and holds the periodic ones.

They fire job timers, reload the config, notice silent workers, keep the forecast fresh, save
telemetry, and delete what has been kept for as long as the config says.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial

from gpudeck.errors import GpudeckError, Unreachable
from gpudeck.models.state import State
from gpudeck_broker.core import idle, timers, transfers, workers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.environments import masked
from gpudeck_broker.core.model import Worker
from gpudeck_broker.service import bookings
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.idempotency import IDEMPOTENCY_TTL_S
from gpudeck_broker.service.leadership import STANDBY
from gpudeck_broker.service.settings import BrokerSettings
from gpudeck_broker.service.views import forget_requests

log = logging.getLogger(__name__)

_PeriodicTask = Callable[[Broker], Awaitable[None]]
_LogIds = list[tuple[int, str]]
"""The job id and the attempt key of each log."""

_TICK_S = 0.2
_MAX_FORECAST_AGE_S = 10
_MAX_RETENTION_INTERVAL_S = 600
_UPLOAD_GRACE_S = 3600
_WORKER_SAMPLES_KEPT_S = 30 * 86400


@asynccontextmanager
async def running(broker: Broker) -> AsyncIterator[None]:
    """Load the broker's state and run its background tasks; on exit, close the database."""
    tasks: list[asyncio.Task[None]] = []
    try:
        await broker.leadership.start()
        loops = [
            broker.writer.run(),
            broker.leadership.run(),
            broker.leadership.keep_lease(),
            _count_awake_time(broker),
            _repeat(_TICK_S, broker, _fire_timers),
            _repeat(_TICK_S, broker, _reload_config),
            _repeat(2 * _TICK_S, broker, _handle_silent_workers),
            _repeat(1, broker, _review_queue),
            _repeat(1, broker, _review_idle_jobs),
            _repeat(1, broker, lambda broker: broker.idle_shells.review()),
            _repeat(1, broker, _review_transfers),
            _repeat(1, broker, bookings.review),
            _repeat(1, broker, _update_monitoring),
            _enforce_retention(broker),
        ]
        tasks = [asyncio.create_task(loop) for loop in loops]
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.to_thread(broker.writer.close)


async def stop(broker: Broker) -> None:
    """Save the telemetry and let a commit finish, then end every open request."""
    with suppress(GpudeckError):
        await broker.telemetry.save(everything=True)
        await broker.job_metrics.save(everything=True)
        await broker.outside_use.save()
        await broker.writer.read_committed()
    broker.leadership.resign()


async def _repeat(interval_s: float, broker: Broker, task: _PeriodicTask) -> None:
    while True:
        await asyncio.sleep(interval_s)
        await _run_logging_errors(broker, task)


async def _run_logging_errors(broker: Broker, task: _PeriodicTask) -> None:
    try:
        await task(broker)
    except Unreachable:
        pass  # `Leadership` logs the outage, once
    except GpudeckError as error:
        log.warning("%s", error)
    except Exception:
        log.exception("A maintenance task failed; it will be tried again.")


# The queue, the config and monitoring


async def _fire_timers(broker: Broker) -> None:
    """Look again at queued jobs whose timer has run out."""
    cluster = broker.writer.peek()
    if cluster.waiting.timers.earliest_at <= cluster.now:
        await broker.writer.write(timers.fire_due_timers)


async def _review_queue(broker: Broker) -> None:
    """While jobs wait, run a scheduling pass, spill jobs to Slurm and refresh the forecast.

    Waiting alone changes who may start, and the next reader should find a recent forecast.
    """
    cluster = await broker.writer.read_committed()
    if cluster.prefetching_hosts:  # a pass finds out that a job taken for short is running on
        broker.writer.request_scheduling()
    # The comparison of sizes spares a long queue the scan.
    if len(cluster.jobs) <= len(cluster.attempts) and all(j.live for j in cluster.jobs.values()):
        return
    broker.writer.request_scheduling()
    if cluster.waiting.spillable:
        forecast = broker.forecasts.current(cluster)
        await broker.writer.write(lambda cluster: timers.spill_to_slurm(cluster, forecast))
    elif broker.forecasts.age_s(cluster) > _MAX_FORECAST_AGE_S:
        broker.forecasts.current(cluster)


async def _review_transfers(broker: Broker) -> None:
    """Look after the jobs that take inputs, and the preempted ones that could move."""
    waiting = broker.writer.peek().waiting
    if waiting.with_inputs or waiting.movable:
        await broker.writer.write(transfers.review)


async def _review_idle_jobs(broker: Broker) -> None:
    policy = broker.config.settings.idle
    if idle.needs_review(await broker.writer.read_committed(), policy):
        await broker.writer.write(lambda cluster: idle.review(cluster, policy))


async def _reload_config(broker: Broker) -> None:
    before = broker.config.settings
    if broker.config.reload():
        await broker.writer.read_committed()
        broker.writer.write_volatile(broker.config.apply_policy)
        broker.worker_views.reset()
        broker.writer.request_scheduling()
        changes = broker.config.settings.changes_since(before)
        if changes:
            await broker.writer.write(
                lambda cluster: cluster.emit("config_changed", changes=changes)
            )


async def _update_monitoring(broker: Broker) -> None:
    broker.metrics.flush()
    broker.job_metrics.publish(is_behind=broker.background.is_behind)
    await broker.logs.check_free_space()
    broker.writer.check_writable()
    await broker.telemetry.save()
    await broker.job_metrics.save()
    await broker.outside_use.maintain()


# Silent workers


async def _count_awake_time(broker: Broker) -> None:
    """Advance the clock of agents' silence, but only while this broker can serve them."""
    loop = asyncio.get_running_loop()
    while True:
        before = loop.time()
        await asyncio.sleep(_TICK_S)
        if broker.writer.fault == STANDBY:
            broker.sessions.forget_all()
        elif not broker.writer.fault:
            broker.sessions.add_awake_time(loop.time() - before)


async def _handle_silent_workers(broker: Broker) -> None:
    """Mark each silent worker as stale, later as offline, and in the end give up its jobs."""

    def change(cluster: Cluster) -> None:
        # Decided again here, since a heartbeat may have come while this write was queued.
        for worker in list(cluster.workers.values()):
            transition = _due_transition(broker, worker)
            if transition:
                transition(cluster)

    if any(_due_transition(broker, worker) for worker in broker.writer.peek().workers.values()):
        await broker.writer.write(change)


def _due_transition(broker: Broker, worker: Worker) -> Callable[[Cluster], None] | None:
    """Return the change that a worker's silence calls for now, if any."""
    settings = broker.config.broker
    silent_s = broker.sessions.silent_s(worker.host)
    if silent_s < settings.stale_after_s:
        return None
    if worker.state == "online":
        return lambda cluster: workers.mark_silent(cluster, worker, "stale")
    if worker.state == "stale" and silent_s >= settings.offline_after_s:
        return lambda cluster: workers.mark_silent(cluster, worker, "offline")
    if silent_s < settings.give_up_after_s:
        return None
    has_live_attempts = any(not attempt.given_up for attempt in worker.attempts.values())
    if has_live_attempts or not broker.sessions.is_given_up(worker.host):
        return partial(_give_up_worker, broker, worker, silent_s)
    return None


def _give_up_worker(broker: Broker, worker: Worker, silent_s: float, cluster: Cluster) -> None:
    workers.give_up_after_silence(cluster, worker, silent_s)
    broker.sessions.mark_given_up(worker.host)


# Retention. Rows are deleted in small transactions, between which the writer commits.


async def _enforce_retention(broker: Broker) -> None:
    """Periodically erase and delete what is older than the config's `keep_*` settings."""
    steps = (_erase_environments, _prune_logs, _prune_jobs, _prune_other_rows, _prune_blobs)
    # The first run comes after a tenth of the interval.
    last_run_at = broker.writer.clock() - _retention_interval_s(broker.config.broker) * 0.9
    while True:
        await asyncio.sleep(0.5)
        elapsed_s = abs(broker.writer.clock() - last_run_at)
        if elapsed_s >= _retention_interval_s(broker.config.broker) and broker.writer.cluster:
            last_run_at = broker.writer.clock()
            # Each is tried though another fails: on a full disk, removing files may make room.
            for step in steps:
                await _run_logging_errors(broker, step)


def _retention_interval_s(settings: BrokerSettings) -> float:
    """Return a tenth of the shortest retention period, but from one second to ten minutes."""
    periods_s = [settings.keep_env_s, settings.keep_files_s, settings.keep_logs_s]
    if settings.keep_jobs_s is not None:
        periods_s.append(settings.keep_jobs_s)
    return max(1, min(_MAX_RETENTION_INTERVAL_S, min(periods_s) / 10))


async def _erase_environments(broker: Broker) -> None:
    """Erase the values of ended jobs' environment variables, in the database and in memory."""
    writer = broker.writer
    before = writer.clock() - broker.config.broker.keep_env_s
    while spec_ids := await writer.run_between_commits(writer.database.erase_env, before):
        broker.records.reset()
        await writer.read_committed()
        writer.write_volatile(partial(_erase_environments_in_memory, set(spec_ids)))
        forget_requests()


def _erase_environments_in_memory(spec_ids: set[int], cluster: Cluster) -> None:
    for spec in {job.spec for job in cluster.recent.values()}:
        if spec.id in spec_ids:
            spec.request = spec.request.model_copy(update={"env": masked(spec.request.env, "")})
            spec.env_erased = True


async def _prune_logs(broker: Broker) -> None:
    writer = broker.writer
    before = writer.clock() - broker.config.broker.keep_logs_s
    while logs := await writer.run_between_commits(writer.database.logs_to_prune, before):
        await asyncio.to_thread(_remove_log_files, broker, logs)
        await writer.run_between_commits(writer.database.mark_logs_pruned, [key for _, key in logs])
        broker.records.reset()


async def _prune_jobs(broker: Broker) -> None:
    """Delete old ended jobs with their logs, and take them out of memory's counts and lists."""
    writer = broker.writer
    keep_s = broker.config.broker.keep_jobs_s
    if keep_s is None:
        return
    before = writer.clock() - keep_s

    def delete_batch() -> tuple[_LogIds, Counter[State]]:
        return writer.database.prune_jobs(before), broker.history.state_counts()

    while True:
        cluster = await writer.read_committed()
        deleted = Counter(cluster.state_counts)
        # One call on the writing thread, so that no commit falls between the two counts.
        logs, remaining = await writer.run_between_commits(delete_batch)
        deleted.subtract(remaining)
        if writer.cluster is cluster:  # a cluster that was loaded since has the right counts
            writer.write_volatile(partial(_subtract_state_counts, deleted))
        await asyncio.to_thread(_remove_log_files, broker, logs)
        if not any(deleted.values()):
            return
        broker.records.reset()
        recent_ids = list((await writer.read_committed()).recent)
        kept_ids = {job.id for job in await asyncio.to_thread(broker.history.jobs, recent_ids)}
        writer.write_volatile(partial(_forget_recent_jobs, set(recent_ids) - kept_ids))


def _subtract_state_counts(deleted: Counter[State], cluster: Cluster) -> None:
    cluster.state_counts.subtract(deleted)


def _forget_recent_jobs(job_ids: Iterable[int], cluster: Cluster) -> None:
    for job_id in job_ids:
        cluster.recent.pop(job_id, None)


def _remove_log_files(broker: Broker, logs: _LogIds) -> None:
    for _, key in logs:
        broker.logs.files.remove(key)


async def _prune_other_rows(broker: Broker) -> None:
    """Delete expired idempotency records, old samples of workers, outside use and bookings."""
    writer = broker.writer
    database = writer.database
    now = writer.clock()
    while await writer.run_between_commits(
        database.prune_idempotency_records, now - IDEMPOTENCY_TTL_S
    ):
        pass
    samples_before = now - _WORKER_SAMPLES_KEPT_S
    while await writer.run_between_commits(database.prune_worker_samples, samples_before):
        pass
    keep_s = broker.config.broker.keep_jobs_s
    while keep_s and await writer.run_between_commits(database.prune_outside_use, now - keep_s):
        pass
    if keep_s:
        await writer.run_between_commits(database.prune_bookings, now - keep_s)


async def _prune_blobs(broker: Broker) -> None:
    """Delete staged files that no recent job uses. A fresh upload may still get its job."""
    now = broker.writer.clock()
    used_since = now - broker.config.broker.keep_files_s
    in_use = await asyncio.to_thread(broker.history.manifests_in_use, used_since)
    await asyncio.to_thread(broker.blobs.collect_garbage, in_use, now - _UPLOAD_GRACE_S)
