"""The bordered, scrolling pane that the queue, the workers, the logs and the pages build on."""

from dataclasses import dataclass, field

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.color import Color
from textual.filter import LineFilter
from textual.geometry import Offset, Region
from textual.strip import Strip

from gpudeck_tui.text import Line, fit_line, width_of
from gpudeck_tui.widgets.canvas import LineCanvas

_WHEEL_ROWS = 3
_MAX_CACHED_STYLES = 4096


@dataclass
class PaneContent:
    """What a pane shows: its body, and the labels in the four corners of its border."""

    body: list[Line]
    title: Line = field(default_factory=list)
    top_right: Line = field(default_factory=list)
    bottom_left: Line = field(default_factory=list)
    position: Line = field(default_factory=list)
    """At the bottom right."""
    shown: tuple[float, float] = (0, 1)
    """The part of the whole that is on screen."""
    cursor: int | None = None
    """The line of the body to highlight."""


class Pane(LineCanvas, can_focus=True):
    """A bordered, scrolling pane. Its labels and scroll thumb lie in the border, to save room.

    Subclasses implement `content_for` and the scrolling actions. `digit` is the pane's key.
    """

    BINDINGS = [
        Binding("j,down", "step(1)", "down", show=False),
        Binding("k,up", "step(-1)", "up", show=False),
        Binding("pagedown,ctrl+f", "page(1)", "page down", show=False),
        Binding("pageup,ctrl+b", "page(-1)", "page up", show=False),
        Binding("g,home", "first", "top", show=False),
        Binding("G,end", "last", "bottom", show=False),
    ]

    def __init__(self, digit: int | None, heading: str, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.digit = digit
        self.heading = heading
        self._strips: StripCache | None = None

    @property
    def body_height(self) -> int:
        return max(1, self.size.height - 2)

    @property
    def cursor_style(self) -> Style:
        return self.palette.cursor if self.has_focus else self.palette.idle_cursor

    def content_for(self, width: int, height: int) -> PaneContent:
        """Return what to show in a body of this size."""
        raise NotImplementedError

    def action_step(self, rows: int) -> None:
        raise NotImplementedError

    def action_page(self, direction: int) -> None:
        self.action_step(direction * max(1, self.body_height - 2))

    def body_offset(self, event: events.MouseEvent) -> Offset:
        """Return the position of a mouse event within the body."""
        return Offset(event.x - 2, event.y - 1)

    def on_mouse_scroll_down(self) -> None:
        self.action_step(_WHEEL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self.action_step(-_WHEEL_ROWS)

    def render_lines(self, crop: Region) -> list[Strip]:
        """Hand the lines to Textual through a `StripCache`, which is quicker than its own way."""
        lines = self.lines()
        filters = tuple(self.get_line_filters())
        if len(lines) < crop.bottom:
            return super().render_lines(crop)
        strips = StripCache(self.size.width, self.rich_style, self.background_colors[1], filters)
        if self._strips is None or self._strips != strips:
            self._strips = strips
        return [self._strips.row(y, lines[y]).crop(*crop.column_span) for y in crop.line_range]

    def draw(self, width: int, height: int) -> list[Line]:
        if width < 12 or height < 3:
            return []
        palette = self.palette
        rows = height - 2
        content = self.content_for(width - 4, rows)
        edge = palette.accent if self.has_focus else palette.faint
        heading = Segment(self.heading, palette.key if self.has_focus else palette.strong)
        title = [Segment(f"{self.digit} " if self.digit else "", palette.muted), heading]
        if content.title:
            title += [Segment("  "), *content.title]
        side = Segment("│", edge)
        thumb = Segment("┃", palette.accent if self.has_focus else palette.muted)
        thumb_rows = _thumb(content.shown, rows)
        lines = [_border("╭╮", title, content.top_right, width, edge)]
        for y in range(rows):
            line = content.body[y] if y < len(content.body) else []
            body = [Segment(" "), *fit_line(line, width - 4), Segment(" ")]
            if y == content.cursor:
                body = highlighted(body, self.cursor_style)
            lines.append([side, *body, thumb if y in thumb_rows else side])
        return [*lines, _border("╰╯", content.bottom_left, content.position, width, edge)]


def highlighted(line: Line, style: Style) -> Line:
    return list(Segment.apply_style(line, post_style=style))


def centred(lines: list[Line], width: int, height: int) -> list[Line]:
    """Centre the message of a pane that has nothing to list."""
    above: list[Line] = [[]] * max(0, (height - len(lines)) // 2)
    return above + [[Segment(" " * ((width - width_of(line)) // 2)), *line] for line in lines]


def scroll_top(index: int, top: int, rows: int, count: int) -> int:
    """Return the first row to show, moved as little as keeps `index` and its neighbours in view."""
    margin = min(2, (rows - 1) // 4)
    top = max(min(top, index - margin), index + margin + 1 - rows)
    return max(0, min(top, count - rows))


def _thumb(shown: tuple[float, float], rows: int) -> range:
    """Return the rows that the scroll thumb covers; none if everything is on screen."""
    start, end = shown
    if start <= 0 and end >= 1:
        return range(0)
    size = max(1, min(rows - 1, round((end - start) * rows)))
    first = round(start / max(1e-9, 1 - (end - start)) * (rows - size))
    return range(first, first + size)


def _border(corners: str, left: Line, right: Line, width: int, edge: Style) -> Line:
    room = width - 4
    right = _label(right, room * 2 // 3)
    left = _label(left, room - width_of(right) - (1 if right else 0))
    rule = Segment("─" * (room - width_of(left) - width_of(right)), edge)
    return [Segment(f"{corners[0]}─", edge), *left, rule, *right, Segment(f"─{corners[1]}", edge)]


def _label(line: Line, room: int) -> Line:
    if not line or room < 4:
        return []
    return [Segment(" "), *fit_line(line, min(width_of(line), room - 2)), Segment(" ")]


@dataclass
class StripCache:
    """Turns drawn lines into Textual's strips, for a widget without a CSS border or padding.

    Textual's own way takes every line through its box model and builds it three times over. Two
    caches compare equal as long as CSS, the theme and NO_COLOR do the same to a line.
    """

    width: int
    base: Style
    background: Color
    filters: tuple[LineFilter, ...]
    _rows: dict[int, tuple[Line, Strip]] = field(default_factory=dict, compare=False)
    _styles: dict[Style | None, Style | None] = field(default_factory=dict, compare=False)

    def row(self, y: int, line: Line) -> Strip:
        """Return the strip for row `y`. `line` must fill the width."""
        if y not in self._rows or self._rows[y][0] != line:
            segments = [
                Segment(text, self._filtered_style(style)) for text, style, _ in line if text
            ]
            self._rows[y] = line, Strip(segments, self.width)
        return self._rows[y][1]

    def _filtered_style(self, style: Style | None) -> Style | None:
        known = self._styles.get(style)
        if known:
            return known
        if len(self._styles) > _MAX_CACHED_STYLES:  # A log can have any number of colours.
            self._styles.clear()
        sample = [Segment(" ", self.base + style)]
        for line_filter in self.filters:
            sample = line_filter.apply(sample, self.background)
        return self._styles.setdefault(style, sample[0].style)
