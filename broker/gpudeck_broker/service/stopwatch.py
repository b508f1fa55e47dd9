"""Names the stages of a submit as they pass."""

from time import perf_counter
from typing import Any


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
