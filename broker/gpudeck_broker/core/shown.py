"""A request as others may see it. Every answer that shows one starts here."""

from typing import Any

from gpudeck.wire.request import MASK, JobOptions, JobRequest

_FIELDS = set(JobOptions.model_fields) - {"env", "files", "sweep"}


def shown_request(request: JobRequest) -> dict[str, Any]:
    """A sweep's values are left out, as there may be 100,000."""
    shown = request.model_dump(mode="json", include=_FIELDS)
    masked = {"env": dict.fromkeys(request.env, MASK), "files": dict.fromkeys(request.files, MASK)}
    return shown | masked | {"sweep": []}
