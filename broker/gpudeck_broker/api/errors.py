"""Turns every exception into an HTTP status and a sentence that names the cause.

The body of each error response is a `gpudeck.models.base.Failure`.
"""

import logging
from typing import Any

from litestar import Request, Response
from litestar.exceptions import HTTPException

from gpudeck import limits
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.base import Failure
from gpudeck_broker.api.responses import json_response
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.store import StoreUnavailable

log = logging.getLogger(__name__)

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def handle_exception(request: Request[Any, Any, Any], error: Exception) -> Response[Failure]:
    """Answer a request that raised an exception. This is the application's only such handler.

    gpudeck's own errors are written for users, and are sent as they are. Litestar's are reworded.
    Anything else is a bug: its traceback goes to the log, and nothing of it to the client.
    """
    if isinstance(error, GpudeckError | StoreUnavailable):
        status = choose_status(error)
        problems = error.problems if isinstance(error, Refused) else []
        failure = {"detail": str(error), "problems": problems}
        return json_response(failure, status, _HEADERS_BY_STATUS.get(status))

    route = f"{request.method} {request.scope['path'][:200]!r}"
    if isinstance(error, HTTPException) and error.status_code < 500:
        return error_response(_explain_http_error(error, route), error.status_code, error.headers)

    log.error("%s failed.", route, exc_info=error)
    return error_response("The broker had an internal error; see its log.", 500)


def error_response(
    detail: str, status: int, headers: dict[str, str] | None = None
) -> Response[Any]:
    """Build the response for a failure that concerns no particular field."""
    return json_response({"detail": detail, "problems": []}, status, headers)


def choose_status(error: GpudeckError | StoreUnavailable) -> int:
    """Return the HTTP status for one of gpudeck's own errors."""
    if isinstance(error, Refused):
        return error.status
    if isinstance(error, NotFound):
        return 404
    if isinstance(error, Conflict):
        return 409
    if isinstance(error, Unreachable | StoreUnavailable):
        return 503
    return 422


def _explain_http_error(error: HTTPException, route: str) -> str:
    """Word an error that Litestar raised while it routed or read a request."""
    if error.status_code == 404:
        return f"There is no route {route}; /openapi.json lists them."
    if error.status_code == 405:
        return f"There is no route {route}; that path takes another method."
    if error.status_code == 413:
        limit_mib = limits.REQUEST_BYTES // limits.MIB
        return f"A request can be at most {limit_mib} MiB; send large files as a snapshot."
    return f"The request is not valid: {error.detail}."
