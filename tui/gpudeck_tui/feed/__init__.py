"""What the cockpit knows of the broker, kept up to date."""

from gpudeck_tui.feed.fleet import Array, Change
from gpudeck_tui.feed.live import Feed
from gpudeck_tui.feed.row import Row

__all__ = ["Array", "Change", "Feed", "Row"]
