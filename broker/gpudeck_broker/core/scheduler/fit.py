"""Where a job fits: on which hosts and cards, or why not.

`fit` is the one test of a job against a host. Dispatch, the preflight, wait reasons and the
forecast all use it, so they cannot disagree. An obstacle is either permanent (the host could never
run the job) or temporary (the host is busy or draining). `FleetCapacity` caches the answers for
all hosts.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from gpudeck.models.agent import Claim
from gpudeck_broker.core.model import Job, Shape
from gpudeck_broker.core.scheduler.capacity import (
    Allocation,
    HostCapacity,
    HostInventory,
    HostSpec,
    canonical_platform,
)
from gpudeck_broker.core.scheduler.card_kinds import accepts_vendor, suitable_cards
from gpudeck_broker.core.scheduler.host_groups import hosts_in_usable_networks, select_hosts

PermanentObstacle = Literal[
    "host", "slurm", "tag", "arch", "os", "container", "feature", "lacking",
    "cpus", "ram", "gpus", "gpu_vendor", "gpu_model", "vram", "time", "multi_node",
]  # fmt: skip
TemporaryObstacle = Literal["closed", "pending", "gpu_fault", "gpus", "vram", "cpus", "ram"]

EPSILON = 1e-6
"""The tolerance in comparing amounts, because sums of fractions such as 0.1 are not exact."""

# The cost of a host of our own starts with 0, or with 1 if the host is suspect.
_SLURM_COST = 2
_MAX_CACHED_DEMANDS = 20_000


class Demand(NamedTuple):
    """Everything about a job that decides where it fits."""

    shape: Shape
    time_limit_s: float | None = None


class Candidate(NamedTuple):
    """A host and cards where a job fits. Of two candidates, the lesser is the better."""

    cost: tuple[float, ...]
    host: str
    cards: tuple[int, ...]
    """Positions in the host's inventory."""


def demand_of(shape: Shape, time_limit_s: float | None) -> Demand:
    """Return a job's demand, leaving out a time limit that cannot affect where the job fits.

    Only Slurm refuses a time limit. Jobs that cannot go there share a demand, and so its cached
    candidates, whatever their limits.
    """
    return Demand(shape, time_limit_s if shape.host or shape.spilled else None)


def fit(demand: Demand, capacity: HostCapacity) -> Candidate | None:
    """Return the best place for a job on one host, or None if the job cannot start there now."""
    shape = demand.shape
    if _is_obviously_full(shape, capacity):
        return None
    cards = fitting_cards(shape, capacity)
    if any(temporary_obstacles(shape, capacity, cards)):
        return None
    if any(permanent_obstacles(demand, capacity.inventory)):
        return None
    return _best_candidate(shape, capacity, cards)


def permanent_obstacles(demand: Demand, inventory: HostInventory) -> Iterator[PermanentObstacle]:
    """Yield the reasons why a host could not run a job even if it were empty and online."""
    shape, spec = demand.shape, inventory.spec
    if shape.host not in (None, inventory.host):
        yield "host"
    if inventory.host in shape.lacking:
        yield "lacking"
    yield from _platform_obstacles(shape, spec)
    yield from _size_obstacles(shape, spec)
    if shape.nodes > 1 and not spec.runs_multi_node:
        yield "multi_node"
    elif spec.slurm and not (shape.host or shape.spilled):
        yield "slurm"
    if spec.slurm and (demand.time_limit_s or 0) > spec.slurm.time_limit_s:
        yield "time"


def temporary_obstacles(
    shape: Shape, capacity: HostCapacity, cards: list[int]
) -> Iterator[TemporaryObstacle]:
    """Yield the reasons why a job cannot start on a host now. `cards` are the `fitting_cards`."""
    spec = capacity.inventory.spec
    if not capacity.inventory.schedulable:
        yield "closed"
    if spec.slurm:
        if capacity.pending_in_slurm >= spec.slurm.max_pending:
            yield "pending"
        return
    if shape.gpus and spec.gpu_fault:
        yield "gpu_fault"
    elif len(cards) < shape.gpus:
        yield "gpus" if shape.exclusive else "vram"
    if shape.cpus and shape.cpus > capacity.free_cpus + EPSILON:
        yield "cpus"
    if shape.ram_gb and shape.ram_gb > available_ram_gb(capacity) + EPSILON:
        yield "ram"


def fitting_cards(shape: Shape, capacity: HostCapacity) -> list[int]:
    """Return the positions of the cards that could take the job now.

    A share may go to an unused card even if it needs the margin too, so that a job can ask for
    a card's whole advertised size.
    """
    if not shape.gpus:
        return []
    cards, free_gb = capacity.inventory.cards, capacity.free_vram_gb
    wanted_gb = shape.vram_gb - EPSILON
    if shape.exclusive:
        fitting = [n for n in capacity.whole_cards() if cards[n].size_gb >= wanted_gb]
    else:
        fitting = []
        for position, card in enumerate(cards):
            if capacity.exclusive_users[position] or not card.schedulable:
                continue
            unused = not capacity.users[position] and card.clean
            if card.exclusive_process and not unused:
                continue
            if free_gb[position] >= wanted_gb or (unused and card.largest_share_gb >= wanted_gb):
                fitting.append(position)
    spec = capacity.inventory.spec
    if shape.gpu_model or spec.mig_slices:
        suitable = suitable_cards(shape, spec)
        fitting = [position for position in fitting if position in suitable]
    if spec.unified_memory:
        return [position for position in fitting if free_gb[position] >= wanted_gb + shape.ram_gb]
    return fitting


def vram_upper_bound_gb(shape: Shape, capacity: HostCapacity) -> float:
    """Return a `vram_gb` above which a shape that fits a host would no longer fit there."""
    if not shape.gpus or capacity.inventory.spec.slurm:
        return inf
    cards = fitting_cards(shape, capacity)
    return sorted([most_vram_on_card_gb(shape, capacity, each) for each in cards])[-shape.gpus]


def most_vram_on_card_gb(shape: Shape, capacity: HostCapacity, position: int) -> float:
    """Return the largest `vram_gb` with which a shape could still use one of its fitting cards."""
    card, free_gb = capacity.inventory.cards[position], capacity.free_vram_gb[position]
    if shape.exclusive:
        return card.size_gb
    if capacity.users[position] or not card.clean:
        return free_gb
    return max(free_gb, card.largest_share_gb)


def available_ram_gb(capacity: HostCapacity) -> float:
    """Return the RAM that a job could reserve. With unified memory, the cards' use counts too."""
    if capacity.inventory.spec.unified_memory:
        return min(capacity.free_ram_gb, *capacity.free_vram_gb)
    return capacity.free_ram_gb


def missing_tags(shape: Shape, spec: HostSpec) -> list[str]:
    """Return the tags that the job requires and the host lacks."""
    return sorted(tag for tag in shape.tags if tag.casefold() not in spec.tags)


def max_vram_per_card(shape: Shape, spec: HostSpec) -> list[float]:
    """Return the most memory that each card of a host could ever give to such a job."""
    if spec.slurm:
        return [spec.slurm.card_size_gb] * spec.slurm.gpus_per_node
    if spec.unified_memory:
        return [share_gb - shape.ram_gb for share_gb in spec.largest_shares_gb]
    return list(spec.card_sizes_gb if shape.exclusive else spec.largest_shares_gb)


def suitable_vram_gb(shape: Shape, spec: HostSpec) -> list[float]:
    """Return `max_vram_per_card` for only the cards whose model suits the job."""
    sizes = max_vram_per_card(shape, spec)
    return sizes if spec.slurm else [sizes[position] for position in suitable_cards(shape, spec)]


def _is_obviously_full(shape: Shape, capacity: HostCapacity) -> bool:
    """Check quickly for the commonest refusals, which `temporary_obstacles` would find too."""
    if shape.cpus > max(capacity.free_cpus, 0) + EPSILON:
        return True
    needs_idle_cards = shape.exclusive and not capacity.inventory.spec.slurm
    return needs_idle_cards and len(capacity.idle_cards) < shape.gpus


def _platform_obstacles(shape: Shape, spec: HostSpec) -> Iterator[PermanentObstacle]:
    if shape.tags and missing_tags(shape, spec):
        yield "tag"
    if shape.arch and canonical_platform(shape.arch) != spec.arch:
        yield "arch"
    if shape.os and canonical_platform(shape.os) != spec.os:
        yield "os"
    if shape.container and not spec.has_container_runtime:
        yield "container"
    if not shape.features <= spec.features:
        yield "feature"


def _card_obstacles(shape: Shape, spec: HostSpec) -> Iterator[PermanentObstacle]:
    if (spec.card_models or spec.slurm) and not accepts_vendor(shape, spec):
        yield "gpu_vendor"
        return
    card_count = spec.slurm.gpus_per_node if spec.slurm else len(suitable_cards(shape, spec))
    if shape.gpu_model and (spec.slurm or card_count < shape.gpus):
        yield "gpu_model"
    elif card_count < shape.gpus:
        yield "gpus"
    if shape.vram_gb or spec.unified_memory:
        sizes = suitable_vram_gb(shape, spec)
        large_enough = sum(size_gb + EPSILON >= shape.vram_gb for size_gb in sizes)
        if large_enough < min(shape.gpus, card_count):
            yield "vram"


def _size_obstacles(shape: Shape, spec: HostSpec) -> Iterator[PermanentObstacle]:
    # A host whose driver is at fault may have cards that it cannot list.
    if shape.gpus and not spec.gpu_fault:
        yield from _card_obstacles(shape, spec)
    if shape.cpus > spec.cpus + EPSILON:
        yield "cpus"
    if shape.ram_gb > spec.ram_gb + EPSILON:
        yield "ram"


def _best_candidate(shape: Shape, capacity: HostCapacity, fitting: list[int]) -> Candidate:
    """Choose among the fitting cards, and give the choice a cost to compare with other hosts.

    The policy is best fit: pack tightly, so that whole cards, large cards and whole hosts stay
    free. A suspect host comes after all sound ones, and Slurm comes last.
    """
    inventory = capacity.inventory
    host, cards = inventory.host, inventory.cards
    if inventory.spec.slurm:
        return Candidate((_SLURM_COST, capacity.pending_in_slurm), host, ())
    whole = capacity.whole_cards()
    if not shape.gpus:
        cpus_left = capacity.free_cpus - shape.cpus
        # A whole card is of no use if no CPU is left to go with it.
        stranded_cards = max(len(whole) - cpus_left, 0)
        return Candidate(
            (inventory.is_suspect, stranded_cards, bool(cards), len(whole), cpus_left), host, ()
        )
    # Cards that are already shared come before whole ones, and then the smallest comes first.
    options = []
    for position in fitting:
        is_whole = shape.exclusive or position in whole
        size_gb = cards[position].size_gb if is_whole else capacity.free_vram_gb[position]
        options.append((is_whole, size_gb, position))
    whole_taken, sizes_gb, chosen = zip(*sorted(options)[: shape.gpus], strict=True)
    cost = (inventory.is_suspect, sum(whole_taken), sum(sizes_gb), len(whole))
    return Candidate(cost, host, tuple(sorted(chosen)))


# What a job takes at a candidate


@dataclass(frozen=True, slots=True)
class Placement:
    """The host and resources that the scheduler gives to a job's next attempt."""

    host: str
    claim: Claim
    card_model: str | None
    gpu_share: float
    vram_reserved_gb: float


def placement_at(candidate: Candidate, inventory: HostInventory, shape: Shape) -> Placement:
    """Turn a candidate into the placement from which the broker makes an attempt."""
    cards = [inventory.cards[position] for position in candidate.cards]
    claim = Claim(
        gpus=shape.gpus,
        cards=[card.uuid for card in cards],
        gpu_indices=[card.gpu_index for card in cards],
        vram_gb=shape.vram_gb if shape.gpus else 0,
        exclusive=shape.exclusive,
        cpus=shape.cpus,
        ram_gb=shape.ram_gb,
    )
    whole_cards_gb = sum(card.size_gb for card in cards) if shape.exclusive else 0
    return Placement(
        host=candidate.host,
        claim=claim,
        card_model=cards[0].model if cards else None,
        gpu_share=gpu_share_at(candidate, inventory, shape),
        vram_reserved_gb=whole_cards_gb or shape.vram_gb * shape.gpus,
    )


def allocation_at(
    candidate: Candidate, inventory: HostInventory, shape: Shape, job: Job, now: float
) -> Allocation:
    """Return the allocation that a job would have if it started at a candidate."""
    cards = list(candidate.cards)
    vram_gb = dict.fromkeys(cards, shape.vram_gb)
    if inventory.spec.unified_memory:
        vram_gb = {n: vram_gb.get(n, 0) + shape.ram_gb for n in range(len(inventory.cards))}
    return Allocation(
        cpus=shape.cpus,
        ram_gb=shape.ram_gb,
        job=job,
        assigned_at=now,
        cards=cards,
        exclusive_cards=cards if shape.exclusive else [],
        vram_gb=vram_gb,
    )


def gpu_share_at(candidate: Candidate, inventory: HostInventory, shape: Shape) -> float:
    """Return how many GPUs a job at a candidate counts as, for caps and fair share."""
    if shape.exclusive or inventory.spec.slurm:
        return shape.gpus
    return sum(_card_fraction(shape, inventory.cards[n].size_gb) for n in candidate.cards)


def _card_fraction(shape: Shape, size_gb: float) -> float:
    """Return how much of each card a job counts as. With no VRAM given, it may use all of it."""
    if shape.exclusive or not shape.vram_gb:
        return 1
    return min(shape.vram_gb / (size_gb or 1), 1)


# Fitting a job to the whole fleet


class GpuRange(NamedTuple):
    """How many GPUs a job may count as. For a share that depends on the size of its cards."""

    least: float
    most: float


class FleetCapacity:
    """The capacities of all hosts, with cached answers about the fleet as a whole."""

    def __init__(self) -> None:
        self.capacities = CapacityIndex()
        self.when_empty = CapacityIndex()
        """The same hosts once all our jobs have ended."""
        self.total_gpus = 0
        self.total_cpus = 0.0
        self._eligible_hosts: dict[Demand, list[str]] = {}
        self._largest_host: tuple[int, float] | None = None
        self._card_sizes_gb: set[float] | None = None

    def put(self, capacity: HostCapacity) -> bool:
        """Add or replace a host, and return whether that can change where any job fits."""
        inventory = capacity.inventory
        old = self.capacities.get(inventory.host)
        if old is None or old.inventory != inventory:
            self.when_empty.put(HostCapacity.empty(inventory))
            if old is None or old.inventory.spec != inventory.spec:
                self._update_totals(old, capacity)
        return self.capacities.put(capacity)

    def remove(self, host: str) -> bool:
        """Remove a host, and return whether it was in the fleet."""
        if host not in self.capacities:
            return False
        self._update_totals(self.capacities[host], None)
        self.capacities.remove(host)
        self.when_empty.remove(host)
        return True

    def eligible_hosts(self, demand: Demand) -> list[str]:
        """Return the hosts that could ever run such a job, whatever their state."""
        if demand not in self._eligible_hosts:
            if len(self._eligible_hosts) >= _MAX_CACHED_DEMANDS:
                self._eligible_hosts.clear()
            able = self.able_hosts(demand)
            if demand.shape.nodes > 1:
                hosts = hosts_in_usable_networks(demand.shape, able)
            else:
                hosts = [inventory.host for inventory in able]
            self._eligible_hosts[demand] = sorted(hosts)
        return self._eligible_hosts[demand]

    def able_hosts(self, demand: Demand) -> list[HostInventory]:
        """Return the hosts that could each run a task of such a job, even if they are too few."""
        inventories = (capacity.inventory for capacity in self.capacities.values())
        return [each for each in inventories if not any(permanent_obstacles(demand, each))]

    def placements_at(self, candidates: Iterable[Candidate], shape: Shape) -> list[Placement]:
        """Turn the candidates of a job's ranks into their placements."""
        return [
            placement_at(each, self.capacities[each.host].inventory, shape) for each in candidates
        ]

    def gpu_range(self, demand: Demand) -> GpuRange:
        """Return the fewest and the most GPUs that a job counts as on this fleet's cards."""
        shape = demand.shape
        gpus = shape.gpus * shape.nodes
        if shape.exclusive or not shape.vram_gb:
            return GpuRange(gpus, gpus)
        sizes = (size_gb for size_gb in self.card_sizes_gb() if size_gb + EPSILON >= shape.vram_gb)
        counts = [gpus * _card_fraction(shape, size_gb) for size_gb in sizes] or [gpus]
        # Even the tiniest share must exceed a cap of 0.
        return GpuRange(max(min(counts), 2 * EPSILON), max(counts))

    def card_sizes_gb(self) -> set[float]:
        """Return the sizes of card that the fleet has. Do not change the result."""
        if self._card_sizes_gb is None:
            self._card_sizes_gb = set()
            for capacity in self.capacities.values():
                self._card_sizes_gb.update(capacity.inventory.spec.card_sizes_gb)
        return self._card_sizes_gb

    def job_width(self, shape: Shape) -> float:
        """Return the fraction of the largest host that a job takes, in cards or in CPUs.

        One card or one CPU is never hard to find, and counts as 0. Several hosts always are.
        """
        if shape.nodes > 1:
            return 1
        if shape.gpus <= 1 and shape.cpus <= 1:
            return 0
        if self._largest_host is None:
            specs = [capacity.inventory.spec for capacity in self.capacities.values()]
            own = [spec for spec in specs if not spec.slurm]
            self._largest_host = (
                max((len(spec.card_sizes_gb) for spec in own), default=0),
                max((spec.cpus for spec in own), default=0),
            )
        max_gpus, max_cpus = self._largest_host
        return max(_host_fraction(shape.gpus, max_gpus), _host_fraction(shape.cpus, max_cpus))

    def copy(self) -> FleetCapacity:
        """Return a fleet that a simulation can change without changing this one."""
        fleet = FleetCapacity()
        fleet.capacities = self.capacities.copy()
        fleet.when_empty = self.when_empty.copy()
        fleet.total_gpus = self.total_gpus
        fleet.total_cpus = self.total_cpus
        return fleet

    def _update_totals(self, old: HostCapacity | None, new: HostCapacity | None) -> None:
        self._eligible_hosts = {}
        self._largest_host = None
        self._card_sizes_gb = None
        for capacity, sign in ((old, -1), (new, 1)):
            if capacity is not None:
                self.total_gpus += sign * len(capacity.inventory.cards)
                self.total_cpus += sign * capacity.inventory.spec.cpus


def _host_fraction(wanted: float, largest: float) -> float:
    return wanted / max(largest, wanted) if wanted > 1 else 0


@dataclass(slots=True)
class _CachedCandidates:
    """The candidates for one demand, by host, as of one version of a `CapacityIndex`."""

    version: int = 0
    by_host: dict[str, Candidate] = field(default_factory=dict)


class CapacityIndex(dict[str, HostCapacity]):
    """Capacities by host, with a cache of where each demand fits.

    A lookup calls `fit` only for the hosts that have changed since the last lookup of that demand,
    which keeps a pass cheap in a large fleet. Change the mapping only through `put` and `remove`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.version = 0
        self.fit_count = 0
        """The calls of `fit` so far, by which a forecast measures its work."""
        self._changed_in: dict[str, int] = {}
        """The version of each host's last change, in order of change."""
        self._cache: dict[Demand, _CachedCandidates] = {}

    def put(self, capacity: HostCapacity) -> bool:
        """Add or replace a host, and return whether that can change where any job fits."""
        host = capacity.inventory.host
        old = self.get(host)
        self[host] = capacity
        if old is not None and old.is_equivalent_to(capacity):
            return False
        self.mark_changed(host)
        return True

    def remove(self, host: str) -> None:
        """Remove a host, and with it its cached candidates."""
        del self[host]
        self.mark_changed(host)

    def candidates(self, demand: Demand) -> dict[str, Candidate]:
        """Return the best candidate on each host where a demand fits. Do not change the result."""
        cached = self._cache.get(demand)
        if cached is None:
            if len(self._cache) >= _MAX_CACHED_DEMANDS:
                self._cache.clear()
            cached = self._cache[demand] = _CachedCandidates()
        if cached.version != self.version:
            self._refresh(demand, cached)
        return cached.by_host

    def has_room_for(self, demand: Demand) -> bool:
        """Whether a job fits as a whole: on one host, or on as many as it needs."""
        candidates = self.candidates(demand)
        if demand.shape.nodes == 1:
            return bool(candidates)
        return bool(self.select(demand.shape, candidates.values()))

    def select(self, shape: Shape, best_first: Iterable[Candidate]) -> tuple[Candidate, ...]:
        """Return a candidate for each rank of a job, or none if these are not enough."""
        by_host = {candidate.host: candidate for candidate in best_first}
        hosts = select_hosts(shape, (self[host].inventory for host in by_host))
        return tuple(by_host[host] for host in hosts or ())

    def copy(self) -> CapacityIndex:
        """Return an independent index that starts with this one's cache."""
        index = CapacityIndex()
        index.update(self)
        index.version = self.version
        index._changed_in = self._changed_in.copy()
        index._cache = {
            demand: _CachedCandidates(cached.version, cached.by_host.copy())
            for demand, cached in self._cache.items()
        }
        return index

    def changed_since(self, version: int) -> Iterator[str]:
        """Yield the hosts that have changed, or gone, since a version."""
        for host, changed_in in reversed(self._changed_in.items()):
            if changed_in <= version:
                return
            yield host

    def mark_changed(self, host: str) -> None:
        """Have every cache look at a host again."""
        self.version += 1
        self._changed_in.pop(host, None)
        self._changed_in[host] = self.version

    def _refresh(self, demand: Demand, cached: _CachedCandidates) -> None:
        for host, version in reversed(self._changed_in.items()):
            if version <= cached.version:
                break
            self.fit_count += 1
            capacity = self.get(host)
            candidate = None if capacity is None else fit(demand, capacity)
            if candidate:
                cached.by_host[host] = candidate
            else:
                cached.by_host.pop(host, None)
        cached.version = self.version
