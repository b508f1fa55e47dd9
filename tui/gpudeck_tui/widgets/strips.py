"""Turns drawn lines into Textual's strips, for a widget that has no CSS border or padding.

Textual's own way takes every line through its box model and builds it three times over.
"""

from dataclasses import dataclass, field

from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import LineFilter
from textual.strip import Strip

from gpudeck_tui.text import Line

_MOST_STYLES = 4096


@dataclass
class Strips:
    """Equal to another while CSS, the theme and NO_COLOR do the same to a line."""

    width: int
    base: Style
    background: Color
    filters: tuple[LineFilter, ...]
    _rows: dict[int, tuple[Line, Strip]] = field(default_factory=dict, compare=False)
    _styles: dict[Style | None, Style | None] = field(default_factory=dict, compare=False)

    def row(self, y: int, line: Line) -> Strip:
        """`line` fills the width."""
        if y not in self._rows or self._rows[y][0] != line:
            segments = [Segment(text, self._final(style)) for text, style, _ in line if text]
            self._rows[y] = line, Strip(segments, self.width)
        return self._rows[y][1]

    def _final(self, style: Style | None) -> Style | None:
        if known := self._styles.get(style):
            return known
        if len(self._styles) > _MOST_STYLES:  # A log can have any number of colours.
            self._styles.clear()
        sample = [Segment(" ", self.base + style)]
        for line_filter in self.filters:
            sample = line_filter.apply(sample, self.background)
        return self._styles.setdefault(style, sample[0].style)
