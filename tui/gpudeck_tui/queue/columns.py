"""Which columns the queue has at a given width, and how wide each is."""

from collections.abc import Mapping
from typing import NamedTuple

ROOMY = 110
"""From this width on, columns stand further apart and ETAs are spelled out."""


class Column(NamedTuple):
    name: str
    least: int
    shown_from: int = 0
    right: bool = False
    short: str | None = None

    def title(self, width: int) -> str:
        return (self.short if self.short and width < len(self.name) else self.name).upper()


COLUMNS = (
    Column("id", 3, right=True),
    Column("name", 4),
    Column("owner", 6, shown_from=104),
    Column("project", 7, shown_from=184),
    Column("state", 11),
    Column("priority", 4, shown_from=124, right=True, short="pri"),
    Column("asks", 5, shown_from=90),
    Column("where", 6, shown_from=60),
    Column("elapsed", 6, right=True, short="time"),
    Column("progress", 9, shown_from=50),
    Column("start", 6, shown_from=72, right=True),
    Column("finish", 6, shown_from=66, right=True),
    Column("note", 24, shown_from=170),
)
# Spare room is given out in this order, each time up to the width named or the longest text.
_GROWTH = (
    ("id", 16), ("start", 10), ("finish", 10), ("priority", 5), ("name", 14), ("where", 10),
    ("asks", 8), ("name", 24), ("progress", 12), ("where", 14), ("owner", 10), ("name", 34),
    ("progress", 16), ("elapsed", 8), ("note", 36), ("name", 46), ("where", 24), ("project", 14),
    ("progress", 20), ("note", 48), ("name", 70), ("owner", 16), ("progress", 26), ("note", 999),
)  # fmt: skip


def gap(width: int) -> int:
    return 1 if width < ROOMY else 2


def lay_out(width: int, needs: Mapping[str, int]) -> dict[Column, int]:
    """`needs` has the longest text of some columns; one that needs nothing is left out."""
    shown = [c for c in COLUMNS if width >= c.shown_from and needs.get(c.name, 1)]
    widths = {column.name: column.least for column in shown}
    room = width - sum(widths.values()) - gap(width) * (len(shown) - 1)
    for name, most in _GROWTH:
        if name in widths:
            more = max(0, min(room, min(most, needs.get(name, most)) - widths[name]))
            widths[name] += more
            room -= more
    widths["name"] += max(0, room)
    return {column: widths[column.name] for column in shown}
