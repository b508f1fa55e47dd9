"""Detects a job that has been silent for much longer than usual."""

_MIN_SILENCE_S = 60
_TIMES_LONGEST_PAUSE = 5
_PAUSES_FOR_A_RHYTHM = 4


class OutputRhythm:
    """The pauses between a job's writes, once its set-up is over.

    The longest pause is the measure, so a job that validates or saves in silence at each epoch is
    called quiet the first time at most.
    """

    def __init__(self, now: float) -> None:
        self._last_output_at = now
        self._is_past_setup = False
        self._longest_pause_s = 0.0
        self._pauses = 0

    def note_output(self, at: float, *, is_past_setup: bool) -> None:
        if is_past_setup and not self._is_past_setup:
            self._is_past_setup = True
            self._longest_pause_s = 0
            self._pauses = 0
        else:
            self._longest_pause_s = max(self._longest_pause_s, at - self._last_output_at)
            self._pauses += 1
        self._last_output_at = at

    def silent_s(self, now: float) -> float | None:
        """Return the time since the last output, once that is long enough to mention."""
        silent_s = now - self._last_output_at
        return silent_s if silent_s >= _MIN_SILENCE_S else None

    def quiet_s(self, now: float) -> float | None:
        """Return the time since the last output, if that breaks the job's usual rhythm."""
        silent_s = self.silent_s(now)
        has_rhythm = self._is_past_setup and self._pauses >= _PAUSES_FOR_A_RHYTHM
        is_unusual = (silent_s or 0) > _TIMES_LONGEST_PAUSE * self._longest_pause_s
        return silent_s if has_rhythm and is_unusual else None
