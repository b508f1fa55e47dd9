"""A host as the scheduler sees it: what it is, what is on it, and what is left."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf
from operator import or_
from typing import NamedTuple

from gpudeck_broker.core.model import Attempt, Job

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
    is_suspect: bool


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

    def forget_late_end(self) -> None:
        self.late_end = (-inf, None)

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
    idle: set[int]
    """The cards with no users."""
    pending: int = 0
    holds: list[Hold] = field(default_factory=list)
    seen: frozenset[str] | None = frozenset()
    """The attempts that its agent has shown us, or None if the readings cannot tell them apart."""

    @classmethod
    def empty(cls, frame: Frame) -> Room:
        spare, count = [card.spare_gb for card in frame.cards], len(frame.cards)
        cards = spare, [0] * count, [0] * count, set(range(count))
        return cls(frame, frame.site.cpus, frame.site.ram_gb, *cards)

    def copy(self) -> Room:
        cards = self.free_gb[:], self.users[:], self.locks[:], self.idle.copy()
        return Room(
            self.frame, self.cpus, self.ram_gb, *cards, self.pending, self.holds[:], self.seen
        )

    def add(self, hold: Hold) -> Room:
        self.holds.append(hold)
        return self._count(hold, 1)

    def remove(self, hold: Hold) -> Room:
        self.holds.remove(hold)
        return self._count(hold, -1)

    def shared_with(self, other: Room) -> Room:
        """What is free in both. It is only for `fit`: its users and locks are not counts."""
        return Room(
            self.frame,
            min(self.cpus, other.cpus),
            min(self.ram_gb, other.ram_gb),
            [a if a < b else b for a, b in zip(self.free_gb, other.free_gb, strict=True)],
            list(map(or_, self.users, other.users)),
            list(map(or_, self.locks, other.locks)),
            self.idle & other.idle,
        )

    def whole_cards(self) -> list[int]:
        cards = self.frame.cards
        return [at for at in self.idle if cards[at].clean and cards[at].open]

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
            (self.idle.discard if self.users[at] else self.idle.add)(at)
        for at in hold.locks:
            self.locks[at] += sign
        for at, gb in hold.charges.items():
            self.free_gb[at] -= sign * gb
        return self
