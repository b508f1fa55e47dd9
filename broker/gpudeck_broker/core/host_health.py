"""Tells a host that fails every job at once from a job that fails on every host."""

from dataclasses import dataclass, field

from gpudeck.models.state import State
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.core.shape import kind_of

AT_ONCE_S = 30
STREAK = 5
# Older runs prove nothing: the user may have broken the script since.
SAME_BATCH_S = 120
KINDS_KEPT = 1000
# From this many on, the next job is tried elsewhere, which may give a witness.
DOUBT_AFTER = 3
DOUBT_FOR_S = 120
# With no witness it takes this many, of several commands and of more than one owner.
MIXED_STREAK = 10
MIXED_KINDS = 3

Kind = tuple[str, str, str | None]


@dataclass
class Verdict:
    reason: str | None = None
    """Why to take the attempt's host out."""
    cleared: dict[str, str] = field(default_factory=dict)
    """Hosts that were blamed wrongly, each with the reason that was given."""
    forgiven: list[str] = field(default_factory=list)


@dataclass
class _Record:
    """How one owner's runs of one command have gone."""

    submitted_at: dict[str, float] = field(default_factory=dict)
    failed_at: dict[str, float] = field(default_factory=dict)
    blamed: dict[str, tuple[float, str]] = field(default_factory=dict)

    def failed_lately(self, now: float) -> list[str]:
        return [host for host, at in self.failed_at.items() if now - at <= SAME_BATCH_S]

    def witnesses(self, submitted_at: float) -> list[str]:
        """Hosts where such a job, submitted at about that time, has not failed at once."""
        return [
            host
            for host, at in self.submitted_at.items()
            if abs(at - submitted_at) <= SAME_BATCH_S and self.failed_at.get(host, -1) < at
        ]


class HostHealth:
    def __init__(self) -> None:
        self._records: dict[Kind, _Record] = {}
        self._streaks: dict[str, int] = {}
        """By host, its failures in a row that have a witness."""
        self._rows: dict[str, list[tuple[float, Kind]]] = {}
        """By host, the last of all its failures in a row."""
        self._tried: set[str] = set()

    def dispatched(self, attempt: Attempt) -> None:
        self._record(attempt).submitted_at[attempt.task.host] = attempt.job.submitted_at
        self._tried.add(attempt.task.host)

    def doubts(self, host: str, now: float) -> bool:
        row = self._rows.get(host, [])
        return len(row) >= DOUBT_AFTER and now - row[-1][0] < DOUBT_FOR_S

    def ended(self, attempt: Attempt) -> Verdict:
        host, now = attempt.task.host, attempt.finished_at or 0
        if not failed_at_once(attempt):
            if attempt.state in (State.COMPLETED, State.FAILED):
                self.forgive(host)
            return Verdict()
        record, pinned = self._record(attempt), attempt.job.spec.request.host_pin != "any"
        record.failed_at[host] = now
        witnesses = record.witnesses(attempt.job.submitted_at)
        if not witnesses and record.failed_lately(now) != [host]:
            return self._clear(record, now)
        if pinned:
            return Verdict()
        self._rows[host] = [*self._rows.get(host, [])[1 - MIXED_STREAK :], (now, _kind(attempt))]
        if not witnesses:
            return self._judge_row(attempt)
        self._streaks[host] = self._streaks.get(host, 0) + 1
        if self._streaks[host] < STREAK or host in record.blamed:
            return Verdict()
        reason = _reason(STREAK, attempt, witnesses[0])
        record.blamed[host] = (now, reason)
        return Verdict(reason)

    def forgive(self, host: str) -> None:
        self._rows.pop(host, None)
        if self._streaks.pop(host, 0) >= STREAK:
            for record in self._records.values():
                record.blamed.pop(host, None)

    def _judge_row(self, attempt: Attempt) -> Verdict:
        row = self._rows[attempt.task.host]
        kinds = {kind for _, kind in row}
        mixed = len(kinds) >= MIXED_KINDS and len({owner for owner, _, _ in kinds}) > 1
        if len(row) < MIXED_STREAK or not mixed or not (sound := self._tried - self._rows.keys()):
            return Verdict()
        return Verdict(_reason(MIXED_STREAK, attempt, min(sound)))

    def _clear(self, record: _Record, now: float) -> Verdict:
        """The command fails on several hosts, so it is the command."""
        cleared = {h: why for h, (at, why) in record.blamed.items() if now - at <= AT_ONCE_S}
        forgiven = [*cleared, *(host for host in record.failed_at if host not in record.blamed)]
        for host in forgiven:
            self.forgive(host)
        return Verdict(cleared=cleared, forgiven=forgiven)

    def _record(self, attempt: Attempt) -> _Record:
        kind = _kind(attempt)
        if kind not in self._records:
            if len(self._records) >= KINDS_KEPT:
                del self._records[next(iter(self._records))]
            self._records[kind] = _Record()
        return self._records[kind]


def failed_at_once(attempt: Attempt) -> bool:
    """Whether a closed attempt failed so soon that its host may be the cause."""
    took_s = (attempt.finished_at or 0) - attempt.assigned_at
    return attempt.state is State.FAILED and took_s <= AT_ONCE_S


def _kind(attempt: Attempt) -> Kind:
    spec = attempt.job.spec
    return spec.owner, kind_of(spec), spec.request.cwd


def _reason(count: int, attempt: Attempt, witness: str) -> str:
    last = attempt.job.id
    return f"{count} jobs in a row failed at once here (last: job {last}), but not on {witness}"
