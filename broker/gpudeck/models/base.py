"""The two kinds of model, and the problem that a refusal names."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Message(BaseModel):
    """Ignores fields that it does not know, so that a newer peer can add some."""

    # Building every schema at import would slow each command's start.
    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)


class StrictModel(Message):
    """Written by a person, so an unknown field is a mistake to report."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Offer(Message):
    """A way out of a problem: request fields to set, where null unsets one."""

    label: str
    changes: dict[str, Any]


class Problem(Message):
    field: str | None = None
    message: str
    severity: Literal["error", "warning"] = "error"
    offers: list[Offer] = []


class Failure(Message):
    """The body of every 4xx and 503."""

    detail: str
    problems: list[Problem] = []
