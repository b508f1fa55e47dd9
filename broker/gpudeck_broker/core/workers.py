"""A worker's life: it joins, falls silent, comes back, is drained or is forgotten.

Takes in a heartbeat's readings. They are not stored, but for the warnings that they cause.
"""

from gpudeck.errors import did_you_mean
from gpudeck.models.agent import End, Heartbeat
from gpudeck.models.state import State
from gpudeck.models.worker import Availability, CardReading, HostReading, WorkerState
from gpudeck.units import format_duration, format_size, plural
from gpudeck.version import __version__
from gpudeck_broker.core import checkpoints, lifecycle
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.lifecycle import peak
from gpudeck_broker.core.model import Attempt, RunOutcome, Worker
from gpudeck_broker.core.scheduler import CardBudget, budgets_stay


def find_worker(cluster: Cluster, host: str) -> Worker:
    if host not in cluster.workers:
        hint = did_you_mean(host, cluster.workers)
        raise NotFound(f"No worker is named {host!r}{hint}; `gpudeck workers` lists them.")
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
    raise Conflict(f"Another agent already has the name {worker.host!r}; {fix}.")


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
        lifecycle.take_back(cluster, attempt)
    jobs = [attempt.job.id for attempt in worker.attempts.values()]
    cluster.emit(f"worker_{state}", host=worker.host, job_ids=jobs)


def give_up_after_silence(cluster: Cluster, worker: Worker, silent_s: float) -> None:
    _give_up(cluster, worker, f"{worker.host} was silent for {format_duration(silent_s)}.")


def delete(cluster: Cluster, host: str, by: str) -> None:
    worker = find_worker(cluster, host)
    if worker.state == "online":
        raise Conflict(f"{host} is online; drain it and stop its agent first.")
    _give_up(cluster, worker, f"{by} deleted the worker {host}.")
    for attempt in list(worker.attempts.values()):
        outcome = RunOutcome(State.ORPHANED, attempt.reason, attempt.detail)
        lifecycle.close(cluster, attempt, End(), outcome)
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
    cluster.host_health.forgive(host)
    worker.is_suspect = False
    cluster.touch_worker(worker)
    cluster.emit("worker_undrained", host=host, gpu=gpu)


def _give_up(cluster: Cluster, worker: Worker, detail: str) -> None:
    for attempt in [attempt for attempt in worker.attempts.values() if not attempt.given_up]:
        lifecycle.give_up(cluster, attempt, detail)
    checkpoints.release_all(cluster, worker.host)


def _shows_unknown_attempts(cluster: Cluster, worker: Worker, beat: Heartbeat) -> bool:
    keys = {usage.key for usage in beat.usage}
    keys |= {p.attempt for card in beat.reading.cards for p in card.processes if p.attempt}
    known = (worker.attempts, worker.unknown_attempts, cluster.closed_keys)
    return any(all(key not in place for place in known) for key in keys)


def _cards_at(worker: Worker, index: int) -> frozenset[str]:
    if uuids := frozenset(card.uuid for card in worker.reading.cards if card.index == index):
        return uuids
    known = ", ".join(str(card.index) for card in worker.reading.cards) or "none"
    raise NotFound(f"{worker.host} has no card {index}; its cards are: {known}.")


def _inventory(reading: HostReading) -> list[tuple[object, ...]]:
    return [(c.uuid, c.index, c.total_gb, bool(c.lost)) for c in reading.cards]


def card_availability(worker: Worker, budget: CardBudget) -> Availability:
    """Say whether a card can take a job now, and if not, what stands in the way."""
    if worker.state != "online":
        return "offline"
    if budget.reading.lost or worker.reading.gpu_fault:
        return "faulty"
    if worker.drain_reason is not None or budget.reading.uuid in worker.drained_cards:
        return "draining"
    return "free" if budget.whole else "in_use"


CLOCK_SKEW_S = 60
# A CUDA context alone takes a few hundred MB that nobody thinks of asking for.
VRAM_SLACK_GB = 0.5


def take_readings(cluster: Cluster, worker: Worker, beat: Heartbeat) -> bool:
    """Returns whether the room on this host may have changed."""
    is_suspect = cluster.host_health.doubts(worker.host, cluster.now)
    changed = is_suspect != worker.is_suspect or not budgets_stay(worker.reading, beat.reading)
    worker.reading, worker.last_heartbeat, worker.is_suspect = beat.reading, cluster.now, is_suspect
    for usage in beat.usage:
        if attempt := worker.attempts.get(usage.key):
            attempt.usage, attempt.usage_at = usage, cluster.now
            attempt.peak_vram_gb = peak(attempt.peak_vram_gb, usage.vram_gb)
            attempt.peak_ram_gb = peak(attempt.peak_ram_gb, usage.ram_gb)
    skew = beat.clock - cluster.now
    worker.warnings.pop("clock", None)
    if abs(skew) > CLOCK_SKEW_S:
        gap, side = format_duration(min(abs(skew), 1e10)), "ahead of" if skew > 0 else "behind"
        worker.warnings["clock"] = f"Its clock is {gap} {side} the broker's; jobs are not affected."
    return changed and cluster.scheduler.worker_changed(worker.host)


def worker_warnings(worker: Worker) -> list[str]:
    warnings = [*worker.warnings.values(), *worker.facts.warnings]
    if worker.reading.gpu_fault:
        warnings.append(worker.reading.gpu_fault)
    if count := len(worker.unknown_attempts):
        warnings.append(
            f"It runs {plural(count, 'job')} unknown to this broker's database, "
            "which may have been replaced. They are left running and keep their cards."
        )
    if worker.facts.version != __version__:
        warnings.append(f"It runs gpudeck {worker.facts.version}; the broker runs {__version__}.")
    return warnings


def new_flags(worker: Worker) -> list[tuple[Attempt, str]]:
    """Attempts that misbehave and have not been flagged for it."""
    seen_on: dict[str | None, list[CardReading]] = {}
    for card in worker.reading.cards:
        for process in card.processes:
            seen_on.setdefault(process.attempt, []).append(card)
    live = (a for a in worker.attempts.values() if not a.given_up)
    found = ((attempt, _misbehaviour(attempt, seen_on.get(attempt.key, []))) for attempt in live)
    return [(attempt, text) for attempt, text in found if text and text != attempt.job.warning]


def flag(cluster: Cluster, flags: list[tuple[Attempt, str]]) -> None:
    for attempt, text in flags:
        if attempt.job.live is attempt:
            attempt.job.warning = text
            cluster.touch(attempt.job)
            cluster.emit("job_warning", attempt.job, source="worker", warning=text)


def _misbehaviour(attempt: Attempt, seen_on: list[CardReading]) -> str | None:
    claim = attempt.task.claim
    for card in seen_on:
        if card.uuid not in claim.cards:
            given = ",".join(map(str, claim.gpu_indices)) or "none"
            return f"It uses card {card.index}, which it was not given (it has: {given})."
    over = (attempt.peak_vram_gb or 0) > claim.vram_gb + VRAM_SLACK_GB
    if over and claim.cards and not claim.exclusive:
        return f"It uses more VRAM than the {format_size(claim.vram_gb)} that it reserved."
    return attempt.usage.warning if attempt.usage else None
