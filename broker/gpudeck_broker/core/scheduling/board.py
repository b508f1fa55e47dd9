"""Everything that a pass reads. The live scheduler has one, and each forecast a copy."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduling.fit import SLACK, Spot
from gpudeck_broker.core.scheduling.fleet import Fleet
from gpudeck_broker.core.scheduling.lanes import LaneKey, Queue
from gpudeck_broker.core.scheduling.ledger import Ledger
from gpudeck_broker.core.scheduling.lengths import Lengths
from gpudeck_broker.core.scheduling.placement import gpu_share
from gpudeck_broker.core.scheduling.policy import Policy
from gpudeck_broker.core.scheduling.room import Hold

Cap = tuple[Literal["array", "owner", "project"], int]


@dataclass(eq=False)
class Board:
    policy: Policy
    lengths: Lengths
    ledger: Ledger
    fleet: Fleet = field(default_factory=Fleet)
    queue: Queue = field(default_factory=Queue)
    project_caps: dict[str | None, int] = field(default_factory=dict)
    awaited: dict[Job, tuple[str, float]] = field(default_factory=dict)
    """The host that each job has reserved, and when that was chosen."""
    promises: dict[Job, str] = field(default_factory=dict)
    """The host where jobs were preempted for each job."""
    ends: dict[Hold, float | None] = field(default_factory=dict)
    """In a simulation, when each hold ends."""

    def fork(self) -> Board:
        """With an empty queue, which the caller fills at its own pace."""
        return replace(
            self,
            ledger=self.ledger.fork(),
            fleet=self.fleet.fork(),
            queue=Queue(),
            awaited=self.awaited.copy(),
            promises={},
            ends={},
        )

    def end_of(self, hold: Hold, now: float) -> float | None:
        if hold in self.ends:
            return self.ends[hold]
        return self.lengths.end(hold.attempt, now) if hold.attempt else None

    def cap_on(self, key: LaneKey, gpus: float | None = None) -> Cap | None:
        """The cap that one more job of the lane would break. A share needs some part of a card."""
        ledger, shape = self.ledger, key.need.shape
        if key.max_parallel and ledger.array_members.get(key.array_id, 0) >= key.max_parallel:
            return "array", key.max_parallel
        if not shape.gpus:
            return None
        if gpus is None:
            gpus = shape.gpus if shape.exclusive else 2 * SLACK
        cap = self.owner_cap(key.owner)
        if cap is not None and ledger.owner_gpus(key.owner) + gpus > cap + SLACK:
            return "owner", cap
        cap = self.project_caps.get(key.project)
        if cap is not None and ledger.project_gpus[key.project] + gpus > cap + SLACK:
            return "project", cap
        return None

    def cap_at(self, key: LaneKey, spot: Spot) -> Cap | None:
        frame = self.fleet.rooms[spot.host].frame
        return self.cap_on(key, gpu_share(spot, frame, key.need.shape))

    def owner_cap(self, owner: str) -> int | None:
        return self.policy.owner_max_gpus.get(owner, self.policy.max_gpus_per_owner)

    def gpu_cap(self, key: LaneKey) -> int | None:
        caps = self.owner_cap(key.owner), self.project_caps.get(key.project)
        return min((cap for cap in caps if cap is not None), default=None)


class Order(dict[str, float]):
    """Who goes first. A rank is a moment: the job counts as if it had been waiting since then.

    Priority moves that moment back and the owner's recent use moves it forward, so waiting long
    enough makes up for either. The mapping is each owner's handicap in seconds.
    """

    def __init__(self, board: Board, now: float) -> None:
        super().__init__()
        self._board, self._now = board, now
        self.point_s = board.policy.ageing_s
        self.most_s = board.policy.fair_share_points * self.point_s

    def __missing__(self, owner: str) -> float:
        fleet = self._board.fleet
        share = self._board.ledger.share(owner, fleet.gpus, fleet.cpus, self._now)
        self[owner] = share * self.most_s
        return self[owner]

    def rank(self, key: LaneKey, since: float) -> float:
        return since - key.priority * self.point_s + self[key.owner]
