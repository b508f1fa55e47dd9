"""Area charts of CPU, memory, VRAM and GPU use, and the time axis that the timeline shares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise, zip_longest
from statistics import fmean

from rich.segment import Segment
from rich.style import Style

from gpudeck.models.history import Sample
from gpudeck_tui.text import Line, faded, fit, fit_line, wrap_hanging
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.pages import Page

Point = tuple[float, float | None]
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_SCALE_WIDTH = 7
_MIN_PLOT_ROWS = 5
_MIN_GAP_S = 15
_SERIES_COLOURS = {"gpu_percent": 1, "vram_gb": 0, "cpu_percent": 3, "ram_gb": 2}
_MINUTE = 60
_HOUR = 3600
_DAY = 86400
_TICK_STEPS_S = (
    *(1, 2, 5, 10, 15, 30),
    *(n * _MINUTE for n in (1, 2, 5, 10, 15, 30)),
    *(n * _HOUR for n in (1, 2, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 7, 14, 28, 91, 364)),
)


@dataclass(frozen=True)
class PlotSeries:
    """One quantity to plot. `format` formats a value, and `bound` is the expected maximum."""

    title: str
    field: str
    """The name of a field of `Sample`."""
    format: Callable[[float], str]
    bound: float | None = None
    bound_label: str = ""
    """What the bound stands for, such as "reserved"; it is then drawn as a line."""
    peak: float | None = None
    """The true peak. Thinned samples are averages, and so may all lie below it."""


@dataclass(frozen=True)
class Chart:
    """Several quantities to plot over the same samples."""

    series_list: Sequence[PlotSeries] = ()
    samples: Sequence[Sample] = ()
    period: tuple[float, float] | None = None
    """The start and end of the time axis; by default, those of the samples."""
    if_empty: str = "Loading…"


class ChartPage(Page):
    """The page that shows a `Chart`."""

    def __init__(self, digit: int) -> None:
        super().__init__(digit, "Resources", id="resources")
        self.plot(Chart())

    def plot(self, chart: Chart) -> None:
        self.show(lambda width, palette: chart_lines(chart, width, self.body_height, palette))


def percent(value: float) -> str:
    return f"{value:.0f}%"


def chart_lines(chart: Chart, width: int, height: int, palette: Palette) -> list[Line]:
    """Draw a chart: stacked on one time axis where there is room, or else in two stacks."""
    series_list = [
        each for each in chart.series_list if any(v is not None for _, v in _points(chart, each))
    ]
    if not series_list:
        return wrap_hanging([], chart.if_empty, palette.muted, width)
    if len(series_list) * _MIN_PLOT_ROWS < height or len(series_list) == 1:
        return _stack(chart, series_list, width, height, palette)
    half = (width - 2) // 2
    middle = math.ceil(len(series_list) / 2)
    left, right = (
        _stack(chart, each, half, height, palette)
        for each in (series_list[:middle], series_list[middle:])
    )
    return [[*fit_line(a or [], half + 2), *(b or [])] for a, b in zip_longest(left, right)]


def readings_by_column(
    points: Sequence[Point], start: float, end: float, width: int
) -> list[list[float]]:
    """Distribute readings over the columns of a plot.

    A reading holds until the next one. If that is much later than its neighbours suggest, the host
    was silent, and the columns in between stay empty.
    """
    readings: list[list[float]] = [[] for _ in range(width)]
    gaps = [b[0] - a[0] for a, b in pairwise(points)] + [0]
    for n, (at, value) in enumerate(points):
        usual = max(gaps[n - 1], gaps[min(n + 1, len(points) - 1)])
        held = gaps[n] if gaps[n] <= max(_MIN_GAP_S, 4 * usual) or not usual else usual
        if value is None or at + held < start or at > end:
            continue
        first, last = (int((t - start) / (end - start) * width) for t in (at, at + held))
        for x in range(min(max(0, first), width - 1), min(max(first + 1, last), width)):
            readings[x].append(value)
    return readings


def _points(chart: Chart, series: PlotSeries) -> list[Point]:
    return [(sample.at, getattr(sample, series.field)) for sample in chart.samples]


def _stack(
    chart: Chart, series_list: Sequence[PlotSeries], width: int, height: int, palette: Palette
) -> list[Line]:
    """Draw some plots one under the other, above one time axis."""
    start, end = chart.period or (chart.samples[0].at, chart.samples[-1].at)
    end = max(end, start + 1)
    plot_width = max(1, width - _SCALE_WIDTH)
    rows = max(2, (height - 1) // len(series_list))
    lines: list[Line] = []
    for series in series_list:
        points = _points(chart, series)
        values = [value for _, value in points if value is not None]
        spaced = rows > _MIN_PLOT_ROWS + 1 and bool(lines)
        if spaced:
            lines.append([])
        lines.append(_title(series, values, width, palette))
        # Memory runs out at its peak, while a processor's stalls show only in the mean.
        merge = fmean if series.format is percent else max
        heights = [
            merge(each) if each else None
            for each in readings_by_column(points, start, end, plot_width)
        ]
        lines += _area(series, heights, rows - (2 if spaced else 1), palette)
    axis = ruler(ticks(start, end, plot_width), plot_width)
    return [*lines, [Segment(" " * _SCALE_WIDTH + axis, palette.muted)]]


def _title(series: PlotSeries, values: list[float], width: int, palette: Palette) -> Line:
    """Give a plot's name and latest value, and its peak and mean where there is room."""
    parts = [f"  peak {series.format(max(series.peak or 0, *values))}"]
    if series.bound and series.bound_label:
        parts.append(f" of {series.format(series.bound)} {series.bound_label}")
    parts.append(f"  mean {series.format(fmean(values))}")
    latest = Segment(series.format(values[-1]), _colour(series, palette))
    line = [Segment(fit(series.title, _SCALE_WIDTH), palette.strong), latest]
    room = width - _SCALE_WIDTH - latest.cell_length
    for part in parts:
        if len(part) <= room:
            line.append(Segment(part, palette.muted))
            room -= len(part)
    return line


def _colour(series: PlotSeries, palette: Palette) -> Style:
    return palette.series[_SERIES_COLOURS[series.field] % len(palette.series)]


def _area(
    series: PlotSeries, values: list[float | None], rows: int, palette: Palette
) -> list[Line]:
    """Draw one quantity as an area, in eighths of a cell, with its scale at the left."""
    peak = max((value for value in values if value is not None), default=0)
    top = series.bound if series.bound and peak <= series.bound else _round_up(peak)
    # A reading of zero keeps a sliver, so that it differs from no reading.
    levels = [0 if v is None else max(1, round(v / top * rows * 8)) for v in values]
    bound_row = (
        math.ceil(series.bound / top * rows) - 1 if series.bound and series.bound_label else None
    )
    colour = _colour(series, palette)
    lines = []
    for row in reversed(range(rows)):
        label = {0: "0", rows - 1: series.format(top)}.get(row, "")
        text = "".join(_EIGHTHS[min(8, max(0, level - 8 * row))] for level in levels)
        style = faded(colour, palette, 0.3 + 0.55 * (row + 1) / rows)
        edge = [
            Segment(fit(label, _SCALE_WIDTH - 2, right=True), palette.muted),
            Segment(" │", palette.faint),
        ]
        lines.append([*edge, Segment(text.replace(" ", "╌") if row == bound_row else text, style)])
    return lines


def _round_up(value: float) -> float:
    """Round a scale's top up. Sizes under a GiB show in MiB, where powers of two are round."""
    if value < 1:
        return float(2 ** math.ceil(math.log2(max(value, 2**-10))))
    power = 10.0 ** math.floor(math.log10(value))
    return next(n * power for n in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if n * power >= value)


def ticks(start: float, end: float, width: int, *, weekdays: bool = False) -> dict[int, str]:
    """Return the labels of a time axis by column, at round local times.

    With `weekdays`, an axis of days names them like `Fri 2`, and only the first by its month.
    """
    per_cell = (end - start) / max(1, width)
    step = next(
        (step for step in _TICK_STEPS_S if step >= per_cell * _label_room(step)), _TICK_STEPS_S[-1]
    )
    first, last = (math.floor(_wall_clock(moment) / step) for moment in (start, end))
    labels = {}
    for wall in range(first * step, (last + 1) * step, step):
        moment = wall - _utc_offset(wall - _utc_offset(start))
        if start <= moment < end:
            labels[int((moment - start) / per_cell)] = _tick_label(moment, step, weekdays)
    return labels


def ruler(labels: dict[int, str], width: int) -> str:
    """Draw labels on one line, each starting at its mark. One that would be cut off is left out."""
    text = ""
    for column, label in sorted(labels.items()):
        if len(text) <= column < width - len(label):
            text = f"{text:{column}}▏{label}"
    return f"{text:{width}}"


def _label_room(step: int) -> int:
    """Return how many cells a label needs at this step."""
    return 12 if step < _MINUTE else 9


def _local_time(moment: float) -> datetime:
    return datetime.fromtimestamp(moment).astimezone()


def _utc_offset(moment: float) -> float:
    offset = _local_time(moment).utcoffset()
    return offset.total_seconds() if offset else 0


def _wall_clock(moment: float) -> float:
    """Return a timestamp shifted by the local UTC offset, for rounding to local times."""
    return moment + _utc_offset(moment)


def _tick_label(moment: float, step: int, weekdays: bool) -> str:
    then = _local_time(moment)
    if weekdays and 12 * _HOUR <= step <= 2 * _DAY and then.day > 1 and then.hour != 12:
        return f"{then:%a} {then.day}"
    if step < _MINUTE:
        return f"{then:%H:%M:%S}"
    if step >= _DAY or (then.hour, then.minute) == (0, 0):
        return f"{then:%b} {then.day}"
    return f"{then:%H:%M}"
