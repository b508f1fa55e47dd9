"""The types of the handlers' parameters, and the check of a request's path and query against them.

Handlers declare parameters in Litestar's way, and Litestar injects and documents them. But its own
errors repeat the whole URL and do not say what to type instead, and it cannot read forms such as
`since=2h`. So `validate_parameters` first passes the same annotations through pydantic, which gives
queries the error sentences that bodies have.
"""

import inspect
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

from annotated_types import Interval
from litestar import Request
from litestar.di import NamedDependency
from litestar.params import PathParameter, QueryParameter, SkipValidation
from pydantic import BeforeValidator, Field, create_model

from gpudeck import limits
from gpudeck.errors import BadValue, Refused, did_you_mean
from gpudeck.models.base import Message
from gpudeck.models.state import State
from gpudeck.models.validation import validated
from gpudeck.units import parse_moment
from gpudeck_broker.service.broker import Broker

# More handlers than the API has. The caches are bounded because an entry keeps its broker alive.
_CACHED_HANDLERS = 128


def _parse_time(text: str) -> float:
    """Read an ISO time or an age as seconds since the epoch."""
    # A "+" before an offset arrives as a space unless the client escaped it.
    if "T" in text:
        text = text.replace(" ", "+")
    return parse_moment(text, time.time()).timestamp()


def _split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _parse_states(text: str) -> list[str]:
    names = _split_commas(text.lower())
    known = [state.value for state in State]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" (there are: {', '.join(known)})"
            raise BadValue(f"{name[:40]!r} is not a state{hint}")
    return names


InjectedBroker = NamedDependency[SkipValidation[Broker]]

# The path declares an id as `{job_id:str}`. With `:int`, Litestar's router would answer a bad id
# before the token is checked, and would say only that there is no such route.
PathId = Annotated[int, PathParameter(schema_extra={"minimum": 1, "maximum": limits.LARGEST_ID})]

# Limits are given as `Interval`, which both Litestar and pydantic read.
WholeNumber = Annotated[int, Interval(ge=0, le=limits.LARGEST_ID)]
LineCount = Annotated[int, Interval(ge=1, le=10_000)]

PageSize = Annotated[int, Interval(ge=0, le=limits.PAGE_SIZE), QueryParameter()]
WaitSeconds = Annotated[
    float,
    Interval(ge=0, le=60),
    QueryParameter(description="How many seconds the broker may wait before it answers."),
]
AttemptNumber = Annotated[
    WholeNumber | None,
    QueryParameter(description="The attempt, counted from 0. Default: the latest."),
]
Rank = Annotated[
    WholeNumber, QueryParameter(description="The host of a multi-node job, counted from 0.")
]
Timestamp = Annotated[
    float | None,
    BeforeValidator(_parse_time),
    QueryParameter(
        description="An ISO time, or an age like 2h.",
        schema_extra={"type": "string", "oneOf": None},
    ),
]
IdList = Annotated[
    list[WholeNumber] | None,
    Field(max_length=1000),
    BeforeValidator(_split_commas),
    QueryParameter(description="Comma-separated ids."),
]
StateList = Annotated[
    list[State] | None,
    BeforeValidator(_parse_states),
    QueryParameter(description="Comma-separated states."),
]


async def validate_parameters(request: Request[Any, Any, Any]) -> None:
    """Refuse a bad id or query, and leave the good values in the plain form that Litestar reads.

    Runs after the guard and before Litestar extracts the handler's arguments. A query parameter
    that the handler does not declare is ignored.
    """
    scope = request.scope
    function = request.route_handler.fn

    for name in _find_path_ids(function):
        number = _parse_id(scope["path_params"][name])
        # The router caches this dictionary between requests, so it is replaced and not changed.
        scope["path_params"] = scope["path_params"] | {name: str(number)}

    query_model = _build_query_model(function)
    if query_model is not None:
        query = validated(query_model, _parse_query(scope["query_string"]))
        if scope["query_string"]:
            values = query.model_dump(mode="json", exclude_unset=True)
            scope["query_string"] = urlencode(values, doseq=True).encode()


@lru_cache(maxsize=_CACHED_HANDLERS)
def _find_path_ids(function: Callable[..., Any]) -> list[str]:
    """Return the names of a handler's parameters that are ids in the path."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.annotation is PathId]


@lru_cache(maxsize=_CACHED_HANDLERS)
def _build_query_model(function: Callable[..., Any]) -> type[Message] | None:
    """Build a model with a field for each of a handler's query parameters, if it has any."""
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        markers = getattr(parameter.annotation, "__metadata__", ())
        if any(isinstance(marker, QueryParameter) for marker in markers):
            is_required = parameter.default is parameter.empty
            fields[name] = (parameter.annotation, ... if is_required else parameter.default)
    if not fields:
        return None
    return create_model("Query", __base__=Message, **fields)


def _parse_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise Refused(f"{text[:40]!r} is not an id; give a number, like 7.", 404)
    return int(text)


def _parse_query(query_string: bytes) -> dict[str, str]:
    """Parse a query string, dropping empty values and joining a repeated name's with commas."""
    values: dict[str, str] = {}
    for name, value in parse_qsl(query_string.decode(errors="replace")):
        if "\0" in value:
            raise Refused(f"{name[:100]!r} holds a NUL character; remove it.")
        values[name] = f"{values[name]},{value}" if name in values else value
    return values
