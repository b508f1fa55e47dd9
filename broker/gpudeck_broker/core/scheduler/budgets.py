"""Divides a host's card memory, CPUs and RAM into used, reserved and free, from its latest reading.

These are the figures that users see. The scheduler's `capacity` is built from them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from gpudeck.models.agent import Claim
from gpudeck.models.worker import CardProcess, CardReading, HostReading
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.core.scheduler.policy import Policy

_BLANK_LOAD_FIELDS = dict.fromkeys(("utilization", "temperature_c", "power_w", "slowdown"))


@dataclass(slots=True)
class CardBudget:
    """How a card's memory divides into used, reserved, outside and free.

    The four add up to `usable_gb`, unless the card is fuller than that.
    """

    reading: CardReading
    total_gb: float
    usable_gb: float
    """The total, less the driver's share and the margin."""
    used_gb: float = 0
    reserved_gb: float = 0
    """Promised to our attempts and not allocated by them yet."""
    outside_gb: float = 0
    free_gb: float = 0
    has_busy_outsider: bool = False
    clean: bool = True
    """Outside processes hold too little to matter, and none is busy."""
    whole: bool = False
    """The card is clean, is not faulty, and has none of our attempts on it."""
    attempts: tuple[Attempt, ...] = ()
    """The attempts that were given the card or are seen on it."""
    attempt_keys: tuple[str, ...] = ()
    """The keys of `attempts`, and of attempts on the card that this broker does not know."""
    charged_gb: dict[str, float] = field(default_factory=dict)
    """By attempt key, the larger of reserved and used."""

    @property
    def outsiders(self) -> list[CardProcess]:
        """The processes on the card that belong to no attempt."""
        return [process for process in self.reading.processes if process.attempt is None]


@dataclass(frozen=True, slots=True)
class HostBudget:
    """The CPUs and RAM of a host that no attempt has reserved."""

    idle_cpus: float
    free_ram_gb: float


def host_budget(worker: Worker) -> HostBudget:
    """Return a worker's unreserved CPUs and RAM. With unified memory, VRAM comes out of the RAM."""
    facts = worker.facts
    if facts.partition:
        return HostBudget(facts.cpus, facts.ram_gb)
    claims = claims_on(worker).values()
    unified = any(card.unified for card in worker.reading.cards)
    ram_gb = sum(claim.ram_gb + (claim.vram_gb if unified else 0) for claim in claims)
    cpus = sum(claim.cpus for claim in claims)
    return HostBudget(max(facts.cpus - cpus, 0), max(facts.ram_gb - ram_gb, 0))


def card_budgets(worker: Worker, policy: Policy) -> list[CardBudget]:
    """Return the memory budget of each of a worker's cards.

    An attempt is charged the larger of what it reserved and what it uses. So its memory counts
    before the process has allocated it, and only once afterwards.
    """
    if not worker.reading.cards:
        return []
    claims = claims_on(worker)
    claims_by_card: dict[str, dict[str, Claim]] = {}
    for key, claim in claims.items():
        for uuid in claim.cards:
            claims_by_card.setdefault(uuid, {})[key] = claim
    return [
        _card_budget(card, worker, claims, claims_by_card.get(card.uuid, {}), policy)
        for card in worker.reading.cards
    ]


def budgets_unchanged(old: HostReading, new: HostReading) -> bool:
    """Whether two readings give the same budgets. Most differ in load and temperature alone."""
    if any(card.unified for card in new.cards):
        return False  # the jobs' RAM counts too, and is not part of the reading
    is_same_host = (old.gpu_fault, old.paused) == (new.gpu_fault, new.paused)
    return is_same_host and _cards_without_load(old) == _cards_without_load(new)


def _cards_without_load(reading: HostReading) -> list[object]:
    return [
        vars(card)
        | _BLANK_LOAD_FIELDS
        | {"processes": [vars(process) | {"utilization": None} for process in card.processes]}
        for card in reading.cards
    ]


def claims_on(worker: Worker) -> dict[str, Claim]:
    """Return the claim of each attempt on a worker by key, including unknown attempts."""
    known = {key: attempt.task.claim for key, attempt in worker.attempts.items()}
    return worker.unknown_attempts | known


def _card_budget(
    card: CardReading,
    worker: Worker,
    host_claims: dict[str, Claim],
    card_claims: dict[str, Claim],
    policy: Policy,
) -> CardBudget:
    total_gb = card.total_gb or (worker.facts.ram_gb if card.unified else 0)
    usable_gb = max(total_gb - card.driver_gb - policy.vram_margin_gb, 0)
    budget = CardBudget(card, total_gb, usable_gb)

    # An exclusive claim's `vram_gb` is the least size of its card, and no reservation.
    reserved = {
        key: 0 if claim.exclusive and not card.unified else claim.vram_gb
        for key, claim in card_claims.items()
    }
    used, outside_gb = _measured_use(card, host_claims)
    budget.attempt_keys = keys = tuple(reserved | used)
    budget.attempts = tuple(worker.attempts[key] for key in keys if key in worker.attempts)
    if card.unified:
        reserved = {key: reserved.get(key, 0) + claim.ram_gb for key, claim in host_claims.items()}

    # Memory under no process may still be ours, and must not be counted twice.
    if outside_gb:
        for key, max_gb in _unmeasured_attempts(card, worker, card_claims, reserved):
            moved_gb = min(outside_gb, max(max_gb - used.get(key, 0), 0))
            used[key] = used.get(key, 0) + moved_gb
            outside_gb -= moved_gb
    budget.outside_gb = round(outside_gb, 3)
    foreign_gb = _measured_gb(budget.outsiders) if card.unified else outside_gb
    budget.has_busy_outsider = any(uuid == card.uuid for uuid, _ in worker.busy_outsiders)
    budget.clean = foreign_gb <= policy.whole_card_outside_gb and not budget.has_busy_outsider
    if card.exclusive_process:
        # However little memory it holds, one context keeps all others out.
        budget.clean &= all(process.graphics_only for process in budget.outsiders)

    budget.charged_gb = reserved | {key: max(gb, reserved.get(key, 0)) for key, gb in used.items()}
    charged_gb = sum(budget.charged_gb.values())
    left_gb = max(usable_gb - budget.outside_gb - charged_gb, 0)
    budget.used_gb = sum(used.values())
    budget.reserved_gb = charged_gb - budget.used_gb
    if any(claim.exclusive for claim in card_claims.values()):
        budget.reserved_gb += left_gb
    elif not card.is_faulty:
        budget.free_gb = left_gb
    budget.whole = not card.is_faulty and budget.clean and not keys
    return budget


def _measured_use(card: CardReading, claims: dict[str, Claim]) -> tuple[dict[str, float], float]:
    """Return the memory that each live attempt uses on a card, and the memory that is not ours.

    An attempt that has ended is in neither, so its memory is free before the next reading.
    """
    used: dict[str, float] = {}
    ours_gb = others_gb = 0.0
    for process in card.processes:
        vram_gb = process.vram_gb or 0
        if process.attempt is None:
            others_gb += vram_gb
            continue
        ours_gb += vram_gb
        if process.attempt in claims:
            used[process.attempt] = used.get(process.attempt, 0) + vram_gb
    return used, max((card.used_gb or 0) - ours_gb, others_gb)


def _unmeasured_attempts(
    card: CardReading, worker: Worker, card_claims: dict[str, Claim], reserved: dict[str, float]
) -> Iterator[tuple[str, float]]:
    """Yield the attempts whose memory is in a card's total but under no process.

    Each comes as its key and the most memory that may be put down to it.
    """
    unmeasured = [process for process in card.processes if process.vram_gb is None]
    has_anonymous = any(process.attempt is None and process.user is None for process in unmeasured)
    unmeasured_keys = {process.attempt for process in unmeasured}
    for key, claim in card_claims.items():
        attempt = worker.attempts.get(key)
        may_be_running = attempt is None or attempt.started_at is not None
        if key in unmeasured_keys or (has_anonymous and may_be_running):
            yield key, inf if claim.exclusive and not card.unified else reserved[key]
    if card.unified:
        for key, attempt in worker.attempts.items():
            if attempt.usage and attempt.usage.ram_gb:
                on_card = [process for process in card.processes if process.attempt == key]
                yield key, attempt.usage.ram_gb + _measured_gb(on_card)


def _measured_gb(processes: list[CardProcess]) -> float:
    return sum(process.vram_gb or 0 for process in processes)
