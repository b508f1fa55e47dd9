"""Measures HyperQueue. This runs under HyperQueue's own Python, so it imports nothing of ours."""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def job_of(command: list[str], count: int = 1) -> Any:
    job = Job(default_workdir=sys.argv[1])
    for _ in range(count):
        job.program(command)
    return job


def start_ms(client: Any, pipe: Path) -> float:
    job, began = job_of(["sh", "-c", f"echo > {pipe}"]), time.perf_counter()
    client.submit(job)
    pipe.read_bytes()
    seconds = time.perf_counter() - began
    time.sleep(0.05)
    return seconds * 1000


def main() -> None:
    folder, jobs, slots = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    os.mkfifo(pipe := folder / "started")
    with LocalCluster(str(folder / "server"), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        start = statistics.median(start_ms(client, pipe) for _ in range(40))
        job, began = job_of(["true"], jobs), time.time()
        client.wait_for_jobs([client.submit(job)])
    # Its wait looks only once a second, so the time is taken when the last task's file was made.
    seconds = max(file.stat().st_mtime for file in folder.glob("*.stdout")) - began
    print(f"\n{json.dumps({'start': start, 'throughput': seconds})}")


if __name__ == "__main__":
    main()
