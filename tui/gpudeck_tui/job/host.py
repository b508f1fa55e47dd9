"""What there is to say of a worker, its cards and its jobs."""

from collections.abc import Mapping

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.worker import Gpu, Outsider, Worker
from gpudeck.units import format_duration, format_size, plural
from gpudeck_tui.feed import Row
from gpudeck_tui.job.layout import facts, hanging, job_line, section, stacked
from gpudeck_tui.job.plots import percent
from gpudeck_tui.states import look
from gpudeck_tui.text import Line, joined, spread
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.meters import vram_bar

_INDENT = Segment("  ")


def host_headline(worker: Worker, now: float, ink: Palette) -> Line:
    silence = now - worker.last_heartbeat.timestamp() if worker.last_heartbeat else None
    state = Segment("● online", ink.good)
    if worker.state != "online":
        state = Segment(f"? {worker.state}, silent for {format_duration(silence)}", ink.bad)
    free = f"{sum(gpu.whole for gpu in worker.gpus)} of {plural(len(worker.gpus), 'card')} free"
    parts = [
        [state],
        [Segment("‖ draining", ink.warn)] * worker.draining,
        [Segment(plural(worker.running, "job"), ink.text)],
        [Segment(free, ink.text)] * bool(worker.gpus),
        [Segment("simulated", ink.muted)] * worker.simulated,
    ]
    return joined(parts, Segment("   "))


def host_lines(worker: Worker, width: int, ink: Palette) -> list[Line]:
    reserved_cpus, reserved_ram = worker.cpus - worker.idle_cpus, worker.ram_gb - worker.free_ram_gb
    busy = "" if worker.cpu_percent is None else f", {percent(worker.cpu_percent)} busy"
    used = "" if worker.ram_used_gb is None else f", {format_size(worker.ram_used_gb)} in use"
    pairs = [
        ("Draining", worker.drain_reason if worker.draining else None),
        ("CPUs", f"{reserved_cpus:g} of {worker.cpus:g} reserved{busy}"),
        ("RAM", f"{format_size(reserved_ram)} of {format_size(worker.ram_gb)} reserved{used}"),
        ("Tags", ", ".join(worker.tags)),
        ("Containers", ", ".join(worker.runtimes)),
        ("System", f"{worker.os} on {worker.arch}"),
        ("Agent", worker.version + ", for a Slurm partition" * (worker.kind == "slurm")),
        *(("Note", note) for note in worker.notes),
    ]
    mark = [Segment("! ", ink.warn)]
    warnings = [line for text in worker.warnings for line in hanging(mark, text, ink.text, width)]
    return stacked([warnings, facts(pairs, width, ink)])


def card_lines(worker: Worker, jobs: Mapping[int, Row], width: int, ink: Palette) -> list[Line]:
    on_cards = {job_id for gpu in worker.gpus for job_id in gpu.job_ids}
    others = _jobs([n for n in worker.job_ids if n not in on_cards], jobs, width, ink)
    cards = [_card(gpu, jobs, width, ink) for gpu in worker.gpus]
    lines = stacked([*cards, section("Jobs without a card", others, width, ink)])
    return lines or [[Segment("It has no cards, and runs no job.", ink.muted)]]


def _card(gpu: Gpu, jobs: Mapping[int, Row], width: int, ink: Palette) -> list[Line]:
    name = [Segment(f"{gpu.index} ", ink.strong), Segment(one_line(gpu.model), ink.strong)]
    inner = width - _INDENT.cell_length
    flags = [
        gpu.lost and f"lost: {gpu.lost}",
        gpu.draining and "draining",
        gpu.idle_s and f"held, but idle for {format_duration(gpu.idle_s)}",
    ]
    mark = [Segment("! ", ink.bad if gpu.lost else ink.warn)]
    body = [line for flag in flags if flag for line in hanging(mark, flag, ink.text, inner)]
    if not gpu.lost:
        body += [vram_bar(gpu, inner, ink), *hanging([], _amounts(gpu), ink.muted, inner)]
    body += _jobs(gpu.job_ids, jobs, inner, ink)
    body += [line for each in gpu.outsiders for line in hanging([], _who(each), ink.other, inner)]
    head = spread(name, [Segment(_readings(gpu), ink.text)], width)
    return [head, *([_INDENT, *line] for line in body)]


def _readings(gpu: Gpu) -> str:
    def shown(value: float | None, unit: str) -> str:
        return "–" if value is None else f"{value:.0f}{unit}"

    power = shown(gpu.power_w, "") + (f"/{gpu.power_limit_w:.0f}" if gpu.power_limit_w else "")
    return f" {shown(gpu.utilization, '%')}  {shown(gpu.temperature_c, '°C')}  {power} W"


def _amounts(gpu: Gpu) -> str:
    parts = {"used": gpu.used_gb, "reserved": gpu.reserved_gb, "outside": gpu.outside_gb}
    taken = [f"{format_size(size)} {name}" for name, size in parts.items() if size >= 0.05]
    return ", ".join([*taken, f"{format_size(gpu.free_gb)} of {format_size(gpu.total_gb)} free"])


def _who(outsider: Outsider) -> str:
    name, user = outsider.name or "a process", outsider.user or "an unknown user"
    return f"outside: {name} of {user}, pid {outsider.pid}, {format_size(outsider.vram_gb)}"


def _jobs(ids: list[int], jobs: Mapping[int, Row], width: int, ink: Palette) -> list[Line]:
    rows = [jobs[job_id] for job_id in ids if job_id in jobs]
    return [
        job_line(r.id, look(r.state, stopping=r.stopping), f"{r.owner}: {r.label}", width, ink)
        for r in rows
    ]
