"""What the user can do to jobs, from any screen that shows some."""

from gpudeck_tui.acting.keys import JobKeys

__all__ = ["JobKeys"]
