"""The broker's side of the agent protocol and nothing else, so that a test gives every order."""

import base64
import hashlib
import itertools
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from gpudeck.connection import VERSION_HEADER
from gpudeck.models.agent import (
    Assignment,
    Claim,
    Fetch,
    Heartbeat,
    Orders,
    Probe,
    Report,
    SendSignal,
    Stop,
)
from gpudeck.models.staging import Manifest, StagedFile
from tests.support.waiting import until


class StubBroker:
    def __init__(self, tls=None):
        self.changed = threading.Condition()
        self.wanted, self.stops, self.seen, self.ends = {}, set(), {}, {}
        self.logs, self.blobs, self.answers, self.fetched = {}, {}, {}, {}
        self.beats, self.reports, self.downloads = [], [], []
        # A path's beginning, and the status that it is refused with.
        self.refusing = {}
        self.time_limits = {}
        self.log_pause_s = 0
        self._resend = {}
        self._probes, self._fetches, self._signals = [], [], []
        self._ids = itertools.count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.broker = self
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.refusing[""] = 503
        self._server.shutdown()
        self._server.server_close()

    def assign(self, *cmd, job=None, attempt=0, **fields):
        job = job or next(self._ids)
        fields = {"claim": Claim(cpus=1), "log_cap_bytes": 2**32, "grace_s": 5} | fields
        fields.setdefault("job_key", f"{job}.b")
        key = f"{job}.{attempt}.a"
        order = Assignment(key=key, job_id=job, attempt=attempt, cmd=cmd, **fields)
        with self.changed:
            self.wanted[key], self.logs[key] = order, bytearray()
            self.changed.notify_all()
        return key

    def sh(self, script, **fields):
        return self.assign("sh", "-c", script, **fields)

    def stop(self, key):
        with self.changed:
            self.stops.add(key)
            self.changed.notify_all()

    def end(self, key):
        return until(lambda: self.ends.get(key))

    def started(self, key):
        return until(lambda: key in self.seen and self.seen[key].pid)

    def text(self, key):
        return self.logs[key].decode()

    def output(self, key):
        self.end(key)
        return self.text(key)

    def line(self, key):
        return until(lambda: "\n" in self.text(key) and self.text(key).split("\n")[0])

    def usage(self, key, field):
        def known():
            found = [usage for beat in self.beats[-1:] for usage in beat.usage if usage.key == key]
            return found and getattr(found[0], field) and found[0]

        return until(known)

    def probe(self, **fields):
        return self._ask(self._probes, Probe(id=str(next(self._ids)), **fields), self.answers)

    def signal(self, key, name, order_id=None):
        """Returns why the signal was not sent, or None if it was."""
        order = SendSignal(id=order_id or str(next(self._ids)), key=key, signal=name)
        self.answers.pop(order.id, None)
        return self._ask(self._signals, order, self.answers).error

    def set_time_limit(self, key, max_wall_s):
        """Returns once a report shows the new limit."""
        with self.changed:
            self.time_limits[key] = max_wall_s
            self.changed.notify_all()
        until(lambda: key in self.seen and self.seen[key].max_wall_s == max_wall_s)

    def resend_log(self, key, offset):
        """Orders a log to be sent from an offset, until some of it comes."""
        with self.changed:
            self._resend[key] = offset
            self.changed.notify_all()

    def fetch(self, key, path=None, **fields):
        """A tar, or the agent's refusal as text."""
        job_key = self.wanted[key].job_key
        order = Fetch(id=str(next(self._ids)), job_key=job_key, path=path, **fields)
        return self._ask(self._fetches, order, self.fetched)

    def blob(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self.blobs[digest] = data
        return digest

    def manifest(self, files, links=None, workdir=None):
        staged = [
            StagedFile(path=path, digest=self.blob(data), size=len(data), executable=b"#!" in data)
            for path, data in files.items()
        ]
        staged += [StagedFile(path=path, link=link) for path, link in (links or {}).items()]
        return self.blob(Manifest(files=staged, workdir=workdir).model_dump_json().encode())

    def serve(self, path, query, body):
        name = path.rpartition("/")[2]
        if status := next((s for p, s in list(self.refusing.items()) if path.startswith(p)), 0):
            return status, {"detail": f"Refused with {status}."}
        if name == "heartbeat":
            self.beats.append(Heartbeat.model_validate_json(body))
            return 200, {"version": "0", "heartbeat_s": 0.2}
        if name == "livez":
            return 200, {}
        if name == "next-job":
            return 200, self._poll(Report.model_validate_json(body)).model_dump()
        if path.startswith("/agent/v1/log/") and name in self.logs:
            size = self._append(name, int(query["offset"][0]), body)
            return 200, {"size": size, "pause_s": self.log_pause_s}
        if path.startswith("/agent/v1/fetch/"):
            self.fetched[name] = query["error"][0] if "error" in query else body
            return 200, {}
        if name in self.blobs:
            self.downloads.append(name)
            return 200, self.blobs[name]
        return 404, {"detail": "There is no such thing."}

    def _ask(self, queue, order, answers):
        with self.changed:
            queue.append(order)
            self.changed.notify_all()
        return until(lambda: answers.get(order.id))

    def _append(self, key, offset, data):
        with self.changed:
            self._resend.pop(key, None)
            log = self.logs[key]
            if offset <= len(log):
                log += data[len(log) - offset :]
            return len(log)

    def _poll(self, report):
        with self.changed:
            self.reports.append(report)
            self.changed.notify_all()
            answers = (*report.probe_results, *report.signal_results)
            self.answers.update({answer.id: answer for answer in answers})
            self.changed.wait_for(
                lambda: self.reports[-1] is not report or self._orders(report) != Orders(),
                report.wait_s,
            )
            if self.reports[-1] is not report:
                return Orders()
            orders = self._orders(report)
            for queue in (self._probes, self._fetches, self._signals):
                queue.clear()  # in place, since a test's thread may hold the list already
            return orders

    def _orders(self, report):
        orders = Orders(
            probes=list(self._probes), fetches=list(self._fetches), signals=list(self._signals)
        )
        orders.resend = dict(self._resend)
        resources = {item.key: item for item in report.attempts}
        for key, item in resources.items():
            self._take(item, orders, key in report.ignoring)
        for key in self.wanted.keys() - self.ends.keys():
            if key in self.stops and not (key in resources and resources[key].stopping):
                orders.stop.append(Stop(key=key, reason="cancelled"))
            elif key not in self.seen:
                orders.start.append(self.wanted[key])
        return orders

    def _take(self, item, orders, is_ignored):
        key, end = item.key, item.end
        if key not in self.wanted:
            orders.ignore += [] if is_ignored else [key]
            return
        self.seen[key] = item
        wanted_s = self.time_limits.get(key, item.max_wall_s)
        if "time_limit" in item.accepts and wanted_s != item.max_wall_s and not end:
            orders.time_limits[key] = wanted_s
        if end:
            tail = base64.b64decode(end.log_tail)
            if (size := self._append(key, end.log_size - len(tail), tail)) < end.log_size:
                orders.resend[key] = size
            else:
                self.ends.setdefault(key, end)
                orders.forget.append(key)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        status, answer = self.server.broker.serve(url.path, parse_qs(url.query), self._body())
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header(VERSION_HEADER, "0")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body
