"""Builds the Litestar application from the controllers and the rules that all routes share."""

import asyncio
from functools import cache
from typing import Any

from litestar import Litestar, Request, get
from litestar.datastructures import State
from litestar.di import Provide
from litestar.openapi import OpenAPIConfig
from litestar.types import Message, Scope

from gpudeck import limits
from gpudeck.connection import VERSION_HEADER
from gpudeck.version import __version__
from gpudeck_broker.api.controllers import CONTROLLERS
from gpudeck_broker.api.errors import handle_exception
from gpudeck_broker.api.guards import ALL_ROLES, require_token
from gpudeck_broker.api.openapi import OPENAPI_CONFIG, build_schema
from gpudeck_broker.api.parameters import validate_parameters
from gpudeck_broker.api.request import ApiRequest, BodyValidationPlugin
from gpudeck_broker.service.broker import Broker

_VERSION_HEADER_LINE = (VERSION_HEADER.lower().encode(), __version__.encode())


def create_app(broker: Broker, openapi_config: OpenAPIConfig | None = None) -> Litestar:
    """Create the application that serves a broker.

    Given an `openapi_config`, Litestar mounts routes of its own: documentation pages that load
    scripts from other sites, and a catch-all. The application that is served therefore has no such
    config. The schema comes from a second one, which has the config and is never served.
    """

    async def provide_broker() -> Broker:
        return broker

    async def before_request(request: Request[Any, Any, Any]) -> None:
        """Let a request wait its turn if its route has `queued_as`, and check its query."""
        kind = request.route_handler.opt.get("queued_as")
        if kind:
            await broker.background.wait_for_turn(kind)
        await validate_parameters(request)

    @cache
    def load_schema() -> dict[str, Any]:
        return build_schema(create_app(broker, OPENAPI_CONFIG))

    @get("/openapi.json", roles=ALL_ROLES, include_in_schema=False)
    async def get_schema() -> dict[str, Any]:
        return await asyncio.to_thread(load_schema)

    return Litestar(
        route_handlers=[*CONTROLLERS, get_schema],
        guards=[require_token],
        before_request=before_request,
        # Litestar resolves two or more dependencies of a handler in a task group, which costs
        # several turns of the event loop. What belongs to one request is on `ApiRequest` instead.
        dependencies={"broker": Provide(provide_broker)},
        # Guards take no dependencies, so they find the broker here.
        state=State({"broker": broker}),
        request_class=ApiRequest,
        request_max_body_size=limits.REQUEST_BYTES,
        plugins=[BodyValidationPlugin()],
        exception_handlers={Exception: handle_exception},
        before_send=[_add_version_header],
        openapi_config=openapi_config,
        logging_config=None,
    )


async def _add_version_header(message: Message, scope: Scope) -> None:
    """Mark every response, errors included, so that a client knows that it reached a broker."""
    if message["type"] == "http.response.start":
        message["headers"] = [*message["headers"], _VERSION_HEADER_LINE]
