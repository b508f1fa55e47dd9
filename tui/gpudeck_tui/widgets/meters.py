"""Bars and sparklines. Each part has a shape of its own, so none depends on colour."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rich.segment import Segment
from rich.style import Style

from gpudeck.models.worker import Gpu
from gpudeck_tui.text import Line
from gpudeck_tui.theme import Palette

_LEFT_DOTS = (0, 0x40, 0x44, 0x46, 0x47)
_RIGHT_DOTS = (0, 0x80, 0xA0, 0xB0, 0xB8)


class Part(NamedTuple):
    amount: float
    glyph: str
    style: Style


def stacked_bar(parts: Sequence[Part], width: int) -> Line:
    """Where there is room, a part that is not nothing gets at least one cell."""
    parts = [part for part in parts if part.amount > 0]
    if not parts:
        return [Segment(" " * width)]
    total = sum(part.amount for part in parts)
    exact = [part.amount / total * width for part in parts]
    cells = [max(int(share), int(len(parts) <= width)) for share in exact]
    while excess := sum(cells) - width:
        step = -1 if excess > 0 else 1
        able = [n for n in range(len(parts)) if step > 0 or cells[n] > 1]
        cells[max(able, key=lambda n: step * (exact[n] - cells[n]))] += step
    return [Segment(p.glyph * n, p.style) for p, n in zip(parts, cells, strict=True) if n]


def progress_bar(fraction: float, width: int, style: Style, ink: Palette) -> Line:
    done = int(fraction * width)
    return [Segment("━" * done, style), Segment("─" * (width - done), ink.faint)]


def vram_bar(card: Gpu, width: int, ink: Palette) -> Line:
    return list(_vram_bar(_amounts(card), width, ink))


def pooled_vram_bar(cards: Sequence[Gpu], width: int, ink: Palette) -> Line:
    totals = tuple(map(sum, zip((0, 0, 0, 0), *map(_amounts, cards), strict=True)))
    return list(_vram_bar(totals, width, ink))


def _amounts(card: Gpu) -> tuple[float, ...]:
    return card.used_gb, card.reserved_gb, card.outside_gb, card.free_gb


@lru_cache(maxsize=2048)
def _vram_bar(amounts: tuple[float, ...], width: int, ink: Palette) -> Line:
    # A desktop's few hundred MB would otherwise take a cell of even the smallest bar.
    least = sum(amounts) / max(4, width) / 4
    looks = _vram_looks(ink).values()
    *taken, free = (Part(gb, *look) for gb, look in zip(amounts, looks, strict=True))
    # In the smallest bars, that a card is taken matters more than how much of it is left.
    largest = sorted(taken, key=lambda part: -part.amount)[:width]
    parts = [part for part in [*taken, free] if part.amount > least and part in [*largest, free]]
    return stacked_bar(parts[:width], width) if parts else [Segment("?" * width, ink.muted)]


def vram_legend(ink: Palette) -> list[Line]:
    return [
        [Segment(glyph, style), Segment(f" {word}", ink.muted)]
        for word, (glyph, style) in _vram_looks(ink).items()
    ]


def sparkline(percents: Sequence[float | None], width: int, ink: Palette) -> Line:
    """In Braille dots, two readings to a cell. Nought is one dot high, and no reading is none."""
    recent = [*[None] * 2 * width, *percents][-2 * width :]
    dots = [0 if value is None else 1 + min(3, round(value / 100 * 3)) for value in recent]
    pairs = zip(dots[::2], dots[1::2], strict=True)
    marks = "".join(chr(0x2800 + _LEFT_DOTS[a] + _RIGHT_DOTS[b]) for a, b in pairs)
    return [Segment(marks, ink.info if max(dots) > 1 else ink.faint)]


def _vram_looks(ink: Palette) -> dict[str, tuple[str, Style]]:
    return {
        "used": ("■", ink.accent),
        "reserved": ("□", ink.accent),
        "outside": ("▪", ink.other),
        "free": ("·", ink.muted),
    }
