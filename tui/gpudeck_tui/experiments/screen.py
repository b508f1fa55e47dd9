"""The leaderboard screen: an array's members, or any jobs, ranked above a plot of their curves."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from time import monotonic

from rich.segment import Segment
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck import limits
from gpudeck.client.asynchronous import AsyncClient
from gpudeck.errors import GpudeckError
from gpudeck.leaderboard import Column
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.models.metrics import JobMetrics
from gpudeck.models.state import State
from gpudeck.units import plural
from gpudeck_tui.actions import ActionSender, JobActionScreen, jobs_text
from gpudeck_tui.experiments.pages import ComparedRun, ComparisonPage
from gpudeck_tui.experiments.table import LeaderboardTable
from gpudeck_tui.feed import CachedRow, Feed, FeedChange
from gpudeck_tui.feed.polling import wait_at_most
from gpudeck_tui.text import Line, join_parts, strip_interpreter
from gpudeck_tui.theme import STATE_STYLES, Palette
from gpudeck_tui.widgets.keys import KeyBar
from gpudeck_tui.widgets.meters import progress_bar
from gpudeck_tui.widgets.pages import Banner
from gpudeck_tui.widgets.placement import time_ahead_text

_RELOAD_S = 2.0
# A reload is followed by a pause this many times as long, so that a large array costs little.
_PAUSE_RATIO = 10
_MEMBERS_PER_REQUEST = 250
_LEADERS_PLOTTED = 5
_MAX_PLOTTED = 16
_BANNER_AND_KEYS_ROWS = 4
_TABLE_FRAME_ROWS = 3
_PROGRESS_BAR_WIDTH = 8


class LeaderboardScreen(JobActionScreen):
    """Ranks the members of an array, or the jobs of `job_ids`, and plots them together."""

    AUTO_FOCUS = "#leaderboard"
    BINDINGS = [
        Binding("enter", "open_job", "open", tooltip="Open the job"),
        Binding("l", "log", "log", tooltip="Go to the job's log"),
        Binding("z", "zoom", "zoom", tooltip="Enlarge the plot, then the table, then reset"),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(
        self,
        feed: Feed,
        sender: ActionSender,
        *,
        array_id: int | None = None,
        job_ids: Sequence[int] = (),
    ) -> None:
        super().__init__(feed, sender)
        self._array_id = array_id
        self._job_ids = job_ids
        self._status: ArrayStatus | None = None
        self._banner = Banner(self._title())
        self._table = LeaderboardTable(
            self._table_changed, self._plot_column, is_one_array=array_id is not None
        )
        self._plot = ComparisonPage()
        self._curves: dict[int, tuple[Job, JobMetrics]] = {}
        """By job id, the curves of the plotted jobs, each with the job as it was at that time."""
        self._jobs_stale = asyncio.Event()
        self._curves_stale = asyncio.Event()
        self._zoom = 0
        """0 shares the screen, 1 enlarges the plot, and 2 the table."""

    def compose(self) -> ComposeResult:
        yield from (self._banner, self._table, self._plot, KeyBar())

    def on_mount(self) -> None:
        self._keep_loading_jobs()
        self._keep_loading_curves()
        self._unsubscribe = self._feed.subscribe(self._note_change)

    def on_unmount(self) -> None:
        self._unsubscribe()

    def _note_change(self, change: FeedChange) -> None:
        """Load the jobs at once when the array ends, since a large one is seldom reloaded."""
        array = self._feed.arrays.get(self._array_id or 0)
        if array and not array.is_live and any(row.array_id == array.id for row in change.ended):
            self._jobs_stale.set()

    def on_resize(self) -> None:
        self._share_height()

    def on_screen_resume(self) -> None:
        self._jobs_stale.set()

    def targets(self) -> list[CachedRow]:
        """Return the marked jobs, or else the one under the cursor."""
        table = self._table
        jobs = [job for job in table.rows if job.id in table.marks]
        if not jobs and table.selected:
            jobs = [table.selected]
        rows = (self._feed.jobs.get(job.id) or CachedRow.of(job) for job in jobs)
        return sorted(rows, key=lambda row: row.id)

    def after_action(self) -> None:
        self._table.marks = set()
        self._table_changed()

    def action_plot(self, setting: str) -> None:
        self._plot.adjust(setting)

    async def action_open_job(self) -> None:
        if self._table.selected:
            await self.run_action(f"app.open_job({self._table.selected.id})")

    async def action_log(self) -> None:
        if self._table.selected:
            await self.run_action(f"app.open_log({self._table.selected.id})")

    def action_zoom(self) -> None:
        self._zoom = (self._zoom + 1) % 3
        self._share_height()

    def _plot_column(self, column: Column) -> None:
        if column.kind == "metric":
            self._plot.choose(column.name)

    def _share_height(self) -> None:
        """Give the table what its rows need, up to half, and the plot the rest."""
        height = self.size.height - _BANNER_AND_KEYS_ROWS
        needed = max(1, len(self._table.rows)) + _TABLE_FRAME_ROWS
        has_plot = bool(self._table.board.metric_columns) and self._zoom != 2
        most = _TABLE_FRAME_ROWS + 1 if self._zoom == 1 else (height - 1) // 2
        self._plot.display = has_plot
        self._table.styles.height = min(needed, most) if has_plot else height

    def _plotted_jobs(self) -> list[Job]:
        """Return the marked jobs, or else the leaders and the job under the cursor."""
        table = self._table
        ranked = [job for job in table.rows if job.metrics]
        if table.marks:
            return [job for job in ranked if job.id in table.marks][:_MAX_PLOTTED]
        leaders = ranked[:_LEADERS_PLOTTED]
        selected = table.selected
        is_extra = selected and selected.metrics and all(job is not selected for job in leaders)
        return [*leaders, selected] if selected and is_extra else leaders

    def _table_changed(self) -> None:
        """Choose the curves to plot. A job keeps its colour for as long as it is plotted."""
        table = self._table
        ids = [job.id for job in self._plotted_jobs()]
        colours = {id: colour for id, colour in table.colours.items() if id in ids}
        for job_id in ids:
            if job_id not in colours:
                colours[job_id] = next(n for n in count() if n not in colours.values())
        table.colours = colours
        table.redraw()
        self._curves_stale.set()
        self._draw_curves()
        self.refresh_bindings()

    def _draw_curves(self) -> None:
        table = self._table
        selected_id = table.selected.id if table.selected else None
        runs = [
            ComparedRun(job_id, colour, self._curves[job_id][1], job_id == selected_id)
            for job_id, colour in table.colours.items()
            if job_id in self._curves
        ]
        names = [column.name for column in table.board.metric_columns]
        self._plot.plot(runs, names, default=table.board.default_column.name)
        if len(table.marks) > _MAX_PLOTTED:
            self._plot.set_status(f"the first {_MAX_PLOTTED} marked")
        else:
            self._plot.set_status(
                "marked jobs" if table.marks else "best jobs; press space to choose others"
            )

    @work
    async def _keep_loading_jobs(self) -> None:
        while True:
            self._jobs_stale.clear()
            started = monotonic()
            if self.is_current:
                try:
                    await self._load_jobs()
                    self._banner.show_problem(None)
                except GpudeckError as error:
                    self._banner.show_problem(str(error))
            pause_s = _RELOAD_S if self._banner.problem else _PAUSE_RATIO * (monotonic() - started)
            await wait_at_most(self._jobs_stale, max(_RELOAD_S, pause_s))

    async def _load_jobs(self) -> None:
        """Load the jobs again, unless all have ended and none has been rerun."""
        client = self._feed.client
        if self._array_id is None:
            ended = {job.id: job for job in self._table.rows if job.state.is_final}
            jobs = [ended.get(id) or await client.job(id) for id in self._job_ids]
        else:
            status = await client.array(self._array_id)
            if status == self._status and status.is_final:
                return
            jobs = await _load_members(client, status)
            self._status = status
        self._table.set_jobs(jobs)
        self._banner.show(self._title(), self._headline)
        self._share_height()

    @work
    async def _keep_loading_curves(self) -> None:
        """Load the curves of the plotted jobs: once for an ended job, and anew for a live one."""
        while True:
            await self._curves_stale.wait()
            self._curves_stale.clear()
            jobs = self._plotted_jobs()
            self._curves = {job.id: self._curves[job.id] for job in jobs if job.id in self._curves}
            # The next load of the jobs reports a fault, and leads to another try.
            with suppress(GpudeckError):
                for job in (job for job in jobs if not job.private):
                    loaded_for = self._curves[job.id][0] if job.id in self._curves else None
                    if not (loaded_for is job or (loaded_for and loaded_for.state.is_final)):
                        self._curves[job.id] = job, await self._feed.client.metrics(job.id)
            self._draw_curves()

    def _title(self) -> str:
        if self._array_id is None:
            return f"Comparing {jobs_text(self._job_ids)}"
        array = self._feed.arrays.get(self._array_id)
        label = f": {array.name or strip_interpreter(array.command)}" if array else ""
        return f"Array A{self._array_id}{label}"

    def _headline(self, palette: Palette) -> Line:
        """Count the jobs by state, and give an array's progress and what is left out."""
        status = self._status
        rows = self._table.rows
        states: Mapping[State, int] = status.states if status else Counter(j.state for j in rows)
        parts = [
            [Segment(f"{style.glyph} {states[state]:,} {style.word}", style.style(palette))]
            for state, style in STATE_STYLES.items()
            if states.get(state)
        ]
        if status and status.count > len(rows):
            parts.insert(0, [Segment(f"only {plural(len(rows), 'job')} ranked", palette.warn)])
        if status and not status.is_final and status.progress is not None:
            bar = progress_bar(status.progress, _PROGRESS_BAR_WIDTH, palette.accent, palette)
            parts.append([*bar, Segment(f" {int(status.progress * 100)}%", palette.text)])
            end = time_ahead_text(status.eta_finish_p50_s, self._feed.now())
            parts.append([Segment(f"ends {end}", palette.muted)] if end else [])
        if status and status.reruns:
            parts.append([Segment(plural(len(status.reruns), "rerun"), palette.muted)])
        return join_parts(parts, Segment("  "))


async def _load_members(client: AsyncClient, status: ArrayStatus) -> list[Job]:
    """Load an array's members in small pages, so that keys are answered between them."""
    jobs: list[Job] = []
    for offset in range(0, min(status.count, limits.PAGE_SIZE), _MEMBERS_PER_REQUEST):
        page = await client.members(status.array_id, limit=_MEMBERS_PER_REQUEST, offset=offset)
        jobs += page.jobs
    return jobs
