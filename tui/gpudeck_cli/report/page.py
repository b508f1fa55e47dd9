"""Puts a report's plots, its totals and Bokeh's own script into one HTML file."""

from pathlib import Path

from bokeh.embed import json_item
from bokeh.resources import Resources
from jinja2 import Environment, StrictUndefined

from gpudeck.ansi import one_line
from gpudeck.models.history import Bar
from gpudeck.models.state import State
from gpudeck.units import format_duration
from gpudeck_cli.report.data import ReportData
from gpudeck_cli.report.plots import PlotContext, resource_plots, stack, timeline_plot
from gpudeck_cli.report.training import training_plots, training_table

_MAX_LEGEND_ENTRIES = 10


def render(data: ReportData) -> str:
    """Return the report as a page that needs no network."""
    context = PlotContext(data)
    curves = resource_plots(data, context)
    training = training_table(data)
    start, end = data.period()
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    jinja = Environment(autoescape=True, undefined=StrictUndefined)
    jinja.policies["json.dumps_kwargs"] = {}  # Bokeh needs its keys in their own order
    return jinja.from_string(source).render(
        title=one_line(data.scope.title),
        period=f"{context.format_time(start)} to {context.format_time(end)} {context.zone}",
        totals=totals(data),
        kinds=_legend(context.kind_colours),
        hosts=_legend(
            {_host_name(data, host): colour for host, colour in context.host_colours.items()}
        ),
        notes=data.notes + ([] if curves else ["No resource readings are kept for this period."]),
        bokeh=Resources(mode="inline", components=["bokeh"]).js_raw,
        training=training,
        training_plots=json_item(training_plots(data)) if training else None,
        plots=json_item(stack([timeline_plot(data, context), *curves])),
    )


def totals(data: ReportData) -> dict[str, str]:
    """Return the figures at the top of the page. The ranks of a multi-node run count as one."""
    start, end = data.period()
    runs: dict[tuple[int, int], list[Bar]] = {}
    for bar in data.bars:
        runs.setdefault((bar.job_id, bar.attempt), []).append(bar)
    failed = sum(
        any(bar.state in (State.FAILED, State.ORPHANED) for bar in ranks) for ranks in runs.values()
    )
    durations = sorted(max(map(data.seconds, ranks)) for ranks in runs.values())
    return {
        "Jobs": f"{data.job_count:,}",
        "Attempts": f"{len(runs):,}",
        "Failed": f"{failed:,}",
        "Hosts": f"{len({bar.worker for bar in data.bars}):,}",
        "First start to last end": format_duration((end - start).total_seconds()),
        "Median run time": format_duration(durations[len(durations) // 2]),
        "Total run time": format_duration(sum(durations)),
    }


def _host_name(data: ReportData, host: str) -> str:
    return f"{host} (simulated GPUs)" if host in data.simulated else host


def _legend(colours: dict[str, str]) -> list[tuple[str, str | None]]:
    """Return a legend's names and colours. An entry with no colour counts the omitted names."""
    entries: list[tuple[str, str | None]] = [(one_line(name), colours[name]) for name in colours]
    more = len(entries) - _MAX_LEGEND_ENTRIES
    if more > 0:
        entries[_MAX_LEGEND_ENTRIES:] = [(f"and {more:,} more", None)]
    return entries
