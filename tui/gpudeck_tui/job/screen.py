"""The job screen, and loading the details that it shows."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.job import ArrayStatus, Attempt, Event, Job, JobPage, Output, Timing
from gpudeck.models.preflight import Why
from gpudeck.models.state import State
from gpudeck.refs import JobRef, parse_ref
from gpudeck.units import format_size
from gpudeck_tui.actions import ActionSender, JobActionScreen
from gpudeck_tui.feed import CachedRow, Feed, FeedChange
from gpudeck_tui.job.pages import headline, history_lines, overview_lines, timing_lines, why_lines
from gpudeck_tui.widgets.charts import Chart, ChartPage, PlotSeries, percent
from gpudeck_tui.widgets.keys import KeyBar
from gpudeck_tui.widgets.pages import Banner, Page, PageGroup

T = TypeVar("T")
_RELOAD_LIVE_S = 2.0
_RELOAD_ENDED_S = 15.0
_RELATIVES_SHOWN = 12
_EVENTS_SHOWN = 200


class JobScreen(JobActionScreen):
    """One job in full, on five pages. The keys that act on jobs act on this one."""

    HELP = "One job: its request, why it waits, its attempts, and where its time and memory went."
    AUTO_FOCUS = ""
    BINDINGS = [
        Binding("l", "log", "log", tooltip="Go to its whole log"),
        Binding("e", "why", "why", show=False, tooltip="Explain why it waits"),
        Binding("left_square_bracket", "attempt(-1)", "earlier", tooltip="Plot the attempt before"),
        Binding("right_square_bracket", "attempt(1)", "later", tooltip="Plot the attempt after"),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(
        self, feed: Feed, sender: ActionSender, job_id: int, *, tab: str = "overview"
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
        self._pages = PageGroup(
            ([[self._overview], [self._history]], [[self._why, self._plots], [self._timings]]),
            tab,
        )

    def compose(self) -> ComposeResult:
        yield self._banner
        yield self._pages
        yield KeyBar()

    def on_mount(self) -> None:
        self._unsubscribe = self._feed.subscribe(self._on_feed_change)
        self.set_interval(1, self._show)
        self._keep_loading()

    def on_unmount(self) -> None:
        self._unsubscribe()

    @on(PageGroup.Opened)
    def on_screen_resume(self) -> None:
        self._stale.set()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "attempt":
            return (
                self._plots.has_focus and len(self._details.attempts if self._details else ()) > 1
            )
        return super().check_action(action, parameters)

    def targets(self) -> list[CachedRow]:
        row = self._feed.jobs.get(self._job_id)
        if row:
            return [row]
        return [CachedRow.of(self._details.job)] if self._details else []

    async def action_log(self) -> None:
        await self.run_action(f"app.open_log({self._job_id})")

    def action_why(self) -> None:
        self._pages.open(self._why)

    def action_attempt(self, step: int) -> None:
        """Plot an earlier or a later attempt."""
        most = len(self._details.attempts) - 1 if self._details else 0
        self._attempts_back = max(0, min(most, self._attempts_back - step))
        self._stale.set()

    def _on_feed_change(self, change: FeedChange) -> None:
        if self._job_id in change.jobs or (self._banner.problem and self._feed.connected):
            self._stale.set()

    @work
    async def _keep_loading(self) -> None:
        """Reload the details at intervals, and at once whenever they are marked as stale."""
        while True:
            self._stale.clear()
            if self.is_current:
                await self._load()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), self._reload_interval_s())

    def _reload_interval_s(self) -> float:
        finished_at = self._details.job.finished_at if self._details else None
        if finished_at and self._feed.now() - finished_at.timestamp() > _RELOAD_ENDED_S:
            return _RELOAD_ENDED_S
        return _RELOAD_LIVE_S

    async def _load(self) -> None:
        try:
            before = self._details
            lines = self.app.size.height // 3
            self._details = await load_details(self._feed.client, self._job_id, lines)
            job = self._details.job
            if not before or before.job.state is not job.state:
                self._pages.prefer(self._plots if job.started_at else self._why)
            self._banner.show_problem(None)
            self._show()
            self.refresh_bindings()
            if self._plots.display:
                await self._load_plots(self._details)
        except GpudeckError as error:
            self._banner.show_problem(str(error))

    async def _load_plots(self, details: JobDetails) -> None:
        if not details.attempts:
            self._plots.plot(Chart(if_empty="It has not run, so there are no readings."))
            return
        attempt = details.attempts[-1 - self._attempts_back]
        samples = await self._feed.client.job_samples(self._job_id, attempt=attempt.number)
        self._plots.set_status(f"attempt {attempt.number}" if len(details.attempts) > 1 else "")
        if_empty = (
            "No readings yet." if not details.job.state.is_final else "No readings were kept."
        )
        self._plots.plot(Chart(_job_series(details.job, attempt), samples, if_empty=if_empty))

    def _show(self) -> None:
        if not (self._details and self.is_current):
            return
        details = self._details
        job = self._details.job
        now = self._feed.data_time()
        title = f"Job {job.id}: {CachedRow.of(job).label}"
        self._banner.show(title, partial(headline, job, now))
        self._overview.show(partial(overview_lines, details, now))
        self._why.show(partial(why_lines, details, now))
        self._history.show(partial(history_lines, details, now))
        self._timings.show(partial(timing_lines, details.timings))


def _job_series(job: Job, attempt: Attempt) -> list[PlotSeries]:
    shares_a_card = job.gpu_count == 1 and not job.whole_cards
    vram = job.vram_gb if shares_a_card and isinstance(job.vram_gb, float) else None
    return [
        PlotSeries("GPU", "gpu_percent", percent, 100),
        PlotSeries("VRAM", "vram_gb", format_size, vram, "reserved", attempt.peak_vram_gb),
        PlotSeries("CPU", "cpu_percent", percent, 100 * job.cpus, "reserved"),
        PlotSeries("RAM", "ram_gb", format_size, job.ram_gb, "reserved", attempt.peak_ram_gb),
    ]


@dataclass(frozen=True)
class JobDetails:
    """Everything that the job screen shows about one job, as the broker last told it."""

    job: Job
    attempts: Sequence[Attempt]
    events: Sequence[Event]
    timings: Sequence[Timing]
    why: Why | None
    output: Output | None
    parents: dict[JobRef, Job | ArrayStatus | None]
    """The first few dependencies. None stands for a range, or a job that the broker forgot."""
    dependants: JobPage


async def load_details(client: AsyncClient, job_id: int, last_lines: int) -> JobDetails:
    """Ask the broker for a job's details, with the last `last_lines` lines of its output."""
    job = await client.job(job_id)
    attempts, events, timings, why, dependants = await asyncio.gather(
        client.attempts(job_id),
        client.events(job_id=job_id, limit=_EVENTS_SHOWN),
        client.timings(job_id),
        _unless_refused(client.why(job_id)),
        client.dependants(job_id, limit=_RELATIVES_SHOWN),
    )
    output = None
    if attempts and job.state is not State.ASSIGNED:
        latest = attempts[-1].number
        output = await _unless_refused(client.output(job_id, lines=last_lines, attempt=latest))
    refs = [parse_ref(parent) for parent in job.depends_on[:_RELATIVES_SHOWN]]
    found = await asyncio.gather(*(_load_parent(client, ref) for ref in refs))
    parents = dict(zip(refs, found, strict=True))
    return JobDetails(job, attempts, events, timings, why, output, parents, dependants)


async def _load_parent(client: AsyncClient, ref: JobRef) -> Job | ArrayStatus | None:
    if ref.is_array:
        return await _unless_refused(client.array(ref.first))
    return await _unless_refused(client.job(ref.first)) if ref.first == ref.last else None


async def _unless_refused(answer: Awaitable[T]) -> T | None:
    """Return the broker's answer, or None if it refuses, as it does for what it has forgotten."""
    try:
        return await answer
    except Refused:
        return None
