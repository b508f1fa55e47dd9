"""gpudeck beside jobd, Slurm, HyperQueue and task-spooler: real processes, one at a time."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from harness.api import Api
from harness.fleet import Fleet
from peer_benchmarks import measurements, peers, slurm
from peer_benchmarks.measurements import SLOTS, QueueUnderTest
from peer_benchmarks.results import Figures, chart, table

CHART = Path(__file__).parents[1] / "docs" / "bench.svg"

_MEASUREMENTS = [
    measurements.idle,
    measurements.start,
    measurements.follow,
    measurements.cold_list,
    measurements.throughput,
    measurements.large_log,
]


@contextmanager
def gpudeck(folder: Path) -> Iterator[QueueUnderTest]:
    """Run a broker and one agent for the measurements."""
    with Fleet(folder) as fleet:
        agent = psutil.Process(fleet.start_agent("a", "--cpus", SLOTS).pid)
        command = [str(Path(sys.executable).with_name("gpudeck")), "list"]
        env = fleet.env | {"GPUDECK_HOME": str(folder / "user")}
        yield QueueUnderTest(Api(fleet.url, fleet.token), folder, agent, command, env, 100_000)


def measure_all(queue: QueueUnderTest, lengths: list[int]) -> Figures:
    """Take every measurement of one queue, ending with the long queues."""
    figures = {name: value for event in _MEASUREMENTS for name, value in event(queue).items()}
    return figures | measurements.deep_queue(queue, lengths)


def run_gpudeck(folder: Path) -> Figures:
    with gpudeck(folder) as queue:
        return measure_all(queue, [1000, 10_000, 100_000])


def run_jobd(folder: Path) -> Figures:
    with peers.jobd(folder) as queue:
        return measure_all(queue, [10_000])


QUEUES: dict[str, Callable[[Path], Figures]] = {
    "gpudeck": run_gpudeck,
    "jobd": run_jobd,
    "Slurm": slurm.measure,
    "HyperQueue": peers.hyperqueue,
    "tsp": peers.task_spooler,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--without", nargs="+", default=[], choices=list(QUEUES)[1:])
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    runs: dict[str, list[Figures]] = {name: [] for name in QUEUES if name not in options.without}
    for repeat in range(options.repeats):
        for name, done in runs.items():
            print(f"{name}, run {repeat + 1} of {options.repeats}", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="gpudeck-bench-") as folder:
                done.append(QUEUES[name](Path(folder)))
    results = {
        name: {key: statistics.median(run[key] for run in done) for key in done[0]}
        for name, done in runs.items()
        if done[0]
    }
    print(*table(results), sep="\n")
    if results.keys() == QUEUES.keys():
        CHART.write_text(chart(results))


if __name__ == "__main__":
    main()
