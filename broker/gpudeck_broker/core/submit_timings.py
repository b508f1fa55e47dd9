"""How long each stage of a submit took, in a form that is small enough to keep with every spec."""

from array import array
from collections.abc import Mapping

SUBMIT_STAGES = (
    "validate",
    "resolve settings",
    "store files",
    "probe hosts",
    "match",
    "commit",
    "forecast",
)

_POSITIONS = {stage: position for position, stage in enumerate(SUBMIT_STAGES)}
_NOT_TIMED = array("d", [-1] * len(SUBMIT_STAGES))


class SubmitTimings:
    """The milliseconds that each of the `SUBMIT_STAGES` has taken so far."""

    __slots__ = ("_ms",)

    def __init__(self, ms_by_stage: Mapping[str, float] | None = None) -> None:
        self._ms = _NOT_TIMED[:]
        for stage, ms in (ms_by_stage or {}).items():
            self._ms[_POSITIONS[stage]] = ms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SubmitTimings) and self._ms == other._ms

    def record(self, stage: str, ms: float) -> None:
        """Set the time of a stage, to the microsecond."""
        self._ms[_POSITIONS[stage]] = round(ms, 3)

    def by_stage(self) -> dict[str, float]:
        """Return the milliseconds by the name of the stage."""
        return {stage: ms for stage, ms in zip(SUBMIT_STAGES, self._ms, strict=True) if ms >= 0}
