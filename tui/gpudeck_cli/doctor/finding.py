"""What one check found."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "skipped", "warning", "fault"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    """For a warning or a fault: the cause, and how to mend it."""
