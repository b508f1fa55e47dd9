"""The log pane: its keys, its mouse, and the labels in its border."""

import asyncio

from rich.segment import Segment
from textual import events, work
from textual.binding import Binding
from textual.geometry import Offset

from gpudeck.ansi import one_line
from gpudeck.errors import GpudeckError
from gpudeck.models.state import State
from gpudeck.units import GIB, format_size, plural
from gpudeck_tui.feed import CachedRow, Feed
from gpudeck_tui.logs.buffer import plain_row
from gpudeck_tui.logs.reader import LogReader, find_row
from gpudeck_tui.logs.view import LogView
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.text import Line, clip, fit_line, join_parts
from gpudeck_tui.theme import Palette, state_style
from gpudeck_tui.widgets.dialogs import Prompt, PromptRequest
from gpudeck_tui.widgets.pane import Pane, PaneContent, centred

_SIDEWAYS_STEP = 16
_SETTLE_S = 0.08


class LogPane(Pane):
    """The pane that shows one job's log, and handles keys, searches and dragging to copy.

    A `LogReader` fetches the bytes, and a `LogView` picks the lines on screen.
    """

    HELP = (
        "The pane follows the end of the log. Scroll up to pause, and press G to follow again. A "
        "search covers the whole log, whatever its size, and ignores case.\n\n"
        "Drag over lines to copy them. Copying goes through the terminal (OSC 52), so it works "
        "over SSH; tmux needs `set -g set-clipboard on`."
    )
    BINDINGS = [
        Binding("slash", "search", "search", tooltip="Search the whole log"),
        Binding("n", "find(1)", "next", tooltip="Go to the next match"),
        Binding("N", "find(-1)", "previous", tooltip="Go to the previous match"),
        Binding("G,end", "last", "follow", tooltip="Go to the end, and follow it"),
        Binding("w", "wrap", "wrap", tooltip="Turn line wrapping on or off"),
        Binding("y", "copy", "copy", tooltip="Copy the lines on screen"),
        Binding(
            "left_square_bracket", "attempt(-1)", "earlier", tooltip="Show the previous attempt"
        ),
        Binding("right_square_bracket", "attempt(1)", "later", tooltip="Show the next attempt"),
        Binding("right_curly_bracket", "rank(1)", "rank", tooltip="Show the next host's log"),
        Binding(
            "left_curly_bracket",
            "rank(-1)",
            "previous rank",
            show=False,
            tooltip="Show the previous host's log",
        ),
        Binding("left,h", "step_sideways(-1)", "left", show=False),
        Binding("right,l", "step_sideways(1)", "right", show=False),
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
        self._feed = feed
        self._preferences = preferences
        self._reader = LogReader(feed.client, job_id or 0, self._redraw_with_keys)
        self._view = LogView(self._reader)
        self._match: int | None = None
        self._search_progress: float | None = None
        self._dragged: tuple[int, int] | None = None
        """The row where a drag began, and the row that the mouse is on now."""
        self._pressed_at = Offset()
        self._rows: list[int] = []
        """The row that each line on screen belongs to."""
        self._enabled_keys: object = None

    @property
    def job_id(self) -> int | None:
        return self._reader.job_id or None

    def on_mount(self) -> None:
        self._read()

    def on_resize(self) -> None:
        self._reader.height = self.body_height
        self._view_moved()

    def show(self, job_id: int | None) -> None:
        """Switch to another job's log, or to none."""
        if job_id != self.job_id:
            self._reader = LogReader(self._feed.client, job_id or 0, self._redraw_with_keys)
            self._reader.height = self.body_height
            self._view = LogView(self._reader)
            self._match = None
            # A cursor that runs down the queue should not ask for each log that it passes.
            self._read(_SETTLE_S)

    def content_for(self, width: int, height: int) -> PaneContent:
        palette = self.palette
        reader = self._reader
        view = self._view
        if self.job_id is None:
            hint = [Segment("The selected job's output shows here.", palette.muted)]
            return PaneContent(centred([hint], width, height))
        reader.height = height
        view.width = width
        view.wrap = self._preferences.wrap
        view.match_style = palette.match
        lines = view.lines()
        row = self._feed.jobs.get(reader.job_id)
        self._rows = [number for number, _ in lines]
        body = [self._highlight(number, line, width) for number, line in lines]
        shown = self._visible_range()
        return PaneContent(
            body or centred(_empty_message(reader, row, width, palette), width, height),
            title=_title(reader.job_id, row, palette),
            top_right=_top_right(reader, row, palette),
            bottom_left=self._bottom_left(),
            position=_position(reader, shown[1], palette),
            shown=shown,
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        latest = self._reader.latest
        if action in ("find", "end_search"):
            return bool(self._view.needle)
        if action == "rank":
            return self._rank_count() > 1
        if action == "attempt":
            return bool(latest and latest.latest_attempt)
        return self._reader.top is not None if action == "last" else self.job_id is not None

    def action_step(self, rows: int) -> None:
        self._view.scroll(rows)
        self._view_moved()

    def action_step_sideways(self, step: int) -> None:
        self._view.left = max(0, self._view.left + step * _SIDEWAYS_STEP)
        self.redraw()

    def action_first(self) -> None:
        """Go to the start of the log, and read that part if the buffer begins later."""
        self._view.show_start()
        self._reader.jump_to = 0 if self._reader.buffer.start else None
        self._match = None
        self._read()

    def action_last(self) -> None:
        """Go to the end of the log, and follow new output."""
        self._reader.top = None
        self._reader.jump_to = None
        self._match = None
        self._read()

    def action_wrap(self) -> None:
        self._preferences.wrap = not self._preferences.wrap
        self.redraw()

    def action_attempt(self, step: int) -> None:
        """Show an earlier or a later attempt's log."""
        latest = self._reader.latest
        if not latest:
            return
        attempt = latest.attempt + step
        if 0 <= attempt <= latest.latest_attempt:
            self._reader.choose_attempt(None if attempt == latest.latest_attempt else attempt)
            self._match = None
            self._read()

    def action_rank(self, step: int) -> None:
        """Show the log of the next or the previous host of a multi-node job, going round."""
        self._reader.choose_rank((self._reader.rank + step) % self._rank_count())
        self._match = None
        self._read()

    def action_search(self) -> None:
        """Open the prompt. The search goes backwards while following the end, else forwards."""

        def accepted() -> None:
            self.action_find(-1 if self._reader.top is None else 1)

        request = PromptRequest(self, "Search", "text in the log", "", self._set_needle, accepted)
        self.screen.query_one(Prompt).open(request)

    def action_end_search(self) -> None:
        self._set_needle("")
        self._read()

    def action_find(self, step: int) -> None:
        if self._view.needle and self._rows:
            edge = self._rows[0] - 1 if step > 0 else self._rows[-1] + 1
            self._search(self._match if self._match in self._rows else edge, step)

    def action_copy(self) -> None:
        if self._rows:
            self._copy(self._rows[0], self._rows[-1])

    def on_mouse_down(self, event: events.MouseDown) -> None:
        y = self.body_offset(event).y
        if 0 <= y < len(self._rows) and event.button == 1:
            self._dragged = self._rows[y], self._rows[y]
            self._pressed_at = event.offset
            self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._dragged and self._rows:
            y = max(0, min(self.body_offset(event).y, len(self._rows) - 1))
            self._dragged = self._dragged[0], self._rows[y]
            self.redraw()

    def on_mouse_up(self, event: events.MouseUp) -> None:
        """Copy the rows that were dragged over. A plain click copies nothing."""
        dragged = self._dragged
        self._dragged = None
        self.release_mouse()
        if dragged and event.offset != self._pressed_at:
            self._copy(*sorted(dragged))
        self.redraw()

    def _rank_count(self) -> int:
        row = self._feed.jobs.get(self._reader.job_id)
        return row.nodes if row else 1

    def _copy(self, first: int, last: int) -> None:
        buffer = self._reader.buffer
        rows = range(max(first, buffer.first), min(last + 1, buffer.stop))
        self.app.copy_to_clipboard("\n".join(plain_row(buffer.raw(row)) for row in rows))
        self.notify(f"Copied {plural(len(rows), 'line')}.")

    def _set_needle(self, text: str) -> None:
        self._view.needle = text
        self._match = None
        self._redraw_with_keys()

    def _view_moved(self) -> None:
        """Redraw after a scroll or a resize, and read any part of the log that the view lacks."""
        if self._reader.lacks_rows() and not self._reader.is_catching_up:
            self._read()
        self._redraw_with_keys()

    def _redraw_with_keys(self) -> None:
        """Redraw, and refresh the key bar if a different set of keys applies now."""
        self.redraw()
        enabled_keys = [
            self.check_action(action, ()) for action in ("find", "attempt", "rank", "last")
        ]
        if enabled_keys != self._enabled_keys and self.is_attached:
            self._enabled_keys = enabled_keys
            self.refresh_bindings()

    @work(exclusive=True)
    async def _read(self, pause_s: float = 0) -> None:
        """Start reading afresh, which cancels the reading or search that was going on."""
        await asyncio.sleep(pause_s)
        # The last job's log stays until the next has come, so that the pane does not flash.
        if self._reader.latest or self.job_id is None:
            self._redraw_with_keys()
        if self.job_id is not None:
            await self._reader.run()

    @work(exclusive=True)
    async def _search(self, row: int, step: int) -> None:
        """Search for the next match. Reading stops meanwhile, since both move the buffer."""
        needle = self._view.needle
        try:
            self._match = await find_row(
                self._reader, needle, row, step, self._show_search_progress
            )
            if self._match is None:
                self.notify(f"{needle!r} is not in this log.", severity="warning")
            else:
                self._view.show_match(self._match)
        except GpudeckError as error:
            self.notify(str(error), severity="error")
        finally:
            self._search_progress = None
        self._redraw_with_keys()
        await self._reader.run()

    def _show_search_progress(self, part: float) -> None:
        self._search_progress = part
        self.redraw()

    def _highlight(self, row: int, line: Line, width: int) -> Line:
        """Highlight the line of the current match, and the lines being dragged over."""
        is_dragged = self._dragged and min(self._dragged) <= row <= max(self._dragged)
        if is_dragged or row == self._match:
            return list(Segment.apply_style(fit_line(line, width), self.cursor_style))
        return line

    def _visible_range(self) -> tuple[float, float]:
        """Return where the screen begins and ends, as fractions of the log's size."""
        buffer = self._reader.buffer
        size = self._reader.size
        if not (self._rows and size):
            return 0, 1
        first = self._rows[0]
        last = self._rows[-1]
        end = 1 if self._reader.top is None else buffer.offset_of(last + 1) / size
        return buffer.offset_of(first) / size, end

    def _bottom_left(self) -> Line:
        palette = self.palette
        needle = self._view.needle
        if self._reader.problem and self._rows:
            return [Segment(one_line(self._reader.problem), palette.bad)]
        scan = "" if self._search_progress is None else f"  searching, {self._search_progress:.0%}"
        if not needle:
            return []
        return [Segment(f"/{one_line(needle)}", palette.warn), Segment(scan, palette.muted)]


def _title(job_id: int, row: CachedRow | None, palette: Palette) -> Line:
    label = [Segment(f" {row.label}", palette.text)] if row else []
    return [Segment(f"job {job_id}", palette.muted), *label]


def _top_right(reader: LogReader, row: CachedRow | None, palette: Palette) -> Line:
    """Say which rank and attempt are shown, and the job's state."""
    parts = []
    if row and row.nodes > 1:
        host = f" on {row.hosts[reader.rank]}" if reader.rank < len(row.hosts) else ""
        is_latest = reader.chosen_attempt is None
        text = f"rank {reader.rank}{host if is_latest else ''} ({row.nodes} hosts)"
        parts.append([Segment(text, palette.text)])
    latest = reader.latest
    if latest and latest.latest_attempt:
        if latest.attempt == latest.latest_attempt:
            label = Segment(f"attempt {latest.attempt} (latest)", palette.muted)
        else:
            label = Segment(
                f"attempt {latest.attempt} (latest is {latest.latest_attempt})", palette.warn
            )
        parts.append([label])
    if row:
        state = state_style(row.state, held=row.held, stopping=row.stopping)
        parts.append([Segment(str(state), state.style(palette))])
    return join_parts(parts, Segment("  "))


def _position(reader: LogReader, fraction: float, palette: Palette) -> Line:
    """Say how large the log is and, unless the pane follows its end, how far down the view is."""
    if not (reader.latest and reader.size):
        return []
    size = Segment(format_size(reader.size / GIB), palette.muted)
    if reader.top is None:
        return [size] if reader.latest.complete else [Segment("following  ", palette.muted), size]
    text = f"{fraction:.0%}" if reader.latest.complete else f"paused at {min(fraction, 0.99):.0%}"
    return [Segment(text, palette.warn), Segment(" of ", palette.muted), size]


def _empty_message(
    reader: LogReader, row: CachedRow | None, width: int, palette: Palette
) -> list[Line]:
    """Explain why a log has no rows to show."""
    latest = reader.latest
    if reader.problem or not latest:
        texts = [reader.problem or ""]
    elif latest.pruned:
        texts = ["This log has been deleted because of its age."]
    elif latest.state is State.QUEUED:
        texts = ["The job has not started.", "Press e to see why it waits."]
    elif not latest.state.is_final:
        texts = ["No output yet."]
    else:
        has_cause = row and latest.state is not State.COMPLETED
        texts = ["The job printed nothing.", (row.ending or "") if row and has_cause else ""]
    return [[Segment(clip(one_line(text), width), palette.muted)] for text in texts if text]
