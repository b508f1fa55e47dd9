"""Builds memory from what the database holds."""

from collections.abc import Callable, Iterable

from gpudeck.wire.state import State
from gpudeck_broker.core import attempts, readiness
from gpudeck_broker.core.changes import Stored
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Receipt


def recover(
    stored: Stored, receipts: Iterable[Receipt], now: float, nonce: Callable[[], str]
) -> Cluster:
    cluster = Cluster(stored, now, nonce)
    cluster.workers.update({worker.host: worker for worker in stored.workers})
    cluster.receipts = {(receipt.owner, receipt.key): receipt for receipt in receipts}
    for attempt in stored.recent_attempts:
        attempts.learn_from(cluster, attempt)
        cluster.scheduler.remember(attempt)
    for attempt in stored.open_attempts:
        if not attempt.given_up:
            attempt.job.live = attempt
        attempts.attach(cluster, attempt)
    # Only now does the scheduler hear of the workers, so that it surveys each once.
    for host in cluster.workers:
        cluster.scheduler.worker_changed(host)
    readiness.admit(cluster, (job for job in stored.jobs if job.state is State.QUEUED))
    return cluster
