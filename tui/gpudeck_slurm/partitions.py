"""The rule that maps Slurm's partitions to hosts' tags.

- The default partition, `all`, has every host. Each tag is a partition of the hosts that have it.
- While no host has a tag, there is nothing to choose between, so any name stands for `all`.
- Of several partitions, the first that exists is used.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.models.slurm import DEFAULT_PARTITION
from gpudeck.models.worker import Worker


class PartitionChoice(NamedTuple):
    """The partition that a job gets for its `--partition`."""

    partition: str
    tags: list[str]
    """For the request's `requires.needs`."""
    note: str | None = None
    """For the user, if the job does not get exactly what was asked for."""


def choose_partition(asked: str | None, known_tags: Collection[str]) -> PartitionChoice:
    """Resolve a `--partition`, which may be a list, given the tags that the hosts have."""
    names = list(filter(None, (asked or "").split(","))) or [DEFAULT_PARTITION]
    known = sorted({DEFAULT_PARTITION, *known_tags})
    name = next((each for each in names if each in known), None)
    if name is None and known_tags:
        raise GpudeckError(
            f"invalid partition specified: {asked}{did_you_mean(names[0], known)}. The partitions "
            f"are {DEFAULT_PARTITION} and the hosts' tags: {', '.join(sorted(known_tags))}."
        )
    if name is None:
        why = f"no host has a tag, so the partition {asked} stands for all hosts"
        return PartitionChoice(DEFAULT_PARTITION, [], why)
    note = f"of the partitions {asked}, only {name} is used" if len(set(names)) > 1 else None
    return PartitionChoice(name, [] if name == DEFAULT_PARTITION else [name], note)


def hosts_by_partition(workers: Iterable[Worker]) -> dict[str, list[Worker]]:
    """Return each partition's hosts, with the default partition first."""
    hosts = list(workers)
    tags = sorted({tag for host in hosts for tag in host.tags} - {DEFAULT_PARTITION})
    tagged = {tag: [host for host in hosts if tag in host.tags] for tag in tags}
    return {DEFAULT_PARTITION: hosts, **tagged}
