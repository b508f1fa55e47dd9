"""How the dashboard's panes share the terminal."""

from typing import NamedTuple

_FRAME = 2
_WORKERS_WIDTH = (58, 104)
_LEAST_LOG_WIDTH = 52
_SHORT = 32


class Layout(NamedTuple):
    """The queue is on top. The logs take what the workers leave, beside or under them."""

    lower_height: int
    workers_width: int | None
    """None puts them above the logs."""
    workers_height: int


def lay_out(width: int, height: int, hosts: int, cards: int, logs: int, focus: str) -> Layout:
    full, compact = max(2, hosts + cards) + _FRAME, max(2, hosts) + _FRAME
    narrowest, widest = _WORKERS_WIDTH
    room = width - logs * _LEAST_LOG_WIDTH
    if room >= narrowest:
        wanted = full if full <= height * 3 // 5 else compact
        lower = min(max(wanted, height * 2 // 5), height * 3 // 5)
        share = width * 11 // 20 if cards else width // 3
        return Layout(lower, max(narrowest, min(widest, room, share)), lower)
    # In a short terminal the pane in use takes room from the others.
    grows = focus if height < _SHORT else ""
    most = (
        height * 3 // 5 if grows == "workers" else height // 4 if height < _SHORT else height // 3
    )
    workers = full if full <= most else min(compact, most)
    left = height - workers
    log = {"logs": left - 5, "workers": left // 3}.get(grows, left * 2 // 5)
    return Layout(workers + max(3, log), None, workers)
