"""A worker's lifecycle and readings: it joins, reports, falls silent, is drained or is deleted.

Silence means unknown, not dead. A silent worker goes from "online" to "stale" and then "offline",
and takes no new job, but its jobs keep their state. Only after a long silence, or when a user
deletes the worker, are the jobs given up.

Most heartbeats carry only readings, which are kept in memory and need no commit.
"""

from gpudeck.errors import did_you_mean
from gpudeck.models.agent import End, Heartbeat
from gpudeck.models.state import State
from gpudeck.models.worker import Availability, CardReading, HostReading, WorkerState
from gpudeck.units import format_duration, format_size, plural
from gpudeck.version import __version__
from gpudeck_broker.core import (
    card_health,
    checkpoints,
    diagnosis,
    idle,
    lifecycle,
    multi_node,
    run_history,
)
from gpudeck_broker.core.busy_outsiders import update_busy_outsiders
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.model import Attempt, RunOutcome, Worker
from gpudeck_broker.core.scheduler import CardBudget, budgets_unchanged

CLOCK_SKEW_S = 60
# A CUDA context alone takes a few hundred MB that nobody thinks of asking for.
VRAM_SLACK_GB = 0.5


def find_worker(cluster: Cluster, host: str) -> Worker:
    """Return the worker with a name, or raise `NotFound` with the nearest name."""
    if host not in cluster.workers:
        hint = did_you_mean(host, cluster.workers)
        raise NotFound(f"No worker is named {host!r}{hint}; `gpudeck workers` lists them.")
    return cluster.workers[host]


def is_key_in_memory(cluster: Cluster, worker: Worker, key: str) -> bool:
    """Whether an attempt key from an agent is open, recently closed or already noted as unknown."""
    return (
        key in worker.attempts
        or key in cluster.closed_attempt_keys
        or key in worker.unknown_attempts
    )


# Joining


def heartbeat_needs_commit(worker: Worker | None, beat: Heartbeat) -> bool:
    """Whether a heartbeat brings more than readings, and so must go through `register`."""
    return (
        worker is None
        or worker.state != "online"
        or worker.agent_id != beat.agent_id
        or worker.facts != beat.facts
        or _card_inventory(worker.reading) != _card_inventory(beat.reading)
    )


def register(cluster: Cluster, beat: Heartbeat) -> Worker:
    """Add a new worker, or bring a known one online with the facts in its heartbeat."""
    worker = cluster.workers.get(beat.host)
    earlier_reading = worker.reading if worker else None
    if worker is None:
        worker = Worker(beat.host, beat.agent_id, beat.facts, beat.reading, cluster.now)
        cluster.workers[beat.host] = worker
        cluster.emit("worker_registered", source="worker", host=beat.host)
    else:
        check_name_is_free(worker, beat.agent_id)
        if worker.state != "online":
            cluster.emit("worker_online", source="worker", host=beat.host)
    if worker.state != "online":
        worker.has_unreported_attempts = _shows_unknown_attempts(cluster, worker, beat)
    card_health.announce_changes(cluster, beat.host, earlier_reading, beat.reading)
    worker.agent_id = beat.agent_id
    worker.facts = beat.facts
    worker.reading = beat.reading
    update_busy_outsiders(worker, cluster.now)
    worker.state = "online"
    worker.last_heartbeat = cluster.now
    cluster.mark_worker_changed(worker)
    return worker


def check_name_is_free(worker: Worker, agent_id: str) -> None:
    """Raise `Conflict` if another agent has the worker's name and is online or may have jobs."""
    if agent_id == worker.agent_id:
        return
    if worker.state == "online":
        fix = "give this agent another name with --name"
    elif worker.attempts:
        fix = (
            "that agent is not responding but still has jobs; if it is gone for good, delete its "
            "worker first"
        )
    else:
        return
    raise Conflict(f"Another agent already has the name {worker.host!r}; {fix}.")


def _card_inventory(reading: HostReading) -> list[tuple[object, ...]]:
    """Return the part of a reading whose change is worth a commit."""
    return [
        (card.uuid, card.index, card.total_gb, bool(card.lost), card.fault)
        for card in reading.cards
    ]


def _shows_unknown_attempts(cluster: Cluster, worker: Worker, beat: Heartbeat) -> bool:
    keys = {usage.key for usage in beat.usage}
    for card in beat.reading.cards:
        keys.update(process.attempt for process in card.processes if process.attempt)
    return not all(is_key_in_memory(cluster, worker, key) for key in keys)


# Silence and removal


def mark_silent(cluster: Cluster, worker: Worker, state: WorkerState) -> None:
    """Mark a worker as stale or offline, and requeue the jobs that cannot have started there."""
    worker.state = state
    cluster.mark_worker_changed(worker)
    for attempt in list(worker.attempts.values()):
        if attempt.is_live and (not attempt.offered or multi_node.is_at_barrier(attempt)):
            lifecycle.revoke_attempt(cluster, attempt)
    job_ids = [attempt.job.id for attempt in worker.attempts.values()]
    cluster.emit(f"worker_{state}", host=worker.host, job_ids=job_ids)


def give_up_after_silence(cluster: Cluster, worker: Worker, silent_s: float) -> None:
    """Stop waiting for a silent worker, and orphan or requeue the worker's jobs."""
    _give_up(cluster, worker, f"{worker.host} did not respond for {format_duration(silent_s)}.")


def delete(cluster: Cluster, host: str, by: str, *, is_connected: bool = True) -> None:
    """Remove a silent worker at the request of the user `by`, and give up its jobs.

    A worker stays online for a while after its agent has stopped. It can be removed sooner if it is
    drained and empty, and if the caller knows that its agent is no longer connected.
    """
    worker = find_worker(cluster, host)
    is_retired = worker.drain_reason is not None and not (worker.attempts or is_connected)
    if worker.state == "online" and not is_retired:
        raise Conflict(f"{host} is online; drain it and stop its agent first.")
    _give_up(cluster, worker, f"{by} deleted the worker {host}.")
    for attempt in list(worker.attempts.values()):
        outcome = RunOutcome(State.ORPHANED, attempt.reason, attempt.detail)
        lifecycle.close_attempt(cluster, attempt, End(), outcome)
        # Not closed for its agent: if the host returns, the attempt is looked up and reopened.
        del cluster.closed_attempt_keys[attempt.key]
    del cluster.workers[host]
    cluster.changes.workers[host] = None
    cluster.scheduler.worker_changed(host)
    cluster.emit("worker_deleted", host=host, by=by)


def _give_up(cluster: Cluster, worker: Worker, detail: str) -> None:
    for attempt in [attempt for attempt in worker.attempts.values() if not attempt.given_up]:
        lifecycle.give_up_attempt(cluster, attempt, detail)
    checkpoints.release_waiting_jobs(cluster, worker.host)


# Draining


def drain(cluster: Cluster, host: str, gpu: int | None, reason: str, by: str | None = None) -> None:
    """Keep new jobs off a host, or off one of its cards. Running jobs carry on."""
    worker = find_worker(cluster, host)
    if gpu is None:
        worker.drain_reason = reason
    else:
        worker.drained_cards |= card_uuids(worker, gpu)
    cluster.mark_worker_changed(worker)
    cluster.emit("worker_drained", host=host, gpu=gpu, reason=reason, by=by)


def undrain(cluster: Cluster, host: str, gpu: int | None, by: str | None = None) -> None:
    """Open one card, or a host with all its cards, to new jobs, and forget failures and faults."""
    worker = find_worker(cluster, host)
    if gpu is None:
        worker.drain_reason = None
        worker.drained_cards = frozenset()
    else:
        worker.drained_cards -= card_uuids(worker, gpu)
    card_health.dismiss_faults(worker, gpu)
    cluster.host_health.reset(host)
    worker.is_suspect = False
    cluster.mark_worker_changed(worker)
    cluster.emit("worker_undrained", host=host, gpu=gpu, by=by)


def card_availability(worker: Worker, budget: CardBudget) -> Availability:
    """Say whether a card can take a job now, and if not, what stands in the way."""
    if worker.state != "online":
        return "offline"
    if budget.reading.is_faulty or worker.reading.gpu_fault:
        return "faulty"
    if worker.drain_reason is not None or budget.reading.uuid in worker.drained_cards:
        return "draining"
    if worker.bookings and worker.is_in_maintenance(budget.reading.uuid):
        return "draining"
    return "free" if budget.whole else "in_use"


def card_uuids(worker: Worker, index: int) -> frozenset[str]:
    """Return the UUIDs of the cards with an index, or raise `NotFound`."""
    uuids = frozenset(card.uuid for card in worker.reading.cards if card.index == index)
    if not uuids:
        known = ", ".join(str(card.index) for card in worker.reading.cards) or "none"
        raise NotFound(f"{worker.host} has no GPU {index}; its GPUs are: {known}.")
    return uuids


# Readings, and the warnings that come from them


def record_readings(cluster: Cluster, worker: Worker, beat: Heartbeat) -> bool:
    """Keep a heartbeat's readings, and return whether the host's free capacity may have changed."""
    is_suspect = cluster.host_health.is_suspect(worker.host, cluster.now)
    changed = is_suspect != worker.is_suspect or not budgets_unchanged(worker.reading, beat.reading)
    worker.reading = beat.reading
    changed |= update_busy_outsiders(worker, cluster.now)
    worker.last_heartbeat = cluster.now
    worker.is_suspect = is_suspect
    for usage in beat.usage:
        attempt = worker.attempts.get(usage.key)
        if attempt:
            attempt.usage = usage
            attempt.usage_at = cluster.now
            idle.record_activity(attempt, usage, beat.reading, cluster.now)
            run_history.record_peaks(attempt, usage.vram_gb, usage.ram_gb)
    _update_clock_warning(worker, skew_s=beat.clock - cluster.now)
    return changed and cluster.scheduler.worker_changed(worker.host)


def why_not_online(worker: Worker) -> str | None:
    """Return the refusal of a request that needs a worker's agent, or None if that is online."""
    if worker.state == "online":
        return None
    return f"{worker.host} is {worker.state}; try again when its agent is back."


def worker_warnings(worker: Worker) -> list[str]:
    """Return everything that a user should be told about a host, as sentences."""
    warnings = [*worker.warnings.values(), *worker.facts.warnings]
    if worker.reading.gpu_fault:
        warnings.append(worker.reading.gpu_fault)
    warnings += card_health.card_warnings(worker)
    if worker.unknown_attempts:
        jobs = plural(len(worker.unknown_attempts), "job")
        warnings.append(
            f"The agent runs {jobs} unknown to this broker's database, which may have been "
            "replaced. They are left running and keep their GPUs."
        )
    if worker.facts.version != __version__:
        warnings.append(
            f"The agent runs gpudeck {worker.facts.version}; the broker runs {__version__}."
        )
    return warnings


def new_job_warnings(worker: Worker) -> list[tuple[Attempt, str]]:
    """Return the attempts whose readings call for a warning that their job does not have yet."""
    cards_in_use: dict[str | None, list[CardReading]] = {}
    for card in worker.reading.cards:
        for process in card.processes:
            cards_in_use.setdefault(process.attempt, []).append(card)
    warnings = []
    for attempt in worker.attempts.values():
        if attempt.given_up or diagnosis.is_nan_warning(attempt.job.warning):
            continue
        text = _usage_warning(attempt, cards_in_use.get(attempt.key, []))
        if text and attempt.peers:
            text = _warning_for_rank(attempt, text)
        if text and text != attempt.job.warning:
            warnings.append((attempt, text))
    return warnings


def set_job_warnings(cluster: Cluster, warnings: list[tuple[Attempt, str]]) -> None:
    """Put each warning on its attempt's job, if the attempt is still live. Nothing is stopped."""
    for attempt, text in warnings:
        if attempt.is_live:
            attempt.job.warning = text
            cluster.mark_job_changed(attempt.job)
            cluster.emit("job_warning", attempt.job, source="worker", warning=text)


def _warning_for_rank(attempt: Attempt, text: str) -> str | None:
    """Name the rank in a warning.

    Return None if another rank has one, or the two would alternate.
    """
    prefix, current = f"Rank {attempt.task.rank}: ", attempt.job.warning or ""
    is_taken = current.startswith("Rank ") and not current.startswith(prefix)
    return None if is_taken else prefix + text


def _update_clock_warning(worker: Worker, skew_s: float) -> None:
    worker.warnings.pop("clock", None)
    if abs(skew_s) > CLOCK_SKEW_S:
        gap = format_duration(min(abs(skew_s), 1e10))
        side = "ahead of" if skew_s > 0 else "behind"
        worker.warnings["clock"] = (
            f"The host's clock is {gap} {side} the broker's; jobs are not affected."
        )


def _usage_warning(attempt: Attempt, cards_in_use: list[CardReading]) -> str | None:
    """Return a warning if an attempt uses more than its share, or else the agent's own warning."""
    claim = attempt.task.claim
    for card in cards_in_use:
        if card.uuid not in claim.cards:
            given = ",".join(map(str, claim.gpu_indices)) or "none"
            return f"The job uses GPU {card.index}, which it was not given (its GPUs: {given})."
    over_its_share = (attempt.peak_vram_gb or 0) > claim.vram_gb + VRAM_SLACK_GB
    if over_its_share and claim.cards and not claim.exclusive:
        return f"The job uses more VRAM than the {format_size(claim.vram_gb)} that it reserved."
    return attempt.usage.warning if attempt.usage else None
