"""How far a job has come, read from its own output."""

from gpudeck_agent.progress.nesting import Progress
from gpudeck_agent.progress.reader import ProgressReader

__all__ = ["Progress", "ProgressReader"]
