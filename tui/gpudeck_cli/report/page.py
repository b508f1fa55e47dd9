"""Puts the plots, the totals and Bokeh's own script into one file."""

from pathlib import Path

from bokeh.embed import json_item
from bokeh.resources import Resources
from jinja2 import Environment, StrictUndefined

from gpudeck.ansi import one_line
from gpudeck.models.state import State
from gpudeck.units import format_duration
from gpudeck_cli.report.canvas import Canvas
from gpudeck_cli.report.curves import resources, stack
from gpudeck_cli.report.gathering import Run
from gpudeck_cli.report.timeline import timeline

_MOST_IN_A_LEGEND = 10


def render(run: Run) -> str:
    canvas = Canvas(run)
    curves = resources(run, canvas)
    start, end = run.period()
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    jinja = Environment(autoescape=True, undefined=StrictUndefined)
    jinja.policies["json.dumps_kwargs"] = {}  # Bokeh needs its keys in their own order
    return jinja.from_string(source).render(
        title=one_line(run.scope.title),
        period=f"{canvas.moment(start)} to {canvas.moment(end)} {canvas.zone}",
        totals=_totals(run),
        kinds=_legend(canvas.kinds),
        hosts=_legend({_host_name(run, host): ink for host, ink in canvas.hosts.items()}),
        notes=run.notes + ([] if curves else ["No resource readings are kept for this period."]),
        bokeh=Resources(mode="inline", components=["bokeh"]).js_raw,
        plots=json_item(stack([timeline(run, canvas), *curves])),
    )


def _totals(run: Run) -> dict[str, str]:
    start, end = run.period()
    failed = sum(bar.state in (State.FAILED, State.ORPHANED) for bar in run.bars)
    lengths = sorted(map(run.seconds, run.bars))
    return {
        "Jobs": f"{run.job_count:,}",
        "Attempts": f"{len(run.bars):,}",
        "Failed": f"{failed:,}",
        "Hosts": f"{len({bar.worker for bar in run.bars}):,}",
        "First to last": format_duration((end - start).total_seconds()),
        "Median run": format_duration(lengths[len(lengths) // 2]),
        "All runs": format_duration(sum(lengths)),
    }


def _host_name(run: Run, host: str) -> str:
    return f"{host} (simulated cards)" if host in run.simulated else host


def _legend(colours: dict[str, str]) -> list[tuple[str, str | None]]:
    entries: list[tuple[str, str | None]] = [(one_line(n), colours[n]) for n in colours]
    if (more := len(entries) - _MOST_IN_A_LEGEND) > 0:
        entries[_MOST_IN_A_LEGEND:] = [(f"and {more:,} more", None)]
    return entries
