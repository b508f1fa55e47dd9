"""One request, as an endpoint sees it."""

import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from litestar import Request
from litestar.exceptions import InternalServerException

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.models.access import USER_HEADER, Caller, Role
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.idempotency import IdempotencyKey
from gpudeck_broker.service.timings import Stopwatch

AnyRequest = Request[Any, Any, Any]

_ROLE_NAMES = {"admin": "an admin", "user": "a user", "viewer": "a viewer", "agent": "an agent"}


@dataclass(slots=True)
class Call:
    broker: Broker
    request: AnyRequest
    watch: Stopwatch
    raw_body: bytes = b""
    _caller: Caller | None = None

    @property
    def caller(self) -> Caller:
        assert self._caller, "this endpoint takes no token"
        return self._caller

    def admit(self, roles: tuple[Role, ...]) -> None:
        self._caller = self._identify()
        if self._caller is None:
            raise Refused("The token is wrong or revoked; check GPUDECK_TOKEN.", 401)
        if self._caller.role not in roles:
            needed = " or ".join(_ROLE_NAMES[role] for role in roles)
            had = _ROLE_NAMES[self._caller.role]
            raise Refused(f"This takes the token of {needed}, and yours is {had}'s.", 403)

    def is_still_admitted(self) -> bool:
        return self._identify() == self._caller

    def idempotency_key(self) -> IdempotencyKey | None:
        if not (key := self._label("Idempotency-Key")):
            return None
        request = self.request.scope["path"].encode() + b" " + self.raw_body
        return IdempotencyKey(self.caller.name, key, hashlib.sha256(request).hexdigest()[:32])

    async def chunks(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self.request.stream():
                yield chunk
        except InternalServerException:
            raise Refused("The request broke off.", 400) from None

    async def read(self) -> bytes:
        self.raw_body = b"".join([chunk async for chunk in self.chunks()])
        return self.raw_body

    def _identify(self) -> Caller | None:
        scheme, _, secret = self.request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise Refused("No token was sent; set GPUDECK_TOKEN or run `gpudeck login`.", 401)
        login = unquote(self._label(USER_HEADER)).strip()
        if not login.isprintable():
            raise Refused(f"{USER_HEADER} must be a login name, without control characters.", 400)
        return self.broker.access.identify(secret.strip(), login)

    def _label(self, header: str) -> str:
        value = self.request.headers.get(header, "")
        if len(value) > limits.LABEL_CHARS:
            raise Refused(f"{header} can have at most {limits.LABEL_CHARS} characters.", 400)
        return value
