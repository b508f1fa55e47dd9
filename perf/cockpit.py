"""How the cockpit feels with a long queue: keys, first screen, idle CPU and memory.

The real command runs in a pseudo-terminal against a real broker. A key's time runs from the byte
sent to the first output that shows its effect.
"""

import argparse
import sys
import time
from statistics import quantiles

from cockpits.lab import Lab, lab
from cockpits.terminal import Terminal, cockpit

SMALL_QUEUE = 100
BETWEEN_KEYS_S = 0.07
KEYS_IN_A_RUN = 20


def cursor_keys(terminal: Terminal, count: int) -> list[float]:
    """Space moves the cursor as `j` does, and changes a count that says when it has been drawn."""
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


def filter_keys(terminal: Terminal, count: int) -> list[float]:
    text, times = "state:queued,running lr=0.4", list[float]()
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


def idle_percent(terminal: Terminal, seconds: float) -> float:
    time.sleep(3)
    before = terminal.cpu_seconds()
    time.sleep(seconds)
    return 100 * (terminal.cpu_seconds() - before) / seconds


def long_run(terminal: Terminal, place: Lab, seconds: float) -> None:
    readings, ended = [], place.ended
    for _ in range(4):
        time.sleep(seconds / 4)
        readings.append(f"{terminal.memory_mb():.0f}")
    print(f"  memory, MB, each {seconds / 4:g} s while {place.ended - ended:,} jobs end: ", end="")
    print(" ".join(readings))


def vast_log(terminal: Terminal, place: Lab, gigabytes: float) -> None:
    job_id, before = place.write_log(int(gigabytes * 2**30)), terminal.memory_mb()
    terminal.press(f"/id:{job_id}\r")
    tail_s = terminal.wait_for("last line")[0]
    terminal.press("l/first line\r")
    search_s = terminal.wait_for("│ first line", patience_s=600)[0]
    print(
        f"  a {gigabytes:g} GB log: tail in {tail_s:.2f} s, searched through in {search_s:.1f} s, "
        f"memory {before:.0f} to {terminal.memory_mb():.0f} MB"
    )


def measure(jobs: int, options: argparse.Namespace) -> float:
    print(f"{jobs:,} jobs, {options.workers} workers, {options.columns}x{options.rows}")
    with (
        lab(jobs, options.workers) as place,
        cockpit(place.env, options.columns, options.rows) as terminal,
    ):
        first_s, whole_s = terminal.wait_for("train.py")[0], terminal.wait_for("● live")[0]
        print(f"  first screen in {first_s:.2f} s, whole queue in {whole_s:.2f} s")
        print(f"  idle CPU {idle_percent(terminal, options.idle_s):.1f}%")
        place.set_busy(True)
        began = time.monotonic()
        moving = p95_ms(cursor_keys(terminal, options.keys))
        typing = p95_ms(filter_keys(terminal, options.keys))
        rate = place.ended / (time.monotonic() - began)
        print(f"  key to screen, p95: cursor {moving:.0f} ms, filter {typing:.0f} ms", end="")
        print(f", while {rate:.0f} jobs a second ended and as many were queued and started")
        if jobs > SMALL_QUEUE:
            long_run(terminal, place, options.long_s)
        else:
            place.set_busy(False)
            time.sleep(3)
            vast_log(terminal, place, options.log_gb)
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
    small, large = measure(SMALL_QUEUE, options), measure(options.jobs, options)
    print(f"A cursor key takes {large / small:.2f} times as long with {options.jobs:,} jobs.")


if __name__ == "__main__":
    main()
