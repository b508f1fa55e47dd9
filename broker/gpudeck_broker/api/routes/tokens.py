"""Who may do what."""

from typing import Any

from gpudeck.models.access import Caller, NewToken, Token
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import ADMINS, EVERYONE, Routes

route = Routes()


@route("GET", "/whoami", Caller, EVERYONE)
async def whoami(call: Call) -> Any:
    """The name and role of this token."""
    return call.caller


@route("GET", "/tokens", list[Token], ADMINS)
async def list_tokens(call: Call) -> Any:
    """The tokens, without their secrets."""
    return await call.broker.access.tokens()


@route("POST", "/tokens", Token, ADMINS)
async def create_token(call: Call, body: NewToken) -> Any:
    """Make a token. Its secret is shown this once."""
    return await call.broker.access.create(body, call.caller.name)


@route("DELETE", "/tokens/{name}", dict[str, Any], ADMINS)
async def revoke_token(call: Call, name: str) -> Any:
    """Revoke a token; its open streams end too."""
    await call.broker.access.revoke(name, call.caller.name)
    return {"name": name, "revoked": True}
