"""Reads what a request carries: its JSON body, its idempotency key and its short headers.

A handler declares its body as `data: JSONBody[Model]`. Litestar then decodes the body with
`ApiRequest.json`, which enforces the limits that hold for all bodies, and builds the model with the
decoder of `BodyValidationPlugin`. No error repeats a value from a body, since it may be a secret.
"""

import hashlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from litestar import Request
from litestar.datastructures import Headers, State
from litestar.exceptions import InternalServerException
from litestar.plugins.pydantic import PydanticInitPlugin
from pydantic import BaseModel

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.agent import PROTOCOL, Report, Sender
from gpudeck.models.validation import validated
from gpudeck_broker.service.idempotency import IdempotencyKey
from gpudeck_broker.service.metrics import Stopwatch
from gpudeck_broker.service.privacy import Privacy
from gpudeck_broker.service.sessions import check_protocol

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_TOO_DEEP = f"The body is nested more than {limits.JSON_DEPTH} deep, which no request needs."


class ApiRequest(Request[Caller, None, State]):
    """A request to the broker. `user` is the caller that the guard identified by the token."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Started before the body is read, so that a submit's timings include its validation.
        self.stopwatch = Stopwatch()

    @property
    def privacy(self) -> Privacy:
        """What the caller may see of other people's jobs."""
        privacy: Privacy = self.state["privacy"]
        return privacy

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Yield the body in chunks. A client that hangs up is not a fault of the broker."""
        try:
            async for chunk in super().stream():
                yield chunk
        except InternalServerException:
            raise Refused("The request was interrupted.", 400) from None

    async def body(self) -> bytes:
        """Return the whole body. Where a route takes JSON, no body counts as an empty object."""
        body = await super().body()
        if not body and self.route_handler.parsed_data_field is not None:
            return b"{}"
        return body

    async def json(self) -> Any:
        """Decode the body, and refuse at once what no request may hold."""
        body = await self.body()
        value = _decode_json(body)
        expected = self.route_handler.parsed_data_field

        # An agent repeats its report until it is accepted, so odd text in it must not be refused.
        if expected is not None and expected.is_subclass_of(Sender):
            return value

        # Searching the bytes first spares almost every request a walk through the decoded value.
        if body.count(b"[") + body.count(b"{") > limits.JSON_DEPTH:
            _check_depth(value)
        if b"\\u0000" in body:
            _check_no_nul(value)

        if expected is not None and expected.is_mapping and not isinstance(value, dict):
            raise Refused("The body must be an object of named fields.")
        return value

    async def idempotency_key(self) -> IdempotencyKey | None:
        """Return the `Idempotency-Key` header, tied to the caller and to this path and body."""
        key = read_short_header(self.headers, "Idempotency-Key")
        if not key:
            return None
        content = self.scope["path"].encode() + b" " + await super().body()
        return IdempotencyKey(self.user.name, key, hashlib.sha256(content).hexdigest()[:32])


class BodyValidationPlugin(PydanticInitPlugin):
    """Litestar's pydantic support, with gpudeck's error sentences in place of pydantic's."""

    @classmethod
    def decoders(
        cls, validate_strict: bool = False
    ) -> list[tuple[Callable[[Any], bool], Callable[[Any, Any], Any]]]:
        return [(is_model, _validate_body)]


def read_short_header(headers: Headers, name: str) -> str:
    """Return a header whose value gets stored, or "" for none. A long value is refused."""
    value = headers.get(name, "")
    if len(value) > limits.LABEL_CHARS:
        raise Refused(f"{name} can have at most {limits.LABEL_CHARS} characters.", 400)
    return value


def is_model(annotation: Any) -> bool:
    """Say whether an annotation is a pydantic model."""
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _validate_body(model: type[BaseModel], data: Any) -> BaseModel:
    """Build a model from a decoded body, or raise `Refused` with a problem for each bad field.

    The decoded body of an agent's report is emptied.
    """
    try:
        body = validated(model, data)
    except Refused:
        # An agent of another protocol needs to hear of the protocol, not of fields that differ.
        if issubclass(model, Sender) and isinstance(data, dict):
            check_protocol(data.get("protocol", PROTOCOL))
        raise
    if isinstance(body, Report):
        data.clear()  # Litestar would keep it for as long as the agent waits for orders
    return body


def _decode_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body.removeprefix(_BYTE_ORDER_MARK).strip() or b"{}")
    except RecursionError:
        raise Refused(_TOO_DEEP, 400) from None
    except ValueError as error:
        cause = _explain_json_error(error, body)
        raise Refused(f"The body is not valid JSON: {cause}.", 400) from None


def _explain_json_error(error: ValueError, body: bytes) -> str:
    """Word msgspec's error as a clause, naming the cause where its own message does not."""
    text = str(error).removeprefix("JSON is malformed: ")
    if "invalid character" in text and (b"NaN" in body or b"Infinity" in body):
        return "NaN and Infinity are not valid JSON numbers"
    if "surrogate" in text or ("truncated" in text and b"\\ud" in body.lower()):
        return "it holds a lone surrogate, which is not text"
    if text.startswith("JSON"):
        return text
    return text[0].lower() + text[1:]


def _check_depth(value: Any) -> None:
    """Refuse a value that is nested too deeply, walking it level by level without recursion."""
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.JSON_DEPTH):
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if type(container) is dict else container)
        containers = [child for child in children if type(child) in (dict, list)]
        if not containers:
            return
    raise Refused(_TOO_DEEP, 400)


def _check_no_nul(value: Any) -> None:
    """Refuse a body with a NUL character anywhere, and name the top-level field at fault."""
    if not isinstance(value, dict):
        return
    for name, content in value.items():
        if _has_nul(name) or _has_nul(content):
            raise Refused(
                f"{name[:100]!r} holds a NUL character, which no command or path can; remove it."
            )


def _has_nul(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_nul([*value.keys(), *value.values()])
    if isinstance(value, list):
        return any(map(_has_nul, value))
    return isinstance(value, str) and "\0" in value
