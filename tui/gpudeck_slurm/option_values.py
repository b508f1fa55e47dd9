"""Reads the values of the commands' options, in Slurm's units. A bad one raises BadValue."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from math import ceil
from typing import NamedTuple

from gpudeck.errors import BadValue
from gpudeck.models.slurm import array_task_ids
from gpudeck.signals import DEFAULT_WARNING_S, parse_signal

_TIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_MEMORY = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)(?:([KMGT])(?:i?B)?)?", re.IGNORECASE)
_MIB_PER_UNIT = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}
_FROM_NOW = re.compile(r"now(?:([+-][0-9]{1,9}) ?(|second|minute|hour|day|week)s?)?")
_CLOCK = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))? ?(am|pm)?")
_MONTH_FIRST = re.compile(r"([0-9]{2})[/.]?([0-9]{2})(?:[/.]?([0-9]{2}))?(?:-([0-9:]+))?")
_NAMED_TIMES = {"midnight": "0:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}


class Gpus(NamedTuple):
    """A number of cards, perhaps of a named model."""

    number: int
    model: str | None = None


class ArrayOption(NamedTuple):
    """The value of `--array`."""

    indices: str
    size: int
    max_parallel: int | None


class WarningSignal(NamedTuple):
    """The value of `--signal`."""

    name: str
    before_s: float
    for_script: bool


def parse_index(text: str) -> int:
    """Read a whole number that may be 0."""
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise BadValue(f"{text[:40]!r} is not a whole number.")
    return int(text)


def parse_count(text: str) -> int:
    """Read a whole number of at least 1."""
    if not parse_index(text):
        raise BadValue("it must be at least 1.")
    return int(text)


def parse_nice(text: str) -> int:
    """Read how far to lower a job's priority, which is 100 if no value is given."""
    return -parse_index(text[1:]) if text.startswith("-") else parse_index(text or "100")


def parse_immediate(text: str) -> int:
    """Read for how many seconds `--immediate` waits, which is 1 if no value is given."""
    return parse_index(text or "1")


def parse_node_range(text: str) -> tuple[int, int]:
    """Read `2` or `2-4` as the least and the most nodes."""
    first, dash, last = text.partition("-")
    least, most = parse_count(first), parse_count(last if dash else first)
    if least > most:
        raise BadValue(f"{text!r} has its larger number first.")
    return least, most


def parse_time_limit(text: str) -> int | None:
    """Read a time limit as seconds, rounded up to whole minutes. None means no limit.

    A bare number is minutes, and two numbers are minutes and seconds, unless days come first.
    """
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    match = _TIME.fullmatch(text)
    if not match:
        raise BadValue(f"{text[:40]!r} is not a time; write minutes, H:MM:SS or D-H:MM:SS.")
    numbers = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(n * s for n, s in zip(numbers, units, strict=False))
    return ceil(seconds / 60) * 60 or None


def parse_memory_mib(text: str) -> int:
    """Read a size as MiB, which is the unit of a bare number."""
    match = _MEMORY.fullmatch(text)
    if not match:
        raise BadValue(f"{text[:40]!r} is not a size; write it like 16G, or 4000 for MiB.")
    return ceil(float(match[1]) * _MIB_PER_UNIT[(match[2] or "M").upper()])


def parse_array(text: str) -> ArrayOption:
    """Read `0-9:2,15`, which may end in `%N` to run at most N members at a time."""
    indices, percent, limit = text.partition("%")
    max_parallel = parse_index(limit) if percent else 0
    return ArrayOption(indices, len(array_task_ids(indices)), max_parallel or None)


def parse_gpus(text: str) -> Gpus:
    """Read `2` or `a100:2`."""
    if "," in text:
        raise BadValue("all of a job's GPUs must be of one model; name only one.")
    model, _, count = text.rpartition(":")
    return Gpus(parse_index(count), model or None)


def parse_gres(text: str) -> Gpus:
    """Read `gpu`, `gpu:2`, `gpu:a100`, `gpu:a100:2` or `none`."""
    if text.lower() == "none":
        return Gpus(0)
    items = [re.sub("^gres[/:]", "", item).partition(":") for item in text.split(",")]
    for name, _, _ in items:
        if name != "gpu":
            raise BadValue(f"the only generic resource is gpu, not {name[:40]!r}.")
    rest = ",".join(detail or "1" for _, _, detail in items)
    return parse_gpus(rest if re.search(r"[:,]|^[-0-9.]*$", rest) else f"{rest}:1")


def parse_tres_per_task(text: str) -> dict[str, str]:
    """Read `cpu=4,gres/gpu:a100=1` as the options that say the same."""
    options = {}
    for item in text.split(","):
        match = re.fullmatch(r"(cpu|(?:gres[/:])?gpu)[:=](.+)", item)
        if not match:
            raise BadValue(f"only cpu=N and gres/gpu=N are known, not {item[:40]!r}.")
        name = "cpus-per-task" if match[1] == "cpu" else "gpus-per-task"
        options[name] = match[2].replace("=", ":")
    return options


def parse_warning_signal(text: str) -> WarningSignal:
    """Read `[B:]SIGNAL[@SECONDS]`."""
    flags, _, rest = text.rpartition(":")
    if flags.upper() not in ("", "B", "R", "BR", "RB"):
        raise BadValue(f"{text[:40]!r} is not like USR1@90 or B:USR1@90.")
    name, at, seconds = rest.partition("@")
    before_s = parse_index(seconds) if at else DEFAULT_WARNING_S
    return WarningSignal(parse_signal(name[:32]), before_s, "B" in flags.upper())


def parse_open_mode(text: str) -> str:
    """Read `append` or `truncate`, of which the first letter is enough."""
    for mode in ("append", "truncate"):
        if text and mode.startswith(text.lower()):
            return mode
    raise BadValue(f"{text[:40]!r} is neither append nor truncate.")


def parse_moment(text: str, now: datetime, *, ahead: bool = True) -> datetime:
    """Read a moment such as `now+1hour`, `18:00`, `tomorrow`, `05/01/31` or an ISO date.

    Times are local. A time of day is the next such moment or, without `ahead`, today's.
    """
    word = _NAMED_TIMES.get(text.lower(), text.lower())
    today = now.astimezone().replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None)
    try:
        if match := _FROM_NOW.fullmatch(word):
            return now + timedelta(**{f"{match[2] or 'second'}s": int(match[1] or 0)})
        if word in ("today", "tomorrow"):
            return (today + timedelta(days=word == "tomorrow")).astimezone(UTC)
        if match := _CLOCK.fullmatch(word):
            hour = int(match[1]) % 12 + 12 * (match[4] == "pm") if match[4] else int(match[1])
            moment = today.replace(hour=hour, minute=int(match[2]), second=int(match[3] or 0))
            is_tomorrow = ahead and moment.astimezone(UTC) <= now
            return (moment + timedelta(days=is_tomorrow)).astimezone(UTC)
        if match := _MONTH_FIRST.fullmatch(word):
            year = f"20{match[3]}" if match[3] else today.year
            text = f"{year}-{match[1]}-{match[2]}T{match[4] or '00:00'}"
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError, OSError):
        raise BadValue(
            f"{text[:40]!r} is not a time; write it like now+1hour, 18:00 or 2031-05-01T18:00."
        ) from None


def parse_export(text: str, environ: Mapping[str, str]) -> tuple[bool, dict[str, str]]:
    """Read `ALL`, `NONE` or `[ALL,]A,B=1`: whether all variables pass, and the named ones."""
    exports_all, named = False, {}
    # A comma between quotes belongs to a value.
    for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text):
        name, equals, value = item.partition("=")
        if equals:
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
            named[name] = value[1:-1] if is_quoted else value
        elif item.upper() == "ALL":
            exports_all = True
        elif item in environ:
            named[item] = environ[item]
    return exports_all, named
