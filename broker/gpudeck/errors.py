"""The errors that gpudeck expects, each worded as a sentence that names the cause and the fix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpudeck.models.base import Problem


class GpudeckError(Exception):
    """The base of every expected failure. Its text is fit to show to a user."""


class BadValue(GpudeckError, ValueError):
    """A typed value could not be read. This is a ValueError, so that validators may raise it."""


class Unreachable(GpudeckError):
    """No broker answered, or it cannot serve just now. Trying again may work."""


class Refused(GpudeckError):
    """The broker, or a check before it, said no. `problems` has each fault with its field."""

    def __init__(self, detail: str, status: int = 422, problems: Sequence[Problem] = ()) -> None:
        super().__init__(detail)
        self.status = status
        self.problems = list(problems)


def needs_extra(what: str, extra: str) -> str:
    """Word the error for a missing optional dependency.

    gpudeck is on no package index, so the advice names a clone.
    """
    return f"{what} needs the extra {extra!r}; in a clone of gpudeck, run: pip install '.[{extra}]'"


def closest_match(typed: str, known: Iterable[str]) -> str | None:
    """Return the known name that a typing mistake most likely stands for, if any is close."""
    from difflib import get_close_matches

    by_folded = {name.casefold(): name for name in known}
    matches = get_close_matches(typed.casefold()[:100], by_folded, n=1, cutoff=0.6)
    return by_folded[matches[0]] if matches else None


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return a suggestion to put before a sentence's full stop, or an empty string."""
    match = closest_match(typed, known)
    return f" (did you mean {match!r}?)" if match else ""
