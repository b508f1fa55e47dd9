"""A host as the scheduler sees it: what it is, what is on it, and what is left."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple

from gpudeck_broker.core.model import Attempt, Job, Worker
from gpudeck_broker.core.scheduling.budget import CardBudget, card_budgets, claims_on
from gpudeck_broker.core.scheduling.policy import Policy

_ALIASES = {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64", "macos": "darwin"}


def canonical(name: str) -> str:
    """One spelling of an architecture or a system."""
    name = name.casefold()
    return _ALIASES.get(name, name)


class Card(NamedTuple):
    uuid: str
    number: int
    model: str
    size_gb: float
    """As it is sold. Infinite for a lost card whose size is not known."""
    largest_share_gb: float
    spare_gb: float
    """What outside processes leave."""
    clean: bool
    open: bool


class Slurm(NamedTuple):
    gpus: int
    size_gb: float
    limit_s: float
    max_pending: int


class Site(NamedTuple):
    """What decides whether a host could ever run a job."""

    arch: str
    os: str
    tags: frozenset[str]
    containers: bool
    cpus: float
    ram_gb: float
    sizes: tuple[tuple[float, float], ...]
    """Each card's size and largest share."""
    unified: bool
    gpu_fault: bool
    slurm: Slurm | None


class Frame(NamedTuple):
    """A host apart from our jobs."""

    host: str
    site: Site
    open: bool
    cards: tuple[Card, ...]
    doubted: bool


@dataclass(eq=False, slots=True)
class Hold:
    """What one attempt, real or foreseen, takes from a room. Cards are known by position."""

    cpus: float
    ram_gb: float
    job: Job | None = None
    attempt: Attempt | None = None
    since: float = 0
    pending: bool = True
    cards: list[int] = field(default_factory=list)
    locks: list[int] = field(default_factory=list)
    charges: dict[int, float] = field(default_factory=dict)
    late_end: tuple[float, float | None] = (-inf, None)
    """Until when that is good, and the value."""

    @property
    def stopping(self) -> bool:
        return self.attempt is not None and self.attempt.stop is not None


@dataclass(eq=False, slots=True)
class Room:
    """A room in a fleet is never changed, only replaced, so that forecasts can share it."""

    frame: Frame
    cpus: float
    ram_gb: float
    free_gb: list[float]
    users: list[int]
    locks: list[int]
    pending: int = 0
    holds: list[Hold] = field(default_factory=list)

    @classmethod
    def empty(cls, frame: Frame) -> Room:
        spare, count = [card.spare_gb for card in frame.cards], len(frame.cards)
        return cls(frame, frame.site.cpus, frame.site.ram_gb, spare, [0] * count, [0] * count)

    def copy(self) -> Room:
        cards = self.free_gb[:], self.users[:], self.locks[:]
        return Room(self.frame, self.cpus, self.ram_gb, *cards, self.pending, self.holds[:])

    def add(self, hold: Hold) -> Room:
        self.holds.append(hold)
        return self._count(hold, 1)

    def remove(self, hold: Hold) -> Room:
        self.holds.remove(hold)
        return self._count(hold, -1)

    def shared_with(self, other: Room) -> Room:
        """What is free in both."""
        return Room(
            self.frame,
            min(self.cpus, other.cpus),
            min(self.ram_gb, other.ram_gb),
            list(map(min, self.free_gb, other.free_gb)),
            list(map(max, self.users, other.users)),
            list(map(max, self.locks, other.locks)),
        )

    def whole_cards(self) -> list[int]:
        cards = self.frame.cards
        return [
            at
            for at, users in enumerate(self.users)
            if not users and cards[at].clean and cards[at].open
        ]

    def offers_the_same(self, other: Room) -> bool:
        return self.cpus == other.cpus and self._state() == other._state()

    def _state(self) -> tuple[object, ...]:
        free = [0 if lock else gb for gb, lock in zip(self.free_gb, self.locks, strict=True)]
        site = self.frame.site
        pending = self.pending if site.slurm else 0
        free = self.free_gb if site.unified else free
        return self.frame, self.cpus, self.ram_gb, free, self.users, self.locks, pending

    def _count(self, hold: Hold, sign: int) -> Room:
        if self.frame.site.slurm:
            self.pending += sign * hold.pending
            return self
        self.cpus -= sign * hold.cpus
        self.ram_gb -= sign * hold.ram_gb
        for at in hold.cards:
            self.users[at] += sign
        for at in hold.locks:
            self.locks[at] += sign
        for at, gb in hold.charges.items():
            self.free_gb[at] -= sign * gb
        return self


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
    return room


def room_with(room: Room, worker: Worker, attempt: Attempt) -> Room | None:
    """What `room_of` would give now that the attempt has come. None if only that can tell."""
    if not _adds_up(worker, attempt) or any(hold.attempt is attempt for hold in room.holds):
        return None
    claim, given = attempt.claim, set(attempt.claim.cards)
    cards = [at for at, card in enumerate(room.frame.cards) if card.uuid in given]
    charges = dict.fromkeys(cards, 0 if claim.exclusive else claim.vram_gb)
    who = attempt.job, attempt, attempt.assigned_at, attempt.started_at is None
    locks = cards if claim.exclusive else []
    return room.copy().add(Hold(claim.cpus, claim.ram_gb, *who, cards, locks, charges))


def room_without(room: Room, worker: Worker, attempt: Attempt) -> Room | None:
    hold = next((hold for hold in room.holds if hold.attempt is attempt), None)
    return room.copy().remove(hold) if hold and _adds_up(worker, attempt) else None


def _adds_up(worker: Worker, attempt: Attempt) -> bool:
    """Whether the attempt takes just what it claims, and changes nothing else in the budgets."""
    for card in worker.reading.cards:
        if card.unified:
            return False
        for process in card.processes:
            if process.vram_gb is None or process.attempt == attempt.key:
                return False
    return attempt.key not in worker.strangers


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
    return Frame(worker.host, site, is_open, cards, worker.doubted)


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
