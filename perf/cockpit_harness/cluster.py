"""A real broker with workers that speak the agent's protocol and run nothing."""

import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import httpx
from harness.fleet import Fleet
from harness.waiting import until

from gpudeck import JobRequest
from gpudeck.client.blocking import client_of
from gpudeck.models.agent import AttemptReport, End, Heartbeat, Orders, Report, Welcome
from gpudeck.models.worker import CardReading, HostFacts, HostReading
from gpudeck.version import __version__

CARDS = 8
ENDS_A_SECOND = 70
_ROUND_S = 0.5
_DISTINCT_JOBS = 100
_FACTS = HostFacts(version=__version__, arch="x86_64", os="linux", cpus=64, ram_gb=512)


class SimulatedWorker:
    """A host that speaks the agent's protocol and runs nothing."""

    def __init__(self, name: str, http: httpx.Client) -> None:
        self.attempts: dict[str, AttemptReport] = {}
        self.heartbeat_due = 0.0
        self._name = name
        self._http = http
        self._serials = count(1)
        self._sender = {"host": name, "agent_id": name, "instance": name}

    def send_heartbeat(self) -> None:
        cards = [self._card(index) for index in range(CARDS)]
        fields = {"clock": time.time(), "facts": _FACTS, "reading": HostReading(cards=cards)}
        answer = self._post("heartbeat", Heartbeat.model_validate(self._sender | fields))
        self.heartbeat_due = time.monotonic() + Welcome.model_validate_json(answer).heartbeat_s

    def report(self) -> None:
        """Report the attempts to the broker, and pretend to start those that it assigns."""
        fields = {"serial": next(self._serials), "attempts": list(self.attempts.values())}
        answer = self._post("next-job", Report.model_validate(self._sender | fields))
        orders = Orders.model_validate_json(answer)
        for key in orders.forget:
            self.attempts.pop(key, None)
        for order in orders.start:
            started = AttemptReport(key=order.key, claim=order.claim, started_ago_s=0, pid=1)
            self.attempts.setdefault(order.key, started)

    def finish(self, limit: int) -> list[int]:
        """Mark up to `limit` attempts as completed, and return their jobs' ids."""
        live = [attempt for attempt in self.attempts.values() if not attempt.end][: max(0, limit)]
        for attempt in live:
            attempt.end = End(exit_code=0)
        return [_job_id(attempt.key) for attempt in live]

    def _card(self, index: int) -> CardReading:
        load = random.randrange(80, 100) if index < len(self.attempts) else 0
        fixed = {"uuid": f"GPU-{self._name}-{index}", "index": index, "model": "A100"}
        moving = {"utilization": load, "temperature_c": 30 + load / 2, "power_w": 50 + 3 * load}
        return CardReading.model_validate(fixed | moving | {"total_gb": 80, "used_gb": 0})

    def _post(self, route: str, body: Heartbeat | Report) -> bytes:
        response = self._http.post(f"/agent/v1/{route}", content=body.model_dump_json())
        return response.raise_for_status().content


class BusyCluster:
    """A broker and its simulated workers.

    While the cluster is busy, jobs end at a steady rate, and as many are queued anew and started.
    """

    def __init__(self, fleet: Fleet, workers: int) -> None:
        self.ended = 0
        self.stopped = threading.Event()
        self.home = fleet.broker.home
        self.env = fleet.env | {"GPUDECK_HOME": str(fleet.folder / "cockpit")}
        self._busy_since: float | None = None
        self._client = client_of(fleet.connection, timeout_s=120)
        headers = {"Authorization": f"Bearer {fleet.token}"}
        self._http = httpx.Client(base_url=fleet.url, headers=headers, timeout=120, trust_env=False)
        self.workers = [SimulatedWorker(f"gpu{n}", self._http) for n in range(workers)]

    def fill(self, jobs: int) -> None:
        """Queue single jobs, since an array folds into one line. Reruns take fewer requests."""
        for n in range(_DISTINCT_JOBS):
            command = ["python", "train.py", f"--lr=0.{n}", "--data", "imagenet"]
            self._client.submit(JobRequest(cmd=command, gpus=1))
        with ThreadPoolExecutor(32) as pool:
            batches = [[f"1-{_DISTINCT_JOBS}"]] * (jobs // _DISTINCT_JOBS - 1)
            list(pool.map(lambda ids: self._client.bulk("rerun", ids), batches))

    def set_busy(self, busy: bool) -> None:
        self.ended = 0
        self._busy_since = time.monotonic() if busy else None

    def write_log(self, size: int) -> int:
        """Write a log straight into the broker's file of a running job; return the job's id."""
        key = max((key for worker in self.workers for key in list(worker.attempts)), key=_job_id)
        self._http.put(f"/agent/v1/log/{key}", params={"offset": 0}, content=b"first line\n")
        block = b"".join(
            b"step %7d  \x1b[32mloss\x1b[0m 0.1234  lr 3e-4\n" % n for n in range(10**5)
        )
        with next(self.home.broker_dir.rglob(f"{key}.log")).open("ab") as log:
            for _ in range(size // len(block) + 1):
                log.write(block)
            log.write(b"last line\n")
        return _job_id(key)

    def serve(self, worker: SimulatedWorker) -> None:
        """Run one worker until the cluster stops."""
        while not self.stopped.wait(_ROUND_S * random.uniform(0.5, 1.5)):
            is_due = time.monotonic() > worker.heartbeat_due
            if is_due:
                worker.send_heartbeat()
            since = self._busy_since
            due_to_end = (
                int((time.monotonic() - since) * ENDS_A_SECOND) - self.ended if since else 0
            )
            ended = worker.finish(due_to_end)
            self.ended += len(ended)
            if since or is_due:
                worker.report()
            if ended:
                self._client.bulk("rerun", ended)


@contextmanager
def busy_cluster(jobs: int, workers: int) -> Iterator[BusyCluster]:
    """Start a cluster with a queue of `jobs`, and yield it once its cards are taken."""
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        cluster = BusyCluster(fleet, workers)
        cluster.fill(jobs)
        threads = [
            threading.Thread(target=cluster.serve, args=[worker]) for worker in cluster.workers
        ]
        for thread in threads:
            thread.start()
        try:
            full = min(jobs, CARDS * workers)
            until(lambda: sum(len(worker.attempts) for worker in cluster.workers) >= full, 120)
            yield cluster
        finally:
            cluster.stopped.set()
            for thread in threads:
                thread.join()


def _job_id(key: str) -> int:
    return int(key.partition(".")[0])
