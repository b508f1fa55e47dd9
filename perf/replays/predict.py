"""Predicts each job of a trace at its submit time, from the jobs that had ended by then."""

import csv
from collections.abc import Iterator
from heapq import heappop, heappush
from pathlib import Path
from statistics import fmean, median

from gpudeck_broker.core.estimator import Estimate, Estimator
from replays.trace import Row, read_trace, traits

# The broker shows a dash where it has no basis, but a score needs a number for every job.
NO_BASIS = Estimate(10, 600, 36_000, "none")


def run(trace: Path, out: Path) -> None:
    rows = read_trace(trace)
    estimates = list(predictions(rows))
    with out.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["p10_s", "p50_s", "p90_s"])
        for row, estimate in zip(rows, estimates, strict=True):
            band = (estimate.p10_s, estimate.p50_s, estimate.p90_s)
            writer.writerow([round(value, 3) if row.run_s > 0 else "" for value in band])
    print(scores(rows, estimates))


def predictions(rows: list[Row]) -> Iterator[Estimate]:
    estimator = Estimator()
    unfinished: list[tuple[float, int]] = []
    for index, row in enumerate(rows):
        while unfinished and unfinished[0][0] < row.submit_s:
            ended_at, ended_index = heappop(unfinished)
            ended = rows[ended_index]
            estimator.learn(traits(ended), ended.run_s, ended.completed, ended.submit_s, ended_at)
        yield estimator.predict(traits(row), row.submit_s) or NO_BASIS
        if row.run_s > 0:
            heappush(unfinished, (row.submit_s + row.wait_s + row.run_s, index))


def scores(rows: list[Row], estimates: list[Estimate]) -> str:
    """Over the jobs that ran, leaving out the first fifth, in which history builds up."""
    ran = [(row.run_s, e) for row, e in zip(rows, estimates, strict=True) if row.run_s > 0]
    scored = ran[len(ran) // 5 :]
    if not scored:
        return "No job of this trace ran, so there is nothing to score."
    accuracy = fmean(min(e.p50_s, run_s) / max(e.p50_s, run_s) for run_s, e in scored)
    cover = fmean(e.p10_s <= run_s <= e.p90_s for run_s, e in scored)
    width = median(e.p90_s / e.p10_s for _, e in scored)
    return (
        f"{len(scored)} jobs: accuracy {accuracy:.3f}, {cover:.1%} between p10 and p90, "
        f"median p90/p10 {width:.1f}"
    )
