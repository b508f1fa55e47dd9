"""Models for tokens, roles and the broker's health."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from gpudeck.models.base import Message, StrictModel
from gpudeck.models.fields import Name

Role = Literal["admin", "user", "viewer", "agent"]


class Caller(Message):
    """The name and role that a request's token stands for."""

    name: str
    role: Role
    job_id: int | None = Field(None, description="Set if the token is that of a running job.")
    revocable: bool = Field(False, exclude=True)
    """Whether the token ends with a `token revoke`, unlike the broker's own admin token."""

    def may_change(self, owner: str) -> bool:
        """Tell whether this caller may act on a job of that owner."""
        return self.role == "admin" or (self.role == "user" and self.name == owner)


class NewToken(StrictModel):
    """A request to make a token."""

    name: Name = Field(
        description="A person's name, which will own their jobs, or the name of an agent's worker."
    )
    role: Role = "user"
    account: Name | None = Field(
        None,
        description=(
            "The Unix account that this person's jobs run under, on hosts that run jobs as their "
            "owners. Default: the account of the token being replaced, or else `name`."
        ),
    )
    replace: bool = Field(False, description="Revoke any existing token with this name.")


class Token(Message):
    """A token as it is listed."""

    name: str
    role: Role
    account: str | None = Field(
        None,
        description="The Unix account of the person's jobs; null for a role that cannot submit.",
    )
    created_at: datetime
    secret: str | None = Field(
        None, description="The token itself, returned only when it is created."
    )


class NewNotifyTarget(StrictModel):
    """A person's request to be notified when their own jobs end."""

    url: str | None = Field(
        max_length=2000, description="An Apprise URL to send messages to; null turns messages off."
    )
    only_failures: bool = False


class NotifyTarget(Message):
    """Where notifications about a person's own jobs are sent."""

    url: str | None = Field(
        None, description="The Apprise URL, without the parts that may be secret."
    )
    only_failures: bool = False
    allowed: list[str] = Field([], description="The schemes and hosts that the admin allows.")
    fault: str | None = Field(
        None, description="Why messages are not being delivered, if they are not."
    )


class Health(Message):
    """The broker's version and clock, and whatever an admin should look at."""

    status: str
    version: str
    time: datetime
    warnings: list[str] = []
    advice: list[str] = Field([], description="Settings that the admin is advised to add.")
