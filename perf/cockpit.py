"""Measures the cockpit with a long queue: key latency, first screen, idle CPU and memory.

The real command runs in a pseudo-terminal against a real broker, with the jobs of
load_generator/workload.py. A key's time runs from the byte sent to the first output that shows
its effect.
"""

import argparse
import sys
import time
from statistics import quantiles

from cockpit_harness.cluster import BusyCluster, busy_cluster
from cockpit_harness.terminal import PseudoTerminal, cockpit

SMALL_QUEUE = 100
BETWEEN_KEYS_S = 0.07
KEYS_IN_A_RUN = 20


def time_cursor_keys(terminal: PseudoTerminal, count: int) -> list[float]:
    """Time keys that move the cursor.

    Space moves the cursor as `j` does, and changes a count that says when it has been drawn.
    """
    times: list[float] = []
    while len(times) < count:
        terminal.press("g ")
        marked = terminal.wait_for(r"◆ (\d+) marked")[1][1].decode()
        for _ in range(KEYS_IN_A_RUN):
            time.sleep(BETWEEN_KEYS_S)
            terminal.press(" ")
            seconds, found = terminal.wait_for(rf"◆ (?!{marked} )(\d+) marked|Queue ─")
            marked = (found[1] or b"0").decode()
            times.append(seconds)
        terminal.press("\x1b")
        time.sleep(0.3)
    return times


def time_filter_keys(terminal: PseudoTerminal, count: int) -> list[float]:
    """Time the keys of a filter, from each letter to its echo."""
    text = "state:queued,running lr=0.4"
    times: list[float] = []
    while len(times) < count:
        terminal.press("/")
        terminal.wait_for("Filter /")
        for end in range(1, len(text) + 1):
            time.sleep(2 * BETWEEN_KEYS_S)
            terminal.press(text[end - 1])
            times.append(terminal.wait_for(f"Filter / +{text[:end]}|(?<!/){text[:end]}  ")[0])
        terminal.press("\x1b")
        time.sleep(1)
    return times


def p95_ms(times: list[float]) -> float:
    return 1000 * quantiles(times, n=20)[-1]


def idle_percent(terminal: PseudoTerminal, seconds: float) -> float:
    """Return the cockpit's CPU use while jobs only run and print, in percent of one core."""
    time.sleep(3)
    before = terminal.cpu_seconds()
    time.sleep(seconds)
    return 100 * (terminal.cpu_seconds() - before) / seconds


def report_memory(terminal: PseudoTerminal, cluster: BusyCluster, seconds: float) -> None:
    """Print the cockpit's memory at intervals, while jobs come and go."""
    readings = []
    ended = cluster.ended
    for _ in range(4):
        time.sleep(seconds / 4)
        readings.append(f"{terminal.memory_mb():.0f}")
    print(
        f"  memory, MB, each {seconds / 4:g} s while {cluster.ended - ended:,} jobs end: ", end=""
    )
    print(" ".join(readings))


def report_large_log(terminal: PseudoTerminal, cluster: BusyCluster, gigabytes: float) -> None:
    """Print how long a huge log takes to show and to search, and the memory that takes."""
    job_id = cluster.write_log(int(gigabytes * 2**30))
    before = terminal.memory_mb()
    terminal.press(f"/id:{job_id}\r")
    tail_s = terminal.wait_for("last line")[0]
    terminal.press("l/first line\r")
    search_s = terminal.wait_for("│ first line", timeout_s=600)[0]
    print(
        f"  a {gigabytes:g} GB log: tail in {tail_s:.2f} s, searched through in {search_s:.1f} s, "
        f"memory {before:.0f} to {terminal.memory_mb():.0f} MB"
    )


def measure(jobs: int, options: argparse.Namespace) -> float:
    """Print every figure for one queue length, and return the cursor's p95 latency in ms."""
    print(f"{jobs:,} jobs, {options.workers} workers, {options.columns}x{options.rows}")
    with (
        busy_cluster(jobs, options.workers) as cluster,
        cockpit(cluster.env, options.columns, options.rows) as terminal,
    ):
        first_s = terminal.wait_for(r"train\d+\.py")[0]
        whole_s = terminal.wait_for("● live")[0]
        print(f"  first screen in {first_s:.2f} s, whole queue in {whole_s:.2f} s")
        print(f"  idle CPU {idle_percent(terminal, options.idle_s):.1f}%")
        cluster.set_busy(True)
        began = time.monotonic()
        moving = p95_ms(time_cursor_keys(terminal, options.keys))
        typing = p95_ms(time_filter_keys(terminal, options.keys))
        rate = cluster.ended / (time.monotonic() - began)
        print(f"  key to screen, p95: cursor {moving:.0f} ms, filter {typing:.0f} ms", end="")
        print(f", while {rate:.0f} jobs a second ended and as many were queued and started")
        totals = cluster.totals
        print(
            f"  so far {totals.multi_node_starts:,} multi-node jobs started, "
            f"and {totals.metric_points:,} metric points came"
        )
        if jobs > SMALL_QUEUE:
            report_memory(terminal, cluster, options.long_s)
        else:
            cluster.set_busy(False)
            time.sleep(3)
            report_large_log(terminal, cluster, options.log_gb)
        return moving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=50)
    parser.add_argument("--keys", type=int, default=300)
    parser.add_argument("--idle-s", type=float, default=20)
    parser.add_argument("--long-s", type=float, default=120)
    parser.add_argument("--log-gb", type=float, default=2)
    parser.add_argument("--columns", type=int, default=160)
    parser.add_argument("--rows", type=int, default=45)
    options = parser.parse_args()
    sys.setswitchinterval(0.001)  # The workers' threads must not delay the stopwatch.
    small = measure(SMALL_QUEUE, options)
    large = measure(options.jobs, options)
    print(f"A cursor key takes {large / small:.2f} times as long with {options.jobs:,} jobs.")


if __name__ == "__main__":
    main()
