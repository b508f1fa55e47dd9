"""Where a job fits: on which hosts and cards, or why not.

`fit` is the one test of a job against a host. Dispatch, the preflight, wait reasons and the
forecast all use it, so they cannot disagree. An obstacle is either permanent (the host could never
run the job) or temporary (the host is busy or draining). `fleet_capacity` caches the answers for
all hosts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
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

PermanentObstacle = Literal[
    "host", "slurm", "tag", "arch", "os", "container", "feature", "lacking",
    "cpus", "ram", "gpus", "gpu_vendor", "gpu_model", "vram", "time", "multi_node",
]  # fmt: skip
TemporaryObstacle = Literal["closed", "pending", "gpu_fault", "gpus", "vram", "cpus", "ram"]

EPSILON = 1e-6
"""The tolerance in comparing amounts, because sums of fractions such as 0.1 are not exact."""

# The cost of a host of our own starts with 0, or with 1 if the host is suspect.
_SLURM_COST = 2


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
    if not shape.gpus or capacity.inventory.spec.slurm:
        return False
    if shape.exclusive:
        return len(capacity.idle_cards) < shape.gpus
    return all(capacity.exclusive_users)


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
    return sum(card_fraction(shape, inventory.cards[n].size_gb) for n in candidate.cards)


def card_fraction(shape: Shape, size_gb: float) -> float:
    """Return how much of each card a job counts as.

    A job that names no VRAM may use a whole card.
    """
    if shape.exclusive or not shape.vram_gb:
        return 1
    return min(shape.vram_gb / (size_gb or 1), 1)
