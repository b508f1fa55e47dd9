"""Draws a report's plots with Bokeh: the timeline of attempts, and the resource curves.

All plots share one time axis, so that panning or zooming one moves the others.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import cycle, groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from bokeh import models
from bokeh.models.annotations.geometry import Span as CursorLine
from bokeh.plotting import figure

from gpudeck.ansi import one_line
from gpudeck.models.history import Bar, Sample
from gpudeck.models.state import UNSUCCESSFUL_STATES
from gpudeck.timeline_layout import LaneKey, Span, Track, lay_out, short_label
from gpudeck.units import format_duration
from gpudeck_cli.output.values import format_place
from gpudeck_cli.report.data import ReportData

_TEXT_COLOUR = "#222838"
_MUTED_COLOUR = "#5c667e"
_GRID_COLOUR = "#e6e9f2"
_FAILURE_COLOUR = "#c22438"
_FONT = "system-ui, sans-serif"
# Red is left out of both palettes, since it marks an attempt that did not complete.
_KIND_COLOURS = "#7aa9ff #7fd88f #c49bff #f0c068 #5ccfe0 #f5a3d4 #b7d36b #ffb083 #a9b4cc #c9ad8f"
LINE_COLOURS = "#1f5bd1 #d9730d #17753a #7d3fd0 #06738a #b02a83 #5d7300 #5c667e"
_GUTTER_PX = 150
_SECONDS = "%H:%M:%S"
_MINUTES = "%H:%M"
_DAY = "%b %d"

_ROW_PX = 22
_MAX_TIMELINE_PX = 900
_LABEL_PX = 12
_HOST_CHARS = 14
_TEXT_CHARS = 300
# Bokeh escapes the value of a field unless it is marked {safe}.
_BAR_TOOLTIPS = [
    ("job", "@job"),
    ("command", "@label"),
    ("owner", "@owner"),
    ("state", "@state"),
    ("on", "@place"),
    ("started", "@started"),
    ("ran for", "@length"),
]

_CURVE_HEIGHT_PX = 90
_MIN_GAP_S = 300
_HOST_PLOTS = {
    "gpu_percent": "GPU use, %",
    "vram_gb": "VRAM, GiB",
    "cpu_percent": "CPU, % of the host",
    "ram_gb": "Memory, GiB",
}
_ATTEMPT_PLOTS = _HOST_PLOTS | {
    "vram_gb": "VRAM on its fullest GPU, GiB",
    "cpu_percent": "CPU, % of one core",
}


class PlotContext:
    """What the plots of a report share: the time axis, the cursor and the colours."""

    def __init__(self, data: ReportData) -> None:
        start, end = data.period()
        self.zone = start.astimezone().tzinfo or UTC
        self._offset_s = (start.astimezone().replace(tzinfo=UTC) - start).total_seconds()
        kinds = Counter(bar.kind for bar in data.bars)
        self.kind_colours = _assign_colours(
            [kind for kind, _ in kinds.most_common()], _KIND_COLOURS
        )
        self.host_colours = _assign_colours(list(data.hosts), LINE_COLOURS)
        left = self.x(start.timestamp())
        right = self.x(end.timestamp())
        margin = max(100, (right - left) / 100)
        self.x_range = models.Range1d(start=left - margin, end=right + margin, min_interval=10)
        self._cursor = CursorLine(dimension="height", line_color=_MUTED_COLOUR, line_alpha=0.6)

    def x(self, at: float) -> float:
        """Convert a Unix time to a position on the time axis.

        Bokeh labels milliseconds as UTC, so they are shifted to read as local time.
        """
        return (at + self._offset_s) * 1000

    def format_time(self, when: datetime) -> str:
        return when.astimezone(self.zone).strftime("%Y-%m-%d %H:%M:%S")

    def new_plot(self, name: str, height: int, **options: Any) -> Any:
        """Create an empty plot on the shared time axis.

        Never give a user's text to a title or an axis: Bokeh would read TeX in it.
        """
        zoom = models.WheelZoomTool(dimensions="width", modifiers={"ctrl": True})
        pan = models.PanTool(dimensions="width")
        plot: Any = figure(
            name=name,
            title=name,
            x_axis_type="datetime",
            x_range=self.x_range,
            frame_height=height,
            outline_line_color=_GRID_COLOUR,
            tools=[zoom, pan, models.CrosshairTool(overlay=self._cursor)],
            **options,
        )
        plot.toolbar.update(active_scroll=zoom, active_drag=pan)
        apply_style(plot)
        _format_time_axis(plot)
        return plot


def _assign_colours(names: list[str], colours: str) -> dict[str, str]:
    return dict(zip(names, cycle(colours.split())))


def apply_style(plot: Any) -> None:
    """Give a plot the page's width, margins, fonts and colours."""
    plot.update(
        sizing_mode="stretch_width",
        min_border_left=_GUTTER_PX,
        min_border_right=24,
        toolbar_location=None,
    )
    plot.title.update(text_font=_FONT, text_font_size="13px", text_color=_TEXT_COLOUR)
    plot.grid.grid_line_color = _GRID_COLOUR
    for axis in plot.axis:
        axis.update(axis_line_color=None, major_tick_line_color=None, minor_tick_line_color=None)
        axis.update(major_label_text_font=_FONT, major_label_text_color=_MUTED_COLOUR)


def _format_time_axis(plot: Any) -> None:
    plot.xaxis.ticker.desired_num_ticks = 8
    plot.xaxis.formatter = models.DatetimeTickFormatter(
        microseconds=f"{_SECONDS}.%3N",
        milliseconds=f"{_SECONDS}.%3N",
        seconds=_SECONDS,
        minsec=_SECONDS,
        minutes=_MINUTES,
        hourmin=_MINUTES,
        hours=f"{_DAY} {_MINUTES}",
        days=_DAY,
    )


# The timeline


def timeline_plot(data: ReportData, context: PlotContext) -> Any:
    """Draw a lane for each card, and a bar for each attempt."""
    tracks = lay_out(data.bars, {}, data.now.timestamp(), by_card=True)
    row_px = min(_ROW_PX, _MAX_TIMELINE_PX / len(tracks))
    y_range = models.Range1d(start=len(tracks), end=0)
    plot = context.new_plot("Timeline", round(row_px * len(tracks)), y_range=y_range)
    _add_lanes(plot, tracks, row_px)
    rows = []
    for y, track in enumerate(tracks):
        rows += [_bar_row(span, y, context) for span in track.spans]
    columns = {}
    for name in rows[0]:
        columns[name] = [row[name] for row in rows]
    source = models.ColumnDataSource(data=columns, name="bars")
    shape = {"source": source, "y": "y", "left": "left", "right": "right", "height": 0.8}
    # A bar thinner than a pixel is all edge, so that must not be the background's colour.
    bars = plot.hbar(**shape, fill_color="colour", line_color=_TEXT_COLOUR, line_alpha=0.33)
    _hatch_unsuccessful(plot, shape, [row["state"] in UNSUCCESSFUL_STATES for row in rows])
    hover = models.HoverTool(
        tooltips=_BAR_TOOLTIPS, point_policy="follow_mouse", attachment="vertical"
    )
    hover.renderers = [bars]
    plot.add_tools(hover)
    if row_px > _LABEL_PX:
        _add_labels(plot, source)
    return plot


def _bar_row(span: Span, y: int, context: PlotContext) -> dict[str, Any]:
    """Return one bar's position, colour and tooltip fields."""
    bar = span.bar
    return {
        "y": y + 0.5,
        "left": context.x(span.start),
        "right": context.x(span.end),
        "colour": context.kind_colours[bar.kind],
        "brief": _shorten(short_label(bar, _TEXT_CHARS), _TEXT_CHARS),
        "job": _attempt_name(bar),
        "label": _bar_label(bar),
        "owner": one_line(bar.owner),
        "state": bar.state.value,
        "place": format_place(bar.worker, bar.gpu_indices),
        "started": context.format_time(bar.start),
        "length": format_duration(span.end - span.start) + (" so far" if span.is_open else ""),
    }


def _hatch_unsuccessful(plot: Any, shape: dict[str, Any], is_unsuccessful: list[bool]) -> None:
    """Hatch the attempts that did not complete.

    They are a layer of their own: given a column of patterns, Bokeh makes a canvas for every bar.
    """
    plot.hbar(
        **shape,
        view=models.CDSView(filter=models.BooleanFilter(booleans=is_unsuccessful)),
        fill_color=None,
        line_color=_FAILURE_COLOUR,
        line_width=2,
        hatch_pattern="/",
        hatch_color="white",
        hatch_alpha=0.4,
        hatch_weight=2,
        hatch_scale=14,
    )


def _add_lanes(plot: Any, tracks: list[Track], row_px: float) -> None:
    """Name the lanes on the y axis, as many as there is space for, and draw lines between them."""
    names: dict[float, str] = {}
    edges = [0]
    for lane, rows in groupby(tracks, lambda track: track.lane):
        edges.append(edges[-1] + len(list(rows)))
        middle = (edges[-2] + edges[-1]) / 2
        if not names or (middle - max(names)) * row_px >= _LABEL_PX:
            names[middle] = _lane_name(lane)
    plot.yaxis.ticker = list(names)
    plot.yaxis.formatter = models.CustomJSTickFormatter(
        args={"ticks_at": list(names), "names": list(names.values())},
        code="return names[ticks_at.indexOf(tick)]",
    )
    plot.ygrid.ticker = edges if row_px > _LABEL_PX / 2 else []


def _lane_name(lane: LaneKey) -> str:
    host, card = lane
    return f"{_shorten(host, _HOST_CHARS)} · {'CPU' if card is None else f'GPU {card}'}"


def _add_labels(plot: Any, bars: models.ColumnDataSource) -> None:
    """Label the bars. labels.js fits the text to each bar again whenever the view changes."""
    labels = models.ColumnDataSource(data={"x": [], "y": [], "text": []}, name="labels")
    plot.text(
        source=labels,
        x_offset=4,
        text_baseline="middle",
        text_color=_TEXT_COLOUR,
        text_font={"value": "monospace"},
        text_font_size="11px",
    )
    code = Path(__file__).with_name("labels.js").read_text(encoding="utf-8")
    relabel = models.CustomJS(args={"plot": plot, "bars": bars, "labels": labels}, code=code)
    plot.js_on_change("inner_width", relabel)
    for edge in ("start", "end"):
        plot.x_range.js_on_change(edge, relabel)


def _attempt_name(bar: Bar) -> str:
    return f"{bar.job_id}, attempt {bar.attempt}" if bar.attempt else str(bar.job_id)


def _bar_label(bar: Bar) -> str:
    return _shorten(one_line(bar.label), _TEXT_CHARS)


def _shorten(text: str, max_chars: int) -> str:
    """Cut text in the middle, since names that are alike tend to differ at the end."""
    return (
        text
        if len(text) <= max_chars
        else f"{text[: max_chars // 2]}…{text[-(max_chars - 1) // 2 :]}"
    )


# The resource curves


@dataclass(frozen=True)
class ResourceCurve:
    """The readings of one host or one attempt."""

    name: str
    colour: str
    samples: Sequence[Sample]


def resource_plots(data: ReportData, context: PlotContext) -> list[Any]:
    """Draw the resource curves, in one tab by host and one by job.

    A host's curves count everything that ran there, so the report of an array or a project opens on
    the tab of its own jobs.
    """
    hosts = [
        ResourceCurve(host, context.host_colours[host], samples)
        for host, samples in data.hosts.items()
    ]
    attempts = [
        ResourceCurve(
            f"{_attempt_name(bar)}: {_bar_label(bar)}", context.kind_colours[bar.kind], samples
        )
        for bar, samples in data.attempts
    ]
    views = {
        "By host": _curve_plots(_HOST_PLOTS, "host", hosts, context),
        "By job": _curve_plots(_ATTEMPT_PLOTS, "job", attempts, context),
    }
    panels = [
        models.TabPanel(title=title, child=stack(plots)) for title, plots in views.items() if plots
    ]
    cache = _curve_plots({"cache_gb": "Staging cache, GiB"}, "host", hosts, context)
    if not panels:
        return cache
    active = 0 if data.scope.is_everything else len(panels) - 1
    return [models.Tabs(tabs=panels, active=active, sizing_mode="stretch_width"), *cache]


def stack(children: list[Any]) -> models.Column:
    """Lay plots out one above another, at the page's width."""
    return models.Column(children=children, sizing_mode="stretch_width")


def _curve_plots(
    titles: dict[str, str], noun: str, curves: list[ResourceCurve], context: PlotContext
) -> list[Any]:
    """Draw one plot for each reading in `titles` that some curve has."""
    found = ((title, _line_columns(curves, reading, context)) for reading, title in titles.items())
    plots = [_curve_plot(title, noun, lines, context) for title, lines in found if lines["x"]]
    for plot in plots[:-1]:
        plot.xaxis.visible = False
    return plots


def _curve_plot(title: str, noun: str, lines: dict[str, list[Any]], context: PlotContext) -> Any:
    top = max(map(max, lines["y"]))
    if title.endswith("GiB") and 0 < top < 1:
        title, top = title.replace("GiB", "MiB"), top * 1024
        lines["y"] = [[gib * 1024 for gib in line] for line in lines["y"]]
    y_range = models.Range1d(start=-0.03 * (top or 1), end=1.08 * (top or 1))
    plot = context.new_plot(title, _CURVE_HEIGHT_PX, y_range=y_range)
    plot.yaxis.ticker.desired_num_ticks = 3
    source = models.ColumnDataSource(data=lines)
    plot.multi_line("x", "y", source=source, color="colour", line_width=1.5, hover_line_width=3)
    details = [(noun, "@who"), (title, "$snap_y{0,0.[000]}"), ("at", "$snap_x{%F %T}")]
    hover = models.HoverTool(tooltips=details, attachment="vertical", line_policy="nearest")
    hover.formatters = {"$snap_x": "datetime"}
    plot.add_tools(hover)
    return plot


def _line_columns(
    curves: list[ResourceCurve], reading: str, context: PlotContext
) -> dict[str, list[Any]]:
    lines: dict[str, list[Any]] = {"x": [], "y": [], "who": [], "colour": []}
    for curve in curves:
        samples = [sample for sample in curve.samples if getattr(sample, reading) is not None]
        for segment in _split_at_gaps(samples):
            lines["x"].append([round(context.x(sample.at)) for sample in segment])
            lines["y"].append([round(getattr(sample, reading), 6) for sample in segment])
            lines["who"].append(curve.name)
            lines["colour"].append(curve.colour)
    return lines


def _split_at_gaps(samples: list[Sample]) -> list[list[Sample]]:
    """Split a curve where its host was silent. A lone reading becomes a dash of one second."""
    steps = [later.at - earlier.at for earlier, later in pairwise(samples)]
    longest = max(_MIN_GAP_S, 5 * median(steps or [0]))
    segments: list[list[Sample]] = []
    for sample, step in zip(samples, [math.inf, *steps], strict=False):
        if step > longest:
            segments.append([])
        segments[-1].append(sample)
    for segment in segments:
        if len(segment) == 1:
            segment.append(segment[0].model_copy(update={"at": segment[0].at + 1}))
    return segments
