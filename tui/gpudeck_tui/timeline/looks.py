"""A bar's colour and its label."""

import zlib
from collections.abc import Iterable

from rich.cells import cell_len
from rich.style import Style

from gpudeck.drawn import one_line
from gpudeck.wire.history import Bar
from gpudeck_tui.text import clip
from gpudeck_tui.theme import Palette

_COLOURS = 8
_LEAST_LETTERS = 5


class Colours:
    """A kind's name picks its colour, or the next that is free; it then keeps it."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def learn(self, kinds: Iterable[str]) -> None:
        present = set(kinds)
        taken = {self._numbers[kind] for kind in present & self._numbers.keys()}
        for kind in sorted(present - self._numbers.keys()):
            own = zlib.crc32(kind.encode(errors="replace"))
            in_turn = [(own + step) % _COLOURS for step in range(_COLOURS)]
            self._numbers[kind] = next((n for n in in_turn if n not in taken), in_turn[0])
            taken.add(self._numbers[kind])

    def of(self, kind: str, ink: Palette) -> Style:
        return ink.series[self._numbers.get(kind, 0) % len(ink.series)]


def label(bar: Bar, room: int) -> str:
    """Drops launchers and folders, then the middle: a sweep's members differ at the end."""
    number, whole, kind = str(bar.job_id), one_line(bar.label), one_line(bar.kind)
    rest = room - len(number) - 1
    if rest < min(_LEAST_LETTERS, cell_len(whole)):
        return number if rest >= -1 else ""
    is_command = kind and (f" {kind}" in f" {whole}" or f"/{kind}" in whole)
    text = whole[whole.index(kind) :] if is_command else whole
    head, *words = text.split() or [""]
    options = [text, *(f"{head} …{' '.join(words[n:])}" for n in range(1, min(len(words), 40)))]
    return f"{number} {next((o for o in options if cell_len(o) <= rest), None) or clip(head, rest)}"
