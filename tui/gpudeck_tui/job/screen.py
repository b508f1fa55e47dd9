"""The job screen: its pages, its keys, and the reloading of the job's details."""

import asyncio
from functools import partial

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck.errors import GpudeckError
from gpudeck.models.job import Attempt, Job
from gpudeck.models.metrics import JobMetrics
from gpudeck.models.state import UNSUCCESSFUL_STATES
from gpudeck.units import format_size
from gpudeck_tui.actions import EXEC_TOOLTIP, STACKS_TOOLTIP, ActionSender, JobActionScreen
from gpudeck_tui.experiments.pages import PLOT_BINDINGS, JobCurvesPage
from gpudeck_tui.feed import CachedRow, Feed, FeedChange
from gpudeck_tui.feed.polling import wait_at_most
from gpudeck_tui.job.details import JobDetails, load_details
from gpudeck_tui.job.pages import headline, history_lines, overview_lines, timing_lines, why_lines
from gpudeck_tui.widgets.charts import Chart, ChartPage, PlotSeries, percent
from gpudeck_tui.widgets.keys import KeyBar
from gpudeck_tui.widgets.pages import Banner, Page, PageGroup

_RELOAD_LIVE_S = 2.0
_RELOAD_ENDED_S = 15.0


class JobScreen(JobActionScreen):
    """One job in full, on six pages. The keys that act on jobs act on this one.

    Unless `tab` names a page, a job that has metrics opens on its curves. One that went wrong opens
    on the overview, which has the cause.
    """

    HELP = (
        "This screen shows one job: its curves, options and attempts, why it is waiting, and the "
        "resources it used."
    )
    AUTO_FOCUS = ""
    BINDINGS = [
        *PLOT_BINDINGS,
        Binding("l", "log", "log", tooltip="Open the job's full log"),
        Binding("e", "why", "why", show=False, tooltip="Explain why the job waits"),
        Binding(
            "left_square_bracket", "attempt(-1)", "earlier", tooltip="Plot the previous attempt"
        ),
        Binding("right_square_bracket", "attempt(1)", "later", tooltip="Plot the next attempt"),
        Binding("exclamation_mark", "enter('exec')", "exec", tooltip=EXEC_TOOLTIP),
        Binding("W", "enter('stacks')", "stacks", tooltip=STACKS_TOOLTIP),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(
        self, feed: Feed, sender: ActionSender, job_id: int, *, tab: str | None = None
    ) -> None:
        super().__init__(feed, sender)
        self._job_id = job_id
        self._details: JobDetails | None = None
        self._attempts_back = 0
        self._stale = asyncio.Event()
        self._banner = Banner(f"Job {job_id}")
        self._overview = Page(1, "Overview", id="overview")
        self._why = Page(2, "Why", id="why")
        self._history = Page(4, "History", id="history")
        self._timings = Page(5, "Timings", id="timings")
        self._plots = ChartPage(3)
        self._curves = JobCurvesPage(0)
        self._may_choose_page = tab is None
        left = [[self._curves, self._why, self._plots]]
        right = [[self._overview], [self._history, self._timings]]
        self._pages = PageGroup([left, right], tab or "overview")

    def compose(self) -> ComposeResult:
        yield self._banner
        yield self._pages
        yield KeyBar()

    def on_mount(self) -> None:
        self._unsubscribe = self._feed.subscribe(self._note_change)
        self.set_interval(1, self._update_pages)
        self._keep_loading()

    def on_unmount(self) -> None:
        self._unsubscribe()

    @on(PageGroup.Opened)
    def on_screen_resume(self) -> None:
        self._stale.set()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "plot":
            return self._curves.display and bool(self._curves.names)
        if action == "attempt":
            has_several = self._details is not None and len(self._details.attempts) > 1
            return self._plots.has_focus and has_several
        return super().check_action(action, parameters)

    def targets(self) -> list[CachedRow]:
        row = self._feed.jobs.get(self._job_id)
        if row:
            return [row]
        return [CachedRow.of(self._details.job)] if self._details else []

    async def action_log(self) -> None:
        await self.run_action(f"app.open_log({self._job_id})")

    def action_plot(self, setting: str) -> None:
        self._curves.adjust(setting)

    def action_why(self) -> None:
        self._pages.open(self._why)

    def action_attempt(self, step: int) -> None:
        """Plot an earlier or a later attempt, by way of each of its ranks."""
        oldest = len(self._details.attempts) - 1 if self._details else 0
        self._attempts_back = max(0, min(oldest, self._attempts_back - step))
        self._stale.set()

    def _note_change(self, change: FeedChange) -> None:
        if self._job_id in change.jobs or (self._banner.problem and self._feed.connected):
            self._stale.set()

    @work
    async def _keep_loading(self) -> None:
        """Reload the details at intervals, and at once whenever they are marked as stale."""
        while True:
            self._stale.clear()
            if self.is_current:
                await self._load()
            await wait_at_most(self._stale, self._reload_interval_s())

    def _reload_interval_s(self) -> float:
        finished_at = self._details.job.finished_at if self._details else None
        if finished_at and self._feed.now() - finished_at.timestamp() > _RELOAD_ENDED_S:
            return _RELOAD_ENDED_S
        return _RELOAD_LIVE_S

    async def _load(self) -> None:
        """Load and show the details, and the curves and readings if their pages are in sight."""
        try:
            previous = self._details
            lines = self.app.size.height // 3
            self._details = await load_details(self._feed.client, self._job_id, lines)
            job = self._details.job
            if not previous or _main_page_inputs(previous.job) != _main_page_inputs(job):
                self._bring_main_page_forward(job)
            self._banner.show_problem(None)
            self._update_pages()
            if self._curves.display:
                client = self._feed.client
                self._curves.plot(await client.metrics(job.id) if job.metrics else JobMetrics())
            self.refresh_bindings()
            if self._plots.display:
                await self._load_plots(self._details)
        except GpudeckError as error:
            self._banner.show_problem(str(error))

    def _bring_main_page_forward(self, job: Job) -> None:
        if not job.metrics:
            self._pages.prefer(self._plots if job.started_at else self._why)
        elif (
            self._may_choose_page
            and self._pages.current is self._overview
            and job.state not in UNSUCCESSFUL_STATES
        ):
            self._pages.open(self._curves)
        else:
            self._pages.prefer(self._curves)
        self._may_choose_page = False

    async def _load_plots(self, details: JobDetails) -> None:
        if not details.attempts:
            self._plots.plot(Chart(if_empty="The job has not run, so there are no readings."))
            return
        newest_first = sorted(details.attempts, key=lambda each: (-each.number, each.rank))
        attempt = newest_first[self._attempts_back]
        samples = await self._feed.client.job_samples(
            self._job_id, attempt=attempt.number, rank=attempt.rank
        )
        rank = f", rank {attempt.rank}" if details.job.nodes > 1 else ""
        self._plots.set_status(
            f"attempt {attempt.number}{rank}" if len(details.attempts) > 1 else ""
        )
        if_empty = "No readings were kept." if details.job.state.is_final else "No readings yet."
        self._plots.plot(Chart(_job_series(details.job, attempt), samples, if_empty=if_empty))

    def _update_pages(self) -> None:
        if not (self._details and self.is_current):
            return
        details = self._details
        job = self._details.job
        now = self._feed.data_time()
        title = f"Job {job.id}: {CachedRow.of(job).label}"
        self._banner.show(title, partial(headline, job, now))
        self._overview.show(
            lambda width, palette: overview_lines(
                details, now, width, self._overview.body_height, palette
            )
        )
        self._why.show(partial(why_lines, details, now))
        self._history.show(partial(history_lines, details, now))
        self._timings.show(partial(timing_lines, details.timings))


def _main_page_inputs(job: Job) -> tuple[object, ...]:
    return job.state, bool(job.metrics)


def _job_series(job: Job, attempt: Attempt) -> list[PlotSeries]:
    shares_a_card = job.gpu_count == 1 and not job.whole_gpus
    vram = job.vram_gb if shares_a_card and isinstance(job.vram_gb, float) else None
    return [
        PlotSeries("GPU", "gpu_percent", percent, 100),
        PlotSeries("VRAM", "vram_gb", format_size, vram, "reserved", attempt.peak_vram_gb),
        PlotSeries("CPU", "cpu_percent", percent, 100 * job.cpus, "reserved"),
        PlotSeries("RAM", "ram_gb", format_size, job.ram_gb, "reserved", attempt.peak_ram_gb),
    ]
