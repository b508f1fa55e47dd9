"""How the dashboard's panes share the terminal."""

from typing import NamedTuple

_FRAME = 2
_WORKERS_WIDTH = (58, 104)
_LEAST_LOG_WIDTH = 52
_SHORT = 32
_LEAST_QUEUE = 8
_STEP = 5


class Layout(NamedTuple):
    """The queue is on top. The logs take what the workers leave, beside or under them."""

    lower_height: int
    workers_width: int | None
    """None puts them above the logs."""
    workers_height: int


class Contents(NamedTuple):
    queue_lines: int
    hosts: int
    cards: int
    logs: int


def lay_out(width: int, height: int, contents: Contents, focus: str) -> Layout:
    full = (contents.hosts + contents.cards or 2) + _FRAME
    compact = (contents.hosts or 2) + _FRAME
    # In steps, so that the panes do not shift with each job that is submitted.
    queue = max(_LEAST_QUEUE, (contents.queue_lines // _STEP + 1) * _STEP + _FRAME + 1)
    most = height * 3 // 5
    lower = min(most, max(full if full <= most else compact, height * 2 // 5, height - queue))
    narrowest, widest = _WORKERS_WIDTH
    room = width - contents.logs * _LEAST_LOG_WIDTH
    if room >= narrowest and full > lower * 2 // 5:
        return Layout(lower, max(narrowest, min(widest, room, width * 11 // 20)), lower)
    return _stacked(height, full, compact, queue, focus)


def _stacked(height: int, full: int, compact: int, queue: int, focus: str) -> Layout:
    """In a short terminal the pane in use takes room from the others."""
    grows = focus if height < _SHORT else ""
    most = int(height * (0.6 if grows == "workers" else 0.25 if height < _SHORT else 0.34))
    workers = full if full <= most else min(compact, most)
    left = height - workers
    log = {"logs": left - 5, "workers": left // 3}.get(grows, max(left * 2 // 5, left - queue))
    return Layout(workers + max(3, log), None, workers)
