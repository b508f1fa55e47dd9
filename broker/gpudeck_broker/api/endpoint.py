"""Declares a route. Its function's annotations say how the path, query and body are read.

Litestar would read them too, but pydantic's own errors make better sentences, and the same models
give the OpenAPI schema.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, get_type_hints
from urllib.parse import parse_qsl

from litestar import HttpMethod, Response
from litestar.handlers import HTTPRouteHandler
from pydantic import BaseModel

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.models.access import Role
from gpudeck.models.agent import PROTOCOL, Sender
from gpudeck.models.validation import validated
from gpudeck_broker.api import bodies
from gpudeck_broker.api.call import AnyRequest, Call
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.sessions import check_protocol
from gpudeck_broker.service.timings import Stopwatch
from gpudeck_broker.service.views import encode

Function = Callable[..., Awaitable[Any]]
Roles = tuple[Role, ...]

NO_TOKEN: Roles = ()
ADMINS: Roles = ("admin",)
USERS: Roles = ("admin", "user")
READERS: Roles = ("admin", "user", "viewer")
AGENTS: Roles = ("admin", "agent")
EVERYONE: Roles = ("admin", "user", "viewer", "agent")

JSON = "application/json"


@dataclass
class Endpoint:
    method: str
    path: str
    function: Function
    answer: Any
    """The type of its JSON, or else its media type."""
    roles: Roles
    most_bytes: int | None
    hints: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.hints = get_type_hints(self.function)

    def handler(self, broker: Broker) -> HTTPRouteHandler:
        async def handle(request: AnyRequest) -> Response[Any]:
            call = Call(broker, request, Stopwatch())
            if self.roles:
                call.admit(self.roles)
            result = await self.function(call, **await self._arguments(call))
            return result if isinstance(result, Response) else json_response(result)

        return HTTPRouteHandler(
            self.path.replace("}", ":str}"),
            http_method=HttpMethod(self.method),
            status_code=200,
            request_max_body_size=self.most_bytes,
        )(handle)

    async def _arguments(self, call: Call) -> dict[str, Any]:
        arguments = {
            name: _read_id(text) if self.hints[name] is int else text
            for name, text in call.request.path_params.items()
        }
        if model := self.hints.get("query"):
            arguments["query"] = validated(model, _query(call.request.scope["query_string"]))
        if model := self.hints.get("body"):
            arguments["body"] = _body(model, await call.read())
        return arguments


class Routes(list[Endpoint]):
    def __call__(
        self,
        method: str,
        path: str,
        answer: Any,
        roles: Roles = READERS,
        *,
        most_bytes: int | None = limits.REQUEST_BYTES,
    ) -> Callable[[Function], Function]:
        def declare(function: Function) -> Function:
            self.append(Endpoint(method, path, function, answer, roles, most_bytes))
            return function

        return declare


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response[Any]:
    return Response(encode(content), media_type=JSON, status_code=status, headers=headers)


def _read_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise Refused(f"{text[:40]!r} is not an id; give a number, like 7.", 404)
    return int(text)


def _query(raw: bytes) -> dict[str, str]:
    """An empty value is no value. A name given twice has its values joined by a comma."""
    values: dict[str, str] = {}
    for name, value in parse_qsl(raw.decode(errors="replace")):
        if "\0" in value:
            raise Refused(f"{name[:100]!r} holds a NUL character; remove it.")
        values[name] = f"{values[name]},{value}" if name in values else value
    return values


def _body(model: Any, raw: bytes) -> Any:
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        if isinstance(fields := bodies.parse(raw), dict):
            return fields
        raise Refused("The body must be an object of named fields.")
    from_agent = issubclass(model, Sender)
    data = bodies.parse(raw, from_agent=from_agent)
    try:
        return validated(model, data)
    except Refused:
        if from_agent and isinstance(data, dict):
            check_protocol(data.get("protocol", PROTOCOL))
        raise
