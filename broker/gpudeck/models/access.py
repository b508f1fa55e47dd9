"""Who is asking, and what they may do."""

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
    name: str
    role: Role

    def may_change(self, owner: str) -> bool:
        return self.role == "admin" or (self.role == "user" and self.name == owner)


class NewToken(StrictModel):
    name: Name = Field(description="The owner of a user's jobs, or an agent's worker.")
    role: Role = "user"
    replace: bool = Field(False, description="Revoke the token that has this name.")


class Token(Message):
    name: str
    role: Role
    created_at: datetime
    secret: str | None = Field(None, description="Shown once, when it is made.")


class Health(Message):
    status: str
    version: str
    time: datetime
    warnings: list[str] = []
