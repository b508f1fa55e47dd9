"""Keeps answers small, since each character of one takes room in a model's context."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from gpudeck.ansi import strip_controls

Answer = dict[str, Any]

LOG_CHARS = 16_000
_LINE_CHARS = 1000
_TEXT_CHARS = 1000
_MOST_ITEMS = 100


class Verbatim(str):
    """Text that has been bounded already."""


def bounded(answer: Answer) -> Answer:
    """As JSON, with what is unknown left out and what is long cut."""
    kept = [(key, value) for key, value in answer.items() if value is not None and value != ()]
    return {clip(key, 100): _bounded(value) for key, value in kept[:_MOST_ITEMS]}


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def some(items: Sequence[Any], most: int) -> tuple[Any, ...]:
    """A tuple, which `bounded` leaves out when it is empty."""
    rest = [f"… and {len(items) - most:,} more"] if len(items) > most else []
    return (*items[:most], *rest)


def showing(count: int, total: int) -> str:
    return f"{count:,} of {total:,}"


def log_end(drawn: str, most_chars: int) -> tuple[Verbatim, bool]:
    """The last whole lines that fit, and whether any was left out."""
    lines = drawn.removesuffix("\n").split("\n") if drawn else []
    kept: list[str] = []
    for line in reversed(lines):
        line = clip(strip_controls(line), _LINE_CHARS)
        if (most_chars := most_chars - len(line) - 1) < 0:
            break
        kept.append(line)
    return Verbatim("\n".join(reversed(kept))), len(kept) < len(lines)


def _bounded(value: Any) -> Any:
    match value:
        case Verbatim():
            return str(value)
        case str():
            return clip(strip_controls(str(value)), _TEXT_CHARS)
        case float():
            return int(value) if value.is_integer() else round(value, 0 if value > 1000 else 2)
        case datetime():
            return value.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        case dict():
            return bounded(value)
        case list() | tuple():
            return [_bounded(item) for item in some(value, _MOST_ITEMS)]
    return value
