"""The themes, and the named inks that everything on screen is drawn with."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.app import App
from textual.color import Color
from textual.theme import BUILTIN_THEMES, Theme


@dataclass(frozen=True, slots=True, eq=False)
class Palette:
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
    """What is none of our jobs."""
    cursor: Style
    idle_cursor: Style
    """The cursor of a pane that has no focus."""
    match: Style
    series: tuple[Style, ...]
    """Distinct colours for plots and kinds of command."""


def _theme(name: str, *, muted: str, faint: str, cursor: str, **colours: Any) -> Theme:
    primary, text = colours["primary"], colours["foreground"]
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


DARK = _theme(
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
LIGHT = _theme(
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
# For NO_COLOR: the terminal's own two colours, with bold, dim and reverse.
PLAIN = replace(BUILTIN_THEMES["ansi-dark"], name="plain")
THEMES = {theme.name: theme for theme in (DARK, LIGHT, PLAIN)}

_MORE_SERIES = {True: ("#ff9e64", "#f58fd0", "#b7d36b"), False: ("#b5500b", "#b02a83", "#5d7300")}


def log_colours(theme: Theme) -> TerminalTheme:
    """The sixteen colours of a job's output, in tones that can be read on this theme."""
    grey = theme.variables["text-muted"]
    names = [grey, theme.error, theme.success, theme.warning, theme.primary, theme.accent]
    names += [theme.secondary, theme.foreground, theme.background]
    *inks, paper = (Color.parse(name or "").rgb for name in names)
    return TerminalTheme(paper, inks[-1], inks, inks)


def palette(app: App[Any]) -> Palette:
    """Cheap enough to call for each line drawn."""
    return _palette(app.theme if app.theme in THEMES else DARK.name)


@cache
def _palette(name: str) -> Palette:
    theme = THEMES[name]
    return _plain_palette() if theme.ansi else _coloured_palette(theme)


def _coloured_palette(theme: Theme) -> Palette:
    def ink(colour: str | None) -> Style:
        return Style(color=Color.parse(colour or "").rich_color)

    series = (theme.primary, theme.success, theme.accent, theme.warning, theme.secondary)
    return Palette(
        text=ink(theme.foreground),
        strong=ink(theme.foreground) + Style(bold=True),
        heading=ink(theme.variables["text-muted"]) + Style(bold=True),
        muted=ink(theme.variables["text-muted"]),
        faint=ink(theme.variables["border-blurred"]),
        accent=ink(theme.primary),
        key=ink(theme.primary) + Style(bold=True),
        good=ink(theme.success),
        info=ink(theme.secondary),
        warn=ink(theme.warning),
        bad=ink(theme.error),
        other=ink(theme.accent),
        cursor=Style(bgcolor=theme.variables["block-cursor-background"]),
        idle_cursor=Style(bgcolor=theme.panel),
        match=Style(color=theme.background, bgcolor=theme.warning),
        series=tuple(map(ink, series + _MORE_SERIES[theme.dark])),
    )


def _plain_palette() -> Palette:
    plain, bold, dim = Style(), Style(bold=True), Style(dim=True)
    return Palette(
        **dict.fromkeys(("text", "muted", "accent", "good", "info", "other"), plain),
        **dict.fromkeys(("strong", "heading", "key", "warn", "bad"), bold),
        faint=dim,
        cursor=Style(reverse=True),
        idle_cursor=Style(underline=True),
        match=Style(reverse=True, bold=True),
        series=(plain,),
    )
