"""The job view."""

import asyncio
from contextlib import suppress
from functools import partial

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck.errors import GpudeckError
from gpudeck.models.job import Attempt, Job
from gpudeck.units import format_size
from gpudeck_tui.acting import JobKeys
from gpudeck_tui.feed import Change, Feed, Row
from gpudeck_tui.job.dossier import Dossier, load
from gpudeck_tui.job.history import history_lines, timing_lines
from gpudeck_tui.job.overview import headline, overview_lines, why_lines
from gpudeck_tui.job.page import Banner, Page
from gpudeck_tui.job.panes import Panes
from gpudeck_tui.job.plots import Chart, Curve, Plots, percent
from gpudeck_tui.logs import LogScreen
from gpudeck_tui.widgets.keybar import KeyBar

_LIVE_EVERY_S = 2.0
_ENDED_EVERY_S = 15.0


class JobScreen(JobKeys):
    HELP = "One job: its request, why it waits, its attempts, and where its time and memory went."
    AUTO_FOCUS = ""
    BINDINGS = [
        Binding("l", "log", "log", tooltip="Go to its whole log"),
        Binding("e", "why", "why", show=False, tooltip="Explain why it waits"),
        Binding("left_square_bracket", "attempt(-1)", "earlier", tooltip="Plot the attempt before"),
        Binding("right_square_bracket", "attempt(1)", "later", tooltip="Plot the attempt after"),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(self, feed: Feed, job_id: int, *, tab: str = "overview") -> None:
        super().__init__()
        self._feed, self._job_id = feed, job_id
        self._dossier: Dossier | None = None
        self._attempts_back = 0
        self._stale = asyncio.Event()
        self._banner = Banner(f"Job {job_id}")
        self._overview = Page(1, "Overview", id="overview")
        self._why = Page(2, "Why", id="why")
        self._history = Page(4, "History", id="history")
        self._timings = Page(5, "Timings", id="timings")
        self._plots = Plots(3)
        self._panes = Panes(
            ([[self._overview], [self._history]], [[self._why, self._plots], [self._timings]]),
            tab,
        )

    def compose(self) -> ComposeResult:
        yield self._banner
        yield self._panes
        yield KeyBar()

    def on_mount(self) -> None:
        self._unsubscribe = self._feed.subscribe(self._changed)
        self.set_interval(1, self._show)
        self._keep_loading()

    def on_unmount(self) -> None:
        self._unsubscribe()

    @on(Panes.Opened)
    def on_screen_resume(self) -> None:
        self._stale.set()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "attempt":
            return (
                self._plots.has_focus and len(self._dossier.attempts if self._dossier else ()) > 1
            )
        return super().check_action(action, parameters)

    def targets(self) -> list[Row]:
        row = self._feed.jobs.get(self._job_id) or (self._dossier and Row.of(self._dossier.job))
        return [row] if row else []

    async def action_log(self) -> None:
        await self.app.push_screen(LogScreen(self._feed, self._job_id))

    def action_why(self) -> None:
        self._panes.open(self._why)

    def action_open_job(self, job_id: int) -> None:
        self.app.push_screen(JobScreen(self._feed, job_id))

    def action_attempt(self, step: int) -> None:
        most = len(self._dossier.attempts) - 1 if self._dossier else 0
        self._attempts_back = max(0, min(most, self._attempts_back - step))
        self._stale.set()

    def _changed(self, change: Change) -> None:
        if self._job_id in change.jobs or (self._banner.problem and self._feed.connected):
            self._stale.set()

    @work
    async def _keep_loading(self) -> None:
        while True:
            self._stale.clear()
            if self.is_current:
                await self._load()
            job = self._dossier and self._dossier.job
            just_ended = job and job.finished_at and self._feed.now() - job.finished_at.timestamp()
            is_settled = bool(just_ended and just_ended > _ENDED_EVERY_S)
            with suppress(TimeoutError):
                pause_s = _ENDED_EVERY_S if is_settled else _LIVE_EVERY_S
                await asyncio.wait_for(self._stale.wait(), pause_s)

    async def _load(self) -> None:
        try:
            before, lines = self._dossier, self.app.size.height // 3
            self._dossier = await load(self._feed.client, self._job_id, lines)
            job = self._dossier.job
            if not before or before.job.state is not job.state:
                self._panes.prefer(self._plots if job.started_at else self._why)
            self._banner.complain(None)
            self._show()
            self.refresh_bindings()
            if self._plots.display:
                await self._load_plots(self._dossier)
        except GpudeckError as error:
            self._banner.complain(str(error))

    async def _load_plots(self, dossier: Dossier) -> None:
        if not dossier.attempts:
            self._plots.plot(Chart(if_empty="It has not run, so there are no readings."))
            return
        attempt = dossier.attempts[-1 - self._attempts_back]
        samples = await self._feed.client.job_samples(self._job_id, attempt=attempt.number)
        self._plots.tell(f"attempt {attempt.number}" * (len(dossier.attempts) > 1))
        lack = "No readings yet." if not dossier.job.state.is_final else "No readings were kept."
        self._plots.plot(Chart(_curves(dossier.job, attempt), samples, if_empty=lack))

    def _show(self) -> None:
        if not (self._dossier and self.is_current):
            return
        dossier, job, now = self._dossier, self._dossier.job, self._feed.data_time()
        title = f"Job {job.id}: {Row.of(job).label}"
        self._banner.show(title, partial(headline, job, now))
        self._overview.show(partial(overview_lines, dossier, now))
        self._why.show(partial(why_lines, dossier, now))
        self._history.show(partial(history_lines, dossier, now))
        self._timings.show(partial(timing_lines, dossier.timings))


def _curves(job: Job, attempt: Attempt) -> list[Curve]:
    vram = job.vram_gb if isinstance(job.vram_gb, float) and not job.gpus else None
    return [
        Curve("GPU", "gpu_percent", percent, 100),
        Curve("VRAM", "vram_gb", format_size, vram, "reserved", attempt.peak_vram_gb),
        Curve("CPU", "cpu_percent", percent, 100 * job.cpus, "reserved"),
        Curve("RAM", "ram_gb", format_size, job.ram_gb, "reserved", attempt.peak_ram_gb),
    ]
