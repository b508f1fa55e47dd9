"""What a GPU cap means for a job that waits: whether it can ever start, and who is in its way."""

from collections.abc import Iterable
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.board import Board, Cap
from gpudeck_broker.core.scheduler.fit import SLACK
from gpudeck_broker.core.scheduler.lanes import LaneKey, project_of
from gpudeck_broker.core.scheduler.placement import gpu_share
from gpudeck_broker.core.scheduler.room import Hold

CapName = tuple[str, str | None]
"""("owner", "ana") or ("project", "vision")."""


class Use(NamedTuple):
    """GPUs that a job is about to take or, if negative, to give back."""

    job: Job
    gpus: float


def name_of(cap: Cap, key: LaneKey) -> CapName:
    return cap[0], key.owner if cap[0] == "owner" else key.project


def names_of(job: Job) -> tuple[CapName, CapName]:
    return ("owner", job.spec.owner), ("project", project_of(job))


def exceeded_alone(board: Board, key: LaneKey) -> Cap | None:
    """Return the cap that such a job would break even if nothing else ran."""
    if not key.need.shape.gpus:
        return None
    owner_cap, project_cap = board.owner_cap(key.owner), board.project_caps.get(key.project)
    if owner_cap is not None and board.fleet.gpu_range(key.need).least > owner_cap + SLACK:
        return "owner", owner_cap
    if project_cap is not None and board.fleet.gpu_range(key.need).least > project_cap + SLACK:
        return "project", project_cap
    return None


def fits_once_others_end(board: Board, key: LaneKey, cap: Cap) -> bool:
    """Whether waiting for the other jobs under a full cap would let such a job start."""
    ledger, rooms = board.ledger, board.fleet.emptied
    used = ledger.owner_gpus(key.owner) if cap[0] == "owner" else ledger.project_gpus[key.project]
    most = (board.gpu_cap(key) or 0) + SLACK
    return used > SLACK and any(
        gpu_share(spot, rooms[host].frame, key.need.shape) <= most
        for host, spot in rooms.spots(key.need).items()
    )


def excess(board: Board, key: LaneKey, gpus: float, changes: Iterable[Use]) -> dict[CapName, float]:
    """Return by how many GPUs such a job would break each of its caps, after the `changes`."""
    over: dict[CapName, float] = {}
    if (cap := board.owner_cap(key.owner)) is not None:
        over["owner", key.owner] = board.ledger.owner_gpus(key.owner) + gpus - cap
    if (cap := board.project_caps.get(key.project)) is not None:
        over["project", key.project] = board.ledger.project_gpus[key.project] + gpus - cap
    for change in changes:
        for name in over.keys() & names_of(change.job):
            over[name] += change.gpus
    return {name: amount for name, amount in over.items() if amount > SLACK}


def freed_by(holds: Iterable[Hold]) -> list[Use]:
    return [Use(hold.attempt.job, -hold.attempt.task.gpu_share) for hold in holds if hold.attempt]
