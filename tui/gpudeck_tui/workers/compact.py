"""The workers with a tile for each host, in as many columns as it takes to show them all."""

from collections.abc import Sequence
from math import ceil

from rich.cells import cell_len
from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.worker import Gpu, Worker
from gpudeck_tui.text import Line, fit, fit_line, fitting, joined
from gpudeck_tui.widgets.meters import vram_bar
from gpudeck_tui.widgets.pane import highlighted
from gpudeck_tui.workers.words import Spot, Words, host_look, is_free

_GUTTER = 2
_NOTE_WIDTH = 9
_LONGEST_BAR = 12
_CARDS_PLANNED_FOR = 16


class CompactView:
    def __init__(self, workers: Sequence[Worker], words: Words, width: int, height: int) -> None:
        self._words = words
        cards = max(1, min(_CARDS_PLANNED_FOR, max((len(w.gpus) for w in workers), default=0)))
        self._name_width = min(16, max((cell_len(w.host) for w in workers), default=0))
        fixed = self._name_width + 3 + _NOTE_WIDTH
        most = max(1, (width + _GUTTER) // (fixed + 2 * cards + _GUTTER))
        columns = max(1, min(most, ceil(len(workers) / max(1, height))))
        self._tile_width = (width + _GUTTER) // columns - _GUTTER
        self._bar_width = max(1, min(_LONGEST_BAR, (self._tile_width - fixed) // cards - 1))
        self._cards_width = cards * (self._bar_width + 1)
        count = ceil(len(workers) / columns)
        self._hosts = [workers[row::count] for row in range(count)]
        self.rows = [[spot for worker in row for spot in _spots(worker)] for row in self._hosts]

    def line(self, row: int, cursor: Spot | None) -> Line:
        tiles = (fit_line(self._tile(w, cursor), self._tile_width) for w in self._hosts[row])
        return joined(tiles, Segment(" " * _GUTTER))

    def spot_at(self, row: int, x: int) -> Spot:
        column, x = divmod(max(0, x), self._tile_width + _GUTTER)
        spots = _spots(self._hosts[row][min(column, len(self._hosts[row]) - 1)])
        place = 1 + (x - self._name_width - 3) // (self._bar_width + 1)
        return spots[place] if 0 < place < len(spots) else spots[0]

    def _tile(self, worker: Worker, cursor: Spot | None) -> Line:
        words, ink, state = self._words, self._words.ink, host_look(worker)

        def marked(line: Line, card: int | None) -> Line:
            return highlighted(line, ink.cursor) if cursor == (worker.host, card) else line

        name = fit(one_line(worker.host), self._name_width)
        head = [Segment(f"{state.glyph} ", state.style(ink)), Segment(name, ink.strong)]
        line = [*marked(head, None), Segment(" ")]
        if not worker.gpus:
            return line + joined([words.trouble(worker), *words.load(worker)], Segment("  "))
        for card in worker.gpus:
            line += [*marked(self._card(card, worker), card.index), Segment(" ")]
        line.append(Segment(" " * (self._cards_width - len(worker.gpus) * (self._bar_width + 1))))
        room = self._tile_width - self._name_width - 3 - self._cards_width
        return line + (words.trouble(worker) or fitting(self._notes(worker), Segment("  "), room))

    def _notes(self, worker: Worker) -> list[Line]:
        ink, free = self._words.ink, sum(is_free(card, worker) for card in worker.gpus)
        count = [Segment(f"{free} free", ink.good if free else ink.muted)]
        return [
            count + [Segment(" !", ink.warn)] * bool(worker.warnings),
            *self._words.load(worker),
        ]

    def _card(self, card: Gpu, worker: Worker) -> Line:
        ink, width = self._words.ink, self._bar_width
        if flag := self._words.flag(card):
            glyph, word = flag[0].text.replace(":", "").split()[:2]
            text = f"{glyph} {word}" if len(word) + 2 <= width else glyph * width
            return [Segment(f"{text} ".ljust(width, "╌")[:width], flag[0].style)]
        bar = vram_bar(card, width, ink)
        if card.job_ids and bar[0].text.startswith("·"):
            bar = [Segment("□", ink.accent), Segment("·" * (width - 1), ink.muted)]
        return bar if worker.state == "online" else highlighted(bar, ink.faint)


def _spots(worker: Worker) -> list[Spot]:
    return [Spot(worker.host), *(Spot(worker.host, card.index) for card in worker.gpus)]
