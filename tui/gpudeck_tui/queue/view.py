"""Draws the rows of the queue that are on screen."""

from rich.segment import Segment

from gpudeck.units import plural
from gpudeck_tui.queue import columns
from gpudeck_tui.queue.cells import Cells, Painter
from gpudeck_tui.queue.fitting import fitted, needs
from gpudeck_tui.queue.listing import Entry
from gpudeck_tui.queue.model import QueueModel
from gpudeck_tui.text import Line, fit, joined, plain, width_of
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.pane import Frame, centred, scrolled_to

_MARK_WIDTH = 1
_ROWS_AHEAD = 8


class QueueView:
    def __init__(self, model: QueueModel) -> None:
        self.top = 0
        self._model = model
        self._width = 0
        self._needs: dict[str, int] = {}
        self._spans: dict[str, range] = {}
        self._last: tuple[Entry | None, int] = (None, 0)

    def column_at(self, x: int) -> str | None:
        return next((name for name, span in self._spans.items() if x in span), None)

    def frame(self, painter: Painter, width: int, height: int, below: str) -> Frame:
        """`below` is said under the last row."""
        model, ink = self._model, painter.ink
        count, rows = len(model.listing), max(1, height - 1)
        self._scroll(rows, count + bool(below))
        entries = [model.listing.at(i) for i in range(self.top, min(count, self.top + rows))]
        self._watch(painter, rows)
        if not entries:
            return Frame(centred(_empty(model, below, ink), width, height), _title(model, ink))
        cells = [painter.cells(entry) for entry in entries]
        widths = self._widths(cells, width - _MARK_WIDTH)
        gap = columns.gap(width - _MARK_WIDTH)
        body = [self._header(widths, gap, ink)]
        for entry, row in zip(entries, cells, strict=True):
            mark = Segment("◆", ink.warn) if entry in model.marks else Segment(" ")
            body.append([mark, *fitted(row, widths, gap, ink)])
        return Frame(
            [*body, [Segment(f"  {below}", ink.muted)]],
            title=_title(model, ink),
            corner=_corner(model, ink),
            foot=_foot(cells[model.index - self.top], {column.name for column in widths}, ink),
            position=[Segment(f"{model.index + 1:,} of {count:,}", ink.muted)],
            shown=(self.top / count, (self.top + rows) / count),
            cursor=1 + model.index - self.top,
        )

    def _scroll(self, rows: int, count: int) -> None:
        selected, index = self._last
        # Rows that come and go above the cursor must not move the list under the user's eyes.
        if self.top and selected == self._model.selected:
            self.top += self._model.index - index
        self.top = scrolled_to(self._model.index, self.top, rows, count)
        self._last = self._model.selected, self._model.index

    def _watch(self, painter: Painter, rows: int) -> None:
        listing = self._model.listing
        near = range(
            max(0, self.top - _ROWS_AHEAD), min(len(listing), self.top + rows + _ROWS_AHEAD)
        )
        entries = [listing.at(index) for index in near]
        painter.outlooks.watch(map(self._model.row, entries), (-e for e in entries if e < 0))

    def _widths(self, cells: list[Cells], width: int) -> dict[columns.Column, int]:
        """A column never narrows again, so that scrolling does not make the table jitter."""
        if width != self._width:
            etas = 8 if width >= columns.ROOMY else 1
            self._width, self._needs = width, {"where": 8, "start": etas, "finish": etas}
        for name, need in needs(cells).items():
            self._needs[name] = max(need, self._needs.get(name, 0))
        return columns.lay_out(width, self._needs)

    def _header(self, widths: dict[columns.Column, int], gap: int, ink: Palette) -> Line:
        listing, line = self._model.listing, [Segment(" " * _MARK_WIDTH)]
        self._spans = {}
        for column, size in widths.items():
            is_sorted = column.name == listing.order
            title = column.title(size) + ("▴" if listing.reverse else "▾") * is_sorted
            self._spans[column.name] = range(width_of(line), width_of(line) + size)
            line += [Segment(fit(title, size, right=column.right), ink.heading), Segment(" " * gap)]
        return line[:-1]


def _title(model: QueueModel, ink: Palette) -> Line:
    parts = []
    if text := model.wanted.query.text:
        parts.append([Segment(f"/{plain(text)}", ink.warn)])
        found = plural(model.listing.job_count, "job") if model.wanted is model.listing else "…"
        parts.append([Segment(found, ink.muted)])
    if model.marks:
        parts.append([Segment(f"◆ {len(model.marks):,} marked", ink.warn)])
    return joined(parts, Segment("  "))


def _corner(model: QueueModel, ink: Palette) -> Line:
    order, reverse = model.wanted.order, model.wanted.reverse
    if (order, reverse) == ("state", False):
        return []
    return [Segment(f"by {order}{', reversed' * reverse}", ink.muted)]


def _foot(cells: Cells, shown: set[str], ink: Palette) -> Line:
    """What the row under the cursor had no room for."""
    hidden = [name for name in ("owner", "asks") if name not in shown]
    parts = (cells.texts[name] for name in (*hidden, "note", "command"))
    return joined(parts, Segment(" · ", ink.faint))


def _empty(model: QueueModel, below: str, ink: Palette) -> list[Line]:
    feed, query = model.feed, model.listing.query

    def advice(key: str, words: str) -> Line:
        return [Segment("Press ", ink.muted), Segment(key, ink.key), Segment(words, ink.muted)]

    if feed.loading:
        return [
            [Segment("No answer from the broker yet." if feed.problem else "Loading…", ink.muted)]
        ]
    if query:
        headline = Segment(query.problem or "No job matches this filter.", ink.text)
        return [[headline], advice("esc", " to clear it."), [Segment(below, ink.muted)]]
    headline = Segment("No jobs yet.", ink.strong)
    if feed.caller.role == "viewer":
        return [[headline], [Segment("They show here as soon as someone submits.", ink.muted)]]
    card = " --gpus 1" * any(worker.gpus for worker in feed.workers.values())
    shell = Segment(f"gpudeck submit{card} -- python train.py", ink.text)
    return [[headline], [], advice("n", " to submit one, or from a shell:"), [shell]]
