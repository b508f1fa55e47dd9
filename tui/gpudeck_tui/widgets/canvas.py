"""The base of the widgets that draw their own lines."""

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpudeck_tui.text import Line
from gpudeck_tui.theme import Palette, current_palette


class LineCanvas(Widget):
    """A widget that draws only what is on screen, and repaints only the lines that changed.

    Subclasses implement `draw`, and call `redraw` when their data may have changed. They keep their
    own scroll position: a `ScrollView` would lay the whole screen out again each time that a row
    came or went.
    """

    ALLOW_SELECT = False

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._drawn: list[Line] = []
        self._drawn_for: tuple[object, ...] = ()

    @property
    def palette(self) -> Palette:
        return current_palette(self.app)

    def draw(self, width: int, height: int) -> list[Line]:
        """Return the lines to show at this size."""
        raise NotImplementedError

    def redraw(self) -> None:
        """Draw again and repaint the lines that differ. A hidden widget draws when next shown."""
        if not (self.is_attached and self.size.area and self.screen.is_current):
            self._drawn_for = ()
            return
        before = self._drawn
        self._draw_now()
        width = self.size.width
        changed = [
            Region(0, y, width, 1)
            for y in range(max(len(before), len(self._drawn)))
            if before[y : y + 1] != self._drawn[y : y + 1]
        ]
        if changed:
            self.refresh(*changed)

    def lines(self) -> list[Line]:
        """Return the drawn lines, drawing again if the size, the theme or the focus has changed."""
        if self._drawn_for != self._conditions():
            self._draw_now()
            self._styles_cache.clear()
        return self._drawn

    def render_lines(self, crop: Region) -> list[Strip]:
        self.lines()
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        line = self._drawn[y] if y < len(self._drawn) else []
        return Strip(Segment.apply_style(line, self.rich_style))

    def _conditions(self) -> tuple[object, ...]:
        return self.size, self.palette, self.has_focus

    def _draw_now(self) -> None:
        self._drawn_for = self._conditions()
        self._drawn = self.draw(*self.size) if self.size.area else []
