"""Questions for agents, and their answers for a short while.

Relays a job's files from its agent to the client that asked, without storing them.

Relays a user's signal to the agent that runs the job, and waits for the agent's answer.

Signals are not stored. One that arrived hours late, after an outage, would do more harm than good.
"""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field

from gpudeck.errors import Refused
from gpudeck.models.agent import Fetch, Probe, ProbeResult, SendSignal, SignalResult
from gpudeck_broker.service.wakeups import Wakeups

PATIENCE_S = 1.5
# A user who is told that a file is missing makes it, and tries again at once.
_FOUND_KEPT_S, _MISSING_KEPT_S, _OTHER_KEPT_S = 60, 0.5, 10
_RESEND_AFTER_S = 0.5
_QUESTIONS_KEPT = 200
# Hundreds of answers at once would keep every other request waiting.
_HOSTS_PER_WAVE, _WAVE_S = 50, 0.02


@dataclass(eq=False, slots=True)
class _Asked:
    probe: Probe
    deadline: float
    expires: float
    sent_at: float = 0
    result: ProbeResult | None = None


class Probes:
    def __init__(self, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._known: OrderedDict[str, dict[str, _Asked]] = OrderedDict()
        self._open: dict[str, dict[str, _Asked]] = {}

    async def ask(
        self, questions: Iterable[tuple[Probe, Sequence[str]]], patience_s: float = PATIENCE_S
    ) -> dict[str, ProbeResult]:
        """Each question goes to its hosts. One that does not answer in time is left out."""
        asked: dict[str, _Asked] = {}
        for probe, hosts in questions:
            asked |= self._pose(probe, hosts, patience_s)
        unsent = (host for host, item in asked.items() if not item.sent_at)
        for count, host in enumerate(unsent):
            if count and count % _HOSTS_PER_WAVE == 0:
                await asyncio.sleep(_WAVE_S)
            self._wakeups.wake(("host", host))
        for item in [item for item in asked.values() if item.result is None]:
            if item.result is None and (left_s := item.deadline - time.monotonic()) > 0:
                await self._wakeups.wait(left_s, item)
        return {host: item.result for host, item in asked.items() if item.result}

    def take(self, host: str) -> list[Probe]:
        """Those to send now. One whose reply may have been lost is sent again."""
        if host not in self._open:
            return []
        now = time.monotonic()
        items = self._open[host] = {k: i for k, i in self._open[host].items() if i.expires > now}
        due = [i for i in items.values() if i.sent_at + _RESEND_AFTER_S < now < i.deadline]
        for item in due:
            item.sent_at = now
        if not items:
            del self._open[host]
        return [item.probe for item in due]

    def answer(self, host: str, results: Iterable[ProbeResult]) -> None:
        for result in results:
            if item := self._open.get(host, {}).pop(result.id, None):
                item.result, item.expires = result, time.monotonic() + _kept_s(item.probe, result)
                self._wakeups.wake(item)

    def _pose(self, probe: Probe, hosts: Sequence[str], patience_s: float) -> dict[str, _Asked]:
        known, now = self._answers_to(probe), time.monotonic()
        if unasked := [h for h in hosts if h not in known or known[h].expires <= now]:
            probe = probe.model_copy(update={"id": os.urandom(8).hex()})
            for host in unasked:
                item = known[host] = _Asked(probe, now + patience_s, now + _OTHER_KEPT_S)
                self._open.setdefault(host, {})[probe.id] = item
        return {host: known[host] for host in hosts}

    def _answers_to(self, probe: Probe) -> dict[str, _Asked]:
        key = probe.model_dump_json()
        known = self._known[key] = self._known.pop(key, {})
        if len(self._known) > _QUESTIONS_KEPT:
            self._known.popitem(last=False)
        return known


def _kept_s(probe: Probe, result: ProbeResult) -> float:
    if probe.pid or probe.job_key:
        return 0
    if result.folder_found is False or result.program_found is False or result.missing_folders:
        return _MISSING_KEPT_S
    return _OTHER_KEPT_S if probe.claim else _FOUND_KEPT_S


_FETCH_PATIENCE_S = 45
_FETCH_RESEND_AFTER_S = 1


@dataclass(eq=False)
class _Relay:
    host: str
    order: Fetch
    chunks: asyncio.Queue[bytes | Refused] = field(default_factory=lambda: asyncio.Queue(8))
    """An empty chunk is the end."""
    send_at: float = 0
    answered: bool = False


class Fetches:
    def __init__(self, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._relays: dict[str, _Relay] = {}

    async def open(
        self, host: str, job_key: str, path: str | None, *, checkpoint: bool
    ) -> AsyncIterator[bytes]:
        """Waits for the first chunk, so that a refusal is still a plain error."""
        order = Fetch(id=os.urandom(12).hex(), job_key=job_key, path=path, checkpoint=checkpoint)
        relay = _Relay(host, order)
        self._relays[relay.order.id] = relay
        self._wakeups.wake(("host", host))
        try:
            return self._rest(relay, await _next_chunk(relay))
        except BaseException:
            self._close(relay)
            raise

    def take(self, host: str) -> list[Fetch]:
        """Those to send now. One whose order may have been lost is sent again."""
        now = time.monotonic()
        awaited = (r for r in self._relays.values() if r.host == host and not r.answered)
        due = [relay for relay in awaited if relay.send_at <= now]
        for relay in due:
            relay.send_at = now + _FETCH_RESEND_AFTER_S
        return [relay.order for relay in due]

    def host_of(self, fetch_id: str) -> str:
        return self._find(fetch_id).host

    async def deliver(self, fetch_id: str, body: AsyncIterable[bytes], error: str | None) -> None:
        relay = self._find(fetch_id)
        if relay.answered:
            return
        relay.answered = True
        try:
            async for chunk in body:
                if chunk:
                    await self._put(relay, chunk)
        except Exception:
            error = f"{relay.host} broke off while it sent the files; try again."
            raise
        finally:
            if fetch_id in self._relays:
                await self._put(relay, Refused(error, 404) if error else b"")

    async def _put(self, relay: _Relay, chunk: bytes | Refused) -> None:
        self._find(relay.order.id)
        try:
            await asyncio.wait_for(relay.chunks.put(chunk), _FETCH_PATIENCE_S)
        except TimeoutError:
            self._close(relay)

    async def _rest(self, relay: _Relay, chunk: bytes) -> AsyncIterator[bytes]:
        try:
            while chunk:
                yield chunk
                chunk = await _next_chunk(relay)
        finally:
            self._close(relay)

    def _find(self, fetch_id: str) -> _Relay:
        if fetch_id not in self._relays:
            raise Refused("Nobody is waiting for these files any more.", 404)
        return self._relays[fetch_id]

    def _close(self, relay: _Relay) -> None:
        self._relays.pop(relay.order.id, None)
        while not relay.chunks.empty():
            relay.chunks.get_nowait()


async def _next_chunk(relay: _Relay) -> bytes:
    try:
        chunk = await asyncio.wait_for(relay.chunks.get(), _FETCH_PATIENCE_S)
    except TimeoutError:
        raise Refused(f"{relay.host} did not send the files in time; try again.", 409) from None
    if isinstance(chunk, Refused):
        raise chunk
    return chunk


_SIGNAL_PATIENCE_S = 10
_SIGNAL_RESEND_AFTER_S = 1


@dataclass(eq=False)
class _Pending:
    host: str
    order: SendSignal
    send_at: float = 0
    result: SignalResult | None = None


class SignalRelay:
    """The signals that are on their way to agents."""

    def __init__(self, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._pending: dict[str, _Pending] = {}

    async def send(self, host: str, attempt_key: str, signal: str) -> None:
        """Return once the agent has sent the signal; raise `Refused` if it did not say so."""
        order = SendSignal(id=os.urandom(12).hex(), key=attempt_key, signal=signal)
        pending = self._pending[order.id] = _Pending(host, order)
        deadline = time.monotonic() + _SIGNAL_PATIENCE_S
        try:
            while pending.result is None and time.monotonic() < deadline:
                self._wakeups.wake(("host", host))
                await self._wakeups.wait(_SIGNAL_RESEND_AFTER_S, pending)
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
            pending.send_at = now + _SIGNAL_RESEND_AFTER_S
        return [pending.order for pending in due]

    def answer(self, host: str, results: Iterable[SignalResult]) -> None:
        """Pass an agent's answers to the requests that wait for them."""
        for result in results:
            pending = self._pending.get(result.id)
            if pending and pending.host == host:
                pending.result = result
                self._wakeups.wake(pending)
