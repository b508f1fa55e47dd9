"""Lays the time axis, the lanes' names and their bars out on screen."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.timeline_layout import Track
from gpudeck_tui.job.axis import ruler, ticks
from gpudeck_tui.text import Line, fit
from gpudeck_tui.timeline.bars import Painter

_LONGEST_HOST = 16


class Stripe(NamedTuple):
    """One line on screen: a track's bars, or their upper or lower edge, or nothing."""

    row: int | None = None
    edge: str = ""


class Grid:
    def __init__(self, tracks: Sequence[Track]) -> None:
        self._tracks = tracks
        longest = max((cell_len(track.lane[0]) for track in tracks), default=0)
        self._host_width = min(_LONGEST_HOST, longest)
        self._card_width = 4 * any(track.lane[1] is not None for track in tracks)
        self.gutter = self._host_width + self._card_width + 2

    def stripes(self, top: int, room: int) -> list[Stripe]:
        """As airy as still shows every track."""
        rows = range(top, min(len(self._tracks), top + room))
        choices = (self._thick(rows), self._spaced(rows, 2), self._spaced(rows, 1))
        fitting = (each for each in choices if len(each) <= room and len(rows) == len(self._tracks))
        stripes = next(fitting, [Stripe(row) for row in rows])
        return stripes + [Stripe()] * (room - len(stripes))

    def lines(self, stripes: Sequence[Stripe], painter: Painter, cursor: int) -> list[Line]:
        lines = [[Segment(" " * self.gutter), *_axis(painter)]]
        for row, edge in stripes:
            track = Track(("", None), 0) if row is None else self._tracks[row]
            name = [Segment(" " * self.gutter)]
            if row is not None and not edge:
                name = self._name(row, len(lines) == 1, row == cursor, painter)
            lines.append([*name, *painter.row(track, edge)])
        return lines

    def _thick(self, rows: range) -> list[Stripe]:
        return [Stripe(row, edge) for row in rows for edge in ("▄", "", "▀")]

    def _spaced(self, rows: range, depth: int) -> list[Stripe]:
        """An empty line parts the hosts, or with a `depth` of 2 the cards."""
        stripes = []
        for row in rows:
            if row and self._tracks[row].lane[:depth] != self._tracks[row - 1].lane[:depth]:
                stripes.append(Stripe())
            stripes.append(Stripe(row))
        return stripes

    def _name(self, row: int, is_top: bool, has_cursor: bool, painter: Painter) -> Line:
        ink, track = painter.ink, self._tracks[row]
        host, card = track.lane
        starts_host = is_top or not row or self._tracks[row - 1].lane[0] != host
        number = ("cpu" if card is None else str(card)) if is_top or not track.number else "└"
        cursor = ink.cursor if has_cursor else None
        return [
            Segment(fit(one_line(host) * starts_host, self._host_width), ink.strong + cursor),
            Segment(fit(number, self._card_width, right=True) + " ", ink.muted + cursor),
            Segment(" "),
        ]


def _axis(painter: Painter) -> Line:
    width, at, ink = painter.width, painter.now_column, painter.ink
    start = painter.window.first_moment(width)
    labels = ticks(start, start + painter.window.span, width)
    if not 0 <= at < width:
        return [Segment(ruler(labels, width), ink.muted)]
    text = ruler({x: t for x, t in labels.items() if not at - len(t) - 2 < x < at + 5}, width)
    now = Segment("▏now"[: width - at], ink.key)
    return [Segment(text[:at], ink.muted), now, Segment(text[at + 4 :], ink.muted)]
