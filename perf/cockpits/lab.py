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
from rig.fleet import Fleet
from rig.waiting import until

from gpudeck import JobRequest
from gpudeck.client.blocking import client_of
from gpudeck.models.agent import AttemptReport, End, Heartbeat, Orders, Report, Welcome
from gpudeck.models.worker import CardReading, HostFacts, HostReading
from gpudeck.version import __version__

CARDS = 8
ENDS_A_SECOND = 70
_ROUND_S = 0.5
_SEEDS = 100
_FACTS = HostFacts(version=__version__, arch="x86_64", os="linux", cpus=64, ram_gb=512)


class Worker:
    def __init__(self, name: str, http: httpx.Client) -> None:
        self.held: dict[str, AttemptReport] = {}
        self.beat_due = 0.0
        self._name, self._http, self._serials = name, http, count(1)
        self._sender = {"host": name, "agent_id": name, "instance": name}

    def beat(self) -> None:
        cards = [self._card(index) for index in range(CARDS)]
        said = {"clock": time.time(), "facts": _FACTS, "reading": HostReading(cards=cards)}
        answer = self._post("heartbeat", Heartbeat.model_validate(self._sender | said))
        self.beat_due = time.monotonic() + Welcome.model_validate_json(answer).heartbeat_s

    def report(self) -> None:
        said = {"serial": next(self._serials), "attempts": list(self.held.values())}
        answer = self._post("next-job", Report.model_validate(self._sender | said))
        orders = Orders.model_validate_json(answer)
        for key in orders.forget:
            self.held.pop(key, None)
        for order in orders.start:
            started = AttemptReport(key=order.key, claim=order.claim, started_ago_s=0, pid=1)
            self.held.setdefault(order.key, started)

    def finish(self, most: int) -> list[int]:
        live = [attempt for attempt in self.held.values() if not attempt.end][: max(0, most)]
        for attempt in live:
            attempt.end = End(exit_code=0)
        return [_job_id(attempt.key) for attempt in live]

    def _card(self, index: int) -> CardReading:
        load = random.randrange(80, 100) if index < len(self.held) else 0
        fixed = {"uuid": f"GPU-{self._name}-{index}", "index": index, "model": "A100"}
        moving = {"utilization": load, "temperature_c": 30 + load / 2, "power_w": 50 + 3 * load}
        return CardReading.model_validate(fixed | moving | {"total_gb": 80, "used_gb": 0})

    def _post(self, route: str, body: Heartbeat | Report) -> bytes:
        response = self._http.post(f"/agent/v1/{route}", content=body.model_dump_json())
        return response.raise_for_status().content


class Lab:
    """While it is busy, jobs end at a steady rate, and as many are queued anew and started."""

    def __init__(self, fleet: Fleet, workers: int) -> None:
        self.ended = 0
        self.stopped = threading.Event()
        self.home = fleet.broker.home
        self.env = fleet.env | {"GPUDECK_HOME": str(fleet.folder / "cockpit")}
        self._busy_since: float | None = None
        self._client = client_of(fleet.connection, timeout_s=120)
        headers = {"Authorization": f"Bearer {fleet.token}"}
        self._http = httpx.Client(base_url=fleet.url, headers=headers, timeout=120, trust_env=False)
        self.workers = [Worker(f"gpu{n}", self._http) for n in range(workers)]

    def fill(self, jobs: int) -> None:
        """With single jobs, since an array folds into one line. Reruns take fewer requests."""
        for n in range(_SEEDS):
            command = ["python", "train.py", f"--lr=0.{n}", "--data", "imagenet"]
            self._client.submit(JobRequest(cmd=command, gpus=1))
        with ThreadPoolExecutor(32) as pool:
            batches = [[f"1-{_SEEDS}"]] * (jobs // _SEEDS - 1)
            list(pool.map(lambda ids: self._client.bulk("rerun", ids), batches))

    def set_busy(self, busy: bool) -> None:
        self.ended, self._busy_since = 0, time.monotonic() if busy else None

    def write_log(self, size: int) -> int:
        """Straight into the broker's file of one running job, whose id it returns."""
        key = max((key for worker in self.workers for key in list(worker.held)), key=_job_id)
        self._http.put(f"/agent/v1/log/{key}", params={"offset": 0}, content=b"first line\n")
        block = b"".join(
            b"step %7d  \x1b[32mloss\x1b[0m 0.1234  lr 3e-4\n" % n for n in range(10**5)
        )
        with next(self.home.broker_dir.rglob(f"{key}.log")).open("ab") as log:
            for _ in range(size // len(block) + 1):
                log.write(block)
            log.write(b"last line\n")
        return _job_id(key)

    def serve(self, worker: Worker) -> None:
        while not self.stopped.wait(_ROUND_S * random.uniform(0.5, 1.5)):
            if is_due := time.monotonic() > worker.beat_due:
                worker.beat()
            since = self._busy_since
            owed = int((time.monotonic() - since) * ENDS_A_SECOND) - self.ended if since else 0
            ended = worker.finish(owed)
            self.ended += len(ended)
            if since or is_due:
                worker.report()
            if ended:
                self._client.bulk("rerun", ended)


@contextmanager
def lab(jobs: int, workers: int) -> Iterator[Lab]:
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        made = Lab(fleet, workers)
        made.fill(jobs)
        threads = [threading.Thread(target=made.serve, args=[worker]) for worker in made.workers]
        for thread in threads:
            thread.start()
        try:
            full = min(jobs, CARDS * workers)
            until(lambda: sum(len(worker.held) for worker in made.workers) >= full, 120)
            yield made
        finally:
            made.stopped.set()
            for thread in threads:
                thread.join()


def _job_id(key: str) -> int:
    return int(key.partition(".")[0])
