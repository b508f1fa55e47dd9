"""Measures what one job costs the broker when it depends on a long range of jobs.

Each dependant names a slightly different range. The baseline, in the same run, is a broker whose
dependants each have a single parent. Both are measured through the dependants' whole life: their
submit, a read of each, a restart, the parents' ends, and submits after the parents have ended.

    python perf/dependants.py [--parents 10000] [--dependants 200]
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from harness.fleet import Fleet
from harness.waiting import until

from gpudeck import JobRequest

WARM_UP_JOBS = 20


def measure(jobs: int, parents_each: int, dependants: int) -> dict[str, float]:
    """Return the broker's CPU ms in each phase, and its kB for the submit, for each dependant."""
    figures = {}
    ranges = [f"{first}-{first + parents_each - 1}" for first in range(1, dependants + 1)]
    # `after_end` lets the parents be ended quickly, by a cancel, without cancelling the dependants.
    waiting = [JobRequest(cmd=["sleep", "600"], after_end=[ids]) for ids in ranges]

    def cpu_ms() -> float:
        return 1000 * sum(psutil.Process(fleet.broker.pid).cpu_times()[:2])

    def memory_kb() -> float:
        return psutil.Process(fleet.broker.pid).memory_info().rss / 1000

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        before = cpu_ms()
        yield
        figures[f"{name}, ms"] = (cpu_ms() - before) / dependants

    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        fleet.start_agent("a", "--cpus", 1)
        client = fleet.client
        client.submit_array(JobRequest(cmd=["sleep", "600"], count=jobs))
        for _ in range(WARM_UP_JOBS):
            client.submit(JobRequest(cmd=["true"], depends_on=[1]))
        before_kb = memory_kb()
        with phase("submit"):
            submitted = [
                client.submit(JobRequest(cmd=["true"], depends_on=[ids])) for ids in ranges
            ]
        figures["submit, kB"] = (memory_kb() - before_kb) / dependants
        with phase("status"):
            for job in submitted:
                client.job(job.id)
        with phase("list"):
            client.jobs(limit=dependants)
        for request in waiting:
            client.submit(request)
        until(fleet.broker.restart().is_ready, 120)
        figures["whole restart, ms"] = cpu_ms() / (2 * dependants)
        with phase("all parents end"):
            client.bulk("cancel", ["A1"])
        with phase("submit after that"):
            for request in waiting:
                client.submit(request)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description="The cost of depending on a range of jobs.")
    parser.add_argument("--parents", type=int, default=10_000)
    parser.add_argument("--dependants", type=int, default=200)
    args = parser.parse_args()
    jobs = args.parents + args.dependants
    single = measure(jobs, 1, args.dependants)
    ranged = measure(jobs, args.parents, args.dependants)
    print(f"{'for each dependant':<24}{'one parent':>12}{f'{args.parents:,} parents':>18}")
    for name in single:
        print(f"{name:<24}{single[name]:>12.2f}{ranged[name]:>18.2f}")


if __name__ == "__main__":
    main()
