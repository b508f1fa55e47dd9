"""The Litestar application."""

from functools import cache
from typing import Any

from litestar import Litestar
from litestar.types import Message, Scope

from gpudeck.models.access import VERSION_HEADER
from gpudeck.version import __version__
from gpudeck_broker.api import openapi
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import EVERYONE, Routes
from gpudeck_broker.api.failures import answer_failure
from gpudeck_broker.api.routes import ENDPOINTS
from gpudeck_broker.service.broker import Broker

route = Routes()

_SIGNATURE = (VERSION_HEADER.lower().encode(), __version__.encode())


def create_app(broker: Broker) -> Litestar:
    return Litestar(
        [endpoint.handler(broker) for endpoint in (*ENDPOINTS, *route)],
        exception_handlers={Exception: answer_failure},
        before_send=[_sign],
        openapi_config=None,
        logging_config=None,
    )


@route("GET", "/openapi.json", dict[str, Any], EVERYONE)
async def get_schema(call: Call) -> Any:
    return _schema()


@cache
def _schema() -> openapi.Schema:
    return openapi.describe(ENDPOINTS)


async def _sign(message: Message, scope: Scope) -> None:
    if message["type"] == "http.response.start":
        message["headers"] = [*message["headers"], _SIGNATURE]
