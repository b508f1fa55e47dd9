"""A time axis with round local times, for the plots and the timeline."""

import math
from datetime import datetime

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_STEPS = (
    *(1, 2, 5, 10, 15, 30),
    *(n * _MINUTE for n in (1, 2, 5, 10, 15, 30)),
    *(n * _HOUR for n in (1, 2, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 7, 14, 28, 91, 364)),
)


def ticks(start: float, end: float, width: int) -> dict[int, str]:
    """Labels by column."""
    per_cell = (end - start) / max(1, width)
    step = next((step for step in _STEPS if step >= per_cell * _room(step)), _STEPS[-1])
    first, last = (math.floor(_wall(moment) / step) for moment in (start, end))
    found = {}
    for wall in range(first * step, (last + 1) * step, step):
        moment = wall - _offset(wall - _offset(start))
        if start <= moment < end:
            found[int((moment - start) / per_cell)] = _label(moment, step)
    return found


def ruler(labels: dict[int, str], width: int) -> str:
    """Each label starts at its mark; one that would be cut off is left out."""
    text = ""
    for column, label in sorted(labels.items()):
        if len(text) <= column < width - len(label):
            text = f"{text:{column}}▏{label}"
    return f"{text:{width}}"


def _room(step: int) -> int:
    return 12 if step < _MINUTE else 9


def _local(moment: float) -> datetime:
    return datetime.fromtimestamp(moment).astimezone()


def _offset(moment: float) -> float:
    offset = _local(moment).utcoffset()
    return offset.total_seconds() if offset else 0


def _wall(moment: float) -> float:
    return moment + _offset(moment)


def _label(moment: float, step: int) -> str:
    then = _local(moment)
    if step < _MINUTE:
        return f"{then:%H:%M:%S}"
    if step >= _DAY or (then.hour, then.minute) == (0, 0):
        return f"{then:%b} {then.day}"
    return f"{then:%H:%M}"
