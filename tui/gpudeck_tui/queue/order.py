"""The orders that the queue can be listed in."""

from collections.abc import Callable
from typing import Any

from gpudeck.models.state import State
from gpudeck_tui.feed import Row

Key = tuple[Any, ...]


def _by_state(row: Row) -> Key:
    """What runs, then what waits by priority and age, then what ended, the latest first."""
    if row.state is State.QUEUED:
        return (1 + row.held, -row.priority, row.id)
    return (0, 0, row.id) if row.is_active else (3, -(row.finished_at or 0), -row.id)


def _by_elapsed(row: Row) -> Key:
    """The longest first. Runs that go on stand apart, as their length changes with no event."""
    if row.started_at is None or row.state is State.QUEUED:
        return (2, 0, row.id)
    if row.finished_at is None:
        return (0, row.started_at, row.id)
    return (1, row.started_at - row.finished_at, row.id)


ORDERS: dict[str, Callable[[Row], Key]] = {
    "state": _by_state,
    "id": lambda row: (-row.id,),
    "name": lambda row: (row.label[:60].casefold(), row.id),
    "owner": lambda row: (row.owner.casefold(), *_by_state(row)),
    "asks": lambda row: (-(row.gpus or 0), -(row.vram_gb or 0), -row.cpus, row.id),
    "where": lambda row: (not row.worker, row.worker or "", row.gpu_indices, *_by_state(row)),
    "elapsed": _by_elapsed,
    "priority": lambda row: (-row.priority, *_by_state(row)),
}
