"""One job, or one worker, in full."""

from gpudeck_tui.job.screen import JobScreen
from gpudeck_tui.job.worker import WorkerScreen

__all__ = ["JobScreen", "WorkerScreen"]
