"""An agent that speaks the real protocol and runs nothing. The test says what its jobs do."""

import os
import threading
import time
from contextlib import suppress
from itertools import count

import httpx

from gpudeck.models.agent import (
    AttemptReport,
    End,
    Heartbeat,
    Orders,
    ProbeResult,
    Report,
    SignalResult,
)
from gpudeck.models.worker import AttemptUsage, CardReading, HostFacts, HostReading
from gpudeck.version import __version__
from tests.support.waiting import until


class ScriptedAgent:
    """A stand-in agent that accepts the jobs that it is given, obeys stops and answers probes.

    A card is a size in GiB or the fields of its reading. Other options are `HostFacts`.
    With `listen=False` nothing is sent but by `beat` and `report`.
    """

    def __init__(self, url, token, name, cards=(), *, listen=True, agent_id=None, **facts):
        self.name = name
        self.identity = {
            "host": name,
            "agent_id": agent_id or f"id-{name}",
            "instance": os.urandom(4).hex(),
        }
        defaults = {
            "version": __version__,
            "arch": "x86_64",
            "os": "linux",
            "cpus": 64,
            "ram_gb": 256,
        }
        self.facts = HostFacts(**defaults | facts)
        self.reading = HostReading(cards=[_card(name, i, card) for i, card in enumerate(cards)])
        self.missing = set()
        """The folders and programs that this host lacks."""
        self.measure_refusal = None
        """Why this host cannot measure a job's files."""
        self.obeys_stops = True
        self.accepts = ["signal", "time_limit"]
        self.checkpoints = set()
        """The job keys that have a checkpoint folder here."""
        self.signals = {}
        """By order id, the job's attempt key and the signal's name."""
        self.held = {}
        """By attempt key, what its next report will say."""
        self.usage = {}
        self.assignments = []
        self.stops = []
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60, verify=False)
        self._serials = count(1)
        self._last_obeyed_serial = 0
        self._log_sizes = {}
        self._probe_results = []
        self._ignoring = []
        self._lock = threading.RLock()
        self._silent = threading.Event()
        if listen:
            self.beat().raise_for_status()
            self.listen()

    def listen(self):
        """Start the threads that poll for orders and send heartbeats."""
        self._silent = threading.Event()
        for work in (self._poll, self._send_heartbeat):
            threading.Thread(target=self._repeat, args=[work, self._silent], daemon=True).start()

    def fall_silent(self):
        """Stop the threads. A last report releases the request that waits for orders."""
        self._silent.set()
        with suppress(httpx.HTTPError):
            self._send(0)

    def close(self):
        self._silent.set()

    def beat(self, **fields):
        """Send a heartbeat with `facts`, `reading` and `usage` as they are now."""
        content = {"facts": self.facts, "reading": self.reading, "usage": list(self.usage.values())}
        beat = Heartbeat(**self.identity | content | {"clock": time.time()} | fields)
        return self.http.post("/agent/v1/heartbeat", content=beat.model_dump_json())

    def report(self, wait_s=0):
        """Report the held attempts, then obey and return the broker's orders."""
        serial, response = self._send(wait_s)
        if response.status_code == 404:
            self.beat()
            serial, response = self._send(wait_s)
        orders = Orders.model_validate_json(response.raise_for_status().content)
        self._obey(serial, orders)
        return orders

    def running(self, job_id):
        """Wait until the broker knows that the job runs here, and return its assignment."""
        until(lambda: self._key(job_id))
        self.report()
        return next(a for a in reversed(self.assignments) if a.job_id == job_id)

    def write(self, job_id, data):
        """Append text or bytes to a running job's log."""
        key = self.running(job_id).key
        data = data.encode() if isinstance(data, str) else data
        offset = self._log_sizes.get(key, 0)
        for at in range(0, len(data), 2**21):
            part = data[at : at + 2**21]
            query = {"offset": offset + at}
            self.http.put(f"/agent/v1/log/{key}", params=query, content=part).raise_for_status()
        self._log_sizes[key] = offset + len(data)

    def use(self, job_id, **fields):
        """Send a running job's usage: fields of `AttemptUsage`, such as `progress`."""
        key = self.running(job_id).key
        self.usage[key] = AttemptUsage(key=key, **fields)
        self.beat().raise_for_status()

    def finish(self, job_id, exit_code=0, output=None, **end):
        """End a job, and return once the broker has stored the end."""
        if output:
            self.write(job_id, output)
        key = self.running(job_id).key
        self.end(key, exit_code=exit_code, **end)
        until(lambda: self.report() and key not in self.held)

    def end(self, key, **end):
        """Mark an attempt as ended. The broker hears of it in the next report."""
        with self._lock:
            self.held[key].end = End(**{"log_size": self._log_sizes.get(key, 0)} | end)
            self.usage.pop(key, None)
            if end.get("checkpointed"):
                self.checkpoints |= {a.job_key for a in self.assignments if a.key == key}

    def _key(self, job_id):
        with self._lock:
            live = (key for key, item in self.held.items() if not item.end)
            return next((key for key in live if key.startswith(f"{job_id}.")), None)

    def _send(self, wait_s):
        with self._lock:
            serial = next(self._serials)
            answers = self._probe_results
            self._probe_results = []
            content = {"attempts": list(self.held.values()), "ignoring": self._ignoring}
            content["signal_results"] = [SignalResult(id=order_id) for order_id in self.signals]
            report = Report(
                **self.identity, **content, serial=serial, probe_results=answers, wait_s=wait_s
            )
            body = report.model_dump_json()
        return serial, self.http.post("/agent/v1/next-job", content=body)

    def _obey(self, serial, orders):
        with self._lock:
            self._probe_results += map(self._answer_probe, orders.probes)
            if serial < self._last_obeyed_serial:
                return
            self._last_obeyed_serial = serial
            self._ignoring = self._ignoring + orders.ignore
            for order in (order for order in orders.start if order.key not in self.held):
                self.assignments.append(order)
                self.held[order.key] = AttemptReport(
                    key=order.key,
                    claim=order.claim,
                    started_ago_s=0,
                    pid=10_000 + order.job_id,
                    accepts=self.accepts,
                    max_wall_s=order.max_wall_s,
                )
            for key, limit_s in orders.time_limits.items():
                self.held[key].max_wall_s = limit_s
            self.signals |= {order.id: (order.key, order.signal) for order in orders.signals}
            for order in orders.stop:
                self._stop(order)
            for key in orders.forget:
                self.held.pop(key, None)

    def _stop(self, order):
        self.stops.append(order)
        item = self.held.setdefault(order.key, AttemptReport(key=order.key, claim={}))
        item.stopping = True
        if self.obeys_stops and not item.end:
            self.end(order.key, exit_code=143, reason="signal", stopped=True)

    def _answer_probe(self, probe):
        return ProbeResult(
            id=probe.id,
            folder_found=probe.cwd not in self.missing if probe.cwd else None,
            program_found=probe.cmd[0] not in self.missing if probe.cmd else None,
            missing_folders=[folder for folder in probe.folders if folder in self.missing],
            has_checkpoint=probe.job_key in self.checkpoints if probe.job_key else None,
            refusal=self.measure_refusal if probe.measure else None,
        )

    def _poll(self, silent):
        self.report(wait_s=5)

    def _send_heartbeat(self, silent):
        if not silent.wait(1):
            self.beat()

    def _repeat(self, work, silent):
        while not silent.is_set():
            try:
                work(silent)
            except httpx.HTTPError:
                silent.wait(0.05)


def _card(host, index, card):
    defaults = {"uuid": f"GPU-{host}-{index}", "index": index, "model": "Test card", "used_gb": 0}
    return CardReading(**defaults | (card if isinstance(card, dict) else {"total_gb": card}))
