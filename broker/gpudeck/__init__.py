"""gpudeck's Python API. Only the names in `__all__` are public; docs/python.md has examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpudeck.version import __version__

if TYPE_CHECKING:
    from gpudeck.client.asynchronous import AsyncClient
    from gpudeck.client.blocking import Client
    from gpudeck.errors import GpudeckError, Refused, Unreachable
    from gpudeck.models.job import Job
    from gpudeck.models.preflight import Preflight
    from gpudeck.models.request import JobRequest
    from gpudeck.models.state import State
    from gpudeck.models.worker import Worker

__all__ = [
    "AsyncClient",
    "Client",
    "GpudeckError",
    "Job",
    "JobRequest",
    "Preflight",
    "Refused",
    "State",
    "Unreachable",
    "Worker",
    "__version__",
]

# Loaded on first use, so that a command pays only for what it needs.
_HOMES = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.blocking",
    "GpudeckError": "errors",
    "Job": "models.job",
    "JobRequest": "models.request",
    "Preflight": "models.preflight",
    "Refused": "errors",
    "State": "models.state",
    "Unreachable": "errors",
    "Worker": "models.worker",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gpudeck' has no attribute {name!r}")
        return getattr(import_module(f"gpudeck.{_HOMES[name]}"), name)
