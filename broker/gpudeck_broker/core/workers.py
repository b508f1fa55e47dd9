"""A worker's life: it joins, falls silent, comes back, is drained or is forgotten."""

from gpudeck.errors import Refused, did_you_mean
from gpudeck.units import format_duration
from gpudeck.wire.agent import End, Heartbeat
from gpudeck.wire.readings import HostReading
from gpudeck.wire.state import State
from gpudeck.wire.worker import WorkerState
from gpudeck_broker.core import attempts, saved_files
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.ending import Fate
from gpudeck_broker.core.model import Worker


def find_worker(cluster: Cluster, host: str) -> Worker:
    if host not in cluster.workers:
        hint = did_you_mean(host, cluster.workers)
        raise Refused(f"No worker is named {host!r}{hint}; `gpudeck workers` lists them.", 404)
    return cluster.workers[host]


def check_name_is_free(worker: Worker, agent_id: str) -> None:
    """A silent agent's name is kept for it for as long as it may have jobs."""
    if agent_id == worker.agent_id:
        return
    if worker.state == "online":
        fix = "give this one another with --name"
    elif worker.attempts:
        fix = "it is silent but has jobs, so if it is gone for good, delete that worker first"
    else:
        return
    raise Refused(f"Another agent already has the name {worker.host!r}; {fix}.", 409)


def needs_commit(worker: Worker | None, beat: Heartbeat) -> bool:
    return (
        worker is None
        or worker.state != "online"
        or worker.agent_id != beat.agent_id
        or worker.facts != beat.facts
        or _inventory(worker.reading) != _inventory(beat.reading)
    )


def register(cluster: Cluster, beat: Heartbeat) -> Worker:
    worker = cluster.workers.get(beat.host)
    if worker is None:
        worker = Worker(beat.host, beat.agent_id, beat.facts, beat.reading, cluster.now)
        cluster.workers[beat.host] = worker
        cluster.emit("worker_registered", source="worker", host=beat.host)
    else:
        check_name_is_free(worker, beat.agent_id)
        if worker.state != "online":
            cluster.emit("worker_online", source="worker", host=beat.host)
    if worker.state != "online":
        worker.unaccounted = _shows_unknown_attempts(cluster, worker, beat)
    worker.agent_id, worker.facts, worker.reading = beat.agent_id, beat.facts, beat.reading
    worker.state, worker.last_heartbeat = "online", cluster.now
    cluster.touch_worker(worker)
    return worker


def fall_silent(cluster: Cluster, worker: Worker, state: WorkerState) -> None:
    worker.state = state
    cluster.touch_worker(worker)
    for attempt in [attempt for attempt in worker.attempts.values() if not attempt.offered]:
        attempts.take_back(cluster, attempt)
    jobs = [attempt.job.id for attempt in worker.attempts.values()]
    cluster.emit(f"worker_{state}", host=worker.host, job_ids=jobs)


def give_up_after_silence(cluster: Cluster, worker: Worker, silent_s: float) -> None:
    _give_up(cluster, worker, f"{worker.host} was silent for {format_duration(silent_s)}.")


def delete(cluster: Cluster, host: str, by: str) -> None:
    worker = find_worker(cluster, host)
    if worker.state == "online":
        raise Refused(f"{host} is online; drain it and stop its agent first.", 409)
    _give_up(cluster, worker, f"{by} deleted the worker {host}.")
    for attempt in list(worker.attempts.values()):
        fate = Fate(State.ORPHANED, attempt.reason, attempt.detail)
        attempts.close(cluster, attempt, End(), fate)
        # Not "closed" for its agent: if the host returns, the attempt is looked up and reopened.
        del cluster.closed_keys[attempt.key]
    del cluster.workers[host]
    cluster.changes.workers[host] = None
    cluster.scheduler.worker_changed(host)
    cluster.emit("worker_deleted", host=host, by=by)


def drain(cluster: Cluster, host: str, gpu: int | None, reason: str) -> None:
    worker = find_worker(cluster, host)
    if gpu is None:
        worker.drain_reason = reason
    else:
        worker.drained_cards |= _cards_at(worker, gpu)
    cluster.touch_worker(worker)
    cluster.emit("worker_drained", host=host, gpu=gpu, reason=reason)


def undrain(cluster: Cluster, host: str, gpu: int | None) -> None:
    worker = find_worker(cluster, host)
    if gpu is None:
        worker.drain_reason, worker.drained_cards = None, frozenset()
    else:
        worker.drained_cards -= _cards_at(worker, gpu)
    cluster.suspects.forgive(host)
    worker.doubted = False
    cluster.touch_worker(worker)
    cluster.emit("worker_undrained", host=host, gpu=gpu)


def _give_up(cluster: Cluster, worker: Worker, detail: str) -> None:
    for attempt in [attempt for attempt in worker.attempts.values() if not attempt.given_up]:
        attempts.give_up(cluster, attempt, detail)
    saved_files.release_all(cluster, worker.host)


def _shows_unknown_attempts(cluster: Cluster, worker: Worker, beat: Heartbeat) -> bool:
    keys = {usage.key for usage in beat.usage}
    keys |= {p.attempt for card in beat.reading.cards for p in card.processes if p.attempt}
    known = (worker.attempts, worker.strangers, cluster.closed_keys)
    return any(all(key not in place for place in known) for key in keys)


def _cards_at(worker: Worker, index: int) -> frozenset[str]:
    if uuids := frozenset(card.uuid for card in worker.reading.cards if card.index == index):
        return uuids
    known = ", ".join(str(card.index) for card in worker.reading.cards) or "none"
    raise Refused(f"{worker.host} has no card {index}; its cards are: {known}.", 404)


def _inventory(reading: HostReading) -> list[tuple[object, ...]]:
    return [(c.uuid, c.index, c.total_gb, bool(c.lost)) for c in reading.cards]
