"""The worker screen, and the text of its pages."""

import asyncio
from collections.abc import Mapping
from functools import partial

from rich.segment import Segment
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck.ansi import one_line
from gpudeck.booking_text import period_text, summary_text
from gpudeck.errors import GpudeckError
from gpudeck.models.worker import Gpu, Outsider, Worker
from gpudeck.units import format_duration, format_size, plural
from gpudeck_tui.feed import CachedRow, Feed, FeedChange
from gpudeck_tui.text import (
    Line,
    fact_lines,
    job_line,
    join_parts,
    justify,
    reading_text,
    section,
    stack_blocks,
    wrap_hanging,
)
from gpudeck_tui.theme import Palette, state_style
from gpudeck_tui.widgets.charts import Chart, ChartPage, PlotSeries, percent
from gpudeck_tui.widgets.keys import KeyBar, SequentialKeyScreen
from gpudeck_tui.widgets.meters import vram_bar
from gpudeck_tui.widgets.pages import Banner, Page, PageGroup

_PERIODS_S = (300, 900, 3600, 6 * 3600, 86400, 7 * 86400)
_MIN_PERIOD_S = 60
_RELOAD_EVERY_S = 3.0
_RELOADS_PER_PERIOD = 300
_INDENT = Segment("  ")


class WorkerScreen(SequentialKeyScreen[None]):
    """One host in full: its cards, its load over time and its configuration."""

    HELP = (
        "This screen shows one host: who is using each GPU, and the load over time. Click a job's "
        "id to open the job."
    )
    AUTO_FOCUS = ""
    BINDINGS = [
        Binding("plus,equals_sign", "zoom(-1)", "zoom in", tooltip="Plot a shorter period"),
        Binding("minus", "zoom(1)", "zoom out", tooltip="Plot a longer period"),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(self, feed: Feed, host: str) -> None:
        super().__init__()
        self._feed = feed
        self._host = host
        self._period_index = 1
        self._banner = Banner(host)
        self._cards = Page(1, "GPUs", id="cards")
        self._facts = Page(3, "Host", id="host")
        self._plots = ChartPage(2)
        left = [[self._cards], [self._facts]]
        right = [[self._plots]]
        self._pages = PageGroup([left, right], "cards")

    def compose(self) -> ComposeResult:
        yield self._banner
        yield self._pages
        yield KeyBar()

    def on_mount(self) -> None:
        self._unsubscribe = self._feed.subscribe(self._show)
        self._show()
        self._keep_plotting()

    def on_unmount(self) -> None:
        self._unsubscribe()

    @on(PageGroup.Opened)
    def _opened(self) -> None:
        self._keep_plotting()

    def action_zoom(self, step: int) -> None:
        self._period_index = max(0, min(len(_PERIODS_S) - 1, self._period_index + step))
        self._pages.open(self._plots)
        self._keep_plotting()

    def _show(self, change: FeedChange | None = None) -> None:
        worker = self._feed.workers.get(self._host)
        self._banner.show_problem(
            self._feed.problem if worker else "The broker has no such worker."
        )
        if worker and (not change or not change.jobs or self._host in change.hosts):
            self._banner.show(self._host, partial(host_headline, worker, self._feed.data_time()))
            self._cards.show(partial(card_lines, worker, self._feed.jobs))
            self._facts.show(partial(host_lines, worker))

    @work(exclusive=True)
    async def _keep_plotting(self) -> None:
        """Reload the plots for as long as they are in sight."""
        period_s = _PERIODS_S[self._period_index]
        self._plots.set_status(f"last {format_duration(period_s)}")
        while self._plots.display and self._host in self._feed.workers:
            worker = self._feed.workers[self._host]
            try:
                samples = await self._feed.client.worker_samples(self._host, since=f"{period_s}s")
            except GpudeckError as error:
                self._plots.plot(Chart(if_empty=str(error)))
                await asyncio.sleep(_RELOAD_EVERY_S)
                continue
            now = self._feed.now()
            known_s = now - samples[0].at if samples else 0
            period = now - min(period_s, max(known_s, _MIN_PERIOD_S)), now
            self._plots.plot(
                Chart(_worker_series(worker), samples, period, "No readings in this period.")
            )
            await asyncio.sleep(max(_RELOAD_EVERY_S, period_s / _RELOADS_PER_PERIOD))


def _worker_series(worker: Worker) -> list[PlotSeries]:
    return [
        PlotSeries("GPU", "gpu_percent", percent, 100),
        PlotSeries("VRAM", "vram_gb", format_size, sum(gpu.total_gb or 0 for gpu in worker.gpus)),
        PlotSeries("CPU", "cpu_percent", percent, 100),
        PlotSeries("RAM", "ram_gb", format_size, worker.ram_gb),
    ]


def host_headline(worker: Worker, now: float, palette: Palette) -> Line:
    """Sum up a host for the banner: its state, its jobs and its free cards."""
    silence = now - worker.last_heartbeat.timestamp() if worker.last_heartbeat else None
    state = Segment("● online", palette.good)
    if worker.state != "online":
        state = Segment(
            f"? {worker.state}, not responding for {format_duration(silence)}", palette.bad
        )
    free_count = sum(gpu.availability == "free" for gpu in worker.gpus)
    free = f"{free_count} of {plural(len(worker.gpus), 'GPU')} free"
    parts = [
        [state],
        [Segment("‖ draining", palette.warn)] if worker.draining else [],
        [Segment(plural(worker.running, "job"), palette.text)],
        [Segment(free, palette.text)] if worker.gpus else [],
        [Segment("simulated", palette.muted)] if worker.simulated else [],
    ]
    return join_parts(parts, Segment("   "))


def host_lines(worker: Worker, width: int, palette: Palette) -> list[Line]:
    """Lay out the Host page: its warnings, then its resources and software."""
    reserved_cpus = worker.cpus - worker.idle_cpus
    reserved_ram = worker.ram_gb - worker.free_ram_gb
    busy = "" if worker.cpu_percent is None else f", {percent(worker.cpu_percent)} busy"
    used = "" if worker.ram_used_gb is None else f", {format_size(worker.ram_used_gb)} in use"
    pairs = [
        ("Draining", worker.drain_reason if worker.draining else None),
        *(("Maintenance", period_text(each.start, each.end)) for each in worker.maintenance),
        ("CPUs", f"{reserved_cpus:g} of {worker.cpus:g} reserved{busy}"),
        ("RAM", f"{format_size(reserved_ram)} of {format_size(worker.ram_gb)} reserved{used}"),
        ("Tags", ", ".join(worker.tags)),
        ("Containers", ", ".join(worker.runtimes)),
        ("System", f"{worker.os} on {worker.arch}"),
        ("Agent", worker.version + (", for a Slurm partition" if worker.kind == "slurm" else "")),
        *(("Note", note) for note in worker.notes),
    ]
    mark = [Segment("! ", palette.warn)]
    warnings: list[Line] = []
    for warning in worker.warnings:
        warnings += wrap_hanging(mark, warning, palette.text, width)
    return stack_blocks([warnings, fact_lines(pairs, width, palette)])


def card_lines(
    worker: Worker, jobs: Mapping[int, CachedRow], width: int, palette: Palette
) -> list[Line]:
    """Lay out the GPUs page: each card with its users, then the jobs without a card."""
    on_cards = {job_id for gpu in worker.gpus for job_id in gpu.job_ids}
    others = _job_lines([n for n in worker.job_ids if n not in on_cards], jobs, width, palette)
    cards = [_one_card_lines(gpu, jobs, width, palette) for gpu in worker.gpus]
    lines = stack_blocks([*cards, section("Jobs without a GPU", others, width, palette)])
    return lines or [[Segment("The host has no GPUs and no running jobs.", palette.muted)]]


def _one_card_lines(
    gpu: Gpu, jobs: Mapping[int, CachedRow], width: int, palette: Palette
) -> list[Line]:
    name = [Segment(f"{gpu.index} ", palette.strong), Segment(one_line(gpu.model), palette.strong)]
    inner_width = width - _INDENT.cell_length
    mark = [Segment("! ", palette.bad if gpu.lost or gpu.fault else palette.warn)]
    body: list[Line] = []
    for flag in _card_flags(gpu):
        body += wrap_hanging(mark, flag, palette.text, inner_width)
    if not gpu.lost:
        body += [
            vram_bar(gpu, inner_width, palette),
            *wrap_hanging([], _memory_text(gpu), palette.muted, inner_width),
        ]
    body += _job_lines(gpu.job_ids, jobs, inner_width, palette)
    for outsider in gpu.outsiders:
        body += wrap_hanging([], _outsider_text(outsider), palette.other, inner_width)
    for booking in gpu.bookings:
        lead = [Segment("◆ " if booking.state == "active" else "→ ", palette.info)]
        body += wrap_hanging(lead, summary_text(booking), palette.info, inner_width)
    head = justify(name, [Segment(_readings_text(gpu), palette.text)], width)
    return [head, *([_INDENT, *line] for line in body)]


def _card_flags(gpu: Gpu) -> list[str]:
    """List everything that is wrong or unusual about a card."""
    flags = []
    if gpu.lost:
        flags.append(f"lost: {gpu.lost}")
    if gpu.fault:
        is_said = gpu.lost and gpu.fault.reason in gpu.lost
        flags.append(gpu.fault.remedy if is_said else f"{gpu.fault.reason}. {gpu.fault.remedy}")
    if gpu.slowdown:
        flags.append(f"throttled: {gpu.slowdown}")
    if gpu.exclusive_process:
        flags.append("in exclusive-process mode, so one job at a time")
    if gpu.stuck_s:
        flags.append(
            "at full utilization but low power, with no progress for "
            f"{format_duration(gpu.stuck_s)}"
        )
    if gpu.draining:
        flags.append("draining")
    if gpu.idle_s:
        flags.append(f"taken, but idle for {format_duration(gpu.idle_s)}")
    return flags


def _readings_text(gpu: Gpu) -> str:
    power = reading_text(gpu.power_w, "") + (
        f"/{gpu.power_limit_w:.0f}" if gpu.power_limit_w else ""
    )
    busy, heat = reading_text(gpu.utilization, "%"), reading_text(gpu.temperature_c, "°C")
    return f" {busy}  {heat}  {power} W"


def _memory_text(gpu: Gpu) -> str:
    parts = {"used": gpu.used_gb, "reserved": gpu.reserved_gb, "outside": gpu.outside_gb}
    taken = [f"{format_size(size)} {name}" for name, size in parts.items() if size >= 0.05]
    return ", ".join([*taken, f"{format_size(gpu.free_gb)} of {format_size(gpu.total_gb)} free"])


def _outsider_text(outsider: Outsider) -> str:
    name = outsider.name or "a process"
    user = outsider.user or "an unknown user"
    return (
        f"outside the queue: {name} of {user}, pid {outsider.pid}, {format_size(outsider.vram_gb)}"
    )


def _job_lines(
    ids: list[int], jobs: Mapping[int, CachedRow], width: int, palette: Palette
) -> list[Line]:
    rows = [jobs[job_id] for job_id in ids if job_id in jobs]
    return [
        job_line(
            row.id,
            state_style(row.state, stopping=row.stopping),
            f"{row.owner}: {row.label}",
            width,
            palette,
        )
        for row in rows
    ]
