"""Counts what each of 18 workloads costs, and compares that with baseline.json.

It fails when a count rises or a witness changes. Each workload gets a fresh broker.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop
from counting.fixture import fixture
from counting.meter import Meter
from counting.workloads import WORKLOADS, Workload

Counts = dict[str, Any]

BASELINE = Path(__file__).with_name("baseline.json")
MEASURES = ("http", "sql", "matcher_calls", "py_calls")


async def measure(meter: Meter, workloads: list[Workload]) -> Counts:
    """Run the workloads on a fresh broker, and return the counts of the last one."""
    with tempfile.TemporaryDirectory(prefix="gpudeck-counts-") as folder:
        async with fixture(Path(folder)) as made:
            for workload in workloads:
                # Or whether a forecast is made would depend on how fast this machine is.
                made.broker.forecasts.reset()
                with meter.counting() as counts:
                    witness = await workload(made)
    return {name: counts[name] for name in MEASURES} | {
        "witness": witness,
        "detail": counts["detail"],
    }


async def measure_all() -> dict[str, Counts]:
    meter = Meter()
    await measure(meter, list(WORKLOADS.values()))  # fills what a process caches once
    return {name: await measure(meter, [workload]) for name, workload in WORKLOADS.items()}


def is_worse(now: Counts, before: Counts | None) -> bool:
    """Tell whether a count has risen or the workload's answer has changed."""
    if before is None:
        return True
    return now["witness"] != before["witness"] or any(now[m] > before[m] for m in MEASURES)


def differences(now: Counts, before: Counts) -> Iterator[str]:
    """Yield a line for each count that differs from the baseline."""
    for name in (*MEASURES, "witness"):
        if now[name] != before[name]:
            yield f"{name}: {before[name]} -> {now[name]}"
    for kind, new in now["detail"].items():
        old = before["detail"][kind]
        for key in sorted(new.keys() | old.keys()):
            if new.get(key) != old.get(key):
                yield f"  {key}: {old.get(key, 0)} -> {new.get(key, 0)}"


def print_table(counts: dict[str, Counts]) -> None:
    total = {name: sum(row[name] for row in counts.values()) for name in MEASURES}
    for title, row in {"": {name: name for name in MEASURES}, **counts, "all": total}.items():
        print(f"{title:28}", *(f"{row[name]:>13}" for name in MEASURES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accept", action="store_true", help="make these counts the baseline")
    accept = parser.parse_args().accept
    counts = uvloop.run(measure_all())
    print_table(counts)
    if accept:
        BASELINE.write_text(json.dumps({"workloads": counts}, indent=1) + "\n")
        return
    baseline = json.loads(BASELINE.read_text())["workloads"]
    for name in (name for name in counts if name in baseline and counts[name] != baseline[name]):
        print(f"\n{name}", *differences(counts[name], baseline[name]), sep="\n  ")
    if worse := [name for name in counts if is_worse(counts[name], baseline.get(name))]:
        sys.exit(f"\nWorse than the baseline: {', '.join(worse)}. If that is meant, use --accept.")


if __name__ == "__main__":
    main()
