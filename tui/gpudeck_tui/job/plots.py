"""CPU, memory, VRAM and GPU use over time, as area charts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from statistics import fmean

from rich.segment import Segment

from gpudeck.models.history import Sample
from gpudeck_tui.job.axis import ruler, ticks
from gpudeck_tui.job.layout import hanging, tinted
from gpudeck_tui.job.page import Page
from gpudeck_tui.text import Line, fit, fit_line
from gpudeck_tui.theme import Palette

Point = tuple[float, float | None]

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_GUTTER = 7
_LEAST_ROWS = 5
_SHORTEST_GAP_S = 15
_COLOURS = {"gpu_percent": 1, "vram_gb": 0, "cpu_percent": 3, "ram_gb": 2}


@dataclass(frozen=True)
class Curve:
    title: str
    field: str
    """Of `Sample`."""
    write: Callable[[float], str]
    bound: float | None = None
    bound_is: str = ""
    """What the bound stands for, such as "reserved"; it is then drawn as a line."""
    peak: float | None = None
    """Thinned samples are averages, and so may lie below it."""


@dataclass(frozen=True)
class Chart:
    curves: Sequence[Curve] = ()
    samples: Sequence[Sample] = ()
    period: tuple[float, float] | None = None
    """Unset, that of the samples."""
    if_empty: str = "Loading…"


class Plots(Page):
    def __init__(self, digit: int) -> None:
        super().__init__(digit, "Resources", id="resources")
        self.plot(Chart())

    def plot(self, chart: Chart) -> None:
        self.show(lambda width, ink: chart_lines(chart, width, self.body_height, ink))


def percent(value: float) -> str:
    return f"{value:.0f}%"


def chart_lines(chart: Chart, width: int, height: int, ink: Palette) -> list[Line]:
    """Stacked on one time axis where there is room, and otherwise in two stacks."""
    curves = [c for c in chart.curves if any(v is not None for _, v in _points(chart, c))]
    if not curves:
        return hanging([], chart.if_empty, ink.muted, width)
    if len(curves) * _LEAST_ROWS < height or len(curves) == 1:
        return _stack(chart, curves, width, height, ink)
    half, middle = (width - 2) // 2, math.ceil(len(curves) / 2)
    left, right = (_stack(chart, c, half, height, ink) for c in (curves[:middle], curves[middle:]))
    return [[*fit_line(a or [], half + 2), *(b or [])] for a, b in zip_longest(left, right)]


def columns(points: Sequence[Point], start: float, end: float, width: int) -> list[list[float]]:
    """The readings in each column. One holds until the next, unless that is late."""
    found: list[list[float]] = [[] for _ in range(width)]
    gaps = [b[0] - a[0] for a, b in pairwise(points)] + [0]
    for n, (at, value) in enumerate(points):
        usual = max(gaps[n - 1], gaps[min(n + 1, len(points) - 1)])
        held = gaps[n] if gaps[n] <= max(_SHORTEST_GAP_S, 4 * usual) or not usual else usual
        if value is None or at + held < start or at > end:
            continue
        first, last = (int((t - start) / (end - start) * width) for t in (at, at + held))
        for x in range(min(max(0, first), width - 1), min(max(first + 1, last), width)):
            found[x].append(value)
    return found


def _points(chart: Chart, curve: Curve) -> list[Point]:
    return [(sample.at, getattr(sample, curve.field)) for sample in chart.samples]


def _stack(
    chart: Chart, curves: Sequence[Curve], width: int, height: int, ink: Palette
) -> list[Line]:
    start, end = chart.period or (chart.samples[0].at, chart.samples[-1].at)
    end, room = max(end, start + 1), max(1, width - _GUTTER)
    rows = max(2, (height - 1) // len(curves))
    lines: list[Line] = []
    for curve in curves:
        points = _points(chart, curve)
        values = [value for _, value in points if value is not None]
        spaced = rows > _LEAST_ROWS + 1 and bool(lines)
        lines += [[]] * spaced + [_title(curve, values, width, ink)]
        # Memory runs out at its peak, while a processor's stalls show only in the mean.
        merge = fmean if curve.write is percent else max
        heights = [merge(each) if each else None for each in columns(points, start, end, room)]
        lines += _area(curve, heights, rows - 1 - spaced, ink)
    return [*lines, [Segment(" " * _GUTTER + ruler(ticks(start, end, room), room), ink.muted)]]


def _title(curve: Curve, values: list[float], width: int, ink: Palette) -> Line:
    parts = [f"  peak {curve.write(max(curve.peak or 0, *values))}"]
    if curve.bound and curve.bound_is:
        parts.append(f" of {curve.write(curve.bound)} {curve.bound_is}")
    parts.append(f"  mean {curve.write(fmean(values))}")
    line = [Segment(fit(curve.title, _GUTTER), ink.strong)]
    line.append(
        Segment(curve.write(values[-1]), ink.series[_COLOURS[curve.field] % len(ink.series)])
    )
    room = width - _GUTTER - line[1].cell_length
    for part in parts:
        if len(part) <= room:
            line.append(Segment(part, ink.muted))
            room -= len(part)
    return line


def _area(curve: Curve, values: list[float | None], rows: int, ink: Palette) -> list[Line]:
    peak = max((value for value in values if value is not None), default=0)
    top = curve.bound if curve.bound and peak <= curve.bound else _round_up(peak)
    # A reading of zero keeps a sliver, so that it differs from no reading.
    levels = [0 if v is None else max(1, round(v / top * rows * 8)) for v in values]
    marked = math.ceil(curve.bound / top * rows) - 1 if curve.bound and curve.bound_is else None
    colour = ink.series[_COLOURS[curve.field] % len(ink.series)]
    lines = []
    for row in reversed(range(rows)):
        label = curve.write(top) if row == rows - 1 else "0" if row == 0 else ""
        text = "".join(_EIGHTHS[min(8, max(0, level - 8 * row))] for level in levels)
        style = tinted(colour, ink, 0.3 + 0.55 * (row + 1) / rows)
        edge = [Segment(fit(label, _GUTTER - 2, right=True), ink.muted), Segment(" │", ink.faint)]
        lines.append([*edge, Segment(text.replace(" ", "╌") if row == marked else text, style)])
    return lines


def _round_up(value: float) -> float:
    """Sizes under a GiB are shown in MiB, where powers of two are the round numbers."""
    if value < 1:
        return float(2 ** math.ceil(math.log2(max(value, 2**-10))))
    power = 10.0 ** math.floor(math.log10(value))
    return next(n * power for n in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if n * power >= value)
