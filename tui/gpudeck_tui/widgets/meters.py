"""Bars and sparklines. Each part has a shape of its own, so none depends on colour."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from rich.segment import Segment
from rich.style import Style

from gpudeck.metric_text import NAN_MARK, trend_text
from gpudeck.models.worker import Gpu
from gpudeck_tui.text import Line, faded
from gpudeck_tui.theme import Palette

# The bits of a Braille character for a column of 0 to 4 dots.
_LEFT_DOTS = (0, 0x40, 0x44, 0x46, 0x47)
_RIGHT_DOTS = (0, 0x80, 0xA0, 0xB0, 0xB8)


class BarPart(NamedTuple):
    """One share of a stacked bar."""

    amount: float
    glyph: str
    style: Style


def stacked_bar(parts: Sequence[BarPart], width: int) -> Line:
    """Divide `width` cells among the parts. Given room, none that is above zero vanishes."""
    parts = [part for part in parts if part.amount > 0]
    if not parts:
        return [Segment(" " * width)]
    total = sum(part.amount for part in parts)
    exact = [part.amount / total * width for part in parts]
    min_cells = 1 if len(parts) <= width else 0
    cells = [max(int(share), min_cells) for share in exact]
    # Rounding left too many or too few cells: correct the part that is furthest off, and repeat.
    while sum(cells) != width:
        step = -1 if sum(cells) > width else 1
        adjustable = [n for n in range(len(parts)) if step > 0 or cells[n] > 1]
        cells[max(adjustable, key=lambda n: step * (exact[n] - cells[n]))] += step
    return [Segment(p.glyph * n, p.style) for p, n in zip(parts, cells, strict=True) if n]


def progress_bar(fraction: float, width: int, style: Style, palette: Palette) -> Line:
    done = int(fraction * width)
    return [Segment("━" * done, style), Segment("─" * (width - done), palette.faint)]


def vram_bar(card: Gpu, width: int, palette: Palette) -> Line:
    """Draw a card's memory as used, reserved, used outside the queue, and free."""
    return list(_vram_bar(_amounts(card), width, palette))


def pooled_vram_bar(cards: Sequence[Gpu], width: int, palette: Palette) -> Line:
    """Draw the memory of several cards as one bar."""
    totals = tuple(map(sum, zip((0, 0, 0, 0), *map(_amounts, cards), strict=True)))
    return list(_vram_bar(totals, width, palette))


def _amounts(card: Gpu) -> tuple[float, ...]:
    return card.used_gb, card.reserved_gb, card.outside_gb, card.free_gb


@lru_cache(maxsize=2048)
def _vram_bar(amounts: tuple[float, ...], width: int, palette: Palette) -> Line:
    # A desktop's few hundred MB would otherwise take a cell of even the smallest bar.
    negligible_gb = sum(amounts) / max(4, width) / 4
    styles = _vram_styles(palette).values()
    *taken, free = (
        BarPart(gb, glyph, style) for gb, (glyph, style) in zip(amounts, styles, strict=True)
    )
    # In the smallest bars, that a card is taken matters more than how much of it is left.
    largest = sorted(taken, key=lambda part: -part.amount)[:width]
    parts = [
        part for part in [*taken, free] if part.amount > negligible_gb and part in [*largest, free]
    ]
    return stacked_bar(parts[:width], width) if parts else [Segment("?" * width, palette.muted)]


def vram_legend(palette: Palette) -> list[Line]:
    """Explain the glyphs of `vram_bar`."""
    return [
        [Segment(glyph, style), Segment(f" {word}", palette.muted)]
        for word, (glyph, style) in _vram_styles(palette).items()
    ]


def sparkline(percents: Sequence[float | None], width: int, palette: Palette) -> Line:
    """Draw percentages as Braille dots, two to a cell. Zero is one dot high; None is blank."""
    recent = [*[None] * 2 * width, *percents][-2 * width :]
    dots = [0 if value is None else 1 + min(3, round(value / 100 * 3)) for value in recent]
    pairs = zip(dots[::2], dots[1::2], strict=True)
    marks = "".join(chr(0x2800 + _LEFT_DOTS[a] + _RIGHT_DOTS[b]) for a, b in pairs)
    return [Segment(marks, palette.info if max(dots) > 1 else palette.faint)]


def trend_line(values: Sequence[float | None], width: int, palette: Palette) -> Line:
    """Draw a metric's whole history in exactly `width` cells, with any NaN standing out."""
    runs = groupby(trend_text(values, width).ljust(width), key=NAN_MARK.__eq__)
    # Solid blocks at full strength would outweigh the figures beside them.
    style = faded(palette.info, palette, 0.55)
    return [Segment("".join(run), palette.bad if is_nan else style) for is_nan, run in runs]


def stretched_trend_line(values: Sequence[float | None], width: int, palette: Palette) -> Line:
    """Draw a sparkline that fills `width` even with few values, so that rows can be compared."""
    repeats = -(-width // max(len(values), 1))
    return trend_line([value for value in values for _ in range(repeats)], width, palette)


def _vram_styles(palette: Palette) -> dict[str, tuple[str, Style]]:
    return {
        "used": ("■", palette.accent),
        "reserved": ("□", palette.accent),
        "outside": ("▪", palette.other),
        "free": ("·", palette.muted),
    }
