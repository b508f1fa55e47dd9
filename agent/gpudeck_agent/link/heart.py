"""Heartbeats. They register the worker, and decide which broker is in use."""

import time
from collections.abc import Callable
from threading import Event

from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.agent import Heartbeat, Welcome
from gpudeck_agent.link.brokers import Link
from gpudeck_agent.link.channel import Channel
from gpudeck_agent.threads import say

_PATIENCE_S = 15
_PATIENCE_WITH_A_STANDBY_S = 4
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 1.0
_RETRY_AFTER_REFUSAL_S = 3.0
_LEAST_PAUSE_S = 0.05


class Heart:
    def __init__(
        self,
        link: Link,
        beat: Callable[[], Heartbeat],
        on_change: Callable[[bool], None],
        *,
        must_stay: bool,
    ) -> None:
        """Unless it `must_stay`, `run` raises if the broker refuses its very first beat."""
        self._link, self._beat, self._on_change = link, beat, on_change
        self._must_stay = must_stay
        alone = len(link.connection.urls) == 1
        self._channel = Channel(link, _PATIENCE_S if alone else _PATIENCE_WITH_A_STANDBY_S)
        self._hurry = Event()
        self._failures = 0
        self._joined = False
        self._said: set[str] = set()

    def hurry(self) -> None:
        self._hurry.set()

    def run(self) -> None:
        while True:
            self._hurry.clear()
            pause_s = self._try()
            time.sleep(_LEAST_PAUSE_S)
            self._hurry.wait(pause_s - _LEAST_PAUSE_S)

    def _try(self) -> float:
        """Returns the pause before the next beat."""
        beat = self._beat()
        try:
            answer = self._channel.call("POST", "/agent/v1/heartbeat", _encoded(beat))
            welcome = Welcome.model_validate_json(answer)
        except Refused as refusal:
            if not self._must_stay:
                raise
            self._failed(refusal)
            return _RETRY_AFTER_REFUSAL_S
        except (Unreachable, ValueError) as error:
            self._failed(error)
            return min(_LONGEST_RETRY_S, _FIRST_RETRY_S * self._failures)
        if not self._joined:
            say(f"{beat.host} has joined the broker at {self._link.url}.")
            self._joined = self._must_stay = True
            self._failures, self._said = 0, set()
            self._on_change(True)
        return welcome.heartbeat_s

    def _failed(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, GpudeckError) else "The answer cannot be read."
        if cause not in self._said:
            self._said.add(cause)
            say(f"{cause} Jobs go on, and the agent keeps trying.")
        if self._joined:
            self._joined = False
            self._on_change(False)
        self._failures += 1
        self._link.move_on()


def _encoded(beat: Heartbeat) -> bytes:
    return beat.model_dump_json(exclude_none=True).encode()
