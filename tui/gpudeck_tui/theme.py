"""The colour themes, the palette that everything is drawn with, and how each job state looks."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.app import App
from textual.color import Color
from textual.theme import BUILTIN_THEMES, Theme

from gpudeck.models.job import Outlook
from gpudeck.models.state import State

# For NO_COLOR: the terminal's own two colours, with bold, dim and reverse.
PLAIN = replace(BUILTIN_THEMES["ansi-dark"], name="plain")
# Further colours for plots, by whether the theme is dark.
_MORE_SERIES = {True: ("#ff9e64", "#f58fd0", "#b7d36b"), False: ("#b5500b", "#b02a83", "#5d7300")}


@dataclass(frozen=True, slots=True, eq=False)
class Palette:
    """The Rich styles of one theme, named for their roles."""

    text: Style
    strong: Style
    heading: Style
    muted: Style
    faint: Style
    """For rules and empty bars; too weak for words."""
    accent: Style
    key: Style
    good: Style
    info: Style
    warn: Style
    bad: Style
    other: Style
    """For processes outside the queue, and for held and preempted jobs."""
    cursor: Style
    idle_cursor: Style
    """The cursor of a pane that has no focus."""
    match: Style
    series: tuple[Style, ...]
    """Distinct colours for plots and kinds of command."""


def _make_theme(name: str, *, muted: str, faint: str, cursor: str, **colours: Any) -> Theme:
    primary = colours["primary"]
    text = colours["foreground"]
    variables = {
        "text-muted": muted,
        "border": primary,
        "border-blurred": faint,
        "block-cursor-background": cursor,
        "block-cursor-foreground": text,
        "block-cursor-blurred-background": colours["panel"],
        "input-selection-background": cursor,
        "footer-background": colours["background"],
        "footer-key-foreground": primary,
        "footer-description-foreground": muted,
        "scrollbar": faint,
        "scrollbar-hover": muted,
        "scrollbar-active": primary,
        "scrollbar-background": colours["background"],
    }
    return Theme(name=name, variables=variables, **colours)


DARK = _make_theme(
    "dark",
    background="#11141c",
    surface="#181c27",
    panel="#222838",
    foreground="#d3d9e8",
    muted="#8a93ab",
    faint="#3a4259",
    cursor="#283a5e",
    primary="#7aa9ff",
    secondary="#5ccfe0",
    accent="#c49bff",
    success="#7fd88f",
    warning="#f0c068",
    error="#ff7b86",
)


LIGHT = _make_theme(
    "light",
    dark=False,
    background="#fbfbfd",
    surface="#f1f3f8",
    panel="#e6e9f2",
    foreground="#222838",
    muted="#5c667e",
    faint="#c3c9d9",
    cursor="#d5e3ff",
    primary="#1f5bd1",
    secondary="#06738a",
    accent="#7d3fd0",
    success="#17753a",
    warning="#925f00",
    error="#c22438",
)


THEMES = {theme.name: theme for theme in (DARK, LIGHT, PLAIN)}


def log_colours(theme: Theme) -> TerminalTheme:
    """Return the ANSI colours of a job's output, in tones that can be read on `theme`."""
    grey = theme.variables["text-muted"]
    names = [grey, theme.error, theme.success, theme.warning, theme.primary, theme.accent]
    names += [theme.secondary, theme.foreground, theme.background]
    *colours, background = (Color.parse(name or "").rgb for name in names)
    return TerminalTheme(background, colours[-1], colours, colours)


def current_palette(app: App[Any]) -> Palette:
    """Return the palette of the app's theme. This is cheap enough to call for each line."""
    return palette_named(app.theme if app.theme in THEMES else DARK.name)


@cache
def palette_named(name: str) -> Palette:
    """Return the palette of one of `THEMES`."""
    theme = THEMES[name]
    return _plain_palette() if theme.ansi else _coloured_palette(theme)


def _coloured_palette(theme: Theme) -> Palette:
    def style_of(colour: str | None) -> Style:
        return Style(color=Color.parse(colour or "").rich_color)

    series = (theme.primary, theme.success, theme.accent, theme.warning, theme.secondary)
    return Palette(
        text=style_of(theme.foreground),
        strong=style_of(theme.foreground) + Style(bold=True),
        heading=style_of(theme.variables["text-muted"]) + Style(bold=True),
        muted=style_of(theme.variables["text-muted"]),
        faint=style_of(theme.variables["border-blurred"]),
        accent=style_of(theme.primary),
        key=style_of(theme.primary) + Style(bold=True),
        good=style_of(theme.success),
        info=style_of(theme.secondary),
        warn=style_of(theme.warning),
        bad=style_of(theme.error),
        other=style_of(theme.accent),
        cursor=Style(bgcolor=theme.variables["block-cursor-background"]),
        idle_cursor=Style(bgcolor=theme.panel),
        match=Style(color=theme.background, bgcolor=theme.warning),
        series=tuple(map(style_of, series + _MORE_SERIES[theme.dark])),
    )


def _plain_palette() -> Palette:
    unstyled = Style()
    bold = Style(bold=True)
    dim = Style(dim=True)
    return Palette(
        **dict.fromkeys(("text", "muted", "accent", "good", "info", "other"), unstyled),
        **dict.fromkeys(("strong", "heading", "key", "warn", "bad"), bold),
        faint=dim,
        cursor=Style(reverse=True),
        idle_cursor=Style(underline=True),
        match=Style(reverse=True, bold=True),
        series=(unstyled,),
    )


class StateStyle(NamedTuple):
    """How a state is shown. A glyph and a word go with each colour, so none depends on colour."""

    glyph: str
    word: str
    colour: str
    """The name of a field of `Palette`."""

    def style(self, palette: Palette) -> Style:
        style: Style = getattr(palette, self.colour)
        return style

    def __str__(self) -> str:
        return f"{self.glyph} {self.word}"


STATE_STYLES = {
    State.QUEUED: StateStyle("○", "queued", "warn"),
    State.ASSIGNED: StateStyle("◐", "starting", "info"),
    State.RUNNING: StateStyle("●", "running", "accent"),
    State.COMPLETED: StateStyle("✓", "completed", "good"),
    State.FAILED: StateStyle("✗", "failed", "bad"),
    State.CANCELLED: StateStyle("⊘", "cancelled", "muted"),
    State.PREEMPTED: StateStyle("↓", "preempted", "other"),
    State.ORPHANED: StateStyle("?", "orphaned", "bad"),
    State.SCHEDULING_TIMEOUT: StateStyle("!", "timed out", "bad"),
}


HELD = StateStyle("‖", "held", "other")


STOPPING = StateStyle("◌", "stopping", "warn")


SILENT = StateStyle("?", "no reply", "warn")


IDLE = StateStyle("●", "idle", "warn")


STUCK = StateStyle("●", "stuck?", "warn")


def state_style(
    state: State, *, held: bool = False, stopping: str | None = None, outlook: Outlook | None = None
) -> StateStyle:
    """Return how to show a job, which may be held, stopping, idle, stuck or on a silent host."""
    if state.is_final:
        return STATE_STYLES[state]
    if state is State.QUEUED:
        return HELD if held else STATE_STYLES[state]
    if outlook and outlook.unreachable:
        return SILENT
    if stopping:
        return STOPPING
    if outlook and (outlook.idle_s or outlook.stuck_s):
        return IDLE if outlook.idle_s else STUCK
    return STATE_STYLES[state]
