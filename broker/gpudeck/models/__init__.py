"""The models that travel between the broker, agents and clients.

Defining a model takes time, and each command needs only a few. So a module that every command
loads writes `models.worker.Worker`, which imports `worker` when that line first runs.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "access",
    "actions",
    "booking",
    "history",
    "metrics",
    "preflight",
    "staging",
    "stream",
    "worker",
]

if TYPE_CHECKING:
    from gpudeck.models import (
        access,
        actions,
        booking,
        history,
        metrics,
        preflight,
        staging,
        stream,
        worker,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
