"""Which columns the queue has at a given width, and how wide each is."""

from collections.abc import Mapping
from typing import NamedTuple


class Column(NamedTuple):
    name: str
    least: int
    most: int
    """Room that is left goes to the columns whose text needs it, up to this."""
    shown_from: int = 0
    right: bool = False
    short: str | None = None

    def title(self, width: int) -> str:
        return (self.short if self.short and width <= len(self.name) else self.name).upper()


COLUMNS = (
    Column("id", 4, 16, right=True),
    Column("name", 14, 60),
    Column("owner", 6, 12, shown_from=104),
    Column("project", 7, 14, shown_from=184),
    Column("state", 11, 11),
    Column("priority", 4, 5, shown_from=124, right=True, short="pri"),
    Column("asks", 5, 9, shown_from=90),
    Column("where", 8, 20, shown_from=60),
    Column("elapsed", 6, 8, right=True, short="time"),
    Column("progress", 10, 24, shown_from=50),
    Column("start", 6, 9, shown_from=72, right=True),
    Column("finish", 6, 9, shown_from=66, right=True),
    Column("note", 28, 200, shown_from=150),
)
_NEVER_CUT = ("id", "start", "finish", "priority")


def gap(width: int) -> int:
    return 1 if width < 110 else 2


def lay_out(width: int, needs: Mapping[str, int]) -> dict[Column, int]:
    """`needs` has the longest text of each column; one that needs nothing is left out."""
    shown = [c for c in COLUMNS if width >= c.shown_from and needs.get(c.name, 1)]
    wants = {c: max(c.least, min(c.most, needs.get(c.name, c.most))) for c in shown}
    widths = {c: wants[c] if c.name in _NEVER_CUT else c.least for c in shown}
    room = width - sum(widths.values()) - gap(width) * (len(shown) - 1)
    while room > 0 and (short := [c for c in shown if widths[c] < wants[c]]):
        widths[min(short, key=lambda c: widths[c] / c.least)] += 1
        room -= 1
    widths[COLUMNS[1]] = max(4, widths[COLUMNS[1]] + room)
    return widths
