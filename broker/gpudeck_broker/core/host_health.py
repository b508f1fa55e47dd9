"""Tells a broken host, which fails every job at once, from a broken job, which fails on every host.

A broken host is always free, so left alone it would take and fail the whole queue. The evidence is
fast failures: attempts that fail within `FAST_FAILURE_S` of their assignment. A fast failure is
corroborated if the same command, submitted at about the same time, has not failed fast on some
other host.

- After `SUSPECT_AFTER` fast failures in a row a host is suspect for a while. The scheduler then
  prefers other hosts, and a job that runs there may corroborate the failures.
- After `CORROBORATED_FAILURES` corroborated ones in a row, the host is drained.
- Without corroboration it takes `MIXED_FAILURES`, of several commands and of more than one owner,
  while some other host has none.
- A command that fails fast on several hosts, and works on none, is itself at fault. Those hosts
  start afresh, and one that was just drained because of that command is undrained.
- A job that is pinned to its host never counts against it. A success or a slow failure ends a
  host's streak.

Nothing here is stored. This module only judges: `run_history` drains and undrains.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpudeck.models.state import Ending, State
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.core.shape import command_kind_of

FAST_FAILURE_S = 30
SUSPECT_AFTER = 3
SUSPECT_FOR_S = 120
CORROBORATED_FAILURES = 5
MIXED_FAILURES = 10
MIXED_COMMANDS = 3
# Older runs prove nothing: the user may have broken the script since.
SAME_BATCH_S = 120
COMMANDS_KEPT = 1000


@dataclass
class HealthVerdict:
    """What the end of one attempt changes about the health of hosts."""

    drain_reason: str | None = None
    """Set if the attempt's host is to be drained."""
    wrongly_drained: dict[str, str] = field(default_factory=dict)
    """The hosts to undrain, each with the reason for which it was drained."""
    reset_hosts: list[str] = field(default_factory=list)
    """The hosts whose failures no longer count, so that they are no longer suspect."""


class _CommandKey(NamedTuple):
    """What makes two jobs runs of the same command."""

    owner: str
    kind: str
    cwd: str | None


class _FastFailure(NamedTuple):
    """One entry in a host's streak of fast failures."""

    at: float
    command: _CommandKey


class _Drain(NamedTuple):
    """When and why a host was drained for its failures."""

    at: float
    reason: str


@dataclass
class _CommandHistory:
    """How one command has fared on each host."""

    submitted_at: dict[str, float] = field(default_factory=dict)
    """By host, when the job that was last dispatched there had been submitted."""
    failed_at: dict[str, float] = field(default_factory=dict)
    """By host, the time of the last fast failure."""
    drains: dict[str, _Drain] = field(default_factory=dict)
    """By host, the drain that this command's failures caused."""

    def hosts_failed_recently(self, now: float) -> list[str]:
        return [host for host, at in self.failed_at.items() if now - at <= SAME_BATCH_S]

    def hosts_that_work(self, submitted_at: float) -> list[str]:
        """Return the hosts where a job submitted at about that time has not failed fast."""
        return [
            host
            for host, at in self.submitted_at.items()
            if abs(at - submitted_at) <= SAME_BATCH_S and self.failed_at.get(host, -1) < at
        ]


class HostHealth:
    """The recent fast failures of each host and of each command."""

    def __init__(self) -> None:
        self._commands: dict[_CommandKey, _CommandHistory] = {}
        self._streaks: dict[str, list[_FastFailure]] = {}
        """By host, the last `MIXED_FAILURES` of its fast failures in a row."""
        self._corroborated: dict[str, int] = {}
        """By host, how many of its fast failures in a row were corroborated."""
        self._used_hosts: set[str] = set()

    def is_suspect(self, host: str, now: float) -> bool:
        """Whether the scheduler should prefer other hosts for now."""
        streak = self._streaks.get(host, [])
        return len(streak) >= SUSPECT_AFTER and now - streak[-1].at < SUSPECT_FOR_S

    def record_dispatch(self, attempt: Attempt) -> None:
        """Note that a command is being tried on a host.

        The command counts as working until it fails.
        """
        self._history_of(attempt).submitted_at[attempt.task.host] = attempt.job.submitted_at
        self._used_hosts.add(attempt.task.host)

    def record_end(self, attempt: Attempt) -> HealthVerdict:
        """Count a closed attempt for or against its host, and return what follows."""
        host, now = attempt.task.host, attempt.finished_at or 0
        if attempt.reason == Ending.FAULTY_GPU:
            return HealthVerdict()  # the card is out of use, and the host's others may be sound
        if not failed_fast(attempt):
            if attempt.state in (State.COMPLETED, State.FAILED):
                self.reset(host)
            return HealthVerdict()
        history = self._history_of(attempt)
        history.failed_at[host] = now
        working_hosts = history.hosts_that_work(attempt.job.submitted_at)
        if not working_hosts and history.hosts_failed_recently(now) != [host]:
            return self._blame_command(history, now)
        if attempt.job.spec.request.host_pin != "any":
            return HealthVerdict()
        streak = self._streaks.setdefault(host, [])
        streak.append(_FastFailure(now, _command_key(attempt)))
        del streak[:-MIXED_FAILURES]
        if not working_hosts:
            return self._judge_uncorroborated(attempt)
        self._corroborated[host] = self._corroborated.get(host, 0) + 1
        if self._corroborated[host] < CORROBORATED_FAILURES or host in history.drains:
            return HealthVerdict()
        reason = _drain_reason(CORROBORATED_FAILURES, attempt, working_hosts[0])
        history.drains[host] = _Drain(now, reason)
        return HealthVerdict(reason)

    def reset(self, host: str) -> None:
        """Forget a host's streak of failures, so that it is judged afresh."""
        self._streaks.pop(host, None)
        if self._corroborated.pop(host, 0) >= CORROBORATED_FAILURES:
            for history in self._commands.values():
                history.drains.pop(host, None)

    def _judge_uncorroborated(self, attempt: Attempt) -> HealthVerdict:
        """Drain a host whose failures are too varied to be one user's mistake."""
        streak = self._streaks[attempt.task.host]
        commands = {failure.command for failure in streak}
        owners = {command.owner for command in commands}
        if len(streak) < MIXED_FAILURES or len(commands) < MIXED_COMMANDS or len(owners) < 2:
            return HealthVerdict()
        healthy_hosts = self._used_hosts - self._streaks.keys()
        if not healthy_hosts:
            return HealthVerdict()
        return HealthVerdict(_drain_reason(MIXED_FAILURES, attempt, min(healthy_hosts)))

    def _blame_command(self, history: _CommandHistory, now: float) -> HealthVerdict:
        """Blame a command that has failed on several hosts, and clear the record of each host."""
        wrongly_drained = {
            host: drain.reason
            for host, drain in history.drains.items()
            if now - drain.at <= FAST_FAILURE_S
        }
        never_drained = [host for host in history.failed_at if host not in history.drains]
        reset_hosts = [*wrongly_drained, *never_drained]
        for host in reset_hosts:
            self.reset(host)
        return HealthVerdict(wrongly_drained=wrongly_drained, reset_hosts=reset_hosts)

    def _history_of(self, attempt: Attempt) -> _CommandHistory:
        key = _command_key(attempt)
        if key not in self._commands:
            if len(self._commands) >= COMMANDS_KEPT:
                oldest = next(iter(self._commands))
                del self._commands[oldest]
            self._commands[key] = _CommandHistory()
        return self._commands[key]


def failed_fast(attempt: Attempt) -> bool:
    """Whether a closed attempt failed so soon that its host may be the cause.

    A job that got as far as a NaN loss has trained, and a sweep may have many such in a row.
    """
    took_s = (attempt.finished_at or 0) - attempt.assigned_at
    has_crashed = attempt.state is State.FAILED and attempt.reason != Ending.NAN_LOSS
    return has_crashed and took_s <= FAST_FAILURE_S


def _command_key(attempt: Attempt) -> _CommandKey:
    spec = attempt.job.spec
    return _CommandKey(spec.owner, command_kind_of(spec), spec.request.cwd)


def _drain_reason(count: int, attempt: Attempt, working_host: str) -> str:
    failures = (
        f"{count} jobs in a row failed right after starting here (last: job {attempt.job.id})"
    )
    return f"{failures}, but not on {working_host}"
