"""Where the time went between a submit and its job's first output.

Names the stages of a submit as they pass.
"""

from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any

from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.service.views import View

SUBMIT_STAGES = (
    "validate",
    "resolve settings",
    "store files",
    "probe hosts",
    "match",
    "commit",
    "forecast",
)
ON_THE_HOST = ("stage files", "get the image", "spawn")
START_STAGES = ("queue wait", "dispatch", *ON_THE_HOST, "first output")


def branch(name: str, stages: Iterable[str], laps_ms: Mapping[str, float]) -> View:
    children = [leaf(stage, laps_ms[stage]) for stage in stages if stage in laps_ms]
    return {"name": name, "ms": round(sum(c["ms"] for c in children), 3), "children": children}


def leaf(name: str, ms: float) -> View:
    return {"name": name, "ms": round(ms, 3), "children": []}


def tree(job: Job, attempt: Attempt | None, now: float) -> list[View]:
    laps_ms = {stage["name"]: stage["ms"] for stage in job.spec.timings}
    laps_ms |= job.spec.derived.late_timings_ms or {}
    if attempt:
        laps_ms |= attempt.timings_ms | start_laps(attempt)
    else:
        waited_s = (job.finished_at or now) - (job.ready_at or job.submitted_at)
        laps_ms["queue wait"] = max(0, waited_s) * 1000
    branches = [branch("submit", SUBMIT_STAGES, laps_ms), branch("start", START_STAGES, laps_ms)]
    if attempt and attempt.started_at is not None:
        branches.append(
            leaf("run", max(0, (attempt.finished_at or now) - attempt.started_at) * 1e3)
        )
    return branches


def start_laps(attempt: Attempt) -> dict[str, float]:
    laps_ms = {name: ms for name, ms in attempt.timings_ms.items() if name in START_STAGES}
    laps_ms["queue wait"] = attempt.waited_s * 1000
    if attempt.started_at is not None:
        on_the_host = sum(laps_ms.get(name, 0) for name in ON_THE_HOST)
        laps_ms["dispatch"] = max(0, (attempt.started_at - attempt.assigned_at) * 1e3 - on_the_host)
    return laps_ms


class Stopwatch:
    def __init__(self) -> None:
        self.laps_ms: dict[str, float] = {}
        self._last = perf_counter()

    def lap(self, name: str) -> None:
        """The time since the last lap goes to `name`."""
        last, self._last = self._last, perf_counter()
        self.laps_ms[name] = (self._last - last) * 1000

    def stages(self) -> list[dict[str, Any]]:
        """The laps so far, as a spec keeps them."""
        return [{"name": name, "ms": round(ms, 3)} for name, ms in self.laps_ms.items()]
