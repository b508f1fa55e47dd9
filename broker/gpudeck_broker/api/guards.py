"""Checks the token of every request, and the token's role against the roles of the route.

A route names the roles that may call it, as in `@get("/jobs", roles=READERS)`, or says
`public=True`. Litestar keeps both in the handler's `opt`. A route that says neither is refused to
everyone, so a forgotten declaration never opens a route.

With `private_jobs`, a route that reads one job or array is likewise refused to all but its owner
and admins, unless the route says `shows_queue=True` and so promises to use `request.privacy`.

Other rules that depend on the data, such as who may change a job, are in `service.auth`.
"""

from typing import Any
from urllib.parse import unquote

from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler
from pydantic import TypeAdapter, ValidationError

from gpudeck.connection import USER_HEADER
from gpudeck.errors import Refused
from gpudeck.models.access import Caller, Role
from gpudeck_broker.api.request import read_short_header
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.privacy import Privacy

Roles = tuple[Role, ...]

ADMINS: Roles = ("admin",)
USERS: Roles = ("admin", "user")
READERS: Roles = ("admin", "user", "viewer")
AGENTS: Roles = ("admin", "agent")
ALL_ROLES: Roles = ("admin", "user", "viewer", "agent")

_PATH_ID = TypeAdapter(int)
_ROLE_NAMES = {"admin": "an admin", "user": "a user", "viewer": "a viewer", "agent": "an agent"}


async def require_token(
    connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler
) -> None:
    """Refuse a request unless its token has one of the route's roles, and set `request.user`.

    This guard is set on the whole application, and runs before the query or the body is read.
    """
    # Litestar answers OPTIONS itself, with nothing but the list of a path's methods.
    if handler.opt.get("public") or connection.scope.get("method") == "OPTIONS":
        return

    caller = _authenticate(connection)
    if caller is None:
        raise Refused(
            "The token is wrong or revoked; check GPUDECK_TOKEN, or run `gpudeck login` again.", 401
        )

    roles: Roles = handler.opt.get("roles", ())
    if not roles:
        raise Refused("This route declares no roles, so no token may use it.", 403)
    if caller.role not in roles:
        needed = " or ".join(_ROLE_NAMES[role] for role in roles)
        actual = _ROLE_NAMES[caller.role]
        raise Refused(f"This needs the token of {needed}, and yours is {actual}'s.", 403)

    connection.scope["user"] = caller
    broker: Broker = connection.app.state["broker"]
    connection.state["privacy"] = broker.privacy_for(caller)
    if connection.scope.get("method") == "GET" and not handler.opt.get("shows_queue"):
        await _check_privacy(connection, broker)


async def require_leader(
    connection: ASGIConnection[Any, Any, Any, Any], _: BaseRouteHandler
) -> None:
    """Refuse with a 503 unless this broker is the leader and has loaded its state.

    The writer makes this check for most routes. This guard is for those that bypass the writer.
    """
    broker: Broker = connection.app.state["broker"]
    broker.writer.peek()


def is_token_still_valid(connection: ASGIConnection[Any, Caller, Any, Any]) -> bool:
    """Check an accepted request again, so that a revoke or a change of privacy ends its stream."""
    broker: Broker = connection.app.state["broker"]
    is_unchanged = connection.state["privacy"] == broker.privacy_for(connection.user)
    return is_unchanged and _authenticate(connection) == connection.user


async def _check_privacy(connection: ASGIConnection[Any, Any, Any, Any], broker: Broker) -> None:
    """Refuse a request whose path names a job or an array that is hidden from the caller.

    The screen of an interactive job is hidden from others whatever the broker's setting.
    """
    caller: Caller = connection.user
    privacy: Privacy = connection.state["privacy"]
    # An array has the id of its first job.
    named = connection.path_params.get("job_id") or connection.path_params.get("array_id")
    if caller.role == "admin" or named is None:
        return
    try:
        job_id = _PATH_ID.validate_python(named)
    except ValidationError:
        raise Refused(f"{named[:40]!r} is not a job's id.") from None
    spec = (await broker.records.job(job_id)).spec
    if spec.request.interactive:
        privacy = Privacy.of(caller, private_jobs=True)
    privacy.check(job_id, spec.owner)


def _authenticate(connection: ASGIConnection[Any, Any, Any, Any]) -> Caller | None:
    """Return the caller that the bearer token stands for, or None if the token is unknown."""
    scheme, _, secret = connection.headers.get("Authorization", "").partition(" ")
    secret = secret.strip()
    if scheme.lower() != "bearer" or not secret:
        raise Refused("No token was sent; set GPUDECK_TOKEN or run `gpudeck login`.", 401)

    login = unquote(read_short_header(connection.headers, USER_HEADER)).strip()
    if not login.isprintable():
        raise Refused(f"{USER_HEADER} must be a login name, without control characters.", 400)

    broker: Broker = connection.app.state["broker"]
    return broker.auth.authenticate(secret, login)
