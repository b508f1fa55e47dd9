"""The pages that plot a metric, for one job or for several jobs together."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding

from gpudeck.ansi import one_line
from gpudeck.metric_text import metric_text, ordered_metrics
from gpudeck.models.metrics import JobMetrics, MetricPoint
from gpudeck_tui.experiments.plot import PlottedCurve, plot_lines, smoothed
from gpudeck_tui.text import Line, faded, fit, join_fitting, justify, width_of, wrap_hanging
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.meters import stretched_trend_line
from gpudeck_tui.widgets.pages import Page
from gpudeck_tui.widgets.pane import highlighted, scroll_top

PLOT_BINDINGS = [
    Binding("m", "screen.plot('next_metric')", "metric", tooltip="Plot the next metric"),
    Binding("M", "screen.plot('previous_metric')", show=False, tooltip="Plot the previous metric"),
    Binding("L", "screen.plot('log_scale')", "log scale", tooltip="Switch the log scale on or off"),
    Binding(
        "w", "screen.plot('smoothing')", "smooth", tooltip="Cycle through the smoothing levels"
    ),
]
"""For a screen that passes its `plot` action on to `CurvePage.adjust`.

A pane that has them too comes first in the key bar, which is short of room in a small terminal.
"""

_SMOOTHING_WEIGHTS = (0, 0.6, 0.9, 0.97)
_MIN_HEIGHT_FOR_LIST = 24
_MAX_NAME_WIDTH = 24
_NO_METRICS = (
    "No metrics yet. Metrics are read from output lines such as `step 100 loss=0.42` or "
    "`GPUDECK_METRIC loss=0.42 step=100`."
)


class CurvePage(Page):
    """A page with a plot, which keeps the user's choice of metric, scale and smoothing."""

    def __init__(self, digit: int | None) -> None:
        super().__init__(digit, "Curves", id="curves")
        self.names: Sequence[str] = ()
        """The metrics to choose from."""
        self._chosen: str | None = None
        self._default: str | None = None
        self._log_scale = False
        self._smoothing = 0.0
        self.show(self._lines)

    @property
    def metric(self) -> str | None:
        """The metric on the plot: the user's choice, or else the default, or else the first."""
        preferred = (name for name in (self._chosen, self._default) if name in self.names)
        return next(preferred, next(iter(self.names), None))

    def choose(self, metric: str) -> None:
        self._chosen = metric
        self.redraw()

    def adjust(self, setting: str) -> None:
        """Carry out one of `PLOT_BINDINGS`."""
        if setting == "log_scale":
            self._log_scale = not self._log_scale
        elif setting == "smoothing":
            following = _SMOOTHING_WEIGHTS.index(self._smoothing) + 1
            self._smoothing = _SMOOTHING_WEIGHTS[following % len(_SMOOTHING_WEIGHTS)]
        else:
            self.action_step(1 if setting == "next_metric" else -1)
        self.redraw()

    def action_step(self, rows: int) -> None:
        """Choose the next or the previous metric, since a plot has nothing to scroll."""
        if self.metric and rows:
            index = self.names.index(self.metric) + (1 if rows > 0 else -1)
            self.choose(self.names[index % len(self.names)])

    def on_click(self, event: events.Click) -> None:
        if "metric" in event.style.meta:
            self.choose(event.style.meta["metric"])

    def _lines(self, width: int, palette: Palette) -> list[Line]:
        raise NotImplementedError

    def _curve(self, points: Sequence[MetricPoint], style: Style, label: str = "") -> PlottedCurve:
        return PlottedCurve(
            smoothed([(p.step, p.value) for p in points], self._smoothing), style, label
        )

    def _heading(self, parts: Sequence[Line], width: int, palette: Palette) -> Line:
        """Put as many of `parts` as fit above the plot, with its settings at the right."""
        settings = ["log scale"] if self._log_scale else []
        if self._smoothing:
            settings.append(f"smoothed {self._smoothing:g}")
        right = [Segment(" · ".join(settings), palette.info)]
        left = join_fitting(parts, Segment("   "), width - width_of(right) - 1) or parts[0]
        return justify(left, right, width)

    def _metric_tabs(self, width: int, palette: Palette) -> Line:
        """List the metrics on one line, starting late enough for the plotted one to show."""
        tabs = []
        for name in self.names:
            style = palette.strong + palette.cursor if name == self.metric else palette.muted
            tabs.append(Segment(f" {one_line(name)} ", style + Style.from_meta({"metric": name})))
        end = self.names.index(self.metric) + 1
        start = next((n for n in range(end) if width_of(tabs[n:end]) < width), end - 1)
        return tabs[start:]


class JobCurvesPage(CurvePage):
    """One job's metrics: a plot of one of them, above the list of all."""

    HELP = (
        "The metrics are read from the job's output, and continue across its attempts. "
        "× marks a NaN. Smoothing is an exponential moving average, drawn over the raw values."
    )
    BINDINGS = [*PLOT_BINDINGS]

    def __init__(self, digit: int) -> None:
        self._series: dict[str, list[MetricPoint]] | None = None
        self._list_top = 0
        super().__init__(digit)

    def plot(self, metrics: JobMetrics) -> None:
        self._series = {name: points for name, points in metrics.series.items() if points}
        self.names = ordered_metrics(self._series, metrics.main)
        self.redraw()

    def _lines(self, width: int, palette: Palette) -> list[Line]:
        if not (self._series and self.metric):
            message = "Loading…" if self._series is None else _NO_METRICS
            return wrap_hanging([], message, palette.muted, width)
        points = self._series[self.metric]
        if self.body_height >= _MIN_HEIGHT_FOR_LIST:
            chooser = [[], *self._metric_list(self._series, width, palette)]
        else:
            chooser = [self._metric_tabs(width, palette)]
        curves = [self._curve(points, palette.key)]
        if self._smoothing:
            raw = [(point.step, point.value) for point in points]
            curves.insert(
                0, PlottedCurve(raw, faded(palette.accent, palette, 0.35), is_backdrop=True)
            )
        height = self.body_height - 1 - len(chooser)
        plot = plot_lines(curves, width, height, palette, log_scale=self._log_scale)
        heading = self._heading(_summary(self.metric, points, palette), width, palette)
        return [heading, *plot, *[[]] * (height - len(plot)), *chooser]

    def _metric_list(
        self, series: dict[str, list[MetricPoint]], width: int, palette: Palette
    ) -> list[Line]:
        """List the metrics with their latest values and sparklines."""
        rows = self.body_height // 4
        index = self.names.index(self.metric)
        self._list_top = scroll_top(index, self._list_top, rows, len(self.names))
        name_width = min(_MAX_NAME_WIDTH, max(map(len, self.names)))
        lines = []
        for name in self.names[self._list_top : self._list_top + rows]:
            values = [point.value for point in series[name]]
            trend_width = max(1, width - name_width - 15)
            line = [
                Segment(f" {fit(one_line(name), name_width)}", palette.text),
                Segment(f"{metric_text(values[-1]):>11}  ", _value_style(values[-1], palette)),
                *stretched_trend_line(values, trend_width, palette),
                Segment(" "),
            ]
            link = Style.from_meta({"metric": name})
            lines.append(highlighted(line, link + palette.cursor if name == self.metric else link))
        return lines


@dataclass(frozen=True)
class ComparedRun:
    """A job on a shared plot."""

    job_id: int
    colour: int
    """An index into the palette's series."""
    metrics: JobMetrics
    is_selected: bool


class ComparisonPage(CurvePage):
    """One metric of several jobs on one plot. Each curve ends in its job's id."""

    def __init__(self) -> None:
        self._runs: Sequence[ComparedRun] = ()
        super().__init__(None)
        self.can_focus = False

    def plot(self, runs: Sequence[ComparedRun], names: Sequence[str], default: str) -> None:
        """Plot these runs, showing the metric `default` until the user chooses another."""
        self._runs = runs
        self._default = default
        self.names = names
        self.redraw()

    def _lines(self, width: int, palette: Palette) -> list[Line]:
        if not self.metric:
            return wrap_hanging([], _NO_METRICS, palette.muted, width)
        curves = []
        # The job under the cursor is drawn last, and so on top.
        for run in sorted(self._runs, key=lambda run: run.is_selected):
            points = run.metrics.series.get(self.metric)
            style = series_style(run.colour, palette) + Style(bold=run.is_selected)
            label = f"{'◀' if run.is_selected else ' '}{run.job_id}"
            if points:
                curves.append(self._curve(points, style, label))
        heading = self._heading([self._metric_tabs(width * 2 // 3, palette)], width, palette)
        if not curves:
            return [heading, [Segment("These jobs have no values of this metric.", palette.muted)]]
        height = self.body_height - 1
        return [heading, *plot_lines(curves, width, height, palette, log_scale=self._log_scale)]


def series_style(colour: int, palette: Palette) -> Style:
    return palette.series[colour % len(palette.series)]


def _value_style(value: float | None, palette: Palette) -> Style:
    return palette.bad if value is None else palette.text


def _summary(name: str, points: Sequence[MetricPoint], palette: Palette) -> list[Line]:
    """Give a metric's latest value and its extremes, the most useful first."""
    last = points[-1]
    parts = [
        [
            Segment(f"{one_line(name)} ", palette.strong),
            Segment(metric_text(last.value), palette.bad if last.value is None else palette.key),
            Segment(f" at step {last.step:,}", palette.muted),
        ]
    ]
    values = [point.value for point in points if point.value is not None]
    if values:
        for word, value in (("min", min(values)), ("max", max(values))):
            parts.append([Segment(f"{word} {metric_text(value)}", palette.muted)])
    return parts
