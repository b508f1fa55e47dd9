"""A running job's time limit, which can be changed, and the warning signal that comes before it."""

from math import inf

from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.verdict import Verdict


class TimeLimit:
    """All times are on the monotonic clock."""

    def __init__(self, plan: Plan, started_at: float) -> None:
        self._plan, self._started_at = plan, started_at
        self.max_wall_s = plan.max_wall_s
        self.warn_at = self._warning_time()
        # The limit that the job was last warned of, and when that runs out.
        self._warned_of_s, self._warned_until = 0.0, -inf

    @property
    def ends_at(self) -> float:
        return self._started_at + (self.max_wall_s or inf)

    def change(self, max_wall_s: float | None, now: float) -> None:
        """Set a new limit. A job that was warned is warned again if the new time lies ahead."""
        was_warned = self.warn_at == inf and now < self._warned_until
        self.max_wall_s = max_wall_s
        if not was_warned or self._warning_time() > now:
            self.warn_at = self._warning_time()

    def note_warning(self) -> None:
        self.warn_at = inf
        self._warned_of_s, self._warned_until = self.max_wall_s or 0, self.ends_at

    def is_warned(self, now: float) -> bool:
        """Whether an exit at this time may be the job's answer to a warning."""
        return now <= self._warned_until or (bool(self._warned_of_s) and now >= self.ends_at)

    def reached(self) -> Verdict:
        return "wall_timeout", f"It reached its time limit of {self.max_wall_s:,.10g} s."

    def ended_on_warning(self) -> Verdict:
        return "wall_timeout", (
            f"The job ended after SIG{self._plan.warn_signal} warned it of its time limit of "
            f"{self._warned_of_s:,.10g} s."
        )

    def _warning_time(self) -> float:
        if not (self._plan.warn_signal and self.max_wall_s):
            return inf
        before_s = self._plan.warn_before_s
        # A signal at the very start would kill the job before it has a handler.
        return self.ends_at - (before_s if before_s < self.max_wall_s else self.max_wall_s / 2)
