"""Builds memory from what the database holds."""

from collections.abc import Callable, Iterable

from gpudeck.models.state import State
from gpudeck_broker.core import dependencies, lifecycle
from gpudeck_broker.core.cluster import Cluster, StoredState
from gpudeck_broker.core.model import Receipt


def recover(
    stored: StoredState, receipts: Iterable[Receipt], now: float, nonce: Callable[[], str]
) -> Cluster:
    cluster = Cluster(stored, now, nonce)
    cluster.workers.update({worker.host: worker for worker in stored.workers})
    cluster.receipts = {(receipt.owner, receipt.key): receipt for receipt in receipts}
    for attempt in stored.recent_attempts:
        lifecycle.learn_from(cluster, attempt)
        cluster.scheduler.remember(attempt)
    for attempt in stored.open_attempts:
        if not attempt.given_up:
            attempt.job.live = attempt
        lifecycle.attach(cluster, attempt)
    # Only now does the scheduler hear of the workers, so that it surveys each once.
    for host in cluster.workers:
        cluster.scheduler.worker_changed(host)
    dependencies.admit(cluster, (job for job in stored.jobs if job.state is State.QUEUED))
    return cluster
