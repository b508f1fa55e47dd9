"""Takes in a heartbeat's readings. They are not stored, but for the warnings that they cause."""

from gpudeck.units import format_duration, format_size, plural
from gpudeck.version import __version__
from gpudeck.wire.agent import Heartbeat
from gpudeck.wire.readings import CardReading
from gpudeck_broker.core.attempts import peak
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.core.scheduling import budgets_stay

CLOCK_SKEW_S = 60
# A CUDA context alone takes a few hundred MB that nobody thinks of asking for.
VRAM_SLACK_GB = 0.5


def take_readings(cluster: Cluster, worker: Worker, beat: Heartbeat) -> bool:
    """Returns whether the room on this host may have changed."""
    doubted = cluster.suspects.doubts(worker.host, cluster.now)
    changed = doubted != worker.doubted or not budgets_stay(worker.reading, beat.reading)
    worker.reading, worker.last_heartbeat, worker.doubted = beat.reading, cluster.now, doubted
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
    if worker.strangers:
        warnings.append(
            f"It runs {plural(len(worker.strangers), 'job')} unknown to this broker's database, "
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
    claim = attempt.claim
    for card in seen_on:
        if card.uuid not in claim.cards:
            given = ",".join(map(str, claim.gpu_indices)) or "none"
            return f"It uses card {card.index}, which it was not given (it has: {given})."
    over = (attempt.peak_vram_gb or 0) > claim.vram_gb + VRAM_SLACK_GB
    if over and claim.cards and not claim.exclusive:
        return f"It uses more VRAM than the {format_size(claim.vram_gb)} that it reserved."
    return attempt.usage.warning if attempt.usage else None
