"""Reads a JSON body, refusing at once what no request may hold."""

from typing import Any

import msgspec

from gpudeck import limits
from gpudeck.errors import Refused

_TOO_DEEP = f"The body is nested more than {limits.JSON_DEPTH} deep, which no request needs."


def parse(body: bytes, *, from_agent: bool = False) -> Any:
    """An empty body is an empty object."""
    try:
        value = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
    except RecursionError:
        raise Refused(_TOO_DEEP, 400) from None
    except ValueError as error:
        raise Refused(f"The body is not valid JSON: {_cause(error, body)}.", 400) from None
    # An agent repeats its report until it is taken, so odd text in it must not be refused.
    if from_agent:
        return value
    if body.count(b"[") + body.count(b"{") > limits.JSON_DEPTH:
        _check_depth(value)
    if b"\\u0000" in body and (field := _field_with_nul(value)):
        raise Refused(f"{field} holds a NUL character, which no command or path can; remove it.")
    return value


def _cause(error: ValueError, body: bytes) -> str:
    text = str(error).removeprefix("JSON is malformed: ")
    if "invalid character" in text and (b"NaN" in body or b"Infinity" in body):
        return "NaN and Infinity are not numbers there"
    if "surrogate" in text or ("truncated" in text and b"\\ud" in body.lower()):
        return "it holds a lone surrogate, which is not text"
    return text if text.startswith("JSON") else text[0].lower() + text[1:]


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.JSON_DEPTH):
        inner = (item for box in level for item in (box.values() if type(box) is dict else box))
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            return
    raise Refused(_TOO_DEEP, 400)


def _field_with_nul(value: Any) -> str | None:
    if not isinstance(value, dict):
        return None
    return next((repr(k[:100]) for k, v in value.items() if _has_nul([k, v])), None)


def _has_nul(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_nul([*value, *value.values()])
    if isinstance(value, list):
        return any(map(_has_nul, value))
    return isinstance(value, str) and "\0" in value
