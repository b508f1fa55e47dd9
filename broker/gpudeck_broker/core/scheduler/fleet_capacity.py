"""The capacities of all hosts, with cached answers about where each demand fits.

Every answer is what `fit` or `permanent_obstacles` would give for each host in turn.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import NamedTuple, Self

from gpudeck_broker.core.model import Shape
from gpudeck_broker.core.scheduler.capacity import HostCapacity, HostInventory, HostSpec
from gpudeck_broker.core.scheduler.fit import (
    EPSILON,
    Candidate,
    Demand,
    Placement,
    card_fraction,
    fit,
    permanent_obstacles,
    placement_at,
)
from gpudeck_broker.core.scheduler.host_groups import hosts_in_usable_networks, select_hosts

_MAX_CACHED_DEMANDS = 20_000
# Up to this many hosts are simply fitted one by one.
_FEW_HOSTS = 8
# Copying this many candidates to other hosts takes about as long as one call of `fit`.
_CANDIDATES_PER_FIT = 10


class GpuRange(NamedTuple):
    """How many GPUs a job may count as. For a share that depends on the size of its cards."""

    least: float
    most: float


class FleetCapacity:
    """The capacities of all hosts, with cached answers about the fleet as a whole."""

    def __init__(self) -> None:
        self.capacities = CapacityIndex()
        self.when_empty = EmptyHosts()
        """The same hosts once all our jobs have ended."""
        self.total_gpus = 0
        self.total_cpus = 0.0
        # Caches, which hold until a host comes, goes or changes its `HostSpec`.
        self._eligible_hosts: dict[Demand, list[str]] = {}
        self._hosts_by_spec: list[list[str]] | None = None
        self._hosts_by_verdicts: dict[tuple[bool, ...], list[str]] = {}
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
        """Return the hosts that could ever run such a job, whatever their state.

        Do not change the result: demands with the same answer may share one list.
        """
        hosts = self._eligible_hosts.get(demand)
        if hosts is None:
            if len(self._eligible_hosts) >= _MAX_CACHED_DEMANDS:
                self._eligible_hosts.clear()
                self._hosts_by_verdicts.clear()
            shape = demand.shape
            if shape.nodes > 1:
                hosts = sorted(hosts_in_usable_networks(shape, self.able_hosts(demand)))
            elif _names_hosts(shape) or len(self.capacities) <= _FEW_HOSTS:
                hosts = sorted(inventory.host for inventory in self.able_hosts(demand))
            else:
                hosts = self._hosts_with_suitable_spec(demand)
            self._eligible_hosts[demand] = hosts
        return hosts

    def able_hosts(self, demand: Demand) -> list[HostInventory]:
        """Return the hosts that could each run a task of such a job, even if there are too few."""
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
        counts = [gpus * card_fraction(shape, size_gb) for size_gb in sizes] or [gpus]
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

    def _hosts_with_suitable_spec(self, demand: Demand) -> list[str]:
        """Find the eligible hosts by asking only one host of each spec."""
        if self._hosts_by_spec is None:
            by_spec: dict[HostSpec, list[str]] = {}
            for host, capacity in self.capacities.items():
                by_spec.setdefault(capacity.inventory.spec, []).append(host)
            self._hosts_by_spec = list(by_spec.values())
        examples = (self.capacities[hosts[0]].inventory for hosts in self._hosts_by_spec)
        verdicts = tuple(not any(permanent_obstacles(demand, each)) for each in examples)
        if verdicts not in self._hosts_by_verdicts:
            suitable = compress(self._hosts_by_spec, verdicts)
            self._hosts_by_verdicts[verdicts] = sorted(chain.from_iterable(suitable))
        return self._hosts_by_verdicts[verdicts]

    def _update_totals(self, old: HostCapacity | None, new: HostCapacity | None) -> None:
        self._eligible_hosts = {}
        self._hosts_by_spec = None
        self._hosts_by_verdicts = {}
        self._largest_host = None
        self._card_sizes_gb = None
        for capacity, sign in ((old, -1), (new, 1)):
            if capacity is not None:
                self.total_gpus += sign * len(capacity.inventory.cards)
                self.total_cpus += sign * capacity.inventory.spec.cpus


def _names_hosts(shape: Shape) -> bool:
    """Whether a host's name can decide if a shape fits there."""
    return bool(shape.host or shape.lacking)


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
        self._original_cache: dict[Demand, _CachedCandidates] = {}
        """In a copy, the cache of the original. Entries up to `_copied_at` hold here too."""
        self._copied_at = 0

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
        """Return the best candidate on each host where a demand fits. Do not change the result.

        The order of the hosts depends on earlier lookups, so it must decide nothing.
        """
        cached = self._cache.get(demand)
        if cached is None:
            if len(self._cache) >= _MAX_CACHED_DEMANDS:
                self._cache.clear()
            cached = self._cache[demand] = _CachedCandidates()
            original = self._original_cache.get(demand) if self._original_cache else None
            if original and original.version <= self._copied_at:
                cached.version, cached.by_host = original.version, original.by_host.copy()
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

    def copy(self) -> Self:
        """Return an independent index, which draws on this one's cache."""
        index = type(self)()
        index.update(self)
        index.version = index._copied_at = self.version
        index._changed_in = self._changed_in.copy()
        index._original_cache = self._cache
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
        hosts = list(self.changed_since(cached.version))
        is_many = len(hosts) > _FEW_HOSTS
        found = self._fit_many(demand, hosts) if is_many else self._fit_each(demand, hosts)
        for host in hosts if cached.by_host else ():
            if host not in found:
                cached.by_host.pop(host, None)
        cached.by_host |= found
        cached.version = self.version

    def _fit_each(self, demand: Demand, hosts: list[str]) -> dict[str, Candidate]:
        self.fit_count += len(hosts)
        found = {}
        for host in hosts:
            candidate = fit(demand, self[host]) if host in self else None
            if candidate:
                found[host] = candidate
        return found

    def _fit_many(self, demand: Demand, hosts: list[str]) -> dict[str, Candidate]:
        """Try only the hosts that have room for a smaller demand, whose answer many jobs share."""
        shape = demand.shape
        if shape.host:
            return self._fit_each(demand, [shape.host] if shape.host in hosts else [])
        if shape.gpus and (shape.cpus or shape.ram_gb):
            smaller = shape._replace(cpus=0, ram_gb=0)
        elif shape.vram_gb:
            smaller = shape._replace(vram_gb=0)
        else:
            return self._fit_each(demand, hosts)
        with_room = self.candidates(Demand(smaller))
        return self._fit_each(demand, [host for host in hosts if host in with_room])


class EmptyHosts(CapacityIndex):
    """Hosts with none of our jobs on them. Most are then alike, and one can answer for the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._groups: dict[Hashable, list[str]] = {}
        self._likeness_by_host: dict[str, Hashable] = {}
        self._grouped_at = 0

    def groups_for(self, demand: Demand) -> Collection[list[str]]:
        """Return the hosts in groups, such that a demand fits all the hosts of a group alike."""
        if _names_hosts(demand.shape):
            return [[host] for host in self if demand.shape.host in (None, host)]
        for host in self.changed_since(self._grouped_at):
            old = self._likeness_by_host.pop(host, None)
            if old:
                self._groups[old].remove(host)
                if not self._groups[old]:
                    del self._groups[old]
            if host in self:
                likeness = self._likeness_by_host[host] = _without_names(self[host].inventory)
                self._groups.setdefault(likeness, []).append(host)
        self._grouped_at = self.version
        return self._groups.values()

    def _fit_many(self, demand: Demand, hosts: list[str]) -> dict[str, Candidate]:
        groups = self.groups_for(demand)
        if len(groups) > len(hosts):
            return self._fit_each(demand, hosts)
        on_first = self._fit_each(demand, [group[0] for group in groups])
        by_host = {
            host: found for group in groups if (found := on_first.get(group[0])) for host in group
        }
        self.fit_count += len(by_host) // _CANDIDATES_PER_FIT
        return {
            host: Candidate(found.cost, host, found.cards)
            for host in hosts
            if (found := by_host.get(host))
        }


def _without_names(inventory: HostInventory) -> Hashable:
    """Return a host's inventory less the names of the host and its cards, which `fit` ignores."""
    cards = tuple(card._replace(uuid="") for card in inventory.cards)
    return inventory._replace(host="", cards=cards)
