"""Slows the upload of the logs that nobody is reading, in a fleet that runs many jobs.

An agent sends each line as soon as a job prints it. With thousands of running jobs, those requests
alone would take all of the broker's time. So the answer to an upload asks the agent to hold back
that log's next bytes for a while. The agent still sends them once they make a sizeable chunk, and
at the job's end.

A reader does not notice this. Its first read has the agent send what it holds, and the log is then
sent line by line for as long as anybody reads it.
"""

import time
from dataclasses import dataclass

from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.service.wakeups import Wakeups

_FLEET_UPLOADS_PER_S = 50
# A fleet whose pauses would be shorter than this gets none.
_MIN_PAUSE_S = 1
_MAX_PAUSE_S = 60
_UNPAUSED_AFTER_READ_S = 120
_CATCH_UP_TIMEOUT_S = 1


@dataclass(eq=False, slots=True)
class _PacedLog:
    """The log of an open attempt. The times are on the monotonic clock."""

    host: str
    size: int = 0
    is_paused: bool = False
    unpaused_until: float = 0
    catch_up_deadline: float = 0


class LogPacer:
    """Decides how long agents hold back each log, and ends a pause when the log is read."""

    def __init__(self, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._logs: dict[str, _PacedLog] = {}
        self._wanted: dict[str, dict[str, _PacedLog]] = {}
        """By host and then by attempt key, the paused logs that a reader waits for."""

    def pause_after_upload(self, cluster: Cluster, attempt: Attempt, size: int) -> float:
        """Note that a log has grown to `size`, and return how long its agent is to pause."""
        pause_s = min(len(cluster.attempts) / _FLEET_UPLOADS_PER_S, _MAX_PAUSE_S)
        is_paced = pause_s >= _MIN_PAUSE_S and size > 0
        if is_paced and attempt.key in cluster.attempts:
            self._logs.setdefault(attempt.key, _PacedLog(attempt.task.host))
        log = self._logs.get(attempt.key)
        if log is None:
            return 0
        log.size = size
        log.is_paused = is_paced and time.monotonic() >= log.unpaused_until
        self._stop_waiting(attempt.key, log)
        return pause_s if log.is_paused else 0

    async def catch_up(self, key: str) -> None:
        """Prepare a log for reading: wait briefly for the bytes that its agent has held back."""
        log, now = self._logs.get(key), time.monotonic()
        if log is None:
            return
        log.unpaused_until = now + _UNPAUSED_AFTER_READ_S
        if log.is_paused:
            log.is_paused = False
            log.catch_up_deadline = now + _CATCH_UP_TIMEOUT_S
            self._wanted.setdefault(log.host, {})[key] = log
            self._wakeups.wake(("host", log.host))
        if now < log.catch_up_deadline:
            await self._wakeups.wait(log.catch_up_deadline - now, log)

    def resend_orders(self, host: str) -> dict[str, int]:
        """Return the `Orders.resend` that end the pauses of a host's logs for their readers.

        Each asks for the log from its last stored byte. The agent thus answers even if the job has
        printed nothing since, and the reader need not wait for its timeout.
        """
        orders = {}
        for key, log in list(self._wanted.get(host, {}).items()):
            orders[key] = log.size - 1
            if time.monotonic() >= log.catch_up_deadline:  # this is the last try
                self._stop_waiting(key, log)
        return orders

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Forget the logs of ended attempts, which are whole."""
        for key, attempt in changes.attempts.items():
            if attempt.finished_at is not None and key in self._logs:
                self._stop_waiting(key, self._logs.pop(key))

    def reset(self) -> None:
        """Keep everything: the agents' pauses go on when the cluster is reloaded."""

    def _stop_waiting(self, key: str, log: _PacedLog) -> None:
        if self._wanted.get(log.host, {}).pop(key, None):
            log.catch_up_deadline = 0
            self._wakeups.wake(log)
