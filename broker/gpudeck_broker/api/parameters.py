"""The query of each route. A parameter that a route does not know is ignored."""

import time
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from gpudeck import limits
from gpudeck.errors import BadValue, did_you_mean
from gpudeck.models.base import Message
from gpudeck.models.history import UsageKey
from gpudeck.models.staging import RelativePath
from gpudeck.models.state import State
from gpudeck.units import parse_moment


def _read_moment(text: str) -> float:
    # A "+" before an offset arrives as a space unless the client escaped it.
    if "T" in text:
        text = text.replace(" ", "+")
    return parse_moment(text, time.time()).timestamp()


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _read_states(text: str) -> list[str]:
    names, known = _split(text.lower()), [state.value for state in State]
    if wrong := next((name for name in names if name not in known), None):
        hint = did_you_mean(wrong, known) or f" (there are: {', '.join(known)})"
        raise BadValue(f"{wrong[:40]!r} is not a state{hint}")
    return names


def _as_text(description: str) -> Any:
    return WithJsonSchema({"type": "string", "description": description})


Number = Annotated[int, Field(ge=0, le=limits.LARGEST_ID)]
Limit = Annotated[int, Field(ge=0, le=limits.PAGE_SIZE)]
Lines = Annotated[int, Field(ge=1, le=10_000)]
Wait = Annotated[float, Field(ge=0, le=60, description="How long the answer may be held back.")]
When = Annotated[float, BeforeValidator(_read_moment), _as_text("An ISO time, or an age like 2h.")]
Ids = Annotated[
    list[Number], Field(max_length=1000), BeforeValidator(_split), _as_text("Ids, with commas.")
]
States = Annotated[list[State], BeforeValidator(_read_states), _as_text("States, with commas.")]


class Waiting(Message):
    wait_s: Wait = 0


class JobQuery(Waiting):
    lines: Lines | None = Field(None, description="Adds an ended job's last lines as `output`.")


class Limited(Message):
    limit: Limit = limits.PAGE_SIZE


class JobsQuery(Limited):
    state_filter: States = []
    project: str | None = None
    owner: str | None = None
    worker: str | None = None
    array_id: Number | None = None
    warnings_only: bool = False
    before_id: Number | None = None
    offset: Number = 0


class OutlooksQuery(Message):
    jobs: Ids = []
    arrays: Ids = []


class OfAttempt(Message):
    attempt: Number | None = Field(None, description="Unset, the latest that has been made.")


class OutputQuery(OfAttempt):
    tail: Number = Field(8192, description="Bytes; at most 4 MiB come back.")
    lines: Lines | None = Field(None, description="Lines as a terminal drew them, not bytes.")


class LogQuery(OfAttempt, Waiting):
    offset: int | None = Field(
        None, ge=-limits.LARGEST_ID, le=limits.LARGEST_ID, description="Negative: from the end."
    )
    limit: Number | None = Field(None, description="With this or `offset`, at most 4 MiB come.")


class FilesQuery(Message):
    path: RelativePath | None = None
    checkpoint: bool = False


class PeriodQuery(Message):
    since: When | None = None
    until: When | None = None


class TimelineQuery(PeriodQuery):
    project: str | None = None
    array_id: Number | None = None
    limit: int = Field(5000, ge=1, le=limits.ARRAY_SIZE)


class UsageQuery(PeriodQuery):
    by: UsageKey = "owner"


class EventsQuery(Message):
    since: When | None = None
    after_id: Number | None = None
    job_id: Number | None = None
    project: str | None = None
    event: str | None = None
    source: str | None = None
    limit: Limit = 1000


class LogUpload(Message):
    offset: Number


class FetchUpload(Message):
    error: str | None = None
