"""The broker's side of the conversation with an agent."""

import asyncio
import time
from collections.abc import Callable
from zlib import crc32

from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.agent import Heartbeat, Orders, Report, Welcome
from gpudeck.units import GIB
from gpudeck.version import __version__
from gpudeck_broker.core import reconcile, workers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.service.auth import check_host
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.sessions import Session

_HEARTBEATS_PER_S = 70
_SHORTEST_HEARTBEAT_S = 2
_RETRY_DISK_S = 1


async def heartbeat(broker: Broker, beat: Heartbeat) -> Welcome:
    """Most change nothing that is stored, and so wait for no commit."""
    writer, stale_after_s = broker.writer, broker.config.broker.stale_after_s
    broker.sessions.greet(cluster := writer.peek(), beat, stale_after_s)
    if workers.needs_commit(cluster.workers.get(beat.host), beat):
        await writer.write(lambda cluster: workers.register(cluster, beat))
        cluster = await writer.readable()
    if worker := cluster.workers.get(beat.host):
        await _take_readings(broker, cluster, worker, beat)
    pause_s = heartbeat_interval_s(len(broker.sessions), stale_after_s)
    if pause_s > _SHORTEST_HEARTBEAT_S:
        pause_s = until_its_turn_s(beat.host, pause_s, time.monotonic())
    return Welcome(version=__version__, heartbeat_s=pause_s)


def heartbeat_interval_s(hosts: int, stale_after_s: float) -> float:
    """Readings are a large fleet's main cost. One lost heartbeat still leaves a host online."""
    usual_s = min(_SHORTEST_HEARTBEAT_S, stale_after_s / 3)
    return max(usual_s, min(hosts / _HEARTBEATS_PER_S, stale_after_s * 0.45))


def until_its_turn_s(host: str, interval_s: float, now: float) -> float:
    """Agents that all came back after a restart would otherwise go on beating together."""
    turn = interval_s * crc32(host.encode()) / 2**32
    left_s = (turn - now) % interval_s
    return left_s if left_s > interval_s / 10 else interval_s


async def next_job(broker: Broker, report: Report, is_listening: Callable[[], bool]) -> Orders:
    session = broker.sessions.find(broker.writer.peek(), report)
    broker.probes.answer(report.host, report.probe_results)
    broker.signals.answer(report.host, report.signal_results)
    if report.serial < session.serial:
        return Orders()
    session.serial, session.is_listening = report.serial, is_listening
    broker.wakeups.wake(("host", report.host))  # releases the request before this one
    try:
        short = await _hear(broker, session, report)
        return await _await_orders(broker, session, report, short)
    finally:
        if session.is_listening is is_listening:
            session.is_listening = None


async def append_log(broker: Broker, caller: Caller, key: str, offset: int, data: bytes) -> int:
    cluster = broker.writer.peek()
    if attempt := cluster.attempts.get(key):
        check_host(caller, attempt.task.host)
        return await broker.logs.append(attempt, offset, data)
    if key in cluster.closed_keys:
        return await asyncio.to_thread(broker.logs.files.size, key)
    raise Refused("The broker has no such live attempt; report it first.", 404)


async def _take_readings(broker: Broker, cluster: Cluster, worker: Worker, beat: Heartbeat) -> None:
    if workers.take_readings(cluster, worker, beat) and cluster.jobs:
        broker.writer.want_pass()
    broker.telemetry.record(worker, beat, cluster.now)
    broker.stream.worker_changed(worker.host)
    if not broker.writer.fault and workers.new_flags(worker):
        await broker.writer.write(_for(beat.host, _flag))


def _flag(cluster: Cluster, worker: Worker) -> None:
    workers.flag(cluster, workers.new_flags(worker))


def _for(host: str, change: Callable[[Cluster, Worker], None]) -> Callable[[Cluster], None]:
    return lambda cluster: change(cluster, workers.find_worker(cluster, host))


async def _hear(broker: Broker, session: Session, report: Report) -> dict[str, int | None]:
    """Applies the report, but for the ends whose logs are short. Returns those."""
    cluster = await broker.writer.settled()
    worker = workers.find_worker(cluster, report.host)
    if keys := reconcile.unfamiliar(cluster, worker, report):
        found = await asyncio.to_thread(_stored_attempts, broker, keys)
        await broker.writer.write(_for(report.host, lambda c, w: reconcile.recall(c, w, found)))
    elif not reconcile.has_news(worker, report):
        session.applied = max(session.applied, report.serial)
        return {}
    ends = [(a.key, a.end) for a in report.attempts if a.end and a.key in worker.attempts]
    short = await broker.logs.seal(ends)
    held = [a.model_copy(update={"end": None}) if a.key in short else a for a in report.attempts]
    heard = report.model_copy(update={"attempts": held}) if short else report

    def apply(cluster: Cluster, worker: Worker) -> None:
        if report.serial >= session.applied:
            session.applied = report.serial
            reconcile.apply(cluster, worker, heard)

    await broker.writer.write(_for(report.host, apply))
    return short


def _stored_attempts(broker: Broker, keys: list[str]) -> dict[str, Attempt]:
    known = broker.history.known_attempts(keys)
    job_ids = {int(key.partition(".")[0]) for key in known}
    attempts = (attempt for job_id in job_ids for attempt in broker.history.attempts(job_id))
    return {attempt.key: attempt for attempt in attempts if attempt.key in known}


async def _await_orders(
    broker: Broker, session: Session, report: Report, short: dict[str, int | None]
) -> Orders:
    deadline = time.monotonic() + min(report.wait_s, _RETRY_DISK_S if short else report.wait_s)
    cap_bytes = int(broker.config.broker.log_cap_gb * GIB)
    while True:
        cluster = await broker.writer.settled()
        # An attempt that is not offered to an agent that has gone can still go elsewhere.
        if session.serial != report.serial or not (session.is_listening and session.is_listening()):
            return Orders()
        worker = workers.find_worker(cluster, report.host)
        orders = reconcile.orders(cluster, worker, report, cap_bytes)
        orders.resend = {key: size for key, size in short.items() if size is not None}
        orders.probes = broker.probes.take(report.host)
        orders.fetches = broker.fetches.take(report.host)
        orders.signals = broker.signals.take(report.host)
        if any(vars(orders).values()) or (left_s := deadline - time.monotonic()) <= 0:
            return orders
        await broker.wakeups.wait(left_s, ("host", report.host))
