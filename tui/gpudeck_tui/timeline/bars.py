"""Draws one row of bars."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from gpudeck.models.state import State
from gpudeck.timeline_layout import Span, Track
from gpudeck_tui.job.layout import tinted
from gpudeck_tui.states import look
from gpudeck_tui.text import Line
from gpudeck_tui.theme import Palette
from gpudeck_tui.timeline.looks import Colours, label
from gpudeck_tui.timeline.window import Window


@dataclass(frozen=True)
class Painter:
    window: Window
    width: int
    now: float
    colours: Colours
    ink: Palette
    selected: Span | None

    @property
    def now_column(self) -> int:
        return self.window.column(self.now, self.width)

    def placed(self, track: Track) -> Iterator[tuple[Span, int, int]]:
        """Each bar that shows, with its columns. However short, a bar takes one."""
        owners: list[Span | None] = [None] * self.width
        for span in sorted(track.spans, key=self._is_selected):
            first, last = (self.window.column(t, self.width) for t in (span.start, span.end))
            last = max(last, self.now_column + 1) if span.is_open else last
            if span.bar.forecast and span.is_open:
                last = first + len(str(span.bar.job_id)) + 2
            for x in range(max(0, first), min(max(last, first + 1), self.width)):
                owners[x] = span
        start = 0
        for x, owner in enumerate([*owners[1:], None], 1):
            if owner is not (span_before := owners[start]) or x == self.width:
                if span_before:
                    yield span_before, start, x
                start = x

    def row(self, track: Track, edge: str = "") -> Line:
        """With an `edge`, the half line that makes the bars thicker above or below."""
        line: Line = []
        drawn = 0
        for span, first, last in self.placed(track):
            line += self._empty(drawn, first) + self._bar(span, first, last, edge)
            drawn = last
        return line + self._empty(drawn, self.width)

    def _is_selected(self, span: Span) -> bool:
        return self.selected is not None and span.key == self.selected.key

    def _empty(self, first: int, last: int) -> Line:
        before = self.now_column - first
        if not 0 <= before < last - first:
            return [Segment(" " * (last - first))]
        after = " " * (last - first - before - 1)
        return [Segment(" " * before), Segment("▏", self.ink.accent), Segment(after)]

    def _bar(self, span: Span, first: int, last: int, edge: str) -> Line:
        """Solid as far as it has run, and faded and dotted from there on."""
        cells = last - first
        ran = 0 if span.bar.forecast else cells
        if span.is_live and not span.is_open:
            ran = min(cells, max(self.now_column - first, int(span.start >= self.window.start)))
        solid, faded = self._styles(span)
        if edge:
            text = edge * cells
            edges = zip((text[:ran], text[ran:]), (solid, faded), strict=True)
            return [_half(part, style) for part, style in edges]
        text = self._text(span, cells)
        done, expected = Segment(text).split_cells(ran) if ran < cells else (Segment(text), None)
        line = [Segment(done.text, solid)]
        if expected:
            words = expected.text.rstrip(" ")
            words += " " * (bool(words) and words != expected.text)
            line.append(Segment(words + "·" * (cells - ran - cell_len(words)), faded))
        return line

    def _text(self, span: Span, cells: int) -> str:
        state = span.bar.state
        went_wrong = state.is_final and state is not State.COMPLETED
        tail = look(state).glyph if went_wrong else "›" * span.is_open
        head = "▶" if self._is_selected(span) else "▏"
        if cells == 1:
            return head if self._is_selected(span) else tail or head
        text = head + label(span.bar, cells - 1 - len(tail))
        return text + " " * (cells - cell_len(text) - len(tail)) + tail

    def _styles(self, span: Span) -> tuple[Style, Style]:
        ink, is_selected = self.ink, self._is_selected(span)
        colour = ink.text if is_selected else self.colours.of(span.bar.kind, ink)
        emphasis = Style(bold=is_selected)
        if not colour.color:
            return emphasis + Style(reverse=True), emphasis
        solid = Style(color=ink.match.color, bgcolor=colour.color)
        faded = Style(color=colour.color, bgcolor=tinted(colour, ink, 0.16 + is_selected / 6).color)
        return solid + emphasis, faded + emphasis


def _half(text: str, bar: Style) -> Segment:
    if bar.bgcolor or bar.reverse:
        return Segment(text, Style(color=bar.bgcolor))
    return Segment(" " * len(text))
