"""A job's log, of any size, as a terminal would have drawn it."""

from gpudeck_tui.logs.screen import LogScreen

__all__ = ["LogScreen"]
