"""The ended jobs that are worth remembering, filed by what they have in common."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gpudeck_broker.core.estimator.profile import Profile

_MOST_KEYS = 4000


@dataclass(frozen=True, slots=True)
class Run:
    job: Profile
    run_s: float
    completed: bool
    submitted_at: float
    ended_at: float
    peak_vram_gb: float | None
    serial: int
    partial: bool = False
    """It was cancelled, or it continued earlier work, so it was only a part of a whole run."""
    crashed: bool = False
    """It failed by itself, before its time limit."""


class _Index:
    """The last `depth` runs under each key, for the keys that were used last."""

    def __init__(self, depth: int, key: Callable[[Profile], Hashable]) -> None:
        self._depth = depth
        self._key = key
        self._runs: OrderedDict[Hashable, list[Run]] = OrderedDict()

    def add(self, run: Run) -> None:
        if (key := self._key(run.job)) is None:
            return
        runs = self._runs.setdefault(key, [])
        runs.append(run)
        del runs[: -self._depth]
        self._runs.move_to_end(key)
        if len(self._runs) > _MOST_KEYS:
            self._runs.popitem(last=False)

    def like(self, job: Profile) -> list[Run]:
        return self._runs.get(self._key(job), [])


class History:
    """A narrow index keeps a job's own past from being pushed out by a flood of other jobs."""

    def __init__(self) -> None:
        self._own = (
            _Index(24, lambda job: job.array_id),
            _Index(12, lambda job: job.identity),
            _Index(12, lambda job: (job.owner, job.kind, job.name)),
            _Index(48, lambda job: (job.owner, job.kind)),
        )
        self._all = (
            *self._own,
            _Index(16, lambda job: (job.owner, job.kind, job.limit_s)),
            _Index(16, lambda job: (job.kind, job.limit_s)),
            _Index(4, lambda job: job.kind),
        )

    def add(self, run: Run) -> None:
        for index in self._all:
            index.add(run)

    def circles(self, job: Profile) -> list[list[Run]]:
        """The owner's runs of this kind of command, from the closest kin to the most distant."""
        return [index.like(job) for index in self._own]

    def kin(self, job: Profile) -> list[Run]:
        """Anyone's runs of this kind of command, the last to end first."""
        runs = {run.serial: run for index in self._all for run in index.like(job)}
        return [runs[serial] for serial in sorted(runs, reverse=True)]
