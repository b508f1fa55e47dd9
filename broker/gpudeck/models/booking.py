"""Models for bookings of cards, and for planned maintenance, which shares their timeline."""

import time
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gpudeck.models.base import Message, Problem, StrictModel
from gpudeck.models.fields import Gib, Label, Name, TimeLimit, checked_moment
from gpudeck.units import parse_start

BookingKind = Literal["booking", "maintenance"]
BookingState = Literal["planned", "active", "ended", "cancelled", "released"]


def _read_start(value: Any) -> Any:
    return parse_start(value, time.time()) if isinstance(value, str) else value


Start = Annotated[datetime, BeforeValidator(_read_start), AfterValidator(checked_moment)]


class BookingRequest(StrictModel):
    """A request to book whole GPUs for a period."""

    gpus: int = Field(ge=1, le=1024, description="Whole GPUs on each host.")
    start: Start | None = Field(None, description="Default: the earliest free slot.")
    duration_s: TimeLimit
    host: Name | None = None
    nodes: int = Field(1, ge=1, le=1024)
    vram_gb: Gib | None = Field(None, description="Each GPU's minimum size in GiB.")
    gpu_model: Label | None = None
    owner: Label | None = Field(None, description="Admins only: book for this person.")
    project: Label | None = Field(None, description="A project that may use the GPUs too.")
    reason: Label | None = None
    dry_run: bool = False


class BookedPlace(Message):
    """The GPUs that a booking has on one host. Maintenance of a whole host names none."""

    host: str
    gpu_indices: list[int] = []


class BookingSummary(Message):
    """Who has a GPU, and when."""

    id: int
    kind: BookingKind
    state: BookingState
    owner: str
    project: str | None = None
    start: datetime
    end: datetime | None = Field(None, description="Null for maintenance that an admin must end.")


class Booking(BookingSummary):
    """A booking, or planned maintenance. One that was ended early has that time as its `end`."""

    places: list[BookedPlace]
    reason: str | None = None
    created_at: datetime
    created_by: str
    warnings: list[str] = Field(
        [], description="What may prevent the GPUs from being free at the start."
    )


class StayingJob(Message):
    """A running job that may still be on the GPUs when a booking begins. It is never stopped."""

    job_id: int
    owner: str
    host: str
    gpu_indices: list[int]
    ends_by: datetime | None = Field(
        None, description="The latest end that the job's time limit allows, if it has one."
    )


class DelayedJob(Message):
    """A queued job that a booking would make start later."""

    job_id: int
    owner: str
    delay_s: float | None = Field(
        None, description="The expected delay in seconds; null if it cannot be estimated."
    )


class BookingPreflight(Message):
    """The answer to a dry run of a booking.

    If the period is taken, `places`, `staying` and `delayed` describe the earliest free slot.
    """

    state: Literal["dry-run"] = "dry-run"
    ok: bool
    problems: list[Problem] = []
    earliest_start: datetime | None = Field(
        None, description="The earliest free slot at or after the requested start."
    )
    end: datetime | None = None
    places: list[BookedPlace] = []
    staying: list[StayingJob] = []
    delayed: list[DelayedJob] = []
