"""Names the stages of a submit as they pass."""

from time import perf_counter


class Stopwatch:
    def __init__(self) -> None:
        self.laps_ms: dict[str, float] = {}
        self._last = perf_counter()

    def lap(self, name: str) -> None:
        """The time since the last lap goes to `name`."""
        last, self._last = self._last, perf_counter()
        self.laps_ms[name] = (self._last - last) * 1000
