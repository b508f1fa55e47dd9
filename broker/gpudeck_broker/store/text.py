"""Values as text that both databases accept."""

import json
import re
from typing import Any

import pydantic_core

Row = tuple[Any, ...]

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")

# ASCII only, which carries NUL and lone surrogates as escapes.
to_json = json.JSONEncoder(separators=(",", ":"), default=pydantic_core.to_jsonable_python).encode


def from_json(text: str) -> Any:
    """Faster than `json.loads`, and equal short strings come back as one object."""
    try:
        return pydantic_core.from_json(text)
    except ValueError:  # a lone surrogate
        return json.loads(text)


def storable(text: str | None) -> str | None:
    """One such character, quoted from a job's output, must not fail everyone's commit."""
    return text and _UNSTORABLE.sub("\ufffd", text)


def project_key(project: str | None) -> str | None:
    return project and storable(project.casefold())
