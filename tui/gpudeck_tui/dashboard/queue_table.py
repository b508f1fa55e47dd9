"""Draws the queue as a table: which columns there are, how wide, and the rows on screen."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from posixpath import basename
from typing import NamedTuple

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.command_parsing import inner_command
from gpudeck.models.state import State
from gpudeck.units import plural
from gpudeck_tui.dashboard.queue_cells import CellFormatter, RowCells
from gpudeck_tui.dashboard.queue_model import EntryId, QueueModel
from gpudeck_tui.text import Line, fit, fit_line, join_parts, literal_text, width_of
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.meters import BarPart, progress_bar, stacked_bar, trend_line
from gpudeck_tui.widgets.pane import PaneContent, centred, scroll_top

WIDE_TABLE = 110
"""From this width on, columns stand further apart and ETAs are spelled out."""

_MARK_WIDTH = 1
_ROWS_AHEAD = 8
# Spare room is given out in this order, each time up to the width named or the longest text.
_COLUMN_GROWTH = (
    ("id", 16), ("loss", 10), ("start", 10), ("finish", 10), ("priority", 5), ("name", 14),
    ("where", 11),
    ("size", 8), ("name", 24), ("trend", 8), ("progress", 12), ("where", 14), ("owner", 10),
    ("name", 34), ("trend", 10),
    ("progress", 16), ("elapsed", 8), ("note", 36), ("name", 46), ("where", 24), ("project", 14),
    ("progress", 20), ("note", 48), ("name", 70), ("owner", 16), ("progress", 26), ("note", 999),
)  # fmt: skip
_RUN_COLUMNS = ("where", "elapsed", "progress", "loss", "trend")
# In a table that shows losses, these columns appear only from this width on.
_SHOWN_FROM_BESIDE_LOSS = {"elapsed": 90, "start": 104, "size": 112, "owner": 124, "priority": 150}
_MEASURED_COLUMNS = (
    "id",
    "name",
    "owner",
    "project",
    "priority",
    "size",
    "where",
    "loss",
    "start",
    "finish",
)


class QueueView:
    """Draws the rows of the queue that are on screen, and keeps the scroll position."""

    def __init__(self, model: QueueModel) -> None:
        self.top = 0
        self._model = model
        self._width = 0
        self._needed_widths: dict[str, int] = {}
        self._column_spans: dict[str, range] = {}
        self._last_cursor: tuple[EntryId | None, int] = (None, 0)

    def column_at(self, x: int) -> str | None:
        return next((name for name, span in self._column_spans.items() if x in span), None)

    def content_for(
        self, formatter: CellFormatter, width: int, height: int, below: str
    ) -> PaneContent:
        """Return the pane's content. `below` is a message to show under the last row."""
        model = self._model
        palette = formatter.palette
        count = len(model.listing)
        rows = max(1, height - 1)
        self._scroll(rows, count + 1 if below else count)
        entries = [model.listing.at(i) for i in range(self.top, min(count, self.top + rows))]
        self._watch_etas(formatter, rows)
        if not entries:
            return PaneContent(
                centred(_empty_message(model, below, palette), width, height),
                _title(model, palette),
            )
        cells = [formatter.cells(entry) for entry in entries]
        widths = self._widths(cells, width - _MARK_WIDTH)
        gap = column_gap(width - _MARK_WIDTH)
        body = [self._header(widths, gap, palette)]
        for entry, row in zip(entries, cells, strict=True):
            mark = Segment("◆", palette.warn) if entry in model.marks else Segment(" ")
            body.append([mark, *fit_row(row, widths, gap, palette)])
        return PaneContent(
            [*body, [Segment(f"  {below}", palette.muted)]],
            title=_title(model, palette),
            top_right=_top_right(model, palette),
            bottom_left=_bottom_left(
                cells[model.index - self.top], {column.name for column in widths}, palette
            ),
            position=[Segment(f"{model.index + 1:,} of {count:,}", palette.muted)],
            shown=(self.top / count, (self.top + rows) / count),
            cursor=1 + model.index - self.top,
        )

    def _scroll(self, rows: int, count: int) -> None:
        selected, index = self._last_cursor
        # Rows that come and go above the cursor must not move the list under the user's eyes.
        if self.top and selected == self._model.selected:
            self.top += self._model.index - index
        self.top = scroll_top(self._model.index, self.top, rows, count)
        self._last_cursor = self._model.selected, self._model.index

    def _watch_etas(self, formatter: CellFormatter, rows: int) -> None:
        """Ask for the ETAs of the rows on screen and of a few beyond each edge."""
        listing = self._model.listing
        near = range(
            max(0, self.top - _ROWS_AHEAD), min(len(listing), self.top + rows + _ROWS_AHEAD)
        )
        entries = [listing.at(index) for index in near]
        formatter.etas.watch(
            map(self._model.row, entries), (-entry for entry in entries if entry < 0)
        )

    def _widths(self, cells: list[RowCells], width: int) -> dict[QueueColumn, int]:
        """Size the columns. None ever narrows, so that scrolling does not make them jitter."""
        if width != self._width:
            eta_width = 8 if width >= WIDE_TABLE else 1
            self._width = width
            self._needed_widths = {"where": 8, "start": eta_width, "finish": eta_width}
        for name, need in needed_widths(cells).items():
            self._needed_widths[name] = max(need, self._needed_widths.get(name, 0))
        return column_widths(width, self._needed_widths)

    def _header(self, widths: dict[QueueColumn, int], gap: int, palette: Palette) -> Line:
        listing = self._model.listing
        line = [Segment(" " * _MARK_WIDTH)]
        self._column_spans = {}
        for column, size in widths.items():
            title = column.title(size)
            if column.name == listing.order:
                title += "▴" if listing.reverse else "▾"
            self._column_spans[column.name] = range(width_of(line), width_of(line) + size)
            line += [
                Segment(fit(title, size, right=column.right), palette.heading),
                Segment(" " * gap),
            ]
        return line[:-1]


def _title(model: QueueModel, palette: Palette) -> Line:
    parts = []
    text = model.requested.queue_filter.text
    if text:
        parts.append([Segment(f"/{literal_text(text)}", palette.warn)])
        found = plural(model.listing.job_count, "job") if model.requested is model.listing else "…"
        parts.append([Segment(found, palette.muted)])
    if model.marks:
        parts.append([Segment(f"◆ {len(model.marks):,} marked", palette.warn)])
    return join_parts(parts, Segment("  "))


def _top_right(model: QueueModel, palette: Palette) -> Line:
    order = model.requested.order
    reverse = model.requested.reverse
    if (order, reverse) == ("state", False):
        return []
    return [Segment(f"by {order}, reversed" if reverse else f"by {order}", palette.muted)]


def _bottom_left(cells: RowCells, shown: set[str], palette: Palette) -> Line:
    """Return what the row under the cursor had no room for."""
    hidden = [cells.texts[name] for name in ("owner", "size") if name not in shown]
    if "start" not in shown and cells.texts["start"][0].text != "–":
        hidden.append([Segment("start ", palette.muted), *cells.texts["start"]])
    parts = [*hidden, cells.texts["note"], cells.texts["command"]]
    return join_parts(parts, Segment(" · ", palette.faint))


def _empty_message(model: QueueModel, below: str, palette: Palette) -> list[Line]:
    feed = model.feed
    queue_filter = model.listing.queue_filter

    def advice(key: str, words: str) -> Line:
        return [
            Segment("Press ", palette.muted),
            Segment(key, palette.key),
            Segment(words, palette.muted),
        ]

    if feed.loading:
        text = "No answer from the broker yet." if feed.problem else "Loading…"
        return [[Segment(text, palette.muted)]]
    if queue_filter:
        headline = Segment(queue_filter.problem or "No job matches this filter.", palette.text)
        return [[headline], advice("esc", " to clear it."), [Segment(below, palette.muted)]]
    headline = Segment("No jobs yet.", palette.strong)
    if feed.caller.role == "viewer":
        return [
            [headline],
            [Segment("Jobs appear here as soon as someone submits one.", palette.muted)],
        ]
    card = " --gpus 1" if any(worker.gpus for worker in feed.workers.values()) else ""
    shell = Segment(f"gpudeck submit{card} -- python train.py", palette.text)
    return [[headline], [], advice("n", " to submit one, or from a shell:"), [shell]]


class QueueColumn(NamedTuple):
    """A column of the queue, which appears once the table is `shown_from` cells wide."""

    name: str
    min_width: int
    shown_from: int = 0
    right: bool = False
    short: str | None = None
    """The title to use where the name does not fit."""

    def title(self, width: int) -> str:
        return (self.short if self.short and width < len(self.name) else self.name).upper()


COLUMNS = (
    QueueColumn("id", 3, right=True),
    QueueColumn("name", 4),
    QueueColumn("owner", 6, shown_from=104),
    QueueColumn("project", 7, shown_from=184),
    QueueColumn("state", 11),
    QueueColumn("priority", 4, shown_from=124, right=True, short="pri"),
    QueueColumn("size", 5, shown_from=90),
    QueueColumn("where", 6, shown_from=60),
    QueueColumn("elapsed", 6, right=True, short="time"),
    QueueColumn("progress", 9, shown_from=50),
    QueueColumn("loss", 4, shown_from=60, right=True),
    QueueColumn("trend", 5, shown_from=70),
    QueueColumn("start", 6, shown_from=72, right=True),
    QueueColumn("finish", 6, shown_from=66, right=True),
    QueueColumn("note", 24, shown_from=170),
)


def column_gap(width: int) -> int:
    return 1 if width < WIDE_TABLE else 2


def column_widths(width: int, needs: Mapping[str, int]) -> dict[QueueColumn, int]:
    """Choose the columns for a table `width` cells wide, and the width of each.

    `needs` has the width of the longest text in some columns. One that needs nothing is left out.
    """
    shown = [
        column for column in COLUMNS if width >= column.shown_from and needs.get(column.name, 1)
    ]
    if needs.get("loss"):
        shown = [c for c in shown if width >= _SHOWN_FROM_BESIDE_LOSS.get(c.name, 0)]
    else:
        shown = [c for c in shown if c.name not in ("loss", "trend")]
    widths = {column.name: column.min_width for column in shown}
    room = width - sum(widths.values()) - column_gap(width) * (len(shown) - 1)
    for name, limit in _COLUMN_GROWTH:
        if name in widths:
            more = max(0, min(room, min(limit, needs.get(name, limit)) - widths[name]))
            widths[name] += more
            room -= more
    widths["name"] += max(0, room)
    return {column: widths[column.name] for column in shown}


def needed_widths(rows: list[RowCells]) -> dict[str, int]:
    """Return the width of the longest text in each column whose width depends on its text."""
    needs = {
        name: max(width_of(row.texts.get(name, [])) for row in rows) for name in _MEASURED_COLUMNS
    }
    if needs["loss"]:
        # A narrow table then has no run time, so an array's counts by state have only this column.
        counts = (row.texts["note"] for row in rows if row.state_counts and row.texts["where"])
        needs["where"] = max([needs["where"], *map(width_of, counts)])
    return needs


def fit_row(cells: RowCells, widths: Mapping[QueueColumn, int], gap: int, palette: Palette) -> Line:
    """Fit a row's cells into the columns."""
    sizes = {column.name: size for column, size in widths.items()}
    texts = cells.texts | {"progress": _progress_cell(cells, sizes.get("progress", 0), palette)}
    if cells.trend and "trend" in sizes:
        texts["trend"] = trend_line(cells.trend, sizes["trend"], palette)
    if cells.is_command and width_of(texts["name"]) > sizes["name"]:
        *lead, command = texts["name"]
        texts["name"] = [*lead, Segment(_short_command(command.text), command.style)]
    drawn = {
        column.name: fit_line(texts.get(column.name, []), size, right=column.right)
        for column, size in widths.items()
    }
    if "note" not in sizes and texts["note"]:
        spare = [name for name in _spare_columns(cells, texts) if name in sizes]
        room = sum(sizes[name] + gap for name in spare) - gap
        is_cut = width_of(texts["note"]) > room and "where" not in spare
        note = texts.get("brief", texts["note"]) if is_cut else texts["note"]
        for position, name in enumerate(spare):
            drawn[name] = fit_line(note, room) if position == 0 else []
    return join_parts(drawn.values(), Segment(" " * gap))


def _spare_columns(cells: RowCells, texts: Mapping[str, Line]) -> tuple[str, ...]:
    """Return the columns that a row leaves empty, which a note without a column takes."""
    if cells.state_counts and texts["progress"]:
        return _RUN_COLUMNS[:2]
    used = [n + 1 for n, name in enumerate(_RUN_COLUMNS[:3]) if texts.get(name)]
    return tuple(takewhile(lambda name: not texts.get(name), _RUN_COLUMNS[max(used, default=0) :]))


@lru_cache(maxsize=512)
def _short_command(command: str) -> str:
    """Shorten `uv run python /home/ana/train.py --lr 1` to `train.py --lr 1`."""
    try:
        program, *arguments = inner_command(shlex.split(command))
    except ValueError:
        return command
    return " ".join([basename(program) or program, *arguments])


def _progress_cell(cells: RowCells, width: int, palette: Palette) -> Line:
    if cells.state_counts:
        return _state_counts_bar(cells.state_counts, cells.fraction, width, palette)
    if cells.fraction is None:
        position = one_line(cells.position or "")
        if len(position) > width:
            position = position.replace("epoch ", "e").replace("step ", "").replace(",", "")
        return [Segment(position, palette.muted)] if 0 < len(position) <= width else []
    figure = f"{min(99, int(cells.fraction * 100))}%".rjust(_figure_width(width))
    bar = progress_bar(cells.fraction, max(0, width - len(figure)), palette.accent, palette)
    return [*bar, Segment(figure, palette.text)]


def _figure_width(width: int) -> int:
    return 6 if width >= 16 else 4


def _state_counts_bar(
    state_counts: Mapping[State, int], progress: float | None, width: int, palette: Palette
) -> Line:
    """Draw an array's progress: its ended members by outcome, and how far the running ones are."""
    total = sum(state_counts.values())
    good = state_counts.get(State.COMPLETED, 0)
    if state_counts.get(State.QUEUED) == total:
        return []
    ended = sum(count for state, count in state_counts.items() if state.is_final)
    cancelled = state_counts.get(State.CANCELLED, 0)
    # The broker rounds its mean, so a sliver beyond the ended members is no progress.
    under_way = round(max(0, (progress or 0) - ended / total), 3) * total
    count = f" {ended}/{total}".rjust(_figure_width(width))
    if under_way or len(count) > width // 2:
        percent = min(round((ended + under_way) * 100 / total), 100 if ended == total else 99)
        count = f" {percent}%".rjust(_figure_width(width))
    parts = [
        BarPart(good, "━", palette.good),
        BarPart(ended - good - cancelled, "╍", palette.bad),
        BarPart(cancelled, "┄", palette.muted),
        BarPart(under_way, "━", palette.accent),
        BarPart(total - ended - under_way, "─", palette.faint),
    ]
    bar = stacked_bar(parts, max(0, width - len(count)))
    return [*bar, Segment(count, palette.text)]
