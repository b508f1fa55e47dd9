"""The leaderboard's table: a row for each job, with the user's order, cursor and marks."""

import re
from collections.abc import Callable, Mapping, Sequence

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.binding import Binding

from gpudeck.ansi import one_line
from gpudeck.leaderboard import ID, STATE, Column, Leaderboard
from gpudeck.models.job import Job
from gpudeck_tui.experiments.pages import PLOT_BINDINGS, series_style
from gpudeck_tui.feed import CachedRow
from gpudeck_tui.text import Line, fit, fit_line, join_parts, width_of
from gpudeck_tui.theme import state_style
from gpudeck_tui.widgets.meters import stretched_trend_line
from gpudeck_tui.widgets.pane import Pane, PaneContent, centred, scroll_top

# Metrics of which more is better, and which are therefore first sorted downwards.
_SCORE = re.compile(r"acc|top-?_?\d|f1|auc|bleu|rouge|iou|dice|psnr|reward|score|(\b|_)m?ap", re.I)
_GAP = 2
_LEAD_WIDTH = 4
_STATE_WIDTH = 11
_MAX_CELL_WIDTH = 24
_MIN_TREND_WIDTH = 6
_MAX_TREND_WIDTH = 16


class LeaderboardTable(Pane):
    """Lists jobs by one of their sweep values or metrics.

    The cursor follows its job as the ranking changes. Until the user moves it, it stays on top.
    """

    HELP = (
        "The plot shows the marked jobs or, if none is marked, the top jobs and the one under the "
        "cursor. An action applies to the marked jobs or, if none is marked, to the one under the "
        "cursor. If a member did not complete and was rerun, its latest run is shown."
    )
    BINDINGS = [
        Binding("space", "mark", "mark", tooltip="Mark or unmark this job"),
        Binding("s,right", "next_column(1)", "sort", tooltip="Sort by the next column"),
        Binding("x", "screen.cancel", "cancel", tooltip="Cancel the job (asks first)"),
        *PLOT_BINDINGS,
        Binding("left", "next_column(-1)", show=False, tooltip="Sort by the previous column"),
        Binding("S", "reverse", "reverse", show=False, tooltip="Reverse the order"),
        Binding("a", "mark_all", "mark all", show=False, tooltip="Mark or unmark all jobs"),
        Binding("A", "mark_below", show=False, tooltip="Mark this job and all below it"),
    ]

    def __init__(
        self,
        on_change: Callable[[], None],
        on_sort: Callable[[Column], None],
        *,
        is_one_array: bool,
    ) -> None:
        super().__init__(None, "Leaderboard", id="leaderboard")
        self.board = Leaderboard([])
        self.rows: list[Job] = []
        self.marks: set[int] = set()
        self.colours: Mapping[int, int] = {}
        """By job id, the colour of each job that is on the plot."""
        self._changed = on_change
        self._sorted = on_sort
        self._chosen_column: Column | None = None
        self._reverse = False
        self._index = 0
        self._followed_id: int | None = None
        self._top = 0
        self._is_one_array = is_one_array
        self._widths: dict[Column, int] = {}
        self._name_width = 0
        self._spans: dict[Column, range] = {}

    @property
    def selected(self) -> Job | None:
        return self.rows[self._index] if self.rows else None

    @property
    def sort_column(self) -> Column:
        return self._chosen_column or self.board.default_column

    def set_jobs(self, jobs: Sequence[Job]) -> None:
        """Show these jobs. No column ever narrows, so that new values do not make them jitter."""
        self.board = Leaderboard(jobs)
        self.marks &= {job.id for job in jobs}
        for column in (ID, *self.board.columns):
            self._widen(column, self.board.title(column) + "▴")
        # The members of one sweep differ only in their values, which have columns of their own.
        needs_names = not (self._is_one_array and self.board.sweep_columns)
        self._name_width = max((cell_len(_name(job)) for job in jobs if needs_names), default=0)
        self._rank()

    def sort_by(self, column: Column) -> None:
        self._chosen_column = column
        self._reverse = column.kind == "metric" and bool(_SCORE.search(column.name))
        self._sorted(column)
        self._rank()

    def action_next_column(self, step: int) -> None:
        columns = [ID, STATE, *self.board.columns]
        index = columns.index(self.sort_column) if self.sort_column in columns else 0
        self.sort_by(columns[(index + step) % len(columns)])

    def action_reverse(self) -> None:
        self._reverse = not self._reverse
        self._rank()

    def action_step(self, rows: int) -> None:
        if self.rows:
            self._index = max(0, min(self._index + rows, len(self.rows) - 1))
            self._followed_id = self.rows[self._index].id
            self._changed()

    def action_first(self) -> None:
        self.action_step(-len(self.rows))

    def action_last(self) -> None:
        self.action_step(len(self.rows))

    def action_mark(self) -> None:
        if self.selected:
            self.marks ^= {self.selected.id}
            self.action_step(1)

    def action_mark_all(self) -> None:
        ids = {job.id for job in self.rows}
        self.marks = set() if ids <= self.marks else ids
        self._changed()

    def action_mark_below(self) -> None:
        self.marks |= {job.id for job in self.rows[self._index :]}
        self._changed()

    async def on_click(self, event: events.Click) -> None:
        """Sort by a column's title, open on a double click, or else select and perhaps mark."""
        x, y = self.body_offset(event)
        column = next((column for column, span in self._spans.items() if x in span), None)
        index = self._top + y - 1
        if y == 0 and column == self.sort_column:
            self.action_reverse()
        elif y == 0 and column:
            self.sort_by(column)
        elif event.chain == 2:
            await self.run_action("screen.open_job")
        elif 0 < y < self.body_height and index < len(self.rows):
            if event.ctrl or x < _LEAD_WIDTH:
                self.marks ^= {self.rows[index].id}
            self.action_step(index - self._index)

    def content_for(self, width: int, height: int) -> PaneContent:
        palette = self.palette
        if not self.selected:
            return PaneContent(centred([[Segment("Loading…", palette.muted)]], width, height))
        count = len(self.rows)
        room = max(1, height - 1)
        self._top = scroll_top(self._index, self._top, room, count)
        jobs = self.rows[self._top : self._top + room]
        for column in (ID, *self.board.columns):
            self._widen(column, *map(column.text, jobs))
        name_width = min(self._name_width, width // 3)
        fixed = _LEAD_WIDTH + self._widths[ID] + _GAP + _STATE_WIDTH
        fixed += name_width + _GAP if name_width else 0
        columns = self._columns_that_fit(width - fixed)
        spare = width - fixed - sum(self._widths[column] + _GAP for column in columns) - _GAP
        has_trend = spare >= _MIN_TREND_WIDTH and any(job.trend for job in jobs)
        trend_width = min(spare, _MAX_TREND_WIDTH) if has_trend else 0
        hidden = len(self.board.columns) - len(columns)
        marked = f"◆ {len(self.marks):,} marked"
        return PaneContent(
            [
                self._header(columns, name_width, trend_width),
                *(self._row(job, columns, name_width, trend_width) for job in jobs),
            ],
            title=[Segment(marked, palette.warn)] if self.marks else [],
            top_right=[Segment(f"{hidden} more ← →", palette.muted)] if hidden else [],
            bottom_left=self._remark(self.selected),
            position=[Segment(f"{self._index + 1:,} of {count:,}", palette.muted)],
            shown=(self._top / count, (self._top + room) / count),
            cursor=1 + self._index - self._top,
        )

    def _rank(self) -> None:
        self.rows = self.board.ranked(self.sort_column, reverse=self._reverse)
        found = (n for n, job in enumerate(self.rows) if job.id == self._followed_id)
        self._index = next(found, max(0, min(self._index, len(self.rows) - 1)))
        self._changed()

    def _widen(self, column: Column, *texts: str) -> None:
        needed = min(_MAX_CELL_WIDTH, max(map(cell_len, texts)))
        self._widths[column] = max(needed, self._widths.get(column, 0))

    def _columns_that_fit(self, room: int) -> list[Column]:
        """Return the columns to show, scrolled sideways as little as shows the sorted one."""
        columns = self.board.columns
        wanted = columns.index(self.sort_column) if self.sort_column in columns else 0

        def fits(start: int, end: int) -> bool:
            return sum(self._widths[column] + _GAP for column in columns[start:end]) <= room

        first = next((n for n in range(wanted) if fits(n, wanted + 1)), wanted)
        ends = range(first + 1, len(columns) + 1)
        return columns[first : max((end for end in ends if fits(first, end)), default=first + 1)]

    def _header(self, columns: Sequence[Column], name_width: int, trend_width: int) -> Line:
        palette = self.palette
        line = [Segment(" " * _LEAD_WIDTH)]
        self._spans = {}
        for column in (ID, STATE, *columns):
            size = self._widths.get(column, _STATE_WIDTH)
            title = column.name.upper() if column in (ID, STATE) else self.board.title(column)
            style = palette.heading
            if column == self.sort_column:
                title += "▾" if self._reverse else "▴"
                style = palette.key
            self._spans[column] = range(width_of(line), width_of(line) + size)
            line += [Segment(fit(one_line(title), size, right=column != STATE), style), _gap()]
            if column == STATE and name_width:
                line += [Segment(fit("NAME", name_width), palette.heading), _gap()]
        return [*line, Segment("TREND" if trend_width else "", palette.heading)]

    def _row(self, job: Job, columns: Sequence[Column], name_width: int, trend_width: int) -> Line:
        palette = self.palette
        colour = self.colours.get(job.id)
        lead = [
            Segment("◆" if job.id in self.marks else " ", palette.warn),
            Segment("   ") if colour is None else Segment("━━ ", series_style(colour, palette)),
        ]
        cells = [
            [Segment(fit(str(job.id), self._widths[ID], right=True), palette.muted)],
            fit_line(self._state(job), _STATE_WIDTH),
            [Segment(fit(_name(job), name_width), palette.text)] if name_width else [],
            *([self._cell(job, column)] for column in columns),
            stretched_trend_line(job.trend, trend_width, palette) if trend_width else [],
        ]
        return lead + join_parts(cells, _gap())

    def _state(self, job: Job) -> Line:
        """Give a running job's reported progress, or else the job's state."""
        state = state_style(job.state, held=job.held, stopping=job.stopping)
        text = str(state)
        if state.word == "running" and job.progress is not None:
            text = f"{state.glyph} {min(99, int(job.progress * 100))}%"
        return [Segment(text, state.style(self.palette))]

    def _cell(self, job: Job, column: Column) -> Segment:
        palette = self.palette
        text = one_line(column.text(job))
        style = palette.other if column.kind == "sweep" else palette.text
        if not text:
            style = palette.faint
        elif column.kind == "metric" and text == "NaN":
            style = palette.bad
        elif column == self.sort_column and column.kind == "metric":
            style = palette.strong
        return Segment(fit(text or "–", self._widths[column], right=True), style)

    def _remark(self, job: Job) -> Line:
        """Return what is wrong with the job under the cursor, or else its command."""
        trouble = job.termination_detail if job.wait_code and job.state.is_final else job.warning
        if trouble:
            return [Segment(one_line(trouble), self.palette.warn)]
        return [Segment(CachedRow.of(job).command, self.palette.muted)]


def _name(job: Job) -> str:
    return CachedRow.of(job).label


def _gap() -> Segment:
    return Segment(" " * _GAP)
