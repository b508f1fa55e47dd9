"""Learns from ended jobs and predicts new ones."""

from collections import deque

from gpudeck.commands import command_kind
from gpudeck_broker.core.estimate.band import Estimate
from gpudeck_broker.core.estimate.traits import Traits


class Estimator:
    def __init__(self) -> None:
        self.version = 0
        self._runs: dict[str, deque[tuple[float, float | None]]] = {}

    def learn(
        self,
        traits: Traits,
        run_s: float,
        completed: bool,
        submitted_at: float,
        ended_at: float,
        peak_vram_gb: float | None = None,
    ) -> None:
        self.version += 1
        runs = self._runs.setdefault(command_kind(traits.cmd), deque(maxlen=20))
        runs.append((run_s, peak_vram_gb))

    def predict(self, traits: Traits, now: float, hint_s: float | None = None) -> Estimate | None:
        kind, limit = command_kind(traits.cmd), traits.limit_s
        times = sorted(min(run_s, limit or run_s) for run_s, _ in self._runs.get(kind, ()))
        if times:
            p10, p50, p90 = (times[int(len(times) * share)] for share in (0.1, 0.5, 0.9))
            return Estimate(p10, p50, p90, f"{len(times)} runs of {kind}", limit)
        if hint_s:
            return Estimate(hint_s / 2, hint_s, hint_s * 2, "CTest's cost file", limit)
        return Estimate(limit / 100, limit / 2, limit, "time limit", limit) if limit else None

    def peak_vram_gb(self, traits: Traits) -> float | None:
        runs = self._runs.get(command_kind(traits.cmd), ())
        return max((peak for _, peak in runs if peak), default=None)
