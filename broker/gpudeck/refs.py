"""Parses the ways in which users name jobs: an id (7), a range (3-9) or an array (A42)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpudeck.errors import BadValue

_REF = re.compile(r"[aA](\d{1,15})|#?(\d{1,15})(?:\s*[-–]\s*(\d{1,15}))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class JobRef:
    """The ids from `first` to `last`, or the members of the array whose id is `first`."""

    first: int
    last: int
    is_array: bool = False

    def __str__(self) -> str:
        if self.is_array:
            return f"A{self.first}"
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


def parse_ref(text: int | str) -> JobRef:
    """Read a reference, also with the `#` or the long dash that pasted text may have."""
    match = _REF.fullmatch(str(text).strip())
    if not match:
        raise BadValue(f"{text!r} is not a job; give an id (7), a range (3-9) or an array (A42)")
    if match[1]:
        return JobRef(int(match[1]), int(match[1]), is_array=True)
    first, last = int(match[2]), int(match[3] or match[2])
    if last < first:
        raise BadValue(f"the range {text!r} runs backwards; write {last}-{first}")
    return JobRef(first, last)


def consecutive_runs(numbers: Iterable[int]) -> list[range]:
    """Group numbers into runs with no gap, in order: 3, 4, 5 and 9 make two runs."""
    runs: list[range] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
