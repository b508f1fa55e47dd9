"""The worker view."""

import asyncio
from functools import partial

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck.errors import GpudeckError
from gpudeck.models.worker import Worker
from gpudeck.units import format_duration, format_size
from gpudeck_tui.feed import Change, Feed
from gpudeck_tui.job.host import card_lines, host_headline, host_lines
from gpudeck_tui.job.page import Banner, Page
from gpudeck_tui.job.panes import Panes
from gpudeck_tui.job.plots import Chart, Curve, Plots, percent
from gpudeck_tui.job.screen import JobScreen
from gpudeck_tui.widgets.inorder import InOrder
from gpudeck_tui.widgets.keybar import KeyBar

_PERIODS_S = (300, 900, 3600, 6 * 3600, 86400, 7 * 86400)
_SHORTEST_SHOWN_S = 60
_RELOAD_EVERY_S = 3.0
_RELOADS_A_PERIOD = 300


class WorkerScreen(InOrder[None]):
    HELP = "One host: who is on each card, and its load over time. A click on a job's id opens it."
    AUTO_FOCUS = ""
    BINDINGS = [
        Binding("plus,equals_sign", "zoom(-1)", "zoom in", tooltip="Plot a shorter period"),
        Binding("minus", "zoom(1)", "zoom out", tooltip="Plot a longer period"),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(self, feed: Feed, host: str) -> None:
        super().__init__()
        self._feed, self._host = feed, host
        self._period = 1
        self._banner = Banner(host)
        self._cards = Page(1, "Cards", id="cards")
        self._facts = Page(3, "Host", id="host")
        self._plots = Plots(2)
        self._panes = Panes(([[self._cards], [self._facts]], [[self._plots]]), "cards")

    def compose(self) -> ComposeResult:
        yield self._banner
        yield self._panes
        yield KeyBar()

    def on_mount(self) -> None:
        self._unsubscribe = self._feed.subscribe(self._show)
        self._show()
        self._keep_plotting()

    def on_unmount(self) -> None:
        self._unsubscribe()

    @on(Panes.Opened)
    def _opened(self) -> None:
        self._keep_plotting()

    def action_zoom(self, step: int) -> None:
        self._period = max(0, min(len(_PERIODS_S) - 1, self._period + step))
        self._panes.open(self._plots)
        self._keep_plotting()

    def action_open_job(self, job_id: int) -> None:
        self.app.push_screen(JobScreen(self._feed, job_id))

    def _show(self, change: Change | None = None) -> None:
        worker = self._feed.workers.get(self._host)
        self._banner.complain(self._feed.problem if worker else "The broker has no such worker.")
        if worker and (not change or not change.jobs or self._host in change.hosts):
            self._banner.show(self._host, partial(host_headline, worker, self._feed.data_time()))
            self._cards.show(partial(card_lines, worker, self._feed.jobs))
            self._facts.show(partial(host_lines, worker))

    @work(exclusive=True)
    async def _keep_plotting(self) -> None:
        period_s = _PERIODS_S[self._period]
        self._plots.tell(f"last {format_duration(period_s)}")
        while self._plots.display and (worker := self._feed.workers.get(self._host)):
            try:
                samples = await self._feed.client.worker_samples(self._host, since=f"{period_s}s")
            except GpudeckError as error:
                self._plots.plot(Chart(if_empty=str(error)))
                await asyncio.sleep(_RELOAD_EVERY_S)
                continue
            now = self._feed.now()
            known_s = now - samples[0].at if samples else 0
            period = now - min(period_s, max(known_s, _SHORTEST_SHOWN_S)), now
            self._plots.plot(Chart(_curves(worker), samples, period, "No readings in this period."))
            await asyncio.sleep(max(_RELOAD_EVERY_S, period_s / _RELOADS_A_PERIOD))


def _curves(worker: Worker) -> list[Curve]:
    return [
        Curve("GPU", "gpu_percent", percent, 100),
        Curve("VRAM", "vram_gb", format_size, sum(gpu.total_gb or 0 for gpu in worker.gpus)),
        Curve("CPU", "cpu_percent", percent, 100),
        Curve("RAM", "ram_gb", format_size, worker.ram_gb),
    ]
