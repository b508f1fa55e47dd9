"""The base classes of all models, and the shape of an error."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Message(BaseModel):
    """A model that programs exchange. Unknown fields are ignored, so a newer peer can add some."""

    # Building every schema at import would slow each command's start.
    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)


class StrictModel(Message):
    """A model that a person writes, so that an unknown field is a mistake to report."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Offer(Message):
    """A way out of a problem: request fields to set, where null unsets one."""

    label: str
    changes: dict[str, Any]


class Problem(Message):
    """One error or warning about a request, with the field that it concerns."""

    field: str | None = None
    message: str
    severity: Literal["error", "warning"] = "error"
    offers: list[Offer] = []


class Failure(Message):
    """The body of every 4xx and 503."""

    detail: str
    problems: list[Problem] = []
