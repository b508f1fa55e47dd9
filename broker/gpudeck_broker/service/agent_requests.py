"""Requests that the broker makes of agents: probes, file fetches and signals.

Agents only dial out, so all three work in the same way. A request waits here, the host's open
next-job call is woken and takes the request along with its other orders, and the agent answers in
a later call. A response to an agent can be lost, so an unanswered request is sent again under the
same id. None of this is stored.
"""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field

from gpudeck.models.agent import Fetch, Probe, ProbeResult, SendSignal, SignalResult
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.service.wakeups import Wakeups

_PROBE_TIMEOUT_S = 1.5
_PROBE_RESEND_S = 0.5
_MAX_CACHED_PROBES = 200
_FOUND_TTL_S = 60
# A user who is told that a file is missing makes it, and tries again at once.
_MISSING_TTL_S = 0.5
_DEFAULT_TTL_S = 10
# Well within the time for which the agent keeps the port open.
_LISTEN_TTL_S = 5
# Hundreds of answers at once would keep every other request waiting.
_HOSTS_PER_WAVE = 50
_WAVE_INTERVAL_S = 0.02

_FETCH_TIMEOUT_S = 45
_FETCH_RESEND_S = 1
_FETCH_BUFFER_CHUNKS = 8

_SIGNAL_TIMEOUT_S = 10
_SIGNAL_RESEND_S = 1


@dataclass(eq=False, slots=True)
class _HostProbe:
    """One probe of one host, with its result once that has come."""

    probe: Probe
    deadline: float
    """When callers stop waiting for the result."""
    expires_at: float
    """Until when an equal probe shares this one's result, or its lack of one."""
    sent_at: float = 0
    result: ProbeResult | None = None


class Prober:
    """Asks hosts about their folders, programs and processes, and caches the answers briefly."""

    def __init__(self, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._cache: OrderedDict[str, dict[str, _HostProbe]] = OrderedDict()
        """By the probe's JSON and then by host; the least recently used come first."""
        self._unanswered: dict[str, dict[str, _HostProbe]] = {}
        """By host and then by probe id."""

    async def ask(
        self, probes: Iterable[tuple[Probe, Sequence[str]]], timeout_s: float = _PROBE_TIMEOUT_S
    ) -> dict[str, ProbeResult]:
        """Send each probe to its hosts, and return by host the results that came in time."""
        by_host: dict[str, _HostProbe] = {}
        for probe, hosts in probes:
            by_host |= self._start_or_reuse(probe, hosts, timeout_s)
        unsent_hosts = (host for host, entry in by_host.items() if not entry.sent_at)
        for count, host in enumerate(unsent_hosts):
            if count and count % _HOSTS_PER_WAVE == 0:
                await asyncio.sleep(_WAVE_INTERVAL_S)
            self._wakeups.wake(("host", host))
        for entry in by_host.values():
            if entry.result is None:
                left_s = entry.deadline - time.monotonic()
                if left_s > 0:
                    await self._wakeups.wait(left_s, entry)
        return {host: entry.result for host, entry in by_host.items() if entry.result}

    async def ask_host(
        self, host: str, probe: Probe, timeout_s: float = _PROBE_TIMEOUT_S
    ) -> ProbeResult | None:
        """Send one probe to one host, and return the result if it came in time."""
        results = await self.ask([(probe, [host])], timeout_s)
        return results.get(host)

    def take_due(self, host: str) -> list[Probe]:
        """Return the probes to send to a host now, and note that they were sent."""
        if host not in self._unanswered:
            return []
        now = time.monotonic()
        unexpired = {
            probe_id: entry
            for probe_id, entry in self._unanswered[host].items()
            if entry.expires_at > now
        }
        if unexpired:
            self._unanswered[host] = unexpired
        else:
            del self._unanswered[host]
        due = []
        for entry in unexpired.values():
            if entry.sent_at + _PROBE_RESEND_S < now < entry.deadline:
                entry.sent_at = now
                due.append(entry.probe)
        return due

    def accept_results(self, host: str, results: Iterable[ProbeResult]) -> None:
        """Cache an agent's answers, and wake the requests that wait for them."""
        for result in results:
            entry = self._unanswered.get(host, {}).pop(result.id, None)
            if entry:
                entry.result = result
                entry.expires_at = time.monotonic() + _result_ttl_s(entry.probe, result)
                self._wakeups.wake(entry)

    def _start_or_reuse(
        self, probe: Probe, hosts: Sequence[str], timeout_s: float
    ) -> dict[str, _HostProbe]:
        """Return an entry for each host: a cached one that is still valid, or else a new one."""
        cached = self._cached_entries(probe)
        now = time.monotonic()
        to_ask = [host for host in hosts if host not in cached or cached[host].expires_at <= now]
        if to_ask:
            probe = probe.model_copy(update={"id": os.urandom(8).hex()})
            for host in to_ask:
                expires_at = now + max(timeout_s, _DEFAULT_TTL_S)
                cached[host] = _HostProbe(probe, now + timeout_s, expires_at)
                self._unanswered.setdefault(host, {})[probe.id] = cached[host]
        return {host: cached[host] for host in hosts}

    def _cached_entries(self, probe: Probe) -> dict[str, _HostProbe]:
        key = probe.model_dump_json()
        entries = self._cache.setdefault(key, {})
        self._cache.move_to_end(key)
        if len(self._cache) > _MAX_CACHED_PROBES:
            self._cache.popitem(last=False)
        return entries


def _result_ttl_s(probe: Probe, result: ProbeResult) -> float:
    """Return for how long a probe's result may be reused."""
    if probe.pid or probe.job_key:
        return 0
    if probe.listen:
        return _LISTEN_TTL_S
    is_missing = result.folder_found is False or result.program_found is False
    if is_missing or result.missing_folders or result.account_flaw:
        return _MISSING_TTL_S
    return _DEFAULT_TTL_S if probe.claim else _FOUND_TTL_S


@dataclass(eq=False)
class _FileTransfer:
    """One fetch in progress: the order for the agent, and a small buffer on the way back."""

    host: str
    order: Fetch
    chunks: asyncio.Queue[bytes | NotFound] = field(
        default_factory=lambda: asyncio.Queue(_FETCH_BUFFER_CHUNKS)
    )
    """An empty chunk or an error is the end."""
    send_at: float = 0
    answered: bool = False


class FileRelay:
    """Relays a job's files from its agent to the client that asked, without storing them."""

    def __init__(self, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._transfers: dict[str, _FileTransfer] = {}

    async def open(
        self, host: str, job_key: str, path: str | None, *, checkpoint: bool, account: str
    ) -> AsyncIterator[bytes]:
        """Ask a host for a job's files, and return the chunks of the tar that it sends.

        This waits for the first chunk, so that the agent's refusal is still a plain HTTP error.
        """
        order = Fetch(
            id=os.urandom(12).hex(),
            job_key=job_key,
            path=path,
            checkpoint=checkpoint,
            account=account,
        )
        transfer = _FileTransfer(host, order)
        self._transfers[order.id] = transfer
        self._wakeups.wake(("host", host))
        try:
            return self._stream(transfer, await _next_chunk(transfer))
        except BaseException:
            self._close(transfer)
            raise

    def take_due(self, host: str) -> list[Fetch]:
        """Return the fetch orders to send to a host now, and note that they were sent."""
        now = time.monotonic()
        due = []
        for transfer in self._transfers.values():
            if transfer.host == host and not transfer.answered and transfer.send_at <= now:
                transfer.send_at = now + _FETCH_RESEND_S
                due.append(transfer.order)
        return due

    def host_of(self, fetch_id: str) -> str:
        """Return the host that was asked for these files, which alone may deliver them."""
        return self._require(fetch_id).host

    async def deliver(self, fetch_id: str, body: AsyncIterable[bytes], error: str | None) -> None:
        """Pass an agent's upload, or its error, on to the client. A second upload is ignored."""
        transfer = self._require(fetch_id)
        if transfer.answered:
            return
        transfer.answered = True
        try:
            async for chunk in body:
                if chunk:
                    await self._put(transfer, chunk)
        except Exception:
            error = (
                f"The connection to {transfer.host} broke while it was sending the files; try "
                "again."
            )
            raise
        finally:
            if fetch_id in self._transfers:
                await self._put(transfer, NotFound(error) if error else b"")

    async def _put(self, transfer: _FileTransfer, chunk: bytes | NotFound) -> None:
        self._require(transfer.order.id)  # ends the upload if the client has gone
        try:
            await asyncio.wait_for(transfer.chunks.put(chunk), _FETCH_TIMEOUT_S)
        except TimeoutError:
            self._close(transfer)

    async def _stream(self, transfer: _FileTransfer, first_chunk: bytes) -> AsyncIterator[bytes]:
        chunk = first_chunk
        try:
            while chunk:
                yield chunk
                chunk = await _next_chunk(transfer)
        finally:
            self._close(transfer)

    def _require(self, fetch_id: str) -> _FileTransfer:
        if fetch_id not in self._transfers:
            raise NotFound("Nobody is waiting for these files any more.")
        return self._transfers[fetch_id]

    def _close(self, transfer: _FileTransfer) -> None:
        self._transfers.pop(transfer.order.id, None)
        # Emptying the buffer releases an upload that waits for room in it.
        while not transfer.chunks.empty():
            transfer.chunks.get_nowait()


async def _next_chunk(transfer: _FileTransfer) -> bytes:
    try:
        chunk = await asyncio.wait_for(transfer.chunks.get(), _FETCH_TIMEOUT_S)
    except TimeoutError:
        raise Conflict(f"{transfer.host} did not send the files in time; try again.") from None
    if isinstance(chunk, NotFound):
        raise chunk
    return chunk


@dataclass(eq=False)
class _PendingSignal:
    """A signal on its way to an agent, with the agent's answer once that has come."""

    host: str
    order: SendSignal
    send_at: float = 0
    result: SignalResult | None = None


class SignalRelay:
    """Relays a user's signal to the agent that runs the job, and waits for the agent's answer.

    Signals are not stored. One that arrived hours late, after an outage, would do more harm than
    good.
    """

    def __init__(self, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._pending: dict[str, _PendingSignal] = {}

    async def send(self, host: str, attempt_key: str, signal: str) -> None:
        """Return once the agent confirms that the signal was sent, or else raise `Conflict`."""
        order = SendSignal(id=os.urandom(12).hex(), key=attempt_key, signal=signal)
        pending = _PendingSignal(host, order)
        self._pending[order.id] = pending
        deadline = time.monotonic() + _SIGNAL_TIMEOUT_S
        try:
            while pending.result is None and time.monotonic() < deadline:
                self._wakeups.wake(("host", host))
                await self._wakeups.wait(_SIGNAL_RESEND_S, pending)
        finally:
            del self._pending[order.id]
        if pending.result is None:
            raise Conflict(f"{host} did not confirm the signal; see the job's log.")
        if pending.result.error:
            raise Conflict(pending.result.error)

    def take_due(self, host: str) -> list[SendSignal]:
        """Return the orders to send now. An order may be repeated: agents obey each id once."""
        now = time.monotonic()
        due = []
        for pending in self._pending.values():
            if pending.host == host and pending.result is None and pending.send_at <= now:
                pending.send_at = now + _SIGNAL_RESEND_S
                due.append(pending.order)
        return due

    def accept_results(self, host: str, results: Iterable[SignalResult]) -> None:
        """Pass an agent's answers to the requests that wait for them."""
        for result in results:
            pending = self._pending.get(result.id)
            if pending and pending.host == host:
                pending.result = result
                self._wakeups.wake(pending)
