"""Writes to the terminal: data to standard output, and everything else to standard error.

The functions that print text take it as users and jobs gave it, and let no control code through.
Only `write_bytes` passes a job's output on unchanged.
"""

import json
import os
import sys
import textwrap
from contextlib import suppress
from datetime import datetime
from typing import Any, TextIO

from gpudeck.ansi import one_line
from gpudeck.errors import GpudeckError

_ANSI_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}
_NARROWEST_WRAP = 30


def print_line(text: str = "", style: str = "") -> None:
    """Print one line of data on standard output."""
    print(colourize(one_line(text), style, sys.stdout))


def print_wrapped(prefix: str, text: str, style: str = "") -> None:
    """Print `text` after `prefix`. On a terminal, long text wraps with a hanging indent."""
    available = (terminal_width() or 0) - len(prefix)
    rows = []
    if available >= _NARROWEST_WRAP:
        rows = textwrap.wrap(one_line(text), available, break_on_hyphens=False)
    first, *rest = rows or [text]
    print_line(prefix + first, style)
    for row in rest:
        print_line(" " * len(prefix) + row, style)


def print_note(text: str, style: str = "") -> None:
    """Print one line for the user on standard error. Losing the line is no reason to fail."""
    sys.stdout.flush()
    with suppress(OSError):
        print(colourize(one_line(text), style, sys.stderr), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    print_note(f"Warning: {text}", "yellow")


def print_json(value: object, *, indent: int | None = 2) -> None:
    """Print a model, or lists and dicts of models, as JSON in ASCII."""
    print(json.dumps(value, indent=indent, default=_to_json))


def write_bytes(data: bytes) -> None:
    """Write bytes to standard output unchanged, and flush them."""
    sys.stdout.flush()
    rest = memoryview(data)
    while rest:  # with PYTHONUNBUFFERED the stream is raw, and may take only a part
        rest = rest[sys.stdout.buffer.write(rest) or 0 :]
    sys.stdout.buffer.flush()


def colourize(text: str, style: str, stream: TextIO) -> str:
    """Return `text` in an ANSI style, or unchanged if `stream` shows no colour."""
    if not style or not text or not has_colour(stream):
        return text
    return f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m"


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def terminal_width() -> int | None:
    """Return the terminal's width in columns, or None in a pipe, where nothing is cut."""
    from shutil import get_terminal_size

    return get_terminal_size().columns if sys.stdout.isatty() else None


def has_terminal() -> bool:
    """Tell whether standard input and output are both a terminal."""
    return sys.stdin.isatty() and sys.stdout.isatty()


def require_cockpit_terminal() -> None:
    """Raise an error unless the cockpit would have a terminal to draw on and read from."""
    if not has_terminal():
        raise GpudeckError("The cockpit needs a terminal; in a script, use `gpudeck list`.")


def _to_json(value: Any) -> object:
    """Convert a model or a time for `json.dumps`. Times are written as the broker writes them."""
    return value.isoformat() if isinstance(value, datetime) else value.model_dump()
