"""Slurm's notation for lists of hosts and of numbers: `gpu[01-03,07],head` and `1-3,7`."""

import re
from collections.abc import Iterable
from itertools import groupby, product
from math import prod

from gpudeck.errors import BadValue

_MOST_HOSTS = 65_536
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")


def expand(text: str) -> list[str]:
    """Return the hosts of a list, in its order."""
    hosts: list[str] = []
    for item in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text):
        # Plain text and the insides of brackets alternate.
        parts = re.split(r"\[([^\[\]]*)\]", item)
        if re.search(r"[\[\]]", "".join(parts)):
            raise BadValue(f"Invalid hostlist: {text}")
        choices = [_numbers(part, text) if at % 2 else [part] for at, part in enumerate(parts)]
        _check_size(len(hosts) + prod(map(len, choices)), text)
        hosts += map("".join, product(*choices))
    return hosts


def compress(hosts: Iterable[str]) -> str:
    """Write hosts as a list that keeps their order, joining neighbours that share a prefix."""
    items: list[str] = []
    for prefix, group in groupby(hosts, _prefix):
        names = list(group)
        if prefix is None or len(names) == 1:
            items += names
        else:
            items.append(f"{prefix}[{join_ranges(name[len(prefix) :] for name in names)}]")
    return ",".join(items)


def join_ranges(numbers: Iterable[int | str]) -> str:
    """Write numbers as `1-3,7`. Numbers given as text keep their leading zeros."""
    runs: list[list[str]] = []
    for number in map(str, numbers):
        if runs and number == f"{int(runs[-1][-1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(run) for run in runs)


def sort_key(host: str) -> tuple[str, int]:
    """Order hosts as Slurm does, with gpu2 before gpu10."""
    match = _NUMBERED.fullmatch(host)
    return (match[1], int(match[2])) if match else (host, -1)


def _prefix(host: str) -> str | None:
    match = _NUMBERED.fullmatch(host)
    return match[1] if match else None


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise BadValue(f"Invalid hostlist: {text}")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_size(len(numbers) + len(span), text)
        numbers += (f"{number:0{len(match[1])}}" for number in span)
    return numbers


def _check_size(count: int, text: str) -> None:
    if count > _MOST_HOSTS:
        raise BadValue(f"Invalid hostlist: {text} has more than {_MOST_HOSTS:,} hosts")
