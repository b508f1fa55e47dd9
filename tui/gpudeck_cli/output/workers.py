"""Prints workers and their cards as tables."""

from collections import Counter
from collections.abc import Sequence

from gpudeck.booking_text import summary_text
from gpudeck.display import availability_text, free_card_count
from gpudeck.models.worker import Gpu, Worker
from gpudeck.units import format_duration, format_size, plural
from gpudeck_cli.output.table import Cell, Styled, TableColumn, print_table
from gpudeck_cli.output.values import format_ids, format_percent, seconds_between

_HOST_COLUMNS = (
    TableColumn("HOST"),
    TableColumn("STATE"),
    TableColumn("JOBS", right=True),
    TableColumn("GPUS", min_width=20),
    TableColumn("FREE GPUS", right=True, drop_rank=1),
    TableColumn("FREE VRAM", right=True, drop_rank=1),
    TableColumn("FREE CPUS", right=True, drop_rank=2),
    TableColumn("FREE RAM", right=True, drop_rank=3),
    TableColumn("VERSION", drop_rank=5),
    TableColumn("TAGS", min_width=10, drop_rank=4),
)
_CARD_COLUMNS = (
    TableColumn("GPU"),
    TableColumn("MODEL", min_width=14),
    TableColumn("STATE"),
    TableColumn("TOTAL", right=True, drop_rank=2),
    TableColumn("USED", right=True),
    TableColumn("RESERVED", right=True, drop_rank=1),
    TableColumn("OUTSIDE", right=True, drop_rank=1),
    TableColumn("FREE", right=True),
    TableColumn("BUSY", right=True, drop_rank=3),
    TableColumn("TEMP", right=True, drop_rank=4),
    TableColumn("HELD BY", min_width=12),
)


def print_workers(workers: Sequence[Worker]) -> None:
    """Print a table with one row for each host."""
    print_table(_HOST_COLUMNS, map(_host_row, workers))


def print_cards(workers: Sequence[Worker]) -> None:
    """Print a table with one row for each card of these hosts."""
    print_table(
        _CARD_COLUMNS, (_card_row(worker, gpu) for worker in workers for gpu in worker.gpus)
    )


def hardware_summary(worker: Worker) -> str:
    """Say which CPUs and GPUs a worker has, in words that fit into a sentence."""
    return f"{plural(worker.cpus, 'CPU')} and {_card_models(worker) or 'no GPU'}"


def _host_row(worker: Worker) -> list[Cell]:
    has_cards = bool(worker.gpus)
    return [
        worker.host,
        _state(worker),
        worker.running,
        "through Slurm" if worker.kind == "slurm" else _card_models(worker) or None,
        f"{free_card_count(worker)}/{len(worker.gpus)}" if has_cards else None,
        format_size(worker.free_vram_gb) if has_cards else None,
        f"{worker.idle_cpus:g}/{worker.cpus:g}",
        format_size(worker.free_ram_gb),
        worker.version,
        ",".join(worker.tags),
    ]


def _card_row(worker: Worker, gpu: Gpu) -> list[Cell]:
    sizes = (gpu.total_gb, gpu.used_gb, gpu.reserved_gb, gpu.outside_gb, gpu.free_gb)
    return [
        f"{worker.host}:{gpu.index}",
        _mark_simulated(gpu.model, gpu.simulated),
        Styled(availability_text(gpu), "red") if gpu.fault else availability_text(gpu),
        *map(format_size, sizes),
        format_percent(gpu.utilization),
        None if gpu.temperature_c is None else f"{gpu.temperature_c:.0f}°C",
        Styled(f"lost: {gpu.lost}", "red") if gpu.lost else _holders(gpu),
    ]


def _state(worker: Worker) -> Styled:
    if worker.state != "online":
        heard = worker.last_heartbeat
        silence = format_duration(seconds_between(heard)) if heard else ""
        return Styled(f"{worker.state} {silence}".strip(), "red")
    return Styled("draining", "yellow") if worker.draining else Styled("online", "green")


def _card_models(worker: Worker) -> str:
    kinds = Counter(_model_with_size(gpu.model, gpu.total_gb) for gpu in worker.gpus)
    text = ", ".join(f"{count}× {model}" for model, count in kinds.items())
    return _mark_simulated(text, worker.simulated) if text else ""


def _model_with_size(model: str, total_gb: float | None) -> str:
    size = "" if total_gb is None else format_size(round(total_gb))
    return model if size in model else f"{model} {size}"


def _mark_simulated(text: str, simulated: bool) -> str:
    """Put "simulated" before the model's name, so that the word survives a cut of the cell."""
    return f"simulated {text}" if simulated and "simulated" not in text.lower() else text


def _holders(gpu: Gpu) -> str:
    """Say which jobs and which outside processes use a card, and who has booked it."""
    parts = []
    if gpu.job_ids:
        noun = "jobs" if len(gpu.job_ids) > 1 else "job"
        parts.append(f"{noun} {format_ids(gpu.job_ids)}")
    if gpu.idle_s is not None:
        parts.append(f"unused for {format_duration(gpu.idle_s)}")
    if gpu.stuck_s is not None:
        parts.append(f"possibly stuck for {format_duration(gpu.stuck_s)}")
    if gpu.exclusive_process:
        parts.append("one process at a time")
    for process in gpu.outsiders:
        name = process.name or "a process"
        parts.append(f"{name} ({process.user or 'unknown'}, pid {process.pid})")
    return ", ".join([*parts, *map(summary_text, gpu.bookings[:1])])
