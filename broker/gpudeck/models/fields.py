"""The field types that many models share, each with its limits."""

import posixpath
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from gpudeck import limits
from gpudeck.units import parse_duration, parse_size


def checked_moment(value: datetime) -> datetime:
    """Convert a moment to UTC, and refuse a year that can only be a typing mistake."""
    if not 1971 <= value.year <= 2999:
        raise ValueError("give a date between 1971 and 2999")
    return value.astimezone(UTC)


def _or_text(parse: Callable[[str], float]) -> BeforeValidator:
    def read(value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("give a number, not true or false")
        return parse(value) if isinstance(value, str) else value

    return BeforeValidator(read)


Gib = Annotated[float, Field(ge=0, le=limits.SIZE_GB), _or_text(parse_size)]
Seconds = Annotated[float, Field(ge=0, le=limits.SECONDS), _or_text(parse_duration)]
TimeLimit = Annotated[float, Field(gt=0, le=limits.SECONDS), _or_text(parse_duration)]
Label = Annotated[str, Field(min_length=1, max_length=limits.LABEL_CHARS)]
PathText = Annotated[str, Field(min_length=1, max_length=limits.PATH_CHARS)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# Host and token names appear in URLs and in the names of folders.
Name = Annotated[str, Field(pattern=r"^\w[\w.@+-]*$", max_length=128)]


def _stays_inside(path: str) -> str:
    tidy = posixpath.normpath(path)
    if tidy.startswith("/") or tidy == "." or ".." in path.split("/") or "\0" in path:
        raise ValueError(f"{path!r} is not a path inside the job's folder")
    return tidy


RelativePath = Annotated[PathText, AfterValidator(_stays_inside)]
