"""Sends reports and takes in orders, without ever making the loop wait for an answer."""

import time
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.agent import Orders, Report
from gpudeck_agent.link.brokers import Link
from gpudeck_agent.link.channel import Channel
from gpudeck_agent.threads import say

WAIT_S = 25
_PATIENCE_S = 15
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 2.0
# A job that has just been started rings within this time, and one report then serves for both.
_AFTER_ORDERS_S = 0.02
# A broker that repeats an order which cannot be obeyed yet must not make the loop spin.
_AFTER_NOTHING_NEW_S = 0.2


class _Flight(NamedTuple):
    channel: Channel
    serial: int
    is_prompt: bool
    sent_at: float
    due_at: float


class Poller:
    """At most two reports are open: the latest, and the one that it is about to release."""

    def __init__(
        self,
        link: Link,
        report: Callable[[int], Report],
        obey: Callable[[Orders], bool],
        on_failure: Callable[[], None],
    ) -> None:
        """`obey` returns whether the orders changed anything."""
        self._report, self._obey, self._on_failure = report, obey, on_failure
        self._idle = [Channel(link, _PATIENCE_S) for _ in range(2)]
        self._flights: dict[int, _Flight] = {}
        self._latest: _Flight | None = None
        self._serial = self._obeyed = self._failures = 0
        self._joined = False
        self._retry_at = self._poll_at = 0.0
        self._news_at = inf

    def set_joined(self, joined: bool) -> None:
        self._joined, self._retry_at = joined, 0
        self._drop_flights()

    def awaited(self) -> list[int]:
        return list(self._flights)

    def tell(self, within_s: float = 0) -> None:
        """There is news, which may wait that long for more."""
        self._news_at = min(self._news_at, time.monotonic() + within_s)

    def step(self) -> float:
        """Sends a report if one is due. Returns when to call again."""
        now = time.monotonic()
        if any(flight.due_at <= now for flight in self._flights.values()):
            self._fail(Unreachable("The broker did not answer a report in time."))
        if self._send_at() <= now:
            self._send(now)
        return min([self._send_at(), *(each.due_at for each in self._flights.values())])

    def receive(self, fd: int) -> None:
        # Orders that lay unread while the agent was frozen may have been taken back since.
        if fd not in self._flights or self._flights[fd].due_at <= time.monotonic():
            return
        flight = self._flights.pop(fd)
        self._idle.append(flight.channel)
        if flight is self._latest:
            self._latest = None
        try:
            orders = Orders.model_validate_json(flight.channel.receive())
        except (GpudeckError, ValueError) as error:
            self._fail(error)
            return
        if flight.serial < self._obeyed:
            orders = Orders(probes=orders.probes, fetches=orders.fetches, signals=orders.signals)
        self._obeyed, self._failures = max(self._obeyed, flight.serial), 0
        if self._obey(orders) or flight.is_prompt:
            self._poll_at = time.monotonic() + (_AFTER_ORDERS_S if orders.start else 0)
        else:
            self._poll_at = flight.sent_at + _AFTER_NOTHING_NEW_S

    def _send_at(self) -> float:
        # News that comes while a prompt report is open shares the next one.
        if (self._latest and self._latest.is_prompt) or not (self._joined and self._idle):
            return inf
        return max(self._retry_at, min(self._news_at, inf if self._latest else self._poll_at))

    def _send(self, now: float) -> None:
        self._serial, self._news_at = self._serial + 1, inf
        report = self._report(self._serial)
        body = report.model_dump_json(exclude_none=True).encode()
        try:
            self._idle[-1].send("POST", "/agent/v1/next-job", body)
        except GpudeckError as error:
            self._fail(error)
            return
        due_at = now + report.wait_s + _PATIENCE_S
        self._latest = _Flight(self._idle.pop(), self._serial, not report.wait_s, now, due_at)
        self._flights[self._latest.channel.fileno()] = self._latest

    def _fail(self, error: Exception) -> None:
        self._failures += 1
        pause_s = min(_LONGEST_RETRY_S, _FIRST_RETRY_S * self._failures)
        self._retry_at = time.monotonic() + pause_s
        # A heartbeat follows, which mends or tells of the other failures.
        is_odd = not isinstance(error, Unreachable) and getattr(error, "status", 0) != 404
        if is_odd and self._failures == 1:
            cause = error if isinstance(error, Refused) else "Its answer cannot be read."
            say(f"The broker did not take a report. {cause}")
        self._drop_flights()
        self._on_failure()

    def _drop_flights(self) -> None:
        for flight in self._flights.values():
            flight.channel.close()
            self._idle.append(flight.channel)
        self._flights, self._latest, self._poll_at = {}, None, 0
