"""Relays a user's signal to the agent that runs the job, and waits for the agent's answer.

Signals are not stored. One that arrived hours late, after an outage, would do more harm than good.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass

from gpudeck.errors import Refused
from gpudeck.wire.agent import SendSignal, SignalResult
from gpudeck_broker.service.bells import Bells

_PATIENCE_S = 10
_RESEND_AFTER_S = 1


@dataclass(eq=False)
class _Pending:
    host: str
    order: SendSignal
    send_at: float = 0
    result: SignalResult | None = None


class SignalRelay:
    """The signals that are on their way to agents."""

    def __init__(self, bells: Bells) -> None:
        self._bells = bells
        self._pending: dict[str, _Pending] = {}

    async def send(self, host: str, attempt_key: str, signal: str) -> None:
        """Return once the agent has sent the signal; raise `Refused` if it did not say so."""
        order = SendSignal(id=os.urandom(12).hex(), key=attempt_key, signal=signal)
        pending = self._pending[order.id] = _Pending(host, order)
        deadline = time.monotonic() + _PATIENCE_S
        try:
            while pending.result is None and time.monotonic() < deadline:
                self._bells.ring(("host", host))
                await self._bells.wait(_RESEND_AFTER_S, pending)
        finally:
            del self._pending[order.id]
        if pending.result is None:
            raise Refused(f"{host} did not confirm the signal; see the job's log.", 409)
        if pending.result.error:
            raise Refused(pending.result.error, 409)

    def take(self, host: str) -> list[SendSignal]:
        """Return the orders to send now. An order may be repeated: agents obey each id once."""
        now = time.monotonic()
        unanswered = (p for p in self._pending.values() if p.host == host and p.result is None)
        due = [pending for pending in unanswered if pending.send_at <= now]
        for pending in due:
            pending.send_at = now + _RESEND_AFTER_S
        return [pending.order for pending in due]

    def answer(self, host: str, results: Iterable[SignalResult]) -> None:
        """Pass an agent's answers to the requests that wait for them."""
        for result in results:
            pending = self._pending.get(result.id)
            if pending and pending.host == host:
                pending.result = result
                self._bells.ring(pending)
