"""The training part of a report: the jobs ranked by their metrics, and the leaders' curves."""

import math
from dataclasses import dataclass
from typing import Any

from bokeh import models
from bokeh.plotting import figure

from gpudeck.ansi import one_line
from gpudeck_cli.output.jobs import job_label
from gpudeck_cli.report.data import ReportData
from gpudeck_cli.report.plots import LINE_COLOURS, apply_style

_MAX_ROWS = 200
_MAX_TABS = 8
_PLOT_HEIGHT_PX = 260


@dataclass(frozen=True)
class TrainingTable:
    """The ranked table. Each row starts with the colour of the job's curve, if it has one."""

    sorted_by: str
    headings: list[str]
    rows: list[tuple[str | None, list[str]]]
    rows_left_out: int


def training_table(data: ReportData) -> TrainingTable | None:
    """Return the table of the jobs that have metrics, or None if none has."""
    board = data.leaderboard
    if not board.metric_columns:
        return None
    colours = _colours(data)
    rows = []
    for job in board.ranked()[:_MAX_ROWS]:
        cells = [str(job.id), job_label(job), job.state, *(c.text(job) for c in board.columns)]
        rows.append((colours.get(job.id), [one_line(cell) for cell in cells]))
    titles = [one_line(board.title(column)) for column in board.columns]
    return TrainingTable(
        one_line(board.default_column.name),
        ["job", "name", "state", *titles],
        rows,
        len(board.jobs) - len(rows),
    )


def training_plots(data: ReportData) -> models.Tabs:
    """Plot the leaders' curves against their steps, in a tab for each of the first few metrics."""
    panels = [
        models.TabPanel(title=one_line(column.name), child=_metric_plot(data, column.name))
        for column in data.leaderboard.metric_columns[:_MAX_TABS]
    ]
    return models.Tabs(tabs=panels, sizing_mode="stretch_width")


def _colours(data: ReportData) -> dict[int, str]:
    return dict(zip(data.curves, LINE_COLOURS.split(), strict=False))


def _metric_plot(data: ReportData, name: str) -> Any:
    lines: dict[str, list[Any]] = {"x": [], "y": [], "job": [], "colour": []}
    for job_id, colour in _colours(data).items():
        points = data.curves[job_id].series.get(name, [])
        lines["x"].append([point.step for point in points])
        lines["y"].append([math.nan if point.value is None else point.value for point in points])
        lines["job"].append(job_id)
        lines["colour"].append(colour)
    plot: Any = figure(
        frame_height=_PLOT_HEIGHT_PX, outline_line_color=None, tools=[], x_axis_label="step"
    )
    apply_style(plot)
    source = models.ColumnDataSource(data=lines)
    plot.multi_line("x", "y", source=source, color="colour", line_width=1.5, hover_line_width=3)
    details = [("job", "@job"), ("step", "$snap_x{0,0.[000]}"), ("value", "$snap_y")]
    plot.add_tools(models.HoverTool(tooltips=details, line_policy="nearest"))
    return plot
