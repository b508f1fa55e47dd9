"""Handles what agents send: heartbeats, reports of their attempts, and logs.

The broker never calls an agent. Each agent keeps a next-job request open, which carries its report
and is answered when there are orders for it. `core.reconcile` decides what a report changes and
what the orders are; this module does the waiting and the I/O around that.
"""

import asyncio
import time
from collections.abc import Callable
from zlib import crc32

from gpudeck.models.access import Caller
from gpudeck.models.agent import Heartbeat, LogSize, Orders, Report, Welcome
from gpudeck.units import GIB
from gpudeck.version import __version__
from gpudeck_broker.core import nan_runs, reconcile, transfers, workers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import NotFound
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.service.auth import check_host
from gpudeck_broker.service.background_queue import Background
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.logs import IncompleteLogs
from gpudeck_broker.service.sessions import AgentSession

_FLEET_HEARTBEATS_PER_S = 70
_USUAL_HEARTBEAT_S = 2
_INCOMPLETE_LOG_RETRY_S = 1


async def handle_heartbeat(broker: Broker, beat: Heartbeat) -> Welcome:
    """Register a worker or take its readings, and tell its agent when to send the next ones.

    Most heartbeats change nothing that is stored, and so wait for no commit.
    """
    stale_after_s = broker.config.broker.stale_after_s
    cluster = broker.writer.peek()
    broker.sessions.accept_heartbeat(cluster, beat, stale_after_s)
    if workers.heartbeat_needs_commit(cluster.workers.get(beat.host), beat):
        await broker.writer.write(lambda cluster: workers.register(cluster, beat))
        cluster = await broker.writer.read()
    worker = cluster.workers.get(beat.host)
    resend = await _record_readings(broker, worker, beat) if worker else []
    delay_s = heartbeat_interval_s(len(broker.sessions), stale_after_s)
    if delay_s > _USUAL_HEARTBEAT_S:
        delay_s = staggered_delay_s(beat.host, delay_s, time.monotonic())
    keep = transfers.folders_to_keep(cluster, beat.host)
    return Welcome(
        version=__version__,
        drained=bool(worker and (worker.drain_reason is not None or worker.is_in_maintenance())),
        dismissed_faults=worker.dismissed_faults if worker else [],
        heartbeat_s=delay_s,
        resend_metrics=resend,
        keep=keep,
    )


async def handle_report(broker: Broker, report: Report, is_listening: Callable[[], bool]) -> Orders:
    """Apply an agent's report, then wait until the agent has orders or the long poll ends.

    Reports can overtake each other. Each states all that the agent holds, so only the one with
    the highest serial number counts, and an older one is answered with no orders.

    The report's list of attempts is emptied before the wait.
    """
    session = broker.sessions.require(broker.writer.peek(), report)
    broker.probes.accept_results(report.host, report.probe_results)
    broker.signals.accept_results(report.host, report.signal_results)
    if report.serial < session.received_serial:
        return Orders()
    session.received_serial = report.serial
    session.is_listening = is_listening
    broker.wakeups.wake(("host", report.host))  # releases the request before this one
    received_at = time.monotonic()
    try:
        incomplete_logs = await _apply_report(broker, session, report)
        summary = reconcile.summarize(report)
        # Hundreds of requests wait at a time, and the cycle collector would walk all their objects.
        report.attempts.clear()
        orders = await _wait_for_orders(broker, session, report, summary, incomplete_logs)
        if orders.has_start_deadline:
            orders.held_s = time.monotonic() - received_at
        return orders
    finally:
        if session.is_listening is is_listening:
            session.is_listening = None


async def append_log(broker: Broker, caller: Caller, key: str, offset: int, data: bytes) -> LogSize:
    """Write bytes to an open attempt's log, and return the log's size. A closed log stays as is."""
    cluster = broker.writer.peek()
    attempt = cluster.attempts.get(key)
    if attempt:
        check_host(caller, attempt.task.host)
        size = await broker.logs.append(attempt, offset, data)
        pause_s = broker.logs.pacer.pause_after_upload(cluster, attempt, size)
        return LogSize(size=size, pause_s=pause_s)
    if key in cluster.closed_attempt_keys:
        return LogSize(size=await asyncio.to_thread(broker.logs.files.size, key))
    raise NotFound("The broker has no such live attempt; report it first.")


def heartbeat_interval_s(hosts: int, stale_after_s: float) -> float:
    """Return the time between one host's heartbeats, which grows with the fleet.

    Readings are a large fleet's main cost. The interval stays under half of `stale_after_s`, so
    that one lost heartbeat still leaves a host online.
    """
    usual_s = min(_USUAL_HEARTBEAT_S, stale_after_s / 3)
    return max(usual_s, min(hosts / _FLEET_HEARTBEATS_PER_S, stale_after_s * 0.45))


def staggered_delay_s(host: str, interval_s: float, now: float) -> float:
    """Return the time until the host's own slot in the interval, which its name determines.

    Agents that all came back after a restart would otherwise go on sending heartbeats together.
    """
    slot_s = interval_s * crc32(host.encode()) / 2**32
    left_s = (slot_s - now) % interval_s
    return left_s if left_s > interval_s / 10 else interval_s


def _record_metrics(broker: Broker, worker: Worker, beat: Heartbeat, cluster: Cluster) -> list[str]:
    """Take the metrics out of a heartbeat, and return the attempts whose whole series is wanted."""
    resend = []
    for usage in beat.usage:
        report, usage.metrics = usage.metrics, None  # an attempt keeps its latest usage
        attempt = worker.attempts.get(usage.key)
        if report and attempt and broker.job_metrics.record(attempt, report, cluster.now):
            resend.append(usage.key)
    return resend


async def _record_readings(broker: Broker, worker: Worker, beat: Heartbeat) -> list[str]:
    """Keep a heartbeat's readings in memory, and store any resulting warning on a job.

    Returns the keys of the attempts whose whole series of metrics is wanted.
    """

    def update_readings(cluster: Cluster) -> list[str]:
        capacity_changed = workers.record_readings(cluster, worker, beat)
        if capacity_changed and cluster.jobs:
            broker.writer.request_scheduling()
        broker.telemetry.record(worker, beat, cluster.now)
        broker.outside_use.record(worker, cluster.policy, cluster.now)
        # Last, since this takes out the metrics by which `record_readings` sees that a job works.
        return _record_metrics(broker, worker, beat, cluster)

    def store_warnings(cluster: Cluster) -> None:
        current = workers.find_worker(cluster, beat.host)
        nan_runs.review(cluster, current)
        workers.set_job_warnings(cluster, workers.new_job_warnings(current))

    resend = broker.writer.write_volatile(update_readings)
    broker.stream.worker_changed(worker.host)
    has_news = workers.new_job_warnings(worker) or nan_runs.needs_review(worker)
    if has_news and not broker.writer.fault:
        await broker.writer.write(store_warnings)
    return resend


async def _apply_report(broker: Broker, session: AgentSession, report: Report) -> IncompleteLogs:
    """Commit what is new in a report, except the ends of attempts whose logs are incomplete.

    Whoever sees that a job has ended can thus read its whole log. The agent reports those ends
    again, after it has sent the missing bytes.
    """
    cluster = await broker.writer.read_committed()
    worker = workers.find_worker(cluster, report.host)
    keys_to_load = reconcile.keys_to_look_up(cluster, worker, report)
    if keys_to_load:
        await _load_attempts(broker, report.host, keys_to_load)
    elif not reconcile.report_needs_commit(worker, report):
        session.applied_serial = max(session.applied_serial, report.serial)
        return {}
    ends = {
        reported.key: reported.end
        for reported in report.attempts
        if reported.end and reported.key in worker.attempts
    }
    last_metrics = {key: end.metrics for key, end in ends.items() if end.metrics}
    incomplete_logs = await broker.logs.finalize(ends)
    if last_metrics:
        await broker.job_metrics.record_ends(last_metrics)
    accepted = _without_ends(report, incomplete_logs)

    def change(cluster: Cluster) -> None:
        worker = workers.find_worker(cluster, report.host)
        if report.serial >= session.applied_serial:
            session.applied_serial = report.serial
            reconcile.apply_report(cluster, worker, accepted)

    await broker.writer.write(change, can_wait=True)
    return incomplete_logs


def _without_ends(report: Report, incomplete_logs: IncompleteLogs) -> Report:
    if not incomplete_logs:
        return report
    attempts = [
        reported.model_copy(update={"end": None}) if reported.key in incomplete_logs else reported
        for reported in report.attempts
    ]
    return report.model_copy(update={"attempts": attempts})


async def _load_attempts(broker: Broker, host: str, keys: list[str]) -> None:
    """Load from the database the attempts that a host reports and that have left memory."""

    def read_stored() -> dict[str, Attempt]:
        known_keys = broker.history.known_attempts(keys)
        found = {}
        for job_id in {int(key.partition(".")[0]) for key in known_keys}:
            for attempt in broker.history.attempts(job_id):
                if attempt.key in known_keys:
                    found[attempt.key] = attempt
        return found

    stored = await asyncio.to_thread(read_stored)
    await broker.writer.write(
        lambda cluster: reconcile.restore_attempts(
            cluster, workers.find_worker(cluster, host), stored
        )
    )


async def _wait_for_orders(
    broker: Broker,
    session: AgentSession,
    report: Report,
    summary: reconcile.ReportSummary,
    incomplete_logs: IncompleteLogs,
) -> Orders:
    """Return the agent's orders as soon as there are any, made from committed state only."""
    wait_s = min(report.wait_s, _INCOMPLETE_LOG_RETRY_S) if incomplete_logs else report.wait_s
    deadline = time.monotonic() + wait_s
    log_cap_bytes = int(broker.config.broker.log_cap_gb * GIB)

    def make_orders(cluster: Cluster) -> Orders:
        """Work out the agent's orders, and mark the new attempts as offered."""
        worker = workers.find_worker(cluster, report.host)
        return reconcile.build_orders(cluster, worker, summary, log_cap_bytes)

    while True:
        await broker.writer.read_committed()
        # An attempt that is not offered to an agent that has gone can still go elsewhere.
        if session.received_serial != report.serial or not session.is_connected():
            return Orders()
        orders = broker.writer.write_volatile(make_orders)
        broker.auth.job_tokens.add_to_orders(broker.writer.peek(), orders.start)
        orders.resend = broker.logs.pacer.resend_orders(report.host)
        orders.resend |= {key: size for key, size in incomplete_logs.items() if size is not None}
        orders.probes = broker.probes.take_due(report.host)
        orders.fetches = broker.fetches.take_due(report.host)
        orders.signals = broker.signals.take_due(report.host)
        orders.tunnels = broker.tunnels.take_due(report.host)
        has_orders = any(vars(orders).values())
        left_s = deadline - time.monotonic()
        if has_orders or left_s <= 0:
            return orders
        await broker.wakeups.wait(left_s, ("host", report.host))
        await broker.background.wait_for_turn(Background.REPORT)  # a commit may wake hundreds
