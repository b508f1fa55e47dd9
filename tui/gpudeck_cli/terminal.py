"""Writing to the terminal. Data goes to standard output, and all else to standard error.

Every function here takes text as users and jobs gave it, and lets no control code through.
"""

import io
import json
import os
import sys
import textwrap
from contextlib import suppress
from datetime import datetime
from typing import Any, TextIO

from gpudeck.ansi import one_line

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}


def prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller, as with >&-
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may lack a job's characters


def drop_output() -> None:
    """Python flushes standard output once more as it exits, and would complain again."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def line(text: str = "", style: str = "") -> None:
    print(paint(one_line(text), style, sys.stdout))


def wrapped(lead: str, text: str, style: str = "") -> None:
    """On a terminal, a long text goes on under its own start."""
    room = (width() or 0) - len(lead)
    rows = textwrap.wrap(one_line(text), room, break_on_hyphens=False) if room >= 30 else []
    for at, row in enumerate(rows or [text]):
        line((" " * len(lead) if at else lead) + row, style)


def say(text: str, style: str = "") -> None:
    """One line on standard error. Losing it is no reason to fail."""
    sys.stdout.flush()
    with suppress(OSError):
        print(paint(one_line(text), style, sys.stderr), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


def print_json(value: object, *, indent: int | None = 2) -> None:
    """Models, or lists and dicts of them, in ASCII."""
    print(json.dumps(value, indent=indent, default=_for_json))


def _for_json(value: Any) -> object:
    """Times are written as the broker writes them."""
    return value.isoformat() if isinstance(value, datetime) else value.model_dump()


def paint(text: str, style: str, stream: TextIO) -> str:
    if not style or not text or not has_colour(stream):
        return text
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width() -> int | None:
    """The terminal's; None in a pipe, where nothing is cut."""
    from shutil import get_terminal_size

    return get_terminal_size().columns if sys.stdout.isatty() else None
