"""A bar's colour and its label."""

import zlib
from collections.abc import Iterable

from rich.style import Style

from gpudeck.models.history import Bar
from gpudeck.timeline_layout import brief
from gpudeck_tui.text import clip
from gpudeck_tui.theme import Palette

_COLOURS = 8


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
    return clip(brief(bar, room), room)
