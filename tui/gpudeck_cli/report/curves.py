"""Resources over time, for each host and for each attempt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from bokeh import models

from gpudeck.models.history import Sample
from gpudeck_cli.report.canvas import Canvas
from gpudeck_cli.report.gathering import Run
from gpudeck_cli.report.timeline import job_label, job_name

_HEIGHT_PX = 90
_LEAST_GAP_S = 300
_HOST_PLOTS = {
    "gpu_percent": "GPU use, %",
    "vram_gb": "VRAM, GiB",
    "cpu_percent": "CPU, % of the host",
    "ram_gb": "Memory, GiB",
}
_ATTEMPT_PLOTS = _HOST_PLOTS | {
    "vram_gb": "VRAM on its fullest card, GiB",
    "cpu_percent": "CPU, % of one core",
}


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    samples: Sequence[Sample]


def resources(run: Run, canvas: Canvas) -> list[Any]:
    """A host's curves count all that ran there, so a part of the fleet opens on its own jobs."""
    hosts = [Curve(host, canvas.hosts[host], samples) for host, samples in run.hosts.items()]
    attempts = [
        Curve(f"{job_name(bar)}: {job_label(bar)}", canvas.kinds[bar.kind], samples)
        for bar, samples in run.attempts
    ]
    views = {
        "By host": _plots(_HOST_PLOTS, "host", hosts, canvas),
        "By job": _plots(_ATTEMPT_PLOTS, "job", attempts, canvas),
    }
    panels = [
        models.TabPanel(title=title, child=stack(plots)) for title, plots in views.items() if plots
    ]
    cache = _plots({"cache_gb": "Staging cache, GiB"}, "host", hosts, canvas)
    if not panels:
        return cache
    active = 0 if run.scope.is_everything else len(panels) - 1
    return [models.Tabs(tabs=panels, active=active, sizing_mode="stretch_width"), *cache]


def stack(children: list[Any]) -> models.Column:
    return models.Column(children=children, sizing_mode="stretch_width")


def _plots(titles: dict[str, str], noun: str, curves: list[Curve], canvas: Canvas) -> list[Any]:
    """A reading that nobody has gets no plot."""
    found = ((title, _lines(curves, reading, canvas)) for reading, title in titles.items())
    plots = [_plot(title, noun, lines, canvas) for title, lines in found if lines["x"]]
    for plot in plots[:-1]:
        plot.xaxis.visible = False
    return plots


def _plot(title: str, noun: str, lines: dict[str, list[Any]], canvas: Canvas) -> Any:
    top = max(map(max, lines["y"]))
    if title.endswith("GiB") and 0 < top < 1:
        title, top = title.replace("GiB", "MiB"), top * 1024
        lines["y"] = [[gib * 1024 for gib in line] for line in lines["y"]]
    y_range = models.Range1d(start=-0.03 * (top or 1), end=1.08 * (top or 1))
    plot = canvas.plot(title, _HEIGHT_PX, y_range=y_range)
    plot.yaxis.ticker.desired_num_ticks = 3
    source = models.ColumnDataSource(data=lines)
    plot.multi_line("x", "y", source=source, color="colour", line_width=1.5, hover_line_width=3)
    details = [(noun, "@who"), (title, "$snap_y{0,0.[000]}"), ("at", "$snap_x{%F %T}")]
    hover = models.HoverTool(tooltips=details, attachment="vertical", line_policy="nearest")
    hover.formatters = {"$snap_x": "datetime"}
    plot.add_tools(hover)
    return plot


def _lines(curves: list[Curve], reading: str, canvas: Canvas) -> dict[str, list[Any]]:
    lines: dict[str, list[Any]] = {"x": [], "y": [], "who": [], "colour": []}
    for curve in curves:
        for stretch in _stretches([s for s in curve.samples if getattr(s, reading) is not None]):
            lines["x"].append([round(canvas.x(sample.at)) for sample in stretch])
            lines["y"].append([round(getattr(sample, reading), 6) for sample in stretch])
            lines["who"].append(curve.name)
            lines["colour"].append(curve.colour)
    return lines


def _stretches(samples: list[Sample]) -> list[list[Sample]]:
    """A line is broken where its host was silent. A lone reading becomes a dash of one second."""
    steps = [later.at - earlier.at for earlier, later in pairwise(samples)]
    longest = max(_LEAST_GAP_S, 5 * median(steps or [0]))
    stretches: list[list[Sample]] = []
    for sample, step in zip(samples, [math.inf, *steps], strict=False):
        if step > longest:
            stretches.append([])
        stretches[-1].append(sample)
    return [s if s[1:] else [*s, s[0].model_copy(update={"at": s[0].at + 1})] for s in stretches]
