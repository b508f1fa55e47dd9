"""Every failure as a status and a sentence."""

import logging
from typing import Any

from litestar import Response
from litestar.exceptions import HTTPException

from gpudeck import limits
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck_broker.api.call import AnyRequest
from gpudeck_broker.api.endpoint import json_response
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.store import StoreUnavailable

log = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def answer_failure(request: AnyRequest, error: Exception) -> Response[Any]:
    status, detail = _explain(request, error)
    problems = error.problems if isinstance(error, Refused) else []
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    return json_response({"detail": detail, "problems": problems}, status, headers)


def _explain(request: AnyRequest, error: Exception) -> tuple[int, str]:
    if isinstance(error, Refused):
        return error.status, str(error)
    if isinstance(error, NotFound):
        return 404, str(error)
    if isinstance(error, Conflict):
        return 409, str(error)
    if isinstance(error, Unreachable | StoreUnavailable):
        return 503, str(error)
    if isinstance(error, GpudeckError):
        return 422, str(error)
    route = f"{request.method} {request.scope['path'][:200]!r}"
    if isinstance(error, HTTPException) and error.status_code < 500:
        most = f"{limits.REQUEST_BYTES // limits.MIB} MiB"
        return error.status_code, {
            404: f"There is no route {route}; /openapi.json lists them.",
            405: f"There is no route {route}; that path takes another method.",
            413: f"A request can be at most {most}; send large files as a snapshot.",
        }.get(error.status_code, f"The request is not valid: {error.detail}.")
    log.error("%s failed.", route, exc_info=error)
    return 500, "The broker met a fault of its own; see its log."
