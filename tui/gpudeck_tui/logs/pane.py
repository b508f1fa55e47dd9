"""The log pane: its keys and its mouse."""

import asyncio

from rich.segment import Segment
from textual import events, work
from textual.binding import Binding
from textual.geometry import Offset

from gpudeck.ansi import one_line
from gpudeck.errors import GpudeckError
from gpudeck.units import plural
from gpudeck_tui.feed import Feed
from gpudeck_tui.logs import captions
from gpudeck_tui.logs.paint import text_of
from gpudeck_tui.logs.reader import Reader
from gpudeck_tui.logs.search import find
from gpudeck_tui.logs.view import LogView
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.text import Line, fit_line
from gpudeck_tui.widgets.pane import Frame, Pane, centred
from gpudeck_tui.widgets.prompt import Ask, Prompt

_SIDESTEP = 16
_SETTLE_S = 0.08


class LogPane(Pane):
    HELP = """\
It follows the end of the log. Scrolling up pauses, and G follows again. A search covers the whole \
log, whatever its size, and ignores case.

Drag over lines to copy them. Copying goes through the terminal (OSC 52), so it works over SSH; \
tmux needs `set -g set-clipboard on`."""
    BINDINGS = [
        Binding("slash", "search", "search", tooltip="Search the whole log"),
        Binding("n", "find(1)", "next", tooltip="Go to the next match"),
        Binding("N", "find(-1)", "previous", tooltip="Go to the previous match"),
        Binding("G,end", "last", "follow", tooltip="Go to the end, and follow it"),
        Binding("w", "wrap", "wrap", tooltip="Wrap long lines, or cut them"),
        Binding("y", "copy", "copy", tooltip="Copy the lines on screen"),
        Binding(
            "left_square_bracket", "attempt(-1)", "earlier", tooltip="Show the earlier attempt"
        ),
        Binding("right_square_bracket", "attempt(1)", "later", tooltip="Show the later attempt"),
        Binding("left,h", "sidestep(-1)", "left", show=False),
        Binding("right,l", "sidestep(1)", "right", show=False),
        Binding("escape", "end_search", "end search", tooltip="End the search"),
    ]

    def __init__(
        self,
        feed: Feed,
        preferences: Preferences,
        digit: int | None,
        heading: str,
        job_id: int | None = None,
    ) -> None:
        super().__init__(digit, heading)
        self._feed, self._preferences = feed, preferences
        self._reader = Reader(feed.client, job_id or 0, self._changed)
        self._view = LogView(self._reader)
        self._match: int | None = None
        self._scanned: float | None = None
        self._dragged: tuple[int, int] | None = None
        self._pressed_at = Offset()
        self._rows: list[int] = []
        """The row that each line on screen belongs to."""
        self._keys_for: object = None

    @property
    def job_id(self) -> int | None:
        return self._reader.job_id or None

    def on_mount(self) -> None:
        self._read()

    def on_resize(self) -> None:
        self._reader.height = self.body_height
        self._moved()

    def show(self, job_id: int | None) -> None:
        if job_id != self.job_id:
            self._reader = Reader(self._feed.client, job_id or 0, self._changed)
            self._reader.height = self.body_height
            self._view, self._match = LogView(self._reader), None
            # A cursor that runs down the queue should not ask for each log that it passes.
            self._read(_SETTLE_S)

    def frame(self, width: int, height: int) -> Frame:
        ink, reader, view = self.palette, self._reader, self._view
        if self.job_id is None:
            hint = [Segment("The selected job's output shows here.", ink.muted)]
            return Frame(centred([hint], width, height))
        reader.height, view.width = height, width
        view.wrap, view.match_style = self._preferences.wrap, ink.match
        lines, row = view.lines(), self._feed.jobs.get(reader.job_id)
        self._rows = [number for number, _ in lines]
        body = [self._dressed(number, line, width) for number, line in lines]
        shown = self._shown()
        return Frame(
            body or centred(captions.instead(reader, row, width, ink), width, height),
            title=captions.title(reader.job_id, row, ink),
            corner=captions.corner(reader, row, ink),
            foot=self._foot(),
            position=captions.position(reader, shown[1], ink),
            shown=shown,
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        latest = self._reader.latest
        if action in ("find", "end_search"):
            return bool(self._view.needle)
        if action == "attempt":
            return bool(latest and latest.latest_attempt)
        return self._reader.top is not None if action == "last" else self.job_id is not None

    def action_step(self, rows: int) -> None:
        self._view.scroll(rows)
        self._moved()

    def action_sidestep(self, step: int) -> None:
        self._view.left = max(0, self._view.left + step * _SIDESTEP)
        self.redraw()

    def action_first(self) -> None:
        self._view.show_start()
        self._reader.jump_to, self._match = (0 if self._reader.window.start else None), None
        self._read()

    def action_last(self) -> None:
        self._reader.top = self._reader.jump_to = self._match = None
        self._read()

    def action_wrap(self) -> None:
        self._preferences.wrap = not self._preferences.wrap
        self.redraw()

    def action_attempt(self, step: int) -> None:
        latest = self._reader.latest
        if latest and 0 <= (attempt := latest.attempt + step) <= latest.latest_attempt:
            self._reader.choose_attempt(None if attempt == latest.latest_attempt else attempt)
            self._match = None
            self._read()

    def action_search(self) -> None:
        def accepted() -> None:
            self.action_find(-1 if self._reader.top is None else 1)

        ask = Ask(self, "Search", "text in the log", "", self._set_needle, accepted)
        self.screen.query_one(Prompt).open(ask)

    def action_end_search(self) -> None:
        self._set_needle("")
        self._read()

    def action_find(self, step: int) -> None:
        if self._view.needle and self._rows:
            edge = self._rows[0] - 1 if step > 0 else self._rows[-1] + 1
            self._find(self._match if self._match in self._rows else edge, step)

    def action_copy(self) -> None:
        if self._rows:
            self._copy(self._rows[0], self._rows[-1])

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if 0 <= (y := self.body_offset(event).y) < len(self._rows) and event.button == 1:
            self._dragged = self._rows[y], self._rows[y]
            self._pressed_at = event.offset
            self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._dragged and self._rows:
            y = max(0, min(self.body_offset(event).y, len(self._rows) - 1))
            self._dragged = self._dragged[0], self._rows[y]
            self.redraw()

    def on_mouse_up(self, event: events.MouseUp) -> None:
        dragged, self._dragged = self._dragged, None
        self.release_mouse()
        if dragged and event.offset != self._pressed_at:
            self._copy(*sorted(dragged))
        self.redraw()

    def _copy(self, first: int, last: int) -> None:
        window = self._reader.window
        rows = range(max(first, window.first), min(last + 1, window.stop))
        self.app.copy_to_clipboard("\n".join(text_of(window.raw(row)) for row in rows))
        self.notify(f"Copied {plural(len(rows), 'line')}.")

    def _set_needle(self, text: str) -> None:
        self._view.needle, self._match = text, None
        self._changed()

    def _moved(self) -> None:
        if self._reader.lacks_rows() and not self._reader.is_catching_up:
            self._read()
        self._changed()

    def _changed(self) -> None:
        self.redraw()
        keys_for = [self.check_action(action, ()) for action in ("find", "attempt", "last")]
        if keys_for != self._keys_for and self.is_attached:
            self._keys_for = keys_for
            self.refresh_bindings()

    @work(exclusive=True)
    async def _read(self, pause_s: float = 0) -> None:
        await asyncio.sleep(pause_s)
        # The last job's log stays until the next has come, so that the pane does not flash.
        if self._reader.latest or self.job_id is None:
            self._changed()
        if self.job_id is not None:
            await self._reader.run()

    @work(exclusive=True)
    async def _find(self, row: int, step: int) -> None:
        """It takes the reading's place meanwhile, since both move the window."""
        needle = self._view.needle
        try:
            self._match = await find(self._reader, needle, row, step, self._show_scan)
            if self._match is None:
                self.notify(f"{needle!r} is not in this log.", severity="warning")
            else:
                self._view.show_match(self._match)
        except GpudeckError as error:
            self.notify(str(error), severity="error")
        finally:
            self._scanned = None
        self._changed()
        await self._reader.run()

    def _show_scan(self, part: float) -> None:
        self._scanned = part
        self.redraw()

    def _dressed(self, row: int, line: Line, width: int) -> Line:
        is_dragged = self._dragged and min(self._dragged) <= row <= max(self._dragged)
        if is_dragged or row == self._match:
            return list(Segment.apply_style(fit_line(line, width), self.cursor_style))
        return line

    def _shown(self) -> tuple[float, float]:
        window, size = self._reader.window, self._reader.size
        if not (self._rows and size):
            return 0, 1
        first, last = self._rows[0], self._rows[-1]
        end = 1 if self._reader.top is None else window.offset_of(last + 1) / size
        return window.offset_of(first) / size, end

    def _foot(self) -> Line:
        ink, needle = self.palette, self._view.needle
        if self._reader.problem and self._rows:
            return [Segment(one_line(self._reader.problem), ink.bad)]
        scan = "" if self._scanned is None else f"  searching, {self._scanned:.0%}"
        return [Segment(f"/{one_line(needle)}", ink.warn), Segment(scan, ink.muted)] * bool(needle)
