"""Reads the `eta:` that a trainer prints, and works out whether that covers the whole run."""

import re

from gpudeck_agent.log_parsing.position import LinePosition

_ETA = re.compile(
    r"(?<![\w.])(?:eta|remaining(?: time)?|time left)['\"]? ?[:=] ?['\"]?"
    r"(?:(\d{1,4}) days?, )?(\d{1,5}):(\d\d):(\d\d)",
    re.IGNORECASE,
)
_MIN_TELLING_S = 10


class PrintedEta:
    """The latest time left that a job's training lines state.

    Beside a count within an epoch, some frameworks print the epoch's time left and others the
    run's. It is the run's if it has hardly fallen by the end of an epoch.
    """

    def __init__(self) -> None:
        self._left_s: float | None = None
        self._covers_run = False
        self._at_mid_epoch_s: float | None = None

    @property
    def left_s(self) -> float | None:
        """The time left of the whole run, if the job prints that."""
        return self._left_s if self._covers_run else None

    def read(self, text: str, line: LinePosition) -> None:
        """Take any ETA from a line of the training loop."""
        match = _ETA.search(text)
        if not match or line.is_empty:
            return
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        self._left_s = left_s = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        if line.step is None or not line.steps_per_pass:
            self._covers_run |= line.epoch is None or line.step is None
        elif line.step <= 0.5 * line.steps_per_pass:
            self._at_mid_epoch_s = left_s
        elif line.step >= 0.8 * line.steps_per_pass and self._at_mid_epoch_s:
            self._covers_run |= left_s > max(0.7 * self._at_mid_epoch_s, _MIN_TELLING_S)
