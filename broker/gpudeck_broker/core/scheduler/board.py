"""Everything that a pass reads. The live scheduler has one, and each forecast a copy."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.fit import SLACK, Spot
from gpudeck_broker.core.scheduler.fleet import Fleet
from gpudeck_broker.core.scheduler.lanes import LaneKey, Queue
from gpudeck_broker.core.scheduler.ledger import Ledger
from gpudeck_broker.core.scheduler.lengths import Lengths
from gpudeck_broker.core.scheduler.placement import gpu_share
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.room import Hold

# As a part of the time that is left.
_LATE_END_KEPT = 0.05

Cap = tuple[Literal["array", "failures", "owner", "project"], int]


class Awaited(NamedTuple):
    """The host that a job has reserved."""

    host: str
    chosen_at: float
    first_at: float
    """When the job first reserved any."""


@dataclass(eq=False)
class Board:
    policy: Policy
    lengths: Lengths
    ledger: Ledger
    fleet: Fleet = field(default_factory=Fleet)
    queue: Queue = field(default_factory=Queue)
    project_caps: dict[str | None, int] = field(default_factory=dict)
    paused_arrays: dict[int, int] = field(default_factory=dict)
    """The arrays that start only retries for now, each with its number of failed members."""
    awaited: dict[Job, Awaited] = field(default_factory=dict)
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

    def end_of(self, hold: Hold, now: float, *, late: bool = False) -> float | None:
        if hold in self.ends:
            return self.ends[hold]
        if hold.attempt is None:
            return None
        if not late or hold.stopping:
            return self.lengths.end(hold.attempt, now)
        usage = hold.attempt.usage
        if usage and usage.remaining_s is not None:  # its own progress, which any reading may move
            return self.lengths.end(hold.attempt, now, late=True)
        if hold.late_end[0] <= now:
            end = self.lengths.end(hold.attempt, now, late=True)
            hold.late_end = now + _LATE_END_KEPT * ((end or now) - now), end
        return hold.late_end[1]

    def cap_on(self, key: LaneKey, gpus: float | None = None) -> Cap | None:
        """The cap that one more job of the lane would break, with `gpus` or else its least."""
        ledger, shape = self.ledger, key.need.shape
        if key.max_parallel and ledger.array_members.get(key.array_id, 0) >= key.max_parallel:
            return "array", key.max_parallel
        if key.untried_in in self.paused_arrays:
            return "failures", self.paused_arrays[key.untried_in]
        if not shape.gpus or self.gpu_cap(key) is None:
            return None
        if gpus is None:
            gpus = self.fleet.gpu_range(key.need).least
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
