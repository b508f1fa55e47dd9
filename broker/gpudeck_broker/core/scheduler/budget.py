"""The one sum of what is taken and what is free, on a card and on a host."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpudeck.models.agent import Claim
from gpudeck.models.worker import CardProcess, CardReading, HostReading
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.core.scheduler.policy import Policy

_NO_LOAD = dict.fromkeys(("utilization", "temperature_c", "power_w"))


@dataclass(slots=True)
class CardBudget:
    """used + reserved + outside + free is `usable_gb`, unless the card is fuller than that."""

    reading: CardReading
    total_gb: float
    usable_gb: float
    """The total, less the driver's share and the margin."""
    used_gb: float = 0
    reserved_gb: float = 0
    """Promised and not allocated yet."""
    outside_gb: float = 0
    free_gb: float = 0
    clean: bool = True
    """Outside processes hold too little to matter."""
    whole: bool = False
    attempts: tuple[Attempt, ...] = ()
    """Those that were given it or are seen on it."""
    keys: tuple[str, ...] = ()
    """Their keys, and those of the strangers."""
    charges: tuple[tuple[str, float], ...] = ()
    """By key, the larger of reserved and used."""

    @property
    def outsiders(self) -> list[CardProcess]:
        return [process for process in self.reading.processes if process.attempt is None]


@dataclass(frozen=True, slots=True)
class HostBudget:
    idle_cpus: float
    free_ram_gb: float


def claims_on(worker: Worker) -> dict[str, Claim]:
    return worker.unknown_attempts | {
        key: attempt.task.claim for key, attempt in worker.attempts.items()
    }


def host_budget(worker: Worker) -> HostBudget:
    facts = worker.facts
    if facts.partition:
        return HostBudget(facts.cpus, facts.ram_gb)
    claims = claims_on(worker).values()
    unified = any(card.unified for card in worker.reading.cards)
    ram_gb = sum(claim.ram_gb + (claim.vram_gb if unified else 0) for claim in claims)
    cpus = sum(claim.cpus for claim in claims)
    return HostBudget(max(facts.cpus - cpus, 0), max(facts.ram_gb - ram_gb, 0))


def card_budgets(worker: Worker, policy: Policy) -> list[CardBudget]:
    if not worker.reading.cards:
        return []
    claims = claims_on(worker)
    given: dict[str, dict[str, Claim]] = {}
    for key, claim in claims.items():
        for uuid in claim.cards:
            given.setdefault(uuid, {})[key] = claim
    return [
        _budget(card, worker, claims, given.get(card.uuid, {}), policy)
        for card in worker.reading.cards
    ]


def budgets_stay(old: HostReading, new: HostReading) -> bool:
    """Whether the readings differ in load and heat alone, as most do."""
    unified = any(card.unified for card in new.cards)  # then the jobs' RAM counts too
    return not unified and old.gpu_fault == new.gpu_fault and _memory(old) == _memory(new)


def _memory(reading: HostReading) -> list[object]:
    return [
        vars(card) | _NO_LOAD | {"processes": list(map(vars, card.processes))}
        for card in reading.cards
    ]


def _budget(
    card: CardReading,
    worker: Worker,
    claims: dict[str, Claim],
    given: dict[str, Claim],
    policy: Policy,
) -> CardBudget:
    total_gb = card.total_gb or (worker.facts.ram_gb if card.unified else 0)
    budget = CardBudget(card, total_gb, max(total_gb - card.driver_gb - policy.vram_margin_gb, 0))
    reserved = {
        key: 0 if c.exclusive and not card.unified else c.vram_gb for key, c in given.items()
    }
    used, outside_gb = _attribute(card, claims)
    budget.keys = tuple(reserved | used)
    budget.attempts = tuple(worker.attempts[key] for key in budget.keys if key in worker.attempts)
    if card.unified:
        reserved = {key: reserved.get(key, 0) + claim.ram_gb for key, claim in claims.items()}
    if outside_gb:
        for key, most_gb in _unmeasured(card, worker, given, reserved):
            part_gb = min(outside_gb, max(most_gb - used.get(key, 0), 0))
            used[key] = used.get(key, 0) + part_gb
            outside_gb -= part_gb
    budget.outside_gb = round(outside_gb, 3)
    foreign_gb = _known_gb(budget.outsiders) if card.unified else outside_gb
    budget.clean = foreign_gb <= policy.whole_card_outside_gb
    _settle(budget, reserved, used, locked=any(claim.exclusive for claim in given.values()))
    return budget


def _settle(
    budget: CardBudget, reserved: dict[str, float], used: dict[str, float], *, locked: bool
) -> None:
    charges = reserved | {key: max(gb, reserved.get(key, 0)) for key, gb in used.items()}
    charged_gb = sum(charges.values())
    left_gb = max(budget.usable_gb - budget.outside_gb - charged_gb, 0)
    answers = budget.reading.lost is None
    budget.charges = tuple(charges.items())
    budget.used_gb = sum(used.values())
    budget.reserved_gb = charged_gb - budget.used_gb + (left_gb if locked else 0)
    budget.free_gb = left_gb if answers and not locked else 0
    budget.whole = answers and budget.clean and not budget.keys


def _attribute(card: CardReading, claims: dict[str, Claim]) -> tuple[dict[str, float], float]:
    """What each live attempt uses, and what is not ours. An ended attempt is in neither."""
    used: dict[str, float] = {}
    ours_gb = others_gb = 0.0
    for process in card.processes:
        gb = process.vram_gb or 0
        if process.attempt is None:
            others_gb += gb
            continue
        ours_gb += gb
        if process.attempt in claims:
            used[process.attempt] = used.get(process.attempt, 0) + gb
    return used, max((card.used_gb or 0) - ours_gb, others_gb)


def _unmeasured(
    card: CardReading, worker: Worker, given: dict[str, Claim], reserved: dict[str, float]
) -> Iterator[tuple[str, float]]:
    """Attempts whose memory is in the card's total but under no process, and how much it may be."""
    blind = [process for process in card.processes if process.vram_gb is None]
    nameless = any(process.attempt is None and process.user is None for process in blind)
    seen = {process.attempt for process in blind}
    for key, claim in given.items():
        attempt = worker.attempts.get(key)
        if key in seen or (nameless and (attempt is None or attempt.started_at is not None)):
            yield key, float("inf") if claim.exclusive and not card.unified else reserved[key]
    if card.unified:
        for key, attempt in worker.attempts.items():
            if attempt.usage and attempt.usage.ram_gb:
                on_card = [process for process in card.processes if process.attempt == key]
                yield key, attempt.usage.ram_gb + _known_gb(on_card)


def _known_gb(processes: list[CardProcess]) -> float:
    return sum(process.vram_gb or 0 for process in processes)
