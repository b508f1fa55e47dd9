"""What a host says of itself."""

from pydantic import Field

from gpudeck.models.base import Message


class Host(Message):
    host: str
    full_name: str
    own_address: str
    caller_address: str = Field(description="This machine's, as ssh shows it there.")
    python: str
    platform: str
    tags: frozenset[str] = Field(description="Those of the wheels that its Python can use.")
    has_build: bool
    was_added: bool
    url: str | None
    token: str | None = Field(repr=False)
    name: str | None
