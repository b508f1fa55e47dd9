"""The errors that gpudeck expects, each worded as a sentence that names the cause and the fix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpudeck.models.base import Problem

_MOST_NAMES_COMPARED = 100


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
    typed = typed.casefold()[:100]
    names = list(by_folded)
    if len(names) > _MOST_NAMES_COMPARED:
        names = _likely_names(typed, names)
    matches = get_close_matches(typed, names, n=1, cutoff=0.6)
    return by_folded[matches[0]] if matches else None


def _likely_names(typed: str, names: list[str]) -> list[str]:
    """Shorten a long list to the names that share most letters and pairs of letters with `typed`.

    Comparing each name in full would take 10 to 25 ms for 1,500 projects, on every submit to a
    project that is not configured.
    """
    pieces = {*typed, *(typed[i : i + 2] for i in range(len(typed) - 1))}

    def likeness(name: str) -> tuple[float, str]:
        shared = [piece for piece in pieces if piece in name]
        # Of equally close names, difflib too chooses the one that sorts last.
        return len(shared) / (len(name) + len(typed) or 1), name

    return sorted(names, key=likeness)[-_MOST_NAMES_COMPARED:]


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return a suggestion to put before a sentence's full stop, or an empty string."""
    match = closest_match(typed, known)
    return f" (did you mean {match!r}?)" if match else ""
