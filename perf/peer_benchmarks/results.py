"""The figures as a table against their targets, and as a chart."""

import math
from collections.abc import Iterator
from typing import NamedTuple

Figures = dict[str, float]
Results = dict[str, Figures]


class Metric(NamedTuple):
    """One row of the table and the chart."""

    key: str
    title: str
    least_ratio: float | None
    """How many times jobd's figure must be ours."""


METRICS = [
    Metric("throughput", "1,000 jobs on four slots, s", 10),
    Metric("start", "submit to start, ms", 1 / 0.6),
    Metric("submit 10000", "submit with 10,000 queued, ms", 30),
    Metric("status 10000", "status with 10,000 queued, ms", 30),
    Metric("page 10000", "page of 50 with 10,000 queued, ms", 30),
    Metric("log", "a 100 MB log, s", 30),
    Metric("follow", "print to follower, ms", 4),
    Metric("list", "cold list command, ms", 1 / 0.75),
    Metric("memory", "idle agent, MB", 1 / 1.5),
    Metric("cpu", "idle agent, % of a core", None),
]
_MOST_OF_HYPERQUEUE = 1.5
_COLOURS = {
    "gpudeck": "#2f9e6e",
    "jobd": "#8b93a3",
    "Slurm": "#b5651d",
    "HyperQueue": "#5b8def",
    "tsp": "#d9a441",
}
_LEFT, _WIDTH, _BAR, _DECADES = 270, 470, 15, (-2, 3.5)


def table(results: Results) -> Iterator[str]:
    """Yield the lines of a table that compares each figure with its target."""
    ours = results["gpudeck"]
    yield f"{'':36}" + "".join(f"{name:>12}" for name in results) + "   jobd ÷ gpudeck"
    for row in METRICS:
        cells = "".join(_cell(figures.get(row.key)) for figures in results.values())
        if row.least_ratio and (theirs := results.get("jobd", {}).get(row.key)):
            ratio = theirs / ours[row.key]
            cells += f"   {ratio:6.1f}×  {_verdict(ratio >= row.least_ratio)}"
        yield f"{row.title:36}{cells}"
    if by_srun := results.get("Slurm", {}).get("srun start"):
        yield f"Slurm's submit to start is by sbatch; by srun it is {by_srun:.2f} ms"
    if theirs := results.get("HyperQueue", {}).get("throughput"):
        ratio = ours["throughput"] / theirs
        verdict = _verdict(ratio <= _MOST_OF_HYPERQUEUE)
        yield f"short jobs: {ratio:.2f}× HyperQueue's time  {verdict}"
    for name in ("submit", "status", "page"):
        short, long = ours[f"{name} 1000"], ours[f"{name} 100000"]
        growth = f"{short:.2f} ms with 1,000 queued, {long:.2f} with 100,000"
        yield f"{name}: {growth}: {long / short:.2f}×  {_verdict(long <= 2 * short)}"


def chart(results: Results) -> str:
    """Draw each queue's cost relative to gpudeck's as SVG, on a log scale."""
    parts, y = (
        [_text(12, 22, "Time or memory, relative to gpudeck (log scale; shorter is better)")],
        40,
    )
    for row in (row for row in METRICS if row.least_ratio):
        parts.append(_text(12, y + 12, row.title))
        for name, figures in results.items():
            if row.key in figures:
                ratio = figures[row.key] / results["gpudeck"][row.key]
                parts += _bar(y, ratio, _COLOURS[name], f"{name} {_short(figures[row.key])}")
                y += _BAR + 2
        y += 10
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{y}" font-family="sans-serif"'
    )
    page = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f'{head} font-size="13">', page, *parts, "</svg>", ""])


def _bar(y: int, ratio: float, colour: str, label: str) -> list[str]:
    low, high = _DECADES
    width = _WIDTH * max(0.01, min(1, (math.log10(ratio) - low) / (high - low)))
    bar = f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="{_BAR}" rx="2" fill="{colour}"/>'
    return [bar, _text(_LEFT + round(width) + 6, y + 12, label)]


def _text(x: int, y: int, text: str) -> str:
    return f'<text x="{x}" y="{y}" fill="#222">{text}</text>'


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(value: float | None) -> str:
    return f"{'' if value is None else format(value, ',.2f'):>12}"


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
