"""Sizes and times, read as people type them and written as people read them."""

import re
from datetime import UTC, datetime, timedelta

from gpudeck.errors import BadValue

GIB = 2**30

_NUMBER = r"(?:\d{1,15}(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])i?b?|(b))?", re.ASCII)
_GIB_PER = {"b": 2**-30, "k": 2**-20, "m": 2**-10, "g": 1, "t": 2**10}
_PART = rf"({_NUMBER})\s*(w(?:eeks?)?|d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"  # noqa: E501
_CLOCK = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]?\d):([0-5]?\d)", re.ASCII)
_SECONDS_PER = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def parse_size(text: str) -> float:
    """GiB. Like nvidia-smi and the box that a card came in, `16 GB` means 16 GiB."""
    match = _SIZE.fullmatch(_tidy(text))
    if not match:
        raise BadValue(f"{text!r} is not a size; write it like 16G, 1.5G or 500M")
    return float(match[1]) * _GIB_PER[match[2] or match[3] or "g"]


def parse_duration(text: str) -> float:
    """Seconds. `1:30` is refused, since Slurm reads it as 90 s and people as 90 min."""
    tidy = _tidy(text)
    if re.fullmatch(_NUMBER, tidy):
        return float(tidy)
    if clock := _CLOCK.fullmatch(tidy):
        return float(
            sum(int(n or 0) * _SECONDS_PER[u] for n, u in zip(clock.groups(), "dhms", strict=True))
        )
    if re.fullmatch(f"(?:{_PART})+", tidy):
        return sum(float(n) * _SECONDS_PER[unit[0]] for n, unit in re.findall(_PART, tidy))
    raise BadValue(f"{text!r} is not a length of time; write it like 90m, 1h30m or 01:30:00")


def parse_moment(text: str, now: float, *, ahead: bool = False) -> datetime:
    """An ISO date or a time of day, local if it has no offset, or a length of time from `now`."""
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


def _time_of_day(hour: int, minute: int, now: float, ahead: bool) -> datetime:
    """The next time that the local clock shows it, or the last."""
    here = datetime.fromtimestamp(now, UTC).astimezone().replace(tzinfo=None)
    moment = here.replace(hour=hour, minute=minute, second=0, microsecond=0)
    if ahead != (moment > here):
        moment += timedelta(days=1 if ahead else -1)
    return moment.astimezone(UTC)


def format_size(gib: float | None) -> str:
    if gib is None:
        return "–"
    if 0 < gib < 1:
        unit = next((unit for unit in "mk" if gib >= _GIB_PER[unit]), "b")
        return f"{gib / _GIB_PER[unit]:.0f}{unit.upper()}"
    return f"{gib:.1f}".removesuffix(".0") + "G"


def format_duration(seconds: float | None) -> str:
    """The two largest units: 45s, 3m05s, 2h10m, 3d04h."""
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
    return f"{count:,.10g} {noun}" + ("" if count == 1 else "s")
