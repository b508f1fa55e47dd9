"""The measurements. gpudeck and jobd take the same requests, so the same code times both."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from harness.api import Api

JOBS, SLOTS = 1000, 4
REQUESTS = 21

_LOG_BYTES = 100_000_000
_IDLE_S = 20
_ENDED = b"event: terminal"
_LIVE = ("queued", "assigned", "running")


@dataclass
class QueueUnderTest:
    """A running queue with one agent, and what is needed to drive that queue."""

    api: Api
    folder: Path
    agent: psutil.Process
    list_command: list[str]
    env: dict[str, str]
    largest_array: int

    def submit(self, *cmd: str, **fields: object) -> Any:
        request = {"cmd": cmd, "cwd": str(self.folder), "project": "bench"}
        return self.api.post("/submit", request | fields)

    def await_end(self, job_id: int) -> None:
        began = time.perf_counter()
        while (state := self.api.get(f"/jobs/{job_id}")["state"]) in _LIVE:
            time.sleep(max(0.005, (time.perf_counter() - began) / 100))
        assert state == "completed", f"job {job_id} is {state}"


def median_ms(work: Callable[[], object], times: int) -> float:
    """Time `work` several times, and return the median."""

    def once() -> float:
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1000

    return statistics.median(once() for _ in range(times))


def idle(queue: QueueUnderTest) -> dict[str, float]:
    """Measure the memory and CPU of an agent that has no job."""
    return idle_cost(queue.agent)


def idle_cost(daemon: psutil.Process) -> dict[str, float]:
    """Measure the memory and CPU of a daemon and its children."""

    def tree() -> list[psutil.Process]:
        return [daemon, *daemon.children(recursive=True)]

    time.sleep(3)
    before = sum(sum(process.cpu_times()[:4]) for process in tree())
    time.sleep(_IDLE_S)
    cpu_s = sum(sum(process.cpu_times()[:4]) for process in tree()) - before
    memory_mb = sum(process.memory_info().rss for process in tree()) / 2**20
    return {"memory": memory_mb, "cpu": cpu_s / _IDLE_S * 100}


def start(queue: QueueUnderTest) -> dict[str, float]:
    """Measure the time from a submit until the job's shell has opened a pipe."""
    os.mkfifo(pipe := queue.folder / "started")

    def once() -> float:
        began = time.perf_counter()
        job = queue.submit("sh", "-c", f"echo > {pipe}")
        pipe.read_bytes()
        seconds = time.perf_counter() - began
        queue.await_end(job["id"])
        time.sleep(0.05)
        return seconds * 1000

    return {"start": statistics.median(once() for _ in range(40))}


def follow(queue: QueueUnderTest) -> dict[str, float]:
    """Measure the delay from a job's print to a client that follows the log."""
    script = "sleep 1; for n in $(seq 30); do date +%s.%N; sleep 0.137; done"
    delays_ms = []
    for line in queue.api.lines(f"/wait/{queue.submit('sh', '-c', script)['id']}"):
        if line.startswith(_ENDED):
            break
        if (text := line.removeprefix(b"data:").strip())[:1].isdigit():
            delays_ms.append((time.time() - float(text)) * 1000)
    assert len(delays_ms) == 30, delays_ms
    return {"follow": statistics.median(delays_ms)}


def cold_list(queue: QueueUnderTest) -> dict[str, float]:
    """Measure the list command, including the start of its process."""

    def once() -> None:
        subprocess.run(queue.list_command, env=queue.env, capture_output=True, check=True)

    once()  # compiles what was not compiled when it was installed
    return {"list": median_ms(once, 9)}


def throughput(queue: QueueUnderTest) -> dict[str, float]:
    """Measure how long a thousand jobs that do nothing take, until all are stored as completed.

    This waits for the last job before it counts, since counting all the while would load the
    server. Nothing polls the other queues either.
    """
    goal, began = queue.api.count("state_filter=completed") + JOBS, time.perf_counter()
    last_id = queue.submit("true", count=JOBS)["job_ids"][-1]
    next(line for line in queue.api.lines(f"/wait/{last_id}") if line.startswith(_ENDED))
    while queue.api.count("state_filter=completed") < goal:
        time.sleep(0.005)
    return {"throughput": time.perf_counter() - began}


def large_log(queue: QueueUnderTest) -> dict[str, float]:
    """Measure the time until a job has ended and the broker has all of its 100 MB log."""
    line = "step 1234 | loss 0.1234 | accuracy 0.9876 | lr 0.0003 | 123.4 samples/s"
    began = time.perf_counter()
    job_id = queue.submit("sh", "-c", f"yes '{line}' | head -c {_LOG_BYTES}")["id"]
    queue.await_end(job_id)
    seconds = time.perf_counter() - began
    assert queue.api.get(f"/jobs/{job_id}/output?tail=1")["size_bytes"] >= _LOG_BYTES
    return {"log": seconds}


def deep_queue(queue: QueueUnderTest, lengths: list[int]) -> dict[str, float]:
    """Measure requests while the queue has each of these lengths.

    The slots are blocked, and the queued command has a history, so that ETAs are worked out.
    """
    for _ in range(8):
        queue.await_end(queue.submit("sleep", "0.1")["id"])
    queue.submit("sleep", "3600", count=SLOTS)
    figures: dict[str, float] = {}
    for length in lengths:
        while (missing := length - queue.api.count("state_filter=queued")) > 0:
            queue.submit("sleep", "0.1", count=min(missing, queue.largest_array))
        figures |= {f"{name} {length}": ms for name, ms in _requests_ms(queue).items()}
    return figures


def _requests_ms(queue: QueueUnderTest) -> dict[str, float]:
    newest = queue.submit("sleep", "0.1")["id"]
    time.sleep(1)
    assert queue.api.get(f"/jobs/{newest}")["eta_p50_s"] is not None
    return {
        "submit": median_ms(lambda: queue.submit("sleep", "0.1"), REQUESTS),
        "status": median_ms(lambda: queue.api.get(f"/jobs/{newest}"), REQUESTS),
        "page": median_ms(lambda: queue.api.get("/jobs?limit=50"), REQUESTS),
    }
