"""A lane for each card, and a bar for each attempt."""

from itertools import groupby
from pathlib import Path
from typing import Any

from bokeh import models

from gpudeck.ansi import one_line
from gpudeck.models.history import Bar
from gpudeck.timeline_layout import LaneKey, Span, Track, brief, lay_out
from gpudeck.units import format_duration
from gpudeck_cli.naming import ENDED_BADLY
from gpudeck_cli.report.canvas import BAD, INK, Canvas
from gpudeck_cli.report.gathering import Run
from gpudeck_cli.show.values import place

_ROW_PX = 22
_TALLEST_PX = 900
_LABEL_PX = 12
_HOST_CHARS = 14
_TEXT_CHARS = 300
# Bokeh escapes the value of a field unless it is marked {safe}.
_DETAILS = [
    ("job", "@job"),
    ("command", "@label"),
    ("owner", "@owner"),
    ("state", "@state"),
    ("on", "@place"),
    ("started", "@started"),
    ("ran for", "@length"),
]


def job_name(bar: Bar) -> str:
    return f"{bar.job_id}, attempt {bar.attempt}" if bar.attempt else str(bar.job_id)


def job_label(bar: Bar) -> str:
    return _shorten(one_line(bar.label), _TEXT_CHARS)


def timeline(run: Run, canvas: Canvas) -> Any:
    tracks = lay_out(run.bars, {}, run.now.timestamp(), by_card=True)
    row_px = min(_ROW_PX, _TALLEST_PX / len(tracks))
    y_range = models.Range1d(start=len(tracks), end=0)
    plot = canvas.plot("Timeline", round(row_px * len(tracks)), y_range=y_range)
    _add_lanes(plot, tracks, row_px)
    rows = [_row(span, y, canvas) for y, track in enumerate(tracks) for span in track.spans]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    source = models.ColumnDataSource(data=columns, name="bars")
    shape = {"source": source, "y": "y", "left": "left", "right": "right", "height": 0.8}
    # A bar thinner than a pixel is all edge, so that must not be the paper's colour.
    bars = plot.hbar(**shape, fill_color="colour", line_color=INK, line_alpha=0.33)
    _mark_bad_ends(plot, shape, [row["state"] in ENDED_BADLY for row in rows])
    hover = models.HoverTool(tooltips=_DETAILS, point_policy="follow_mouse", attachment="vertical")
    hover.renderers = [bars]
    plot.add_tools(hover)
    if row_px > _LABEL_PX:
        _add_labels(plot, source)
    return plot


def _row(span: Span, y: int, canvas: Canvas) -> dict[str, Any]:
    bar = span.bar
    return {
        "y": y + 0.5,
        "left": canvas.x(span.start),
        "right": canvas.x(span.end),
        "colour": canvas.kinds[bar.kind],
        "brief": _shorten(brief(bar, _TEXT_CHARS), _TEXT_CHARS),
        "job": job_name(bar),
        "label": job_label(bar),
        "owner": one_line(bar.owner),
        "state": bar.state.value,
        "place": place(bar.worker, bar.gpu_indices),
        "started": canvas.moment(bar.start),
        "length": format_duration(span.end - span.start) + (" so far" if span.is_open else ""),
    }


def _mark_bad_ends(plot: Any, shape: dict[str, Any], are_bad: list[bool]) -> None:
    """A layer of its own: with a column of patterns, Bokeh makes a canvas for every bar."""
    plot.hbar(
        **shape,
        view=models.CDSView(filter=models.BooleanFilter(booleans=are_bad)),
        fill_color=None,
        line_color=BAD,
        line_width=2,
        hatch_pattern="/",
        hatch_color="white",
        hatch_alpha=0.4,
        hatch_weight=2,
        hatch_scale=14,
    )


def _add_lanes(plot: Any, tracks: list[Track], row_px: float) -> None:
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
    return f"{_shorten(host, _HOST_CHARS)} · {'CPU' if card is None else f'card {card}'}"


def _add_labels(plot: Any, bars: models.ColumnDataSource) -> None:
    labels = models.ColumnDataSource(data={"x": [], "y": [], "text": []}, name="labels")
    plot.text(
        source=labels,
        x_offset=4,
        text_baseline="middle",
        text_color=INK,
        text_font={"value": "monospace"},
        text_font_size="11px",
    )
    code = Path(__file__).with_name("labels.js").read_text(encoding="utf-8")
    relabel = models.CustomJS(args={"plot": plot, "bars": bars, "labels": labels}, code=code)
    plot.js_on_change("inner_width", relabel)
    for edge in ("start", "end"):
        plot.x_range.js_on_change(edge, relabel)


def _shorten(text: str, most: int) -> str:
    """Names that are alike tend to differ at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most - 1) // 2 :]}"
