"""Probes, fetches and signals. Each has a thread, since a file system may never answer."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from threading import Semaphore
from urllib.parse import quote

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Fetch, Orders, Probe, ProbeResult, SendSignal, SignalResult
from gpudeck.models.worker import CardReading
from gpudeck_agent.executors.base import Executor
from gpudeck_agent.files.places import JobPlaces
from gpudeck_agent.link.brokers import Link
from gpudeck_agent.link.channel import BYTES, Channel
from gpudeck_agent.probes import look_for_files, look_for_process
from gpudeck_agent.signalling import send_signal
from gpudeck_agent.spool import Spool
from gpudeck_agent.threads import aside

_MOST_PROBES = 64
_MOST_REMEMBERED = 1024
# A fetch goes only as fast as the user's terminal takes it.
_FETCH_PATIENCE_S = 300


class Errands:
    def __init__(
        self,
        link: Link,
        executor: Executor,
        spool: Spool,
        places: JobPlaces,
        cards: Callable[[], Sequence[CardReading]],
        on_answer: Callable[[ProbeResult | SignalResult], None],
    ) -> None:
        self._link, self._executor, self._spool = link, executor, spool
        self._places, self._cards, self._on_answer = places, cards, on_answer
        self._probe_slots = Semaphore(_MOST_PROBES)
        self._open_probes: set[str] = set()
        self._open_signals: set[str] = set()
        self._seen_fetches: dict[str, None] = {}

    def take(self, orders: Orders) -> bool:
        """Whether any was new."""
        probes = [probe for probe in orders.probes if probe.id not in self._open_probes]
        for probe in probes:
            if self._probe_slots.acquire(blocking=False):
                self._open_probes.add(probe.id)
                aside(self._probe, probe)
        fetches = [fetch for fetch in orders.fetches if fetch.id not in self._seen_fetches]
        for fetch in fetches:
            self._seen_fetches[fetch.id] = None
            aside(self._fetch, fetch)
        while len(self._seen_fetches) > _MOST_REMEMBERED:
            del self._seen_fetches[next(iter(self._seen_fetches))]
        signals = {each.id: each for each in orders.signals if each.id not in self._open_signals}
        if signals:
            self._open_signals.update(signals)
            aside(self._send_signals, list(signals.values()))
        return bool(probes or fetches or signals)

    def _send_signals(self, orders: list[SendSignal]) -> None:
        """Send them one after another, since the order of a STOP and a CONT matters."""
        for order in orders:
            error = send_signal(order, self._spool.attempts.get(order.key))
            self._on_answer(SignalResult(id=order.id, error=error))
            self._open_signals.discard(order.id)

    def _probe(self, probe: Probe) -> None:
        try:
            self._on_answer(self._answer(probe))
        finally:
            self._open_probes.discard(probe.id)
            self._probe_slots.release()

    def _answer(self, probe: Probe) -> ProbeResult:
        if probe.pid is None:
            result = look_for_files(probe, self._executor.probe(probe))
            if probe.job_key is not None:
                saved = self._places.saved(probe.job_key)
                result.has_checkpoint = saved.checkpoint_dir is not None
                result.has_private_folder = saved.wrote_files
            return result
        if self._executor.remote:
            return ProbeResult(id=probe.id, refusal="A Slurm worker cannot adopt a process.")
        return look_for_process(probe.id, probe.pid, self._spool.running(), self._cards())

    def _fetch(self, fetch: Fetch) -> None:
        from gpudeck_agent.files.archive import pack

        path = f"/agent/v1/fetch/{quote(fetch.id, safe='')}"
        with closing(Channel(self._link, _FETCH_PATIENCE_S)) as channel, suppress(GpudeckError):
            try:
                chunks = pack(self._places, fetch)
            except GpudeckError as error:
                channel.call("PUT", f"{path}?error={quote(str(error), errors='replace')}", b"")
            else:
                channel.call("PUT", path, chunks, BYTES)
