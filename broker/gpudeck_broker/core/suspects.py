"""Tells a host that fails every job at once from a job that fails on every host."""

from dataclasses import dataclass, field

from gpudeck.wire.state import State
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.core.shape import kind_of

AT_ONCE_S = 30
STREAK = 5
# Older runs prove nothing: the user may have broken the script since.
SAME_BATCH_S = 120
KINDS_KEPT = 1000

Kind = tuple[str, str, str | None]


@dataclass
class Verdict:
    reason: str | None = None
    """Why to take the attempt's host out."""
    cleared: dict[str, str] = field(default_factory=dict)
    """Hosts that were blamed wrongly, each with the reason that was given."""


@dataclass
class _Record:
    """How one owner's runs of one command have gone."""

    submitted_at: dict[str, float] = field(default_factory=dict)
    failed_at: dict[str, float] = field(default_factory=dict)
    blamed: dict[str, tuple[float, str]] = field(default_factory=dict)

    def witnesses(self, submitted_at: float) -> list[str]:
        """Hosts where such a job, submitted at about that time, has not failed at once."""
        return [
            host
            for host, at in self.submitted_at.items()
            if abs(at - submitted_at) <= SAME_BATCH_S and self.failed_at.get(host, -1) < at
        ]


class Suspects:
    def __init__(self) -> None:
        self._records: dict[Kind, _Record] = {}
        self._streaks: dict[str, int] = {}

    def dispatched(self, attempt: Attempt) -> None:
        self._record(attempt).submitted_at[attempt.host] = attempt.job.submitted_at

    def ended(self, attempt: Attempt) -> Verdict:
        host, now = attempt.host, attempt.finished_at or 0
        if attempt.state is not State.FAILED or now - attempt.assigned_at > AT_ONCE_S:
            if attempt.state in (State.COMPLETED, State.FAILED):
                self.forgive(host)
            return Verdict()
        record = self._record(attempt)
        record.failed_at[host] = now
        witnesses = record.witnesses(attempt.job.submitted_at)
        if not witnesses:
            return Verdict(cleared=self._clear(record, now))
        if attempt.job.spec.request.host_pin != "any":
            return Verdict()
        self._streaks[host] = self._streaks.get(host, 0) + 1
        if self._streaks[host] < STREAK or host in record.blamed:
            return Verdict()
        reason = (
            f"{STREAK} jobs in a row failed at once here (last: job {attempt.job.id}), "
            f"but not on {witnesses[0]}"
        )
        record.blamed[host] = (now, reason)
        return Verdict(reason)

    def forgive(self, host: str) -> None:
        if self._streaks.pop(host, 0) >= STREAK:
            for record in self._records.values():
                record.blamed.pop(host, None)

    def _clear(self, record: _Record, now: float) -> dict[str, str]:
        cleared = {h: why for h, (at, why) in record.blamed.items() if now - at <= AT_ONCE_S}
        for host in [*cleared, *record.failed_at]:
            if host in cleared or host not in record.blamed:
                self.forgive(host)
        return cleared

    def _record(self, attempt: Attempt) -> _Record:
        spec = attempt.job.spec
        kind = (spec.owner, kind_of(spec), spec.request.cwd)
        if kind not in self._records:
            if len(self._records) >= KINDS_KEPT:
                del self._records[next(iter(self._records))]
            self._records[kind] = _Record()
        return self._records[kind]
