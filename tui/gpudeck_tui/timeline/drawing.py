"""Draws the timeline: the grid of lanes, the bars in them, and the bars' colours."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from gpudeck.ansi import one_line
from gpudeck.models.history import Bar
from gpudeck.models.state import State
from gpudeck.timeline_layout import BookedSpan, Span, Track, short_label
from gpudeck_tui.text import Line, clip, faded, fit
from gpudeck_tui.theme import Palette, state_style
from gpudeck_tui.timeline.viewport import Viewport
from gpudeck_tui.widgets.charts import ruler, ticks

_MAX_HOST_WIDTH = 16
_COLOUR_COUNT = 8
BOOKED_MARK = "▎"
MAINTENANCE_FILL = "╱"


class ScreenLine(NamedTuple):
    """One line on screen: a track's bars, or their upper or lower edge, or nothing."""

    row: int | None = None
    edge: str = ""


class LaneGrid:
    """Lays the time axis, the lanes' names and their bars out on screen."""

    def __init__(self, tracks: Sequence[Track]) -> None:
        self._tracks = tracks
        longest = max((cell_len(track.lane[0]) for track in tracks), default=0)
        self._host_width = min(_MAX_HOST_WIDTH, longest)
        self._card_width = 4 if any(track.lane[1] is not None for track in tracks) else 0
        self.gutter = self._host_width + self._card_width + 2

    def screen_lines(self, top: int, room: int) -> list[ScreenLine]:
        """Assign tracks to the lines of the screen, as widely spaced as still shows every track."""
        rows = range(top, min(len(self._tracks), top + room))
        choices = (self._thick(rows), self._spaced(rows, 2), self._spaced(rows, 1))
        that_fit = (
            each for each in choices if len(each) <= room and len(rows) == len(self._tracks)
        )
        screen_lines = next(that_fit, [ScreenLine(row) for row in rows])
        return screen_lines + [ScreenLine()] * (room - len(screen_lines))

    def lines(
        self, screen_lines: Sequence[ScreenLine], painter: BarPainter, cursor: int
    ) -> list[Line]:
        """Draw the time axis, then each line with its lane's name. `cursor` is a track."""
        lines = [[Segment(" " * self.gutter), *_axis(painter)]]
        for row, edge in screen_lines:
            track = Track(("", None), 0) if row is None else self._tracks[row]
            name = [Segment(" " * self.gutter)]
            if row is not None and not edge:
                name = self._name(row, len(lines) == 1, row == cursor, painter)
            lines.append([*name, *painter.row(track, edge)])
        return lines

    def _thick(self, rows: range) -> list[ScreenLine]:
        return [ScreenLine(row, edge) for row in rows for edge in ("▄", "", "▀")]

    def _spaced(self, rows: range, depth: int) -> list[ScreenLine]:
        """Put an empty line between hosts or, with a `depth` of 2, between cards."""
        screen_lines = []
        for row in rows:
            if row and self._tracks[row].lane[:depth] != self._tracks[row - 1].lane[:depth]:
                screen_lines.append(ScreenLine())
            screen_lines.append(ScreenLine(row))
        return screen_lines

    def _name(self, row: int, is_top: bool, has_cursor: bool, painter: BarPainter) -> Line:
        palette = painter.palette
        track = self._tracks[row]
        host, card = track.lane
        starts_host = is_top or not row or self._tracks[row - 1].lane[0] != host
        number = "cpu" if card is None else str(card)
        if track.number and not is_top:
            number = "└"
        cursor = palette.cursor if has_cursor else None
        return [
            Segment(
                fit(one_line(host) if starts_host else "", self._host_width),
                palette.strong + cursor,
            ),
            Segment(fit(number, self._card_width, right=True) + " ", palette.muted + cursor),
            Segment(" "),
        ]


def _axis(painter: BarPainter) -> Line:
    """Draw the time axis, with "now" in place of the labels that would be too close."""
    width = painter.width
    at = painter.now_column
    palette = painter.palette
    start = painter.viewport.first_moment(width)
    labels = ticks(start, start + painter.viewport.span, width, weekdays=True)
    if not 0 <= at < width:
        return [Segment(ruler(labels, width), palette.muted)]
    text = ruler({x: t for x, t in labels.items() if not at - len(t) - 2 < x < at + 5}, width)
    now = Segment("▏now"[: width - at], palette.key)
    return [Segment(text[:at], palette.muted), now, Segment(text[at + 4 :], palette.muted)]


@dataclass(frozen=True)
class BarPainter:
    """Draws the bars of one track at a time, for one redraw."""

    viewport: Viewport
    width: int
    now: float
    colours: KindColours
    palette: Palette
    selected: Span | BookedSpan | None
    holder_colours: KindColours = field(default_factory=lambda: KindColours())

    @property
    def now_column(self) -> int:
        return self.viewport.column(self.now, self.width)

    def place_bars(self, track: Track) -> Iterator[tuple[Span | BookedSpan, int, int]]:
        """Yield each bar that shows, with its first column and the column after its last.

        However short, a bar takes one column. Where bars overlap, the selected one is on top.
        Bookings show where no bar covers them.
        """
        owners: list[Span | BookedSpan | None] = [None] * self.width
        for booked in track.booked:
            first = self.viewport.column(booked.start, self.width)
            last = max(self.viewport.column(booked.end, self.width), first + 1)
            for x in range(max(0, first), min(last, self.width)):
                owners[x] = booked
        for span in sorted(track.spans, key=self._is_selected):
            first = self.viewport.column(span.start, self.width)
            last = self.viewport.column(span.end, self.width)
            if span.is_open and span.bar.forecast:
                last = first + len(str(span.bar.job_id)) + 2
            elif span.is_open:
                last = max(last, self.now_column + 1)
            for x in range(max(0, first), min(max(last, first + 1), self.width)):
                owners[x] = span
        start = 0
        for x in range(1, self.width + 1):
            owner = owners[start]
            if x == self.width or owners[x] is not owner:
                if owner:
                    yield owner, start, x
                start = x

    def row(self, track: Track, edge: str = "") -> Line:
        """Draw a track; or with an `edge`, the half line that thickens its bars above or below."""
        line: Line = []
        drawn = 0
        for span, first, last in self.place_bars(track):
            line += self._empty(drawn, first)
            if isinstance(span, BookedSpan):
                line.append(self._booking(span, last - first, edge))
            else:
                line += self._bar(span, first, last, edge)
            drawn = last
        return line + self._empty(drawn, self.width)

    def _is_selected(self, span: Span | BookedSpan) -> bool:
        return self.selected is not None and span.key == self.selected.key

    def _empty(self, first: int, last: int) -> Line:
        before = self.now_column - first
        if not 0 <= before < last - first:
            return [Segment(" " * (last - first))]
        after = " " * (last - first - before - 1)
        return [Segment(" " * before), Segment("▏", self.palette.accent), Segment(after)]

    def _bar(self, span: Span, first: int, last: int, edge: str) -> Line:
        """Draw a bar: solid for the time that has passed, and faded and dotted for the rest."""
        cells = last - first
        ran = 0 if span.bar.forecast else cells
        if span.is_live and not span.is_open:
            min_cells = 1 if span.start >= self.viewport.start else 0
            ran = min(cells, max(self.now_column - first, min_cells))
        solid, faint = self._styles(span)
        if edge:
            text = edge * cells
            edges = zip((text[:ran], text[ran:]), (solid, faint), strict=True)
            return [_edge_segment(part, style) for part, style in edges]
        text = self._text(span, cells)
        done, expected = Segment(text).split_cells(ran) if ran < cells else (Segment(text), None)
        line = [Segment(done.text, solid)]
        if expected:
            words = expected.text.rstrip(" ")
            if words and words != expected.text:
                words += " "
            line.append(Segment(words + "·" * (cells - ran - cell_len(words)), faint))
        return line

    def _booking(self, span: BookedSpan, cells: int, edge: str) -> Segment:
        """Draw a booking as a tinted band with its holder's name. Maintenance is hatched."""
        palette, booking = self.palette, span.booking
        is_selected, is_maintenance = self._is_selected(span), booking.kind == "maintenance"
        holder = booking.project or booking.owner
        colour = palette.muted if is_maintenance else self.holder_colours.of(holder, palette)
        tint = faded(colour, palette, 0.45 if is_selected else 0.22).color
        style = Style(
            color=(palette.text if is_selected else colour).color, bgcolor=tint, bold=is_selected
        )
        if edge:
            return _edge_segment(edge * cells, style)
        names = ["maintenance", "maint."] if is_maintenance else [holder]
        labels = [f"{name}: {booking.reason}" for name in names[:1] if booking.reason] + names
        label = next((each for each in map(one_line, labels) if cell_len(each) < cells), "")
        if not is_maintenance:
            label = label or clip(one_line(holder), cells - 1)
        head = "▶" if is_selected else BOOKED_MARK if not is_maintenance else MAINTENANCE_FILL
        # Without colours, only the fill shows how far a booking reaches.
        fill = MAINTENANCE_FILL if is_maintenance else " " if tint else "░"
        return Segment(head + label + fill * (cells - 1 - cell_len(label)), style)

    def _text(self, span: Span, cells: int) -> str:
        state = span.bar.state
        went_wrong = state.is_final and state is not State.COMPLETED
        tail = "›" if span.is_open else ""
        if went_wrong:
            tail = state_style(state).glyph
        head = "▶" if self._is_selected(span) else "▏"
        if cells == 1:
            return head if self._is_selected(span) else tail or head
        text = head + bar_label(span.bar, cells - 1 - len(tail))
        return text + " " * (cells - cell_len(text) - len(tail)) + tail

    def _styles(self, span: Span) -> tuple[Style, Style]:
        """Return a bar's solid style and its faded style."""
        palette = self.palette
        is_selected = self._is_selected(span)
        colour = palette.text if is_selected else self.colours.of(span.bar.kind, palette)
        emphasis = Style(bold=is_selected)
        if not colour.color:
            return emphasis + Style(reverse=True), emphasis
        solid = Style(color=palette.match.color, bgcolor=colour.color)
        background = faded(colour, palette, 0.327 if is_selected else 0.16)
        faint = Style(color=colour.color, bgcolor=background.color)
        return solid + emphasis, faint + emphasis


def _edge_segment(text: str, bar: Style) -> Segment:
    if bar.bgcolor or bar.reverse:
        return Segment(text, Style(color=bar.bgcolor))
    return Segment(" " * len(text))


class KindColours:
    """Gives each kind of command a lasting colour.

    The kind's name picks the colour, or the next one that no other kind in sight has.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def assign(self, kinds: Iterable[str]) -> None:
        """Assign a colour to each of `kinds` that has none yet."""
        present = set(kinds)
        taken = {self._numbers[kind] for kind in present & self._numbers.keys()}
        for kind in sorted(present - self._numbers.keys()):
            own = zlib.crc32(kind.encode(errors="replace"))
            in_turn = [(own + step) % _COLOUR_COUNT for step in range(_COLOUR_COUNT)]
            self._numbers[kind] = next((n for n in in_turn if n not in taken), in_turn[0])
            taken.add(self._numbers[kind])

    def of(self, kind: str, palette: Palette) -> Style:
        return palette.series[self._numbers.get(kind, 0) % len(palette.series)]


def bar_label(bar: Bar, room: int) -> str:
    """Return a bar's label, shortened to `room` cells."""
    return clip(short_label(bar, room), room)
