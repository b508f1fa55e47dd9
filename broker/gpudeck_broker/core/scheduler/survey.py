"""Makes a worker's room from its facts, readings and attempts."""

from math import ceil, inf

from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.core.scheduler.budget import CardBudget, card_budgets, claims_on
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.room import Card, Frame, Hold, Room, Site, Slurm, canonical


def room_of(worker: Worker, policy: Policy) -> Room:
    budgets = card_budgets(worker, policy)
    claims = claims_on(worker)
    holds = {key: Hold(claim.cpus, claim.ram_gb) for key, claim in claims.items()}
    for key, attempt in worker.attempts.items():
        hold = holds[key]
        hold.job, hold.attempt, hold.since = attempt.job, attempt, attempt.assigned_at
        hold.pending = attempt.started_at is None
    for at, budget in enumerate(budgets):
        for key, gb in budget.charges:
            holds[key].charges[at] = gb
        for key in budget.keys:
            holds[key].cards.append(at)
            if claims[key].exclusive and budget.reading.uuid in claims[key].cards:
                holds[key].locks.append(at)
    room = Room.empty(_frame(worker, budgets))
    for hold in holds.values():
        room.add(hold)
    processes = [process for card in worker.reading.cards for process in card.processes]
    blind = room.frame.site.unified or any(process.vram_gb is None for process in processes)
    keys = [
        *worker.unknown_attempts,
        *(process.attempt for process in processes if process.attempt),
    ]
    room.seen = None if blind else frozenset(keys)
    return room


def room_with(room: Room, attempt: Attempt) -> Room | None:
    """What `room_of` would give now that the attempt has come. None if only that can tell."""
    unseen = room.seen is not None and attempt.key not in room.seen
    if not unseen or any(hold.attempt is attempt for hold in room.holds):
        return None
    claim, given = attempt.task.claim, set(attempt.task.claim.cards)
    cards = [at for at, card in enumerate(room.frame.cards) if card.uuid in given]
    charges = dict.fromkeys(cards, 0 if claim.exclusive else claim.vram_gb)
    who = attempt.job, attempt, attempt.assigned_at, attempt.started_at is None
    locks = cards if claim.exclusive else []
    return room.copy().add(Hold(claim.cpus, claim.ram_gb, *who, cards, locks, charges))


def room_once_started(room: Room, attempt: Attempt) -> Room | None:
    """A start matters only in Slurm, and where readings cannot tell attempts apart."""
    return None if room.seen is None or room.frame.site.slurm else room


def room_without(room: Room, attempt: Attempt) -> Room | None:
    hold = next((hold for hold in room.holds if hold.attempt is attempt), None)
    return room.copy().remove(hold) if hold and room.seen is not None else None


def _frame(worker: Worker, budgets: list[CardBudget]) -> Frame:
    facts, part = worker.facts, worker.facts.partition
    cards = tuple([_card(budget, worker) for budget in budgets])
    site = Site(
        canonical(facts.arch),
        canonical(facts.os),
        frozenset(tag.casefold() for tag in facts.tags),
        bool(facts.runtimes),
        facts.cpus,
        facts.ram_gb,
        tuple([(card.size_gb, card.largest_share_gb) for card in cards]),
        any(card.unified for card in worker.reading.cards),
        worker.reading.gpu_fault is not None,
        None
        if part is None
        else Slurm(
            part.gpus_per_node,
            _sold_as(part.vram_gb) if part.vram_gb else inf,
            part.max_wall_s or inf,
            part.max_pending,
        ),
    )
    is_open = worker.state == "online" and worker.drain_reason is None and not worker.unaccounted
    return Frame(worker.host, site, is_open, cards, worker.is_suspect)


def _card(budget: CardBudget, worker: Worker) -> Card:
    card = budget.reading
    lost = card.lost is not None
    total_gb = budget.total_gb or (inf if lost else 0)
    size_gb = _sold_as(total_gb)
    # `--vram 24G` on a card that reports 23.99 means all of it.
    share_gb = budget.usable_gb if card.unified else min(size_gb, total_gb * 1.01)
    is_open = not lost and card.uuid not in worker.drained_cards
    spare_gb = budget.usable_gb - budget.outside_gb
    return Card(
        card.uuid, card.index, card.model, size_gb, share_gb, spare_gb, budget.clean, is_open
    )


def _sold_as(total_gb: float) -> float:
    """Cards report less than their box says: 79.6 for 80, and with ECC on, 22.5 for 24."""
    if total_gb == inf:
        return inf
    for step, most in ((8, 1.07), (1, 1.03)):
        if (size_gb := ceil(total_gb / step) * step) <= total_gb * most:
            return size_gb
    return total_gb
