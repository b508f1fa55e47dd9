"""Why a request to the broker cannot be carried out. The API gives each kind its HTTP status."""

from gpudeck.errors import GpudeckError


class NotFound(GpudeckError):
    """The job, worker or other thing that a request names does not exist."""


class Conflict(GpudeckError):
    """The request is valid, but the present state of the cluster does not allow it."""
