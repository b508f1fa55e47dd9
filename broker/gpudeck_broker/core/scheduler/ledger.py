"""What each owner, project and array holds now, and what each owner has had of late."""

from __future__ import annotations

from collections import defaultdict
from math import exp, log
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.lanes import project_of

# What an owner holds counts at once for this long, so that owners take turns within one pass.
_ADVANCE_S = 300


class Tenancy(NamedTuple):
    """One live attempt."""

    owner: str
    project: str | None
    array_id: int | None
    gpus: float
    cpus: float


def tenancy_of(job: Job, gpus: float, cpus: float) -> Tenancy:
    return Tenancy(job.spec.owner, project_of(job), job.array_id, gpus, cpus)


class _Account(NamedTuple):
    at: float
    gpus: float = 0
    cpus: float = 0
    recent_gpus: float = 0
    """A moving average of `gpus`."""
    recent_cpus: float = 0


class Ledger:
    def __init__(self, half_life_s: float) -> None:
        self.half_life_s = half_life_s
        self.project_gpus: dict[str | None, float] = defaultdict(float)
        self.array_members: dict[int | None, int] = {}
        self._accounts: dict[str, _Account] = {}

    def open(self, tenancy: Tenancy, since: float, now: float) -> None:
        self._count(tenancy, 1, now)
        self.remember(tenancy, since, now)

    def close(self, tenancy: Tenancy, now: float) -> None:
        self._count(tenancy, -1, now)

    def remember(self, tenancy: Tenancy, start: float, end: float) -> None:
        account = self._account(tenancy.owner, end)
        part = self._fading(account.at - end) - self._fading(account.at - min(start, end))
        self._accounts[tenancy.owner] = account._replace(
            recent_gpus=account.recent_gpus + part * tenancy.gpus,
            recent_cpus=account.recent_cpus + part * tenancy.cpus,
        )

    def owner_gpus(self, owner: str) -> float:
        return self._accounts[owner].gpus if owner in self._accounts else 0

    def share(self, owner: str, gpus: int, cpus: float, now: float) -> float:
        """Of a fleet of this size, the part that the owner has had of late: 0 to 1."""
        if owner not in self._accounts:
            return 0
        account = self._account(owner, now + _ADVANCE_S)
        of_gpus = account.recent_gpus / gpus if gpus else 0
        return min(max(of_gpus, account.recent_cpus / cpus if cpus > 0 else 0), 1)

    def fork(self) -> Ledger:
        twin = Ledger(self.half_life_s)
        twin.project_gpus.update(self.project_gpus)
        twin.array_members, twin._accounts = self.array_members.copy(), self._accounts.copy()
        return twin

    def _count(self, tenancy: Tenancy, sign: int, now: float) -> None:
        at, gpus, cpus, *recent = self._account(tenancy.owner, now)
        held = max(gpus + sign * tenancy.gpus, 0), max(cpus + sign * tenancy.cpus, 0)
        self._accounts[tenancy.owner] = _Account(at, *held, *recent)
        self.project_gpus[tenancy.project] += sign * tenancy.gpus
        if members := self.array_members.pop(tenancy.array_id, 0) + sign:
            self.array_members[tenancy.array_id] = members

    def _account(self, owner: str, now: float) -> _Account:
        at, gpus, cpus, recent_gpus, recent_cpus = self._accounts.get(owner) or _Account(now)
        kept = self._fading(max(now - at, 0))
        recent = gpus + (recent_gpus - gpus) * kept, cpus + (recent_cpus - cpus) * kept
        return _Account(max(at, now), gpus, cpus, *recent)

    def _fading(self, age_s: float) -> float:
        return exp(-log(2) * age_s / self.half_life_s)
