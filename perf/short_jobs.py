"""Times 1,000 short jobs on gpudeck and on HyperQueue in turn, many times over.

bench.py has the same measurement, but its two times lie minutes apart, and it takes only three of
each. A machine's speed can change by more than the goal's margin in that time.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import bench
from peer_benchmarks import measurements, peers

GOAL = 1.5


def gpudeck_s() -> float:
    with tempfile.TemporaryDirectory() as folder, bench.gpudeck(Path(folder)) as queue:
        # HyperQueue, too, has run some jobs before it is timed.
        measurements.start(queue)
        return measurements.throughput(queue)["throughput"]


def hyperqueue_s() -> float:
    with tempfile.TemporaryDirectory() as folder:
        return peers.hyperqueue(Path(folder))["throughput"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=21)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    ratios = []
    for _ in range(options.pairs):
        ours, theirs = gpudeck_s(), hyperqueue_s()
        ratios.append(ours / theirs)
        print(f"gpudeck {ours:.2f} s, HyperQueue {theirs:.2f} s: {ratios[-1]:.2f}×", flush=True)
    median = statistics.median(ratios)
    within = sum(ratio <= GOAL for ratio in ratios)
    print(f"median {median:.2f}×  {'met' if median <= GOAL else 'MISSED'}")
    print(
        f"from {min(ratios):.2f}× to {max(ratios):.2f}×; {within} of {len(ratios)} within {GOAL}×"
    )


if __name__ == "__main__":
    main()
