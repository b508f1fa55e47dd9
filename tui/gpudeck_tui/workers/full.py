"""The workers with a line for each card."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.worker import Gpu, Worker
from gpudeck_tui.text import Line, fit, fit_line, joined, width_of
from gpudeck_tui.widgets.meters import sparkline, vram_bar
from gpudeck_tui.workers.words import Spot, Words, host_look, memory, model, reading

_HOT_C = 85


class FullView:
    def __init__(self, workers: Sequence[Worker], words: Words, width: int, height: int) -> None:
        self.rows: list[list[Spot]] = []
        is_airy = line_count(workers) + len(workers) - 1 <= height
        for worker in workers:
            self.rows += [[]] * (is_airy and bool(self.rows))
            self.rows += [[Spot(worker.host, index)] for index in _indices(worker)]
        self._words, self._width = words, width
        cards = [card for worker in workers for card in worker.gpus]
        self._host_width = min(20, max((cell_len(w.host) for w in workers), default=0))
        longest = max((cell_len(name) for name in {model(card) for card in cards}), default=0)
        self._model_width = min(16, longest) if width >= 70 else 0
        self._memory_width = 8 if any((card.total_gb or 0) >= 99.5 for card in cards) else 6
        self._bar_width = max(8, min(24, (width - 34) // 3 - self._model_width // 3))
        self._spark_width = max(0, min(20, (width - 42) // 4 - self._model_width // 4))

    def line(self, row: int, cursor: Spot | None) -> Line:
        if not self.rows[row]:
            return []
        (spot,) = self.rows[row]
        worker = self._words.feed.workers[spot.host]
        card = next((card for card in worker.gpus if card.index == spot.card), None)
        return self._card(card, worker) if card else self._host(worker)

    def spot_at(self, row: int, x: int) -> Spot:
        return (self.rows[row] or self.rows[row + 1])[0]

    def _host(self, worker: Worker) -> Line:
        words, ink, state = self._words, self._words.ink, host_look(worker)
        name = fit(one_line(worker.host), self._host_width)
        parts = [
            [Segment(f"{state.glyph} ", state.style(ink)), Segment(name, ink.strong)],
            words.trouble(worker),
            *(words.load(worker) if worker.state == "online" else ()),
            *words.host_notes(worker),
        ]
        if not self._model_width and worker.gpus:
            parts.append([Segment(", ".join(dict.fromkeys(map(model, worker.gpus))), ink.muted)])
        elif worker.tags:
            parts.append([Segment(one_line(" ".join(worker.tags)), ink.muted)])
        return joined(parts, Segment("  "))

    def _card(self, card: Gpu, worker: Worker) -> Line:
        ink = self._words.ink
        line = [Segment(f"{card.index:3} ", ink.muted)]
        if self._model_width:
            line.append(Segment(f"{fit(model(card), self._model_width)} ", ink.muted))
        if card.lost:
            return [*line, *self._words.flag(card)]
        line += vram_bar(card, self._bar_width, ink)
        line.append(Segment(f" {memory(card):>{self._memory_width}} ", ink.text))
        readings = self._readings(card)
        if worker.state != "online":
            readings = fit_line([Segment(" no readings", ink.muted)], width_of(readings))
        line += [*readings, Segment("  ")]
        return line + self._words.holders(card, worker, self._width - width_of(line))

    def _readings(self, card: Gpu) -> Line:
        ink = self._words.ink
        is_hot = (card.temperature_c or 0) >= _HOT_C
        heat = reading(card.temperature_c, "°!" if is_hot else "°")
        return [
            *(
                sparkline(card.recent_utilization, self._spark_width, ink)
                if self._spark_width
                else ()
            ),
            Segment(f"{reading(card.utilization, '%'):>5}", ink.text),
            Segment(f"{heat:>4}", ink.bad if is_hot else ink.muted),
            Segment(f"{reading(card.power_w, 'W'):>5}", ink.muted),
        ]


def line_count(workers: Sequence[Worker]) -> int:
    return sum(1 + len(worker.gpus) for worker in workers)


def _indices(worker: Worker) -> list[int | None]:
    return [None, *(card.index for card in worker.gpus)]
