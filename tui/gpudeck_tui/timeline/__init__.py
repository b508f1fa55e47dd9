"""What ran where and when, and right of now what the forecast expects."""

from gpudeck_tui.timeline.screen import TimelineScreen

__all__ = ["TimelineScreen"]
