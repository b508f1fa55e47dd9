"""This host's GPUs, which the API calls cards: real ones through NVML, or simulated ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from gpudeck_agent.gpus.locks import CardLocks, lock_cards
from gpudeck_agent.gpus.nvidia import NvidiaCards
from gpudeck_agent.gpus.simulated import SimulatedCards
from gpudeck_agent.gpus.source import CardSource, CardsReading, visible_devices

__all__ = ["CardLocks", "CardSource", "CardsReading", "lock_cards", "open_cards", "visible_devices"]


def open_cards(
    simulate_gpus: Sequence[float] | None,
    environ: Mapping[str, str],
    *,
    name: str = "",
    job_pids: Callable[[], Iterable[int]] = tuple,
) -> CardSource:
    """Return the source of this host's GPU readings.

    Simulated cards take their UUIDs from `name` and their load from `job_pids`.
    """
    if simulate_gpus is None:
        return NvidiaCards(environ)
    return SimulatedCards(simulate_gpus, environ, name, job_pids)
