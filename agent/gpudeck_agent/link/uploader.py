"""Sends logs by offset. Attempts take turns, so that a flood holds up no other job's lines."""

import time
from collections import deque
from collections.abc import Callable
from threading import Event

from gpudeck.errors import GpudeckError
from gpudeck.limits import LOG_CHUNK_BYTES
from gpudeck.models.agent import LogSize
from gpudeck_agent.attempt import Attempt
from gpudeck_agent.link.brokers import Link
from gpudeck_agent.link.channel import BYTES, Channel

_PATIENCE_S = 15
_CHUNK_BYTES = LOG_CHUNK_BYTES // 4
_RETRY_S = 0.5


class Uploader:
    def __init__(self, link: Link, on_sent: Callable[[Attempt], None]) -> None:
        """`on_sent` hears of each attempt that has ended and whose log has caught up."""
        self._channel, self._on_sent = Channel(link, _PATIENCE_S), on_sent
        self._turns: deque[Attempt] = deque()
        self._work = Event()
        self.joined = Event()

    def nudge(self, attempt: Attempt) -> None:
        """One whose upload fails is dropped, until the loop's next look at it."""
        if attempt.has_log_to_send and not attempt.is_queued:
            attempt.is_queued = True
            self._turns.append(attempt)
            self._work.set()

    def run(self) -> None:
        while self._work.wait() and self.joined.wait():
            self._work.clear()
            while self._turns and self.joined.is_set():
                attempt = self._turns.popleft()
                attempt.is_queued = False
                self._take_turn(attempt)
            if self._turns:
                self._work.set()

    def _take_turn(self, attempt: Attempt) -> None:
        if attempt.has_log_to_send:
            if time.monotonic() < attempt.upload_at or not self._send(attempt):
                return
            self.nudge(attempt)
        if attempt.has_ended and not attempt.has_log_to_send:
            self._on_sent(attempt)

    def _send(self, attempt: Attempt) -> bool:
        """After a restart the first chunk is sent again; the answer tells where to go on."""
        offset = attempt.log_sent
        try:
            data = attempt.folder.read_log(offset, min(_CHUNK_BYTES, attempt.log_size - offset))
            if not data:  # someone has removed or emptied it
                attempt.log_size = offset
                return True
            path = f"/agent/v1/log/{attempt.key}?offset={offset}"
            answer = self._channel.call("PUT", path, data, BYTES)
            attempt.log_sent = LogSize.model_validate_json(answer).size
        except (GpudeckError, OSError, ValueError):
            attempt.log_sent = offset
        if attempt.log_sent == offset:
            attempt.upload_at = time.monotonic() + _RETRY_S
        return attempt.log_sent != offset
