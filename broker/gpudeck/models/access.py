"""Models for tokens, roles and the broker's health."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from gpudeck.models.base import Message, StrictModel
from gpudeck.models.fields import Name

Role = Literal["admin", "user", "viewer", "agent"]

USER_HEADER = "X-Gpudeck-User"
# On every answer, so that a client can tell the broker from another program on its port.
VERSION_HEADER = "X-Gpudeck-Version"


class Caller(Message):
    """The name and role that a request's token stands for."""

    name: str
    role: Role

    def may_change(self, owner: str) -> bool:
        """Tell whether this caller may act on a job of that owner."""
        return self.role == "admin" or (self.role == "user" and self.name == owner)


class NewToken(StrictModel):
    """A request to make a token."""

    name: Name = Field(description="The owner of a user's jobs, or an agent's worker.")
    role: Role = "user"
    replace: bool = Field(False, description="Revoke the token that has this name.")


class Token(Message):
    """A token as it is listed."""

    name: str
    role: Role
    created_at: datetime
    secret: str | None = Field(None, description="Shown once, when it is made.")


class Health(Message):
    """The broker's version and clock, and whatever an admin should look at."""

    status: str
    version: str
    time: datetime
    warnings: list[str] = []
