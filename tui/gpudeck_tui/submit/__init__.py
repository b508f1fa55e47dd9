"""The form that submits, reruns and edits a job."""

from gpudeck_tui.submit.screen import SubmitScreen

__all__ = ["SubmitScreen"]
