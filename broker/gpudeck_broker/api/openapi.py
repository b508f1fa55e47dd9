"""The OpenAPI schema, from the endpoints and the models that they read and write."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import TypeAdapter

from gpudeck import limits
from gpudeck.models.base import Failure
from gpudeck.version import __version__
from gpudeck_broker.api.endpoint import JSON, Endpoint
from gpudeck_broker.api.streams import BYTES

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_BINARY = {"type": "string", "format": "binary"}


def describe(endpoints: Sequence[Endpoint]) -> Schema:
    models = _Models()
    paths: dict[str, Schema] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, models)
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpudeck", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": dict(sorted(models.items())),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


class _Models(dict[str, Schema]):
    def schema_of(self, kind: Any) -> Schema:
        # Inside a list, a model is given by reference rather than in place.
        schema = TypeAdapter(list[kind]).json_schema(ref_template=_REFERENCE)
        self.update(schema.get("$defs", {}))
        return dict(schema["items"])


def _operation(endpoint: Endpoint, models: _Models) -> Schema:
    summary, _, more = (inspect.getdoc(endpoint.function) or "").partition("\n\n")
    roles = f"Roles: {', '.join(endpoint.roles)}." if endpoint.roles else "It takes no token."
    failure = {"description": "Why not.", "content": _content(Failure, models)}
    operation = {
        "operationId": endpoint.function.__name__,
        "summary": summary,
        "description": f"{more}\n\n{roles}".strip(),
        "security": [{"token": []}] if endpoint.roles else [],
        "parameters": _path_parameters(endpoint) + _query_parameters(endpoint),
        "responses": {
            "2XX": {"description": "Done.", "content": _content(endpoint.answer, models)},
            "4XX": failure,
            "503": failure,
        },
    }
    if body := endpoint.hints.get("body", BYTES if endpoint.method == "PUT" else None):
        operation["requestBody"] = {"content": _content(body, models)}
    return operation


def _content(kind: Any, models: _Models) -> Schema:
    if isinstance(kind, str):
        return {kind: {"schema": {"type": "string"} if kind.startswith("text/") else _BINARY}}
    if isinstance(kind, tuple):
        media_type, event = kind
        return {media_type: {"schema": {"type": "string"}, "x-data": models.schema_of(event)}}
    return {JSON: {"schema": models.schema_of(kind)}}


def _path_parameters(endpoint: Endpoint) -> list[Schema]:
    def schema(hint: Any) -> Schema:
        if hint is int:
            return {"type": "integer", "minimum": 1, "maximum": limits.LARGEST_ID}
        return {"type": "string", **({"enum": list(get_args(hint))} if get_args(hint) else {})}

    return [
        {"name": name, "in": "path", "required": True, "schema": schema(endpoint.hints[name])}
        for name in re.findall(r"\{(\w+)\}", endpoint.path)
    ]


def _query_parameters(endpoint: Endpoint) -> list[Schema]:
    if not (model := endpoint.hints.get("query")):
        return []
    whole = model.model_json_schema()
    required = whole.get("required", [])
    return [
        {"name": name, "in": "query", "required": name in required, "schema": _given(schema)}
        for name, schema in whole["properties"].items()
    ]


def _given(schema: Schema) -> Schema:
    """A query has no null and no list: such a default means that the parameter is left out."""
    plain = {**schema, **schema.get("anyOf", [{}])[0]}
    return {k: v for k, v in plain.items() if k not in ("anyOf", "title") and v not in (None, [])}
