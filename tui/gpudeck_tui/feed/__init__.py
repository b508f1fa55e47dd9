"""The cockpit's copy of the broker's state, and what keeps it current."""

from gpudeck_tui.feed.cache import ArraySummary, CachedRow, FeedChange
from gpudeck_tui.feed.stream import Feed

__all__ = ["ArraySummary", "CachedRow", "Feed", "FeedChange"]
