"""A host's capacity: what the host has, what its attempts take, and what is left.

The scheduler adds allocations to a `HostCapacity`, and removes them, to try out placements. It is
built from the `budgets` that users see, so the two cannot disagree.

Within a `HostCapacity` a card is known by its position in `HostInventory.cards`, which need not
be the index that the driver gives the card.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ceil, inf
from operator import or_
from typing import NamedTuple

from gpudeck.models.worker import Partition
from gpudeck_broker.core.model import Attempt, Job, Worker
from gpudeck_broker.core.scheduler.budgets import CardBudget, card_budgets, claims_on
from gpudeck_broker.core.scheduler.policy import Policy

_PLATFORM_ALIASES = {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64", "macos": "darwin"}


@dataclass(eq=False, slots=True)
class HostCapacity:
    """A host's free resources, and the allocations that take the rest.

    A capacity that belongs to a fleet is never changed, only replaced by a changed copy, so that
    forecasts can share it with the live scheduler. The per-card lists go by position.
    """

    inventory: HostInventory
    free_cpus: float
    free_ram_gb: float
    free_vram_gb: list[float]
    users: list[int]
    """The number of allocations on each card."""
    exclusive_users: list[int]
    idle_cards: set[int]
    """The cards with no users."""
    pending_in_slurm: int = 0
    allocations: list[Allocation] = field(default_factory=list)
    reported_attempts: frozenset[str] | None = frozenset()
    """The attempts that the agent has reported, or None if its readings cannot tell them apart."""

    @classmethod
    def empty(cls, inventory: HostInventory) -> HostCapacity:
        """Return the capacity of a host with none of our jobs on it."""
        count = len(inventory.cards)
        return cls(
            inventory,
            free_cpus=inventory.spec.cpus,
            free_ram_gb=inventory.spec.ram_gb,
            free_vram_gb=[card.available_gb for card in inventory.cards],
            users=[0] * count,
            exclusive_users=[0] * count,
            idle_cards=set(range(count)),
        )

    def copy(self) -> HostCapacity:
        """Return a capacity that can be changed without changing this one."""
        return HostCapacity(
            self.inventory,
            self.free_cpus,
            self.free_ram_gb,
            self.free_vram_gb.copy(),
            self.users.copy(),
            self.exclusive_users.copy(),
            self.idle_cards.copy(),
            self.pending_in_slurm,
            self.allocations.copy(),
            self.reported_attempts,
        )

    def add(self, allocation: Allocation) -> HostCapacity:
        """Take an allocation's resources, in place, and return this capacity."""
        self.allocations.append(allocation)
        self._account_for(allocation, 1)
        return self

    def remove(self, allocation: Allocation) -> HostCapacity:
        """Give an allocation's resources back, in place, and return this capacity."""
        self.allocations.remove(allocation)
        self._account_for(allocation, -1)
        return self

    def intersection(self, other: HostCapacity) -> HostCapacity:
        """Return what is free in both of two states of one host.

        The result is only for `fit`: its numbers of users tell no more than zero from non-zero.
        """
        vram_pairs = zip(self.free_vram_gb, other.free_vram_gb, strict=True)
        return HostCapacity(
            self.inventory,
            free_cpus=min(self.free_cpus, other.free_cpus),
            free_ram_gb=min(self.free_ram_gb, other.free_ram_gb),
            free_vram_gb=[ours if ours < theirs else theirs for ours, theirs in vram_pairs],
            users=list(map(or_, self.users, other.users)),
            exclusive_users=list(map(or_, self.exclusive_users, other.exclusive_users)),
            idle_cards=self.idle_cards & other.idle_cards,
        )

    def whole_cards(self) -> list[int]:
        """Return the positions of the cards that a job could have to itself."""
        cards = self.inventory.cards
        return [
            position
            for position in self.idle_cards
            if cards[position].clean and cards[position].schedulable
        ]

    def is_equivalent_to(self, other: HostCapacity) -> bool:
        """Whether every job fits the two capacities in the same way."""
        return self.free_cpus == other.free_cpus and self._fit_inputs() == other._fit_inputs()

    def _fit_inputs(self) -> tuple[object, ...]:
        spec, free_vram_gb = self.inventory.spec, self.free_vram_gb
        if not spec.unified_memory:
            # Nothing else fits on a card that is held exclusively, however its memory moves.
            cards = zip(free_vram_gb, self.exclusive_users, strict=True)
            free_vram_gb = [0 if exclusive else free_gb for free_gb, exclusive in cards]
        return (
            self.inventory,
            self.free_cpus,
            self.free_ram_gb,
            free_vram_gb,
            self.users,
            self.exclusive_users,
            self.pending_in_slurm if spec.slurm else 0,
        )

    def _account_for(self, allocation: Allocation, sign: int) -> None:
        if self.inventory.spec.slurm:
            # Slurm accounts for its own nodes. We limit only how many jobs wait in its queue.
            if allocation.pending:
                self.pending_in_slurm += sign
            return
        self.free_cpus -= sign * allocation.cpus
        self.free_ram_gb -= sign * allocation.ram_gb
        for position in allocation.cards:
            self.users[position] += sign
            if self.users[position]:
                self.idle_cards.discard(position)
            else:
                self.idle_cards.add(position)
        for position in allocation.exclusive_cards:
            self.exclusive_users[position] += sign
        for position, vram_gb in allocation.vram_gb.items():
            self.free_vram_gb[position] -= sign * vram_gb


@dataclass(eq=False, slots=True)
class Allocation:
    """The resources that one attempt takes from a host.

    A simulated allocation has no `attempt`. One for an attempt that this broker does not know has
    no `job` either.
    """

    cpus: float
    ram_gb: float
    job: Job | None = None
    attempt: Attempt | None = None
    assigned_at: float = 0
    pending: bool = True
    """The attempt's process has not started yet."""
    cards: list[int] = field(default_factory=list)
    exclusive_cards: list[int] = field(default_factory=list)
    vram_gb: dict[int, float] = field(default_factory=dict)
    """The memory that is charged on each card."""
    latest_end: float | None = None
    """Cached by `SchedulerState.expected_end`, until `latest_end_expires_at`."""
    latest_end_expires_at: float = -inf

    @property
    def stopping(self) -> bool:
        """Whether the attempt has been told to stop."""
        return self.attempt is not None and self.attempt.stop is not None


class HostInventory(NamedTuple):
    """The present state of a host, apart from our jobs."""

    host: str
    spec: HostSpec
    schedulable: bool
    cards: tuple[CardInventory, ...]
    is_suspect: bool


class CardInventory(NamedTuple):
    """The present state of a card, apart from our jobs."""

    uuid: str
    gpu_index: int
    model: str
    size_gb: float
    """The advertised size. Infinite for a lost card whose size is not known."""
    largest_share_gb: float
    available_gb: float
    """The usable memory that outside processes leave."""
    clean: bool
    """Outside processes hold too little to matter, and none is busy."""
    schedulable: bool
    exclusive_process: bool
    """The card's compute mode admits one process, so jobs cannot share the card."""


class HostSpec(NamedTuple):
    """The lasting properties of a host, which decide whether it could ever run a job."""

    arch: str
    os: str
    tags: frozenset[str]
    has_container_runtime: bool
    features: frozenset[str]
    cpus: float
    ram_gb: float
    card_sizes_gb: tuple[float, ...]
    largest_shares_gb: tuple[float, ...]
    card_models: tuple[str, ...]
    mig_slices: frozenset[int]
    """The positions of the cards that are MIG slices."""
    gpu_vendor: str | None
    needs_named_vendor: bool
    """The cards are not NVIDIA's, in a fleet that has some of those."""
    unified_memory: bool
    """The cards and the CPUs draw on one pool of memory."""
    gpu_fault: bool
    slurm: PartitionLimits | None
    runs_multi_node: bool
    network: str | None


class PartitionLimits(NamedTuple):
    """What a Slurm partition allows. A size or time that is not known is infinite."""

    gpus_per_node: int
    card_size_gb: float
    time_limit_s: float
    max_pending: int


def canonical_platform(name: str) -> str:
    """Return the one spelling of an architecture or operating system that is compared."""
    name = name.casefold()
    return _PLATFORM_ALIASES.get(name, name)


# Building and updating a capacity


def build_capacity(worker: Worker, policy: Policy, fleet_has_nvidia: bool = False) -> HostCapacity:
    """Build a worker's capacity from its facts, its latest reading and its attempts."""
    budgets = card_budgets(worker, policy)
    claims = claims_on(worker)
    allocations = {key: Allocation(claim.cpus, claim.ram_gb) for key, claim in claims.items()}
    for key, attempt in worker.attempts.items():
        allocation = allocations[key]
        allocation.job = attempt.job
        allocation.attempt = attempt
        allocation.assigned_at = attempt.assigned_at
        allocation.pending = attempt.started_at is None
        if attempt.is_about_to_end:
            allocation.cpus = 0
    for position, budget in enumerate(budgets):
        for key, charged_gb in budget.charged_gb.items():
            allocations[key].vram_gb[position] = charged_gb
        for key in budget.attempt_keys:
            allocations[key].cards.append(position)
            if claims[key].exclusive and budget.reading.uuid in claims[key].cards:
                allocations[key].exclusive_cards.append(position)
    capacity = HostCapacity.empty(_host_inventory(worker, budgets, fleet_has_nvidia))
    for allocation in allocations.values():
        capacity.add(allocation)
    capacity.reported_attempts = _reported_attempts(worker, capacity.inventory.spec)
    return capacity


# The next three are short cuts. Each returns what `build_capacity` would after a change to one
# attempt, or None if only `build_capacity` can tell.


def capacity_after_assignment(capacity: HostCapacity, attempt: Attempt) -> HostCapacity | None:
    """Return the capacity with a new attempt added, unless a reading may already include it."""
    if capacity.reported_attempts is None or attempt.key in capacity.reported_attempts:
        return None
    if any(allocation.attempt is attempt for allocation in capacity.allocations):
        return None
    claim = attempt.task.claim
    uuids = set(claim.cards)
    cards = [n for n, card in enumerate(capacity.inventory.cards) if card.uuid in uuids]
    allocation = Allocation(
        cpus=claim.cpus,
        ram_gb=claim.ram_gb,
        job=attempt.job,
        attempt=attempt,
        assigned_at=attempt.assigned_at,
        pending=attempt.started_at is None,
        cards=cards,
        exclusive_cards=cards if claim.exclusive else [],
        vram_gb=dict.fromkeys(cards, 0 if claim.exclusive else claim.vram_gb),
    )
    return capacity.copy().add(allocation)


def capacity_after_start(capacity: HostCapacity, attempt: Attempt) -> HostCapacity | None:
    """Return the capacity once an attempt's process has started.

    A start matters only in Slurm, and where readings cannot tell attempts apart.
    """
    if capacity.reported_attempts is None or capacity.inventory.spec.slurm:
        return None
    return capacity


def capacity_after_end(capacity: HostCapacity, attempt: Attempt) -> HostCapacity | None:
    """Return the capacity with an ended attempt removed."""
    if capacity.reported_attempts is not None:
        for allocation in capacity.allocations:
            if allocation.attempt is attempt:
                return capacity.copy().remove(allocation)
    return None


def _reported_attempts(worker: Worker, spec: HostSpec) -> frozenset[str] | None:
    processes = [process for card in worker.reading.cards for process in card.processes]
    if spec.unified_memory or any(process.vram_gb is None for process in processes):
        return None
    on_cards = [process.attempt for process in processes if process.attempt]
    return frozenset([*worker.unknown_attempts, *on_cards])


def gpu_vendor_of(worker: Worker) -> str | None:
    """Return the vendor of a worker's cards. An agent offers the cards of one vendor only."""
    return worker.reading.cards[0].vendor if worker.reading.cards else None


def _host_inventory(
    worker: Worker, budgets: list[CardBudget], fleet_has_nvidia: bool
) -> HostInventory:
    facts = worker.facts
    vendor = gpu_vendor_of(worker)
    cards = [_card_inventory(budget, worker) for budget in budgets]
    spec = HostSpec(
        arch=canonical_platform(facts.arch),
        os=canonical_platform(facts.os),
        tags=frozenset(tag.casefold() for tag in facts.tags),
        has_container_runtime=bool(facts.runtimes),
        features=frozenset(facts.features),
        cpus=facts.cpus,
        ram_gb=facts.ram_gb,
        card_sizes_gb=tuple([card.size_gb for card in cards]),
        largest_shares_gb=tuple([card.largest_share_gb for card in cards]),
        card_models=tuple([card.model for card in cards]),
        mig_slices=frozenset([n for n, card in enumerate(cards) if card.uuid.startswith("MIG-")]),
        gpu_vendor=vendor,
        needs_named_vendor=fleet_has_nvidia and vendor not in (None, "nvidia"),
        unified_memory=any(card.unified for card in worker.reading.cards),
        gpu_fault=worker.reading.gpu_fault is not None,
        slurm=_partition_limits(facts.partition) if facts.partition else None,
        runs_multi_node=facts.address is not None and not facts.partition,
        network=facts.network.casefold() if facts.network else None,
    )
    accepts_jobs = worker.state == "online" and worker.drain_reason is None
    # During maintenance the timeline keeps jobs off, and tells the forecast for how long.
    is_paused = worker.reading.paused and not worker.is_in_maintenance()
    schedulable = accepts_jobs and not worker.has_unreported_attempts and not is_paused
    return HostInventory(worker.host, spec, schedulable, tuple(cards), worker.is_suspect)


def _partition_limits(partition: Partition) -> PartitionLimits:
    return PartitionLimits(
        gpus_per_node=partition.gpus_per_node,
        card_size_gb=_advertised_gb(partition.vram_gb or inf),
        time_limit_s=partition.max_wall_s or inf,
        max_pending=partition.max_pending,
    )


def _card_inventory(budget: CardBudget, worker: Worker) -> CardInventory:
    card = budget.reading
    lost = card.lost is not None
    total_gb = inf if lost and not budget.total_gb else budget.total_gb
    size_gb = _advertised_gb(total_gb)
    return CardInventory(
        uuid=card.uuid,
        gpu_index=card.index,
        model=card.model,
        size_gb=size_gb,
        # `--vram 24G` on a card that reports 23.99 means all of it.
        largest_share_gb=budget.usable_gb if card.unified else min(size_gb, total_gb * 1.01),
        available_gb=budget.usable_gb - budget.outside_gb,
        clean=budget.clean,
        schedulable=not card.is_faulty and card.uuid not in worker.drained_cards,
        exclusive_process=card.exclusive_process,
    )


def _advertised_gb(reported_gb: float) -> float:
    """Return the size that a card is sold as, which is the size that users ask for.

    Cards report less: 79.6 for 80, and with ECC on, 22.5 for 24.
    """
    if reported_gb == inf:
        return inf
    for step_gb, max_ratio in ((8, 1.07), (1, 1.03)):
        rounded_gb = ceil(reported_gb / step_gb) * step_gb
        if rounded_gb <= reported_gb * max_ratio:
            return rounded_gb
    return reported_gb
