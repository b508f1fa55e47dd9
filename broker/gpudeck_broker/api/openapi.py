"""Configures the OpenAPI schema, which Litestar generates from the handlers' signatures.

This module adds what a signature does not show: each route's roles, the body of its errors, and the
raw body of an upload. It also corrects the places where Litestar describes a type inexactly.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from litestar import Litestar
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig, ResponseSpec
from litestar.openapi.spec import (
    Components,
    OpenAPIFormat,
    OpenAPIMediaType,
    OpenAPIType,
    Operation,
    RequestBody,
    Schema,
    SecurityScheme,
)
from litestar.routes import HTTPRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from gpudeck.models.base import Failure
from gpudeck.version import __version__
from gpudeck_broker.api.request import is_model
from gpudeck_broker.api.responses import OCTET_STREAM

OPENAPI_CONFIG = OpenAPIConfig(
    title="gpudeck",
    version=__version__,
    components=Components(security_schemes={"token": SecurityScheme(type="http", scheme="bearer")}),
    # Generated clients name their methods by these ids, so a handler's name is part of the API.
    operation_id_creator=lambda handler, _method, _path: handler.handler_name,
)

_FAILURE = ResponseSpec(Failure, description="Why the request failed.", generate_examples=False)
# The entry for 400 replaces Litestar's default, which describes a body that the broker never sends.
_ERROR_RESPONSES: dict[Any, ResponseSpec] = {400: _FAILURE, "4XX": _FAILURE, 503: _FAILURE}


@dataclass
class UploadOperation(Operation):
    """Describes a route that takes raw bytes as its body, which Litestar leaves undocumented."""

    def __post_init__(self) -> None:
        binary = Schema(type=OpenAPIType.STRING, format=OpenAPIFormat.BINARY)
        self.request_body = RequestBody(content={OCTET_STREAM: OpenAPIMediaType(schema=binary)})


def build_schema(app: Litestar) -> dict[str, Any]:
    """Return the schema of an application that was created with `OPENAPI_CONFIG`."""
    handlers: list[HTTPRouteHandler] = []
    for route in app.routes:
        if isinstance(route, HTTPRoute):
            handlers += route.route_handlers
    for handler in handlers:
        _document_handler(handler)

    schema: dict[str, Any] = app.openapi_schema.to_schema()
    schema["components"]["schemas"].update(_describe_models(handlers))
    _allow_overlapping_unions(schema["paths"])
    return schema


def _document_handler(handler: HTTPRouteHandler) -> None:
    """Set a handler's OpenAPI options from its docstring and its roles."""
    summary, _, details = (inspect.getdoc(handler.fn) or "").partition("\n\n")
    if handler.opt.get("public"):
        access = "This route needs no token."
    else:
        access = f"Roles: {', '.join(handler.opt.get('roles', ()))}."
        handler.security = [{"token": []}]
    handler.summary = summary
    handler.description = f"{details}\n\n{access}".strip()
    handler.responses = {**_ERROR_RESPONSES, **(handler.responses or {})}


def _describe_models(handlers: list[HTTPRouteHandler]) -> dict[str, Any]:
    """Return pydantic's own JSON Schema, by name, of each model that the handlers use.

    Litestar's rendering of a model leaves out patterns, the limits of optional fields and the ban
    on unknown fields, and it describes a dictionary of limited size as an array.
    """
    models: set[type[BaseModel]] = set()
    for handler in handlers:
        models.update(_find_models(handler.parsed_return_field.annotation))
        if handler.parsed_data_field is not None:
            models.update(_find_models(handler.parsed_data_field.annotation))
        for response in (handler.responses or {}).values():
            models.update(_find_models(response.data_container))

    _, schema = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    definitions: dict[str, Any] = schema["$defs"]
    return definitions


def _find_models(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the models in an annotation, such as `Job` in `Response[list[Job]]`."""
    if is_model(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from _find_models(argument)


def _allow_overlapping_unions(node: Any) -> None:
    """Change `oneOf` to `anyOf` in the bodies and responses below a node of the schema.

    Litestar writes a union as `oneOf`, which a value may match only once. But an array of one job
    is answered with the fields of both `Job` and `ArraySubmitted`.
    """
    if isinstance(node, dict):
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        for child in node.values():
            _allow_overlapping_unions(child)
