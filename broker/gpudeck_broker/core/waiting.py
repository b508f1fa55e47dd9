"""The indexes of queued jobs that wait for something other than room."""

from dataclasses import dataclass, field

from gpudeck_broker.core.model import Blocked, Job

Parent = tuple[str, int]
"""("job", 7) or ("array", 42)."""


@dataclass(eq=False)
class Gate:
    """The unfinished parents that the jobs of one spec share."""

    spec_id: int
    any_exit: bool
    parents: set[int]
    arrays: set[int]
    jobs: dict[int, Job] = field(default_factory=dict)

    def awaited(self) -> list[Parent]:
        return [("job", n) for n in self.parents] + [("array", n) for n in self.arrays]


@dataclass
class Waiting:
    blocked: dict[int, Blocked] = field(default_factory=dict)
    gates: dict[int, Gate] = field(default_factory=dict)
    gates_on: dict[Parent, dict[int, Gate]] = field(default_factory=dict)
    alarms: list[tuple[float, int]] = field(default_factory=list)
    """A heap of times at which to look at a job again. An entry may be out of date."""
    spillable: dict[int, Job] = field(default_factory=dict)
    retrying: dict[int, dict[int, Job]] = field(default_factory=dict)
    """For each array with `max_failures`, the members that have failed and wait for a retry."""

    def waiting_for(self, parent: Job) -> dict[int, Job]:
        """By id, the jobs that wait for it or for its array."""
        keys = ("job", parent.id), ("array", parent.array_id or 0)
        gates = (gate for key in keys for gate in self.gates_on.get(key, {}).values())
        return {job_id: job for gate in gates for job_id, job in gate.jobs.items()}

    def add_gate(self, gate: Gate) -> None:
        self.gates[gate.spec_id] = gate
        for key in gate.awaited():
            self.gates_on.setdefault(key, {})[gate.spec_id] = gate

    def drop_gate(self, gate: Gate) -> None:
        self.gates.pop(gate.spec_id, None)
        for key in gate.awaited():
            if gates := self.gates_on.get(key):
                gates.pop(gate.spec_id, None)
                if not gates:
                    del self.gates_on[key]
