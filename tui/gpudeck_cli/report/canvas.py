"""What the plots of a report share: one time axis, the tools and the colours."""

from collections import Counter
from datetime import UTC, datetime
from itertools import cycle
from typing import Any

from bokeh import models
from bokeh.models.annotations.geometry import Span
from bokeh.plotting import figure

from gpudeck_cli.report.gathering import Run

INK, MUTED, RULE, BAD = "#222838", "#5c667e", "#e6e9f2", "#c22438"
FONT = "system-ui, sans-serif"

# None is red, which marks a bad end.
_KIND_COLOURS = "#7aa9ff #7fd88f #c49bff #f0c068 #5ccfe0 #f5a3d4 #b7d36b #ffb083 #a9b4cc #c9ad8f"
_HOST_COLOURS = "#1f5bd1 #d9730d #17753a #7d3fd0 #06738a #b02a83 #5d7300 #5c667e"
_GUTTER_PX = 150
_SECONDS, _MINUTES, _DAY = "%H:%M:%S", "%H:%M", "%b %d"


class Canvas:
    def __init__(self, run: Run) -> None:
        start, end = run.period()
        self.zone = start.astimezone().tzinfo or UTC
        self._offset_s = (start.astimezone().replace(tzinfo=UTC) - start).total_seconds()
        kinds = Counter(bar.kind for bar in run.bars)
        self.kinds = _colour([kind for kind, _ in kinds.most_common()], _KIND_COLOURS)
        self.hosts = _colour(list(run.hosts), _HOST_COLOURS)
        left, right = self.x(start.timestamp()), self.x(end.timestamp())
        margin = max(100, (right - left) / 100)
        self.x_range = models.Range1d(start=left - margin, end=right + margin, min_interval=10)
        self._cursor = Span(dimension="height", line_color=MUTED, line_alpha=0.6)

    def x(self, at: float) -> float:
        """Bokeh labels milliseconds as UTC, so they are shifted to read as local time."""
        return (at + self._offset_s) * 1000

    def moment(self, when: datetime) -> str:
        return when.astimezone(self.zone).strftime("%Y-%m-%d %H:%M:%S")

    def plot(self, name: str, height: int, **options: Any) -> Any:
        """Never give a user's text to a title or an axis: Bokeh would read TeX in it."""
        zoom = models.WheelZoomTool(dimensions="width", modifiers={"ctrl": True})
        pan = models.PanTool(dimensions="width")
        plot: Any = figure(
            name=name,
            title=name,
            x_axis_type="datetime",
            x_range=self.x_range,
            frame_height=height,
            sizing_mode="stretch_width",
            min_border_left=_GUTTER_PX,
            min_border_right=24,
            outline_line_color=RULE,
            toolbar_location=None,
            tools=[zoom, pan, models.CrosshairTool(overlay=self._cursor)],
            **options,
        )
        plot.toolbar.update(active_scroll=zoom, active_drag=pan)
        _style(plot)
        return plot


def _colour(names: list[str], colours: str) -> dict[str, str]:
    return dict(zip(names, cycle(colours.split())))


def _style(plot: Any) -> None:
    plot.title.update(text_font=FONT, text_font_size="13px", text_color=INK)
    plot.grid.grid_line_color = RULE
    for axis in plot.axis:
        axis.update(axis_line_color=None, major_tick_line_color=None, minor_tick_line_color=None)
        axis.update(major_label_text_font=FONT, major_label_text_color=MUTED)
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
