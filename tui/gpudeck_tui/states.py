"""How each state looks. A glyph and a word go with every colour."""

from typing import NamedTuple

from rich.style import Style

from gpudeck.models.state import State
from gpudeck_tui.theme import Palette


class Look(NamedTuple):
    glyph: str
    word: str
    ink: str

    def style(self, palette: Palette) -> Style:
        style: Style = getattr(palette, self.ink)
        return style

    def __str__(self) -> str:
        return f"{self.glyph} {self.word}"


LOOKS = {
    State.QUEUED: Look("○", "queued", "warn"),
    State.ASSIGNED: Look("◐", "starting", "info"),
    State.RUNNING: Look("●", "running", "accent"),
    State.COMPLETED: Look("✓", "completed", "good"),
    State.FAILED: Look("✗", "failed", "bad"),
    State.CANCELLED: Look("⊘", "cancelled", "muted"),
    State.PREEMPTED: Look("↓", "preempted", "other"),
    State.ORPHANED: Look("?", "orphaned", "bad"),
    State.SCHEDULING_TIMEOUT: Look("!", "timed out", "bad"),
}
HELD = Look("‖", "held", "other")
STOPPING = Look("◌", "stopping", "warn")
SILENT = Look("?", "silent", "warn")


def look(
    state: State, *, held: bool = False, stopping: str | None = None, unreachable: bool = False
) -> Look:
    if state.is_final:
        return LOOKS[state]
    if state is State.QUEUED:
        return HELD if held else LOOKS[state]
    return SILENT if unreachable else STOPPING if stopping else LOOKS[state]
