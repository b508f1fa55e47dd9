"""Reads sizes and times as people type them, and writes them as people read them."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from gpudeck.errors import BadValue

GIB = 2**30

_NUMBER = r"(?:\d{1,15}(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])i?b?|(b))?", re.ASCII)
_GIB_PER = {"b": 2**-30, "k": 2**-20, "m": 2**-10, "g": 1, "t": 2**10}
_PART = rf"({_NUMBER})\s*(w(?:eeks?)?|d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"  # noqa: E501
_CLOCK = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]?\d):([0-5]?\d)", re.ASCII)
_SECONDS_PER = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def parse_size(text: str) -> float:
    """Read a size as GiB. As in nvidia-smi and on a card's box, `16 GB` means 16 GiB."""
    match = _SIZE.fullmatch(_tidy(text))
    if not match:
        raise BadValue(f"{text!r} is not a size; write it like 16G, 1.5G or 500M")
    return float(match[1]) * _GIB_PER[match[2] or match[3] or "g"]


def parse_duration(text: str) -> float:
    """Read a length of time as seconds.

    `1:30` is refused, since Slurm reads it as 90 seconds and people as 90 minutes.
    """
    tidy = _tidy(text)
    if re.fullmatch(_NUMBER, tidy):
        return float(tidy)
    clock = _CLOCK.fullmatch(tidy)
    if clock:
        parts = zip(clock.groups(), "dhms", strict=True)
        return float(sum(int(count or 0) * _SECONDS_PER[unit] for count, unit in parts))
    if re.fullmatch(f"(?:{_PART})+", tidy):
        return sum(float(n) * _SECONDS_PER[unit[0]] for n, unit in re.findall(_PART, tidy))
    raise BadValue(f"{text!r} is not a length of time; write it like 90m, 1h30m or 01:30:00")


def parse_moment(text: str, now: float, *, ahead: bool = False) -> datetime:
    """Read an ISO date, a time of day, or a length of time from `now`.

    A time without an offset is local. `ahead` chooses the future over the past.
    """
    try:
        if clock := re.fullmatch(r"\s*(\d\d?):(\d\d)\s*", text, re.ASCII):
            return _time_of_day(int(clock[1]), int(clock[2]), now, ahead)
        if re.match(r"\s*\d{4}-\d\d-", text):
            return datetime.fromisoformat(text.strip()).astimezone(UTC)
        seconds = parse_duration(text)
        return datetime.fromtimestamp(now + seconds if ahead else max(0, now - seconds), UTC)
    except (ValueError, OverflowError, OSError):
        raise BadValue(
            f"{text!r} is not a time; write it like 2h, 18:00 or 2031-05-01T18:00"
        ) from None


def parse_start(text: str, now: float) -> datetime:
    """Read when a period begins: `now`, `fri 09:00`, `tomorrow 9:00`, or as `parse_moment` does.

    A local time that a change of the clocks skips or repeats is refused, since either guess would
    be an hour off for somebody.
    """
    tidy = _tidy(text)
    if tidy == "now":
        return datetime.fromtimestamp(now, UTC)
    try:
        wall = _wall_time(tidy, now)
        if wall is None or wall.tzinfo:
            return parse_moment(text, now, ahead=True)
        # `timestamp` reads a skipped time by the offset before the change, unless `fold` is set.
        first, second = (wall.replace(fold=fold).timestamp() for fold in (0, 1))
        moment, other = (datetime.fromtimestamp(each, UTC) for each in (first, second))
    except (ValueError, OverflowError, OSError):
        raise BadValue(
            f"{text!r} is not a time; write it like 2h, 18:00, 'fri 09:00' or 2031-05-01T18:00"
        ) from None
    if first > second:
        raise BadValue(f"the clocks skip {wall:%H:%M} on {wall:%Y-%m-%d}; give another time")
    if first < second:
        both = " or ".join(
            each.astimezone().isoformat(timespec="minutes") for each in (moment, other)
        )
        raise BadValue(f"the clocks show {wall:%H:%M} twice that night; write {both}")
    return moment


def _wall_time(tidy: str, now: float) -> datetime | None:
    """Return the date and time of day that a text names, or None for a length of time."""
    if re.match(r"\d{4}-\d\d-", tidy):
        return datetime.fromisoformat(tidy.upper())
    named = re.fullmatch(r"(?:([a-z]{3,9}) )?(\d\d?):(\d\d)", tidy, re.ASCII)
    if not named:
        return None
    here = datetime.fromtimestamp(now, UTC).astimezone().replace(tzinfo=None)
    today = here.replace(hour=int(named[2]), minute=int(named[3]), second=0, microsecond=0)
    day = named[1] or ""
    if day in ("today", "tomorrow"):
        return today + timedelta(days=day == "tomorrow")
    coming = (today + timedelta(days=days) for days in range(8))
    for wall in coming:
        if wall > here and _WEEKDAYS[wall.weekday()].startswith(day):
            return wall
    raise ValueError(day)


def _time_of_day(hour: int, minute: int, now: float, ahead: bool) -> datetime:
    """Return the next moment at which the local clock shows this time, or the last."""
    here = datetime.fromtimestamp(now, UTC).astimezone().replace(tzinfo=None)
    moment = here.replace(hour=hour, minute=minute, second=0, microsecond=0)
    if ahead != (moment > here):
        moment += timedelta(days=1 if ahead else -1)
    return moment.astimezone(UTC)


def format_size(gib: float | None) -> str:
    """Write a size with one unit, like 512M or 1.5G."""
    if gib is None:
        return "–"
    if 0 < gib < 1:
        unit = next((unit for unit in "mk" if gib >= _GIB_PER[unit]), "b")
        return f"{gib / _GIB_PER[unit]:.0f}{unit.upper()}"
    return f"{gib:.1f}".removesuffix(".0") + "G"


def format_duration(seconds: float | None) -> str:
    """Write a length of time in its two largest units: 45s, 3m05s, 2h10m, 3d04h."""
    if seconds is None:
        return "–"
    whole = max(0, round(seconds))
    for large, small in ("dh", "hm", "ms"):
        count, rest = divmod(whole, _SECONDS_PER[large])
        if count:
            minor = rest // _SECONDS_PER[small]
            return f"{count}{large}{minor:02}{small}" if minor else f"{count}{large}"
    return f"{whole}s"


def plural(count: float, noun: str) -> str:
    """Write a count with its noun: `1 job`, `1,200 jobs`."""
    return f"{count:,.10g} {noun}" + ("" if count == 1 else "s")


def first_few(texts: Sequence[str], most: int) -> str:
    """List at most `most` texts, and count the rest: `a, b and 3 more`."""
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def join_first(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join at most `most` items and count the rest, as in "a, b and 3 more"."""
    text = separator.join(items[:most])
    if len(items) <= most:
        return text
    return f"{text}{separator.strip(', ')} and {len(items) - most:,} more"
