"""Answers the broker's one-off requests: probes, fetches of a job's files, signals and tunnels.

Each runs in a thread of its own, since a file system may never answer.
"""

import errno
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from threading import Semaphore, Thread
from urllib.parse import quote

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import (
    Fetch,
    Orders,
    Probe,
    ProbeResult,
    SendSignal,
    SignalResult,
)
from gpudeck.models.tunnel import OpenTunnel
from gpudeck_agent.attempts import AttemptStore, TrackedAttempt, printable
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.executors.unsupervised import process_tree
from gpudeck_agent.job_folders import archive_job_files
from gpudeck_agent.job_storage import JobStorage
from gpudeck_agent.owners import owner_of
from gpudeck_agent.probes import ProbeResponder
from gpudeck_agent.supervisor.journal import SIGNAL_ORDER, Journal, request_signal, withdraw_signal
from gpudeck_agent.supervisor.privileges import Account, call_as
from gpudeck_agent.supervisor.signals import signal_job
from gpudeck_agent.threads import run_in_thread

_MAX_OPEN_PROBES = 64
# How many fetches and tunnels are remembered, so that a repeated order starts nothing.
_REMEMBERED_IDS = 1024
# The host is short of processes, memory or open files, which may pass.
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)

_SIGNAL_TIMEOUT_S = 10
_SIGNAL_POLL_S = 0.01
_JOB_ENDED = "The job has ended."


class BrokerRequests:
    """Starts the work for each request once, and passes the results to `on_answer`."""

    def __init__(
        self,
        client: BrokerClient,
        store: AttemptStore,
        storage: JobStorage,
        probes: ProbeResponder,
        on_answer: Callable[[ProbeResult | SignalResult], None],
    ) -> None:
        self._client = client
        self._store = store
        self._storage = storage
        self._probes = probes
        self._on_answer = on_answer
        self._probe_slots = Semaphore(_MAX_OPEN_PROBES)
        self._open_probes: set[str] = set()
        self._open_signals: set[str] = set()
        self._seen_fetches: deque[str] = deque(maxlen=_REMEMBERED_IDS)
        self._seen_tunnels: deque[str] = deque(maxlen=_REMEMBERED_IDS)

    def handle(self, orders: Orders) -> bool:
        """Start on the requests among the orders, and return whether any was new."""
        probes = [probe for probe in orders.probes if probe.id not in self._open_probes]
        for probe in probes:
            if self._probe_slots.acquire(blocking=False):
                self._open_probes.add(probe.id)
                run_in_thread(self._run_probe, probe)
        fetches = [fetch for fetch in orders.fetches if fetch.id not in self._seen_fetches]
        for fetch in fetches:
            self._seen_fetches.append(fetch.id)
            run_in_thread(self._upload_files, fetch)
        signals = {each.id: each for each in orders.signals if each.id not in self._open_signals}
        if signals:
            self._open_signals.update(signals)
            run_in_thread(self._send_signals, list(signals.values()))
        tunnels = [order for order in orders.tunnels if order.id not in self._seen_tunnels]
        for order in tunnels:
            self._seen_tunnels.append(order.id)
            # With no thread to be had, the order is dropped: a tunnel must not hold up the loop.
            with suppress(RuntimeError):
                Thread(target=self._serve_tunnel, args=(order,), daemon=True).start()
        return bool(probes or fetches or signals or tunnels)

    def _serve_tunnel(self, order: OpenTunnel) -> None:
        from gpudeck_agent.tunnels import serve_tunnel

        attempt = self._store.attempts.get(order.key)
        serve_tunnel(self._client.connection, self._client.url, order, attempt)

    def _send_signals(self, orders: list[SendSignal]) -> None:
        """Send signals one after another, since the order of a STOP and a CONT matters."""
        for order in orders:
            error = _send_signal(order, self._store.attempts.get(order.key))
            self._on_answer(SignalResult(id=order.id, error=error))
            self._open_signals.discard(order.id)

    def _run_probe(self, probe: Probe) -> None:
        try:
            self._on_answer(self._probes.answer(probe))
        except (GpudeckError, OSError) as error:
            # A transfer or an adoption cannot go on without its answer. The preflight can: it
            # gives a silent host the benefit of the doubt.
            if (probe.measure or probe.pid is not None) and not _is_shortage(error):
                refusal = f"The host cannot answer: {_cause(error)}."
                self._on_answer(ProbeResult(id=probe.id, refusal=refusal))
        finally:
            self._open_probes.discard(probe.id)
            self._probe_slots.release()

    def _upload_files(self, fetch: Fetch) -> None:
        """Send the broker an archive of a job's files, or the reason why there is none."""
        import_module("gpudeck.staging.unpack")  # now, since the owner can import nothing
        with suppress(GpudeckError):
            try:
                owner = owner_of(fetch.account)
                archive = owner.stream(partial(archive_job_files, self._storage.of(owner), fetch))
            except GpudeckError as error:
                self._client.refuse_fetch(fetch.id, str(error))
            except OSError as error:
                if not _is_shortage(error):
                    refusal = f"The job's host cannot read the files: {_cause(error)}."
                    self._client.refuse_fetch(fetch.id, refusal)
            else:
                self._client.answer_fetch(fetch.id, archive)


def _is_shortage(error: Exception) -> bool:
    """Return whether a request failed for a passing reason. The broker then asks again."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def _cause(error: Exception) -> str | None:
    return printable(str(getattr(error, "strerror", None) or error).rstrip("."))


def _send_signal(order: SendSignal, attempt: TrackedAttempt | None) -> str | None:
    """Have a signal sent to a job, and wait for the outcome. Return the error, if any.

    The outcome is kept in the attempt's folder. An order that comes again, even after a restart of
    the agent, gets the same answer and sends nothing.
    """
    if not attempt:
        return "The job is not on this worker."
    request_id = quote(order.id, safe="")
    try:
        results = attempt.folder.status().signal_results or {}
        if request_id in results:
            return results[request_id]
        return _why_not_signalled(attempt) or _deliver_signal(attempt, request_id, order.signal)
    except OSError as error:
        return f"The worker cannot use the job's record on its disk: {error.strerror}."


def _why_not_signalled(attempt: TrackedAttempt) -> str | None:
    """Return why an attempt cannot take a signal now, or None."""
    if attempt.status.ended_at is not None:
        return _JOB_ENDED
    if not attempt.is_running:
        return "The job has not started yet."
    if SIGNAL_ORDER not in attempt.accepts:
        return "The job was started by an older gpudeck, whose supervisor cannot send signals."
    return None


def _deliver_signal(attempt: TrackedAttempt, request_id: str, name: str) -> str | None:
    """Send a signal through the job's supervisor, or directly to an adopted process."""
    folder = attempt.folder.path
    if attempt.assignment.adopt_pid:
        find = process_tree(attempt.status)
        error = call_as(Account.load(attempt.status.account), lambda: signal_job(find(), name))
        with suppress(OSError), closing(Journal(folder)) as journal:
            journal.add(signal_results={request_id: error})
        return error
    request_signal(folder, request_id, name)
    attempt.wake_supervisor()
    deadline = time.monotonic() + _SIGNAL_TIMEOUT_S
    while True:
        status = attempt.status  # which the loop keeps up to date
        results = status.signal_results or {}
        if request_id in results:
            return results[request_id]
        has_ended = status.ended_at is not None
        if has_ended or time.monotonic() > deadline:
            withdraw_signal(folder, request_id)
            return _JOB_ENDED if has_ended else "The job's supervisor did not answer."
        time.sleep(_SIGNAL_POLL_S)
