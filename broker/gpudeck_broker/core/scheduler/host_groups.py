"""Which hosts may run one multi-node job together.

`fit` judges each host alone. `select_hosts` then makes a whole job of the hosts that pass, and is
the one rule for that in starting, reserving, preempting and explaining.
"""

from collections.abc import Callable, Hashable, Iterable

from gpudeck_broker.core.model import Shape
from gpudeck_broker.core.scheduler.capacity import HostInventory

_Grouping = Callable[[Shape, HostInventory], Hashable]


def select_hosts(shape: Shape, best_first: Iterable[HostInventory]) -> tuple[str, ...] | None:
    """Return a host for each rank of a job, or None if the given hosts are not enough.

    All the hosts are on one network and have one vendor's cards, and a rank that is tied to a host
    gets that host. Hosts with the same card model are preferred, since a job runs at the pace of
    its slowest card. Of the groups that qualify, the one whose worst host is best is taken.
    """
    inventories = {inventory.host: inventory for inventory in best_first}
    if len(inventories) < shape.nodes:
        return None
    groupings = (_network_and_models, network_of) if shape.gpus else (network_of,)
    for grouping in groupings:
        hosts = _first_full_group(shape, inventories, grouping)
        if hosts:
            return hosts
    return None


def hosts_in_usable_networks(shape: Shape, inventories: Iterable[HostInventory]) -> list[str]:
    """Return the given hosts whose network has enough hosts for a job."""
    return [
        inventory.host
        for network in by_network(shape, inventories).values()
        if select_hosts(shape, network)
        for inventory in network
    ]


def by_network(
    shape: Shape, inventories: Iterable[HostInventory]
) -> dict[Hashable, list[HostInventory]]:
    """Group hosts by `network_of`, in the given order."""
    networks: dict[Hashable, list[HostInventory]] = {}
    for inventory in inventories:
        networks.setdefault(network_of(shape, inventory), []).append(inventory)
    return networks


def network_of(shape: Shape, inventory: HostInventory) -> Hashable:
    """Return what hosts must have in common to work together. Unmarked hosts share a network.

    The collective libraries of two GPU vendors cannot talk to each other.
    """
    return inventory.spec.network, inventory.spec.gpu_vendor if shape.gpus else None


def _first_full_group(
    shape: Shape, inventories: dict[str, HostInventory], grouping: _Grouping
) -> tuple[str, ...] | None:
    tied = {host for host in shape.rank_hosts if host}
    if not tied <= inventories.keys():
        return None
    tied_groups = {grouping(shape, inventories[host]) for host in tied}
    if len(tied_groups) > 1:
        return None
    wanted = shape.nodes - len(tied)
    if not wanted:
        return _in_rank_order(shape, [])
    groups: dict[Hashable, list[str]] = {}
    for host, inventory in inventories.items():
        key = grouping(shape, inventory)
        if host in tied or (tied and key not in tied_groups):
            continue
        group = groups.setdefault(key, [])
        group.append(host)
        if len(group) == wanted:
            return _in_rank_order(shape, group)
    return None


def _in_rank_order(shape: Shape, others: list[str]) -> tuple[str, ...]:
    """Give the ranks that are tied to no host the other hosts, in order of name."""
    remaining = iter(sorted(others))
    tied = dict(enumerate(shape.rank_hosts))
    return tuple(tied.get(rank) or next(remaining) for rank in range(shape.nodes))


def _network_and_models(shape: Shape, inventory: HostInventory) -> Hashable:
    return network_of(shape, inventory), frozenset(card.model for card in inventory.cards)
