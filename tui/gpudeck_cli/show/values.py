"""Small values in the words that every command uses for them."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby
from typing import TYPE_CHECKING

from gpudeck.units import format_duration

if TYPE_CHECKING:
    from gpudeck.models.job import Etas

_MOST_RANGES = 12


def moment(when: datetime | None) -> str | None:
    return when.astimezone().strftime("%Y-%m-%d %H:%M:%S") if when else None


def seconds_between(start: datetime, end: datetime | None = None) -> float:
    return ((end or datetime.now(UTC)) - start).total_seconds()


def dated(when: datetime | None) -> str | None:
    return f"{moment(when)} ({format_duration(seconds_between(when))} ago)" if when else None


def percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.0f}%"


def cards(indices: Iterable[int] | None) -> str:
    return ",".join(map(str, indices or ()))


def place(host: str | None, indices: Iterable[int] | None) -> str | None:
    return host and f"{host}:{cards(indices)}".removesuffix(":")


def id_ranges(ids: Iterable[int]) -> list[str]:
    runs = groupby(enumerate(sorted(set(ids))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]


def some_ids(ids: Iterable[int]) -> str:
    ranges = id_ranges(ids)
    return " ".join(ranges[:_MOST_RANGES]) + (" …" if len(ranges) > _MOST_RANGES else "")


def soon(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return "now" if seconds < 0.5 else f"in {format_duration(seconds)}"


def eta_fields(etas: Etas) -> list[tuple[str, str | None]]:
    return [
        ("Starts", soon(etas.eta_start_p50_s)),
        ("Run time", _band(etas.eta_p50_s, etas.eta_p90_s)),
        ("Time left", _band(etas.eta_remaining_p50_s, etas.eta_remaining_p90_s)),
        ("Finishes", soon(etas.eta_finish_p50_s)),
        ("ETA basis", etas.eta_basis),
    ]


def _band(likely: float | None, late: float | None) -> str | None:
    if likely is None:
        return None
    differs = late is not None and format_duration(late) != format_duration(likely)
    bound = f", 9 times in 10 under {format_duration(late)}" if differs else ""
    return f"about {format_duration(likely)}{bound}"
