"""Workers and their cards."""

from collections import Counter
from collections.abc import Sequence

from gpudeck.models.worker import Gpu, Worker
from gpudeck.units import format_duration, format_size, plural
from gpudeck_cli.show import values
from gpudeck_cli.show.table import Cell, Column, Styled, print_table

_HOST_COLUMNS = (
    Column("HOST"),
    Column("STATE"),
    Column("JOBS", right=True),
    Column("GPUS", least=20),
    Column("FREE CARDS", right=True, drop=1),
    Column("FREE VRAM", right=True, drop=1),
    Column("FREE CPUS", right=True, drop=2),
    Column("FREE RAM", right=True, drop=3),
    Column("VERSION", drop=5),
    Column("TAGS", least=10, drop=4),
)
_CARD_COLUMNS = (
    Column("CARD"),
    Column("MODEL", least=14),
    Column("TOTAL", right=True, drop=2),
    Column("USED", right=True),
    Column("RESERVED", right=True, drop=1),
    Column("OUTSIDE", right=True, drop=1),
    Column("FREE", right=True),
    Column("BUSY", right=True, drop=3),
    Column("TEMP", right=True, drop=4),
    Column("HELD BY", least=12),
)


def print_workers(workers: Sequence[Worker]) -> None:
    print_table(_HOST_COLUMNS, map(_host_row, workers))


def print_cards(workers: Sequence[Worker]) -> None:
    print_table(_CARD_COLUMNS, (_card_row(w, gpu) for w in workers for gpu in w.gpus))


def offer(worker: Worker) -> str:
    return f"{plural(worker.cpus, 'CPU')} and {_models(worker) or 'no GPU'}"


def _host_row(worker: Worker) -> list[Cell]:
    has_cards = bool(worker.gpus)
    return [
        worker.host,
        _state(worker),
        worker.running,
        "through Slurm" if worker.kind == "slurm" else _models(worker) or None,
        f"{sum(gpu.whole for gpu in worker.gpus)}/{len(worker.gpus)}" if has_cards else None,
        format_size(worker.free_vram_gb) if has_cards else None,
        f"{worker.idle_cpus:g}/{worker.cpus:g}",
        format_size(worker.free_ram_gb),
        worker.version,
        ",".join(worker.tags),
    ]


def _state(worker: Worker) -> Styled:
    if worker.state != "online":
        heard = worker.last_heartbeat
        silence = format_duration(values.seconds_between(heard)) if heard else ""
        return Styled(f"{worker.state} {silence}".strip(), "red")
    return Styled("draining", "yellow") if worker.draining else Styled("online", "green")


def _models(worker: Worker) -> str:
    kinds = Counter(_model(gpu.model, gpu.total_gb) for gpu in worker.gpus)
    text = ", ".join(f"{count}× {model}" for model, count in kinds.items())
    return _marked(text, worker.simulated) if text else ""


def _model(model: str, total_gb: float | None) -> str:
    size = "" if total_gb is None else format_size(round(total_gb))
    return model if size in model else f"{model} {size}"


def _marked(text: str, simulated: bool) -> str:
    """The mark comes first, so that no cut can take it off."""
    return f"simulated {text}" if simulated and "simulated" not in text.lower() else text


def _card_row(worker: Worker, gpu: Gpu) -> list[Cell]:
    sizes = (gpu.total_gb, gpu.used_gb, gpu.reserved_gb, gpu.outside_gb, gpu.free_gb)
    return [
        f"{worker.host}:{gpu.index}",
        _marked(gpu.model, gpu.simulated),
        *map(format_size, sizes),
        values.percent(gpu.utilization),
        None if gpu.temperature_c is None else f"{gpu.temperature_c:.0f}°C",
        Styled(f"lost: {gpu.lost}", "red") if gpu.lost else _holders(gpu),
    ]


def _holders(gpu: Gpu) -> str:
    parts = ["drained"] if gpu.draining else []
    if gpu.job_ids:
        parts.append(f"{'jobs' if len(gpu.job_ids) > 1 else 'job'} {values.some_ids(gpu.job_ids)}")
    if gpu.idle_s is not None:
        parts.append(f"unused for {format_duration(gpu.idle_s)}")
    parts += [
        f"{o.name or 'a process'} ({o.user or 'unknown'}, pid {o.pid})" for o in gpu.outsiders
    ]
    return ", ".join(parts)
