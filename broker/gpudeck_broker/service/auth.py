"""Tokens. Only their SHA-256 is kept, which suffices as they are random and long."""

import hashlib
import hmac
import secrets

from gpudeck.errors import Refused, did_you_mean
from gpudeck.models.access import Caller, NewToken
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Job, Token
from gpudeck_broker.service.views import View, moment
from gpudeck_broker.service.writer import Writer


def new_secret() -> str:
    return f"gd_{secrets.token_urlsafe(32)}"


def check_owner(caller: Caller, job: Job) -> None:
    if refusal := not_theirs(caller, job):
        raise Refused(refusal, 403)


def not_theirs(caller: Caller, job: Job) -> str | None:
    if caller.may_change(job.spec.owner):
        return None
    return f"Job {job.id} belongs to {job.spec.owner}; ask them or an admin."


def check_host(caller: Caller, host: str) -> None:
    if caller.role != "admin" and caller.name != host:
        raise Refused(
            f"This token is for the worker {caller.name!r}, not {host!r}; start the agent with "
            f"--name {caller.name}, or make it a token of its own.",
            403,
        )


class Access:
    def __init__(self, writer: Writer, admin_secret: str) -> None:
        self._writer = writer
        self._admin_digest = _digest(admin_secret)

    def identify(self, secret: str, login: str | None) -> Caller | None:
        """An admin token acts under the client's login name."""
        digest = _digest(secret)
        if hmac.compare_digest(digest, self._admin_digest):
            return Caller(name=login or "admin", role="admin")
        # The look-up is by digest, so its timing tells nothing about a secret.
        token = self._writer.peek().tokens.get(digest)
        if token and hmac.compare_digest(digest, token.digest):
            return Caller(name=token.name, role=token.role)
        return None

    async def tokens(self) -> list[View]:
        tokens = (await self._writer.readable()).tokens.values()
        return [_view(token) for token in sorted(tokens, key=lambda token: token.name)]

    async def create(self, wish: NewToken, by: str) -> View:
        secret = new_secret()

        def change(cluster: Cluster) -> Token:
            if (old := _named(cluster, wish.name)) and not wish.replace:
                raise Refused(f"A token is named {wish.name!r} already; revoke or replace it.", 409)
            if old:
                del cluster.tokens[old.digest]
            token = Token(wish.name, wish.role, _digest(secret), cluster.now)
            cluster.tokens[token.digest] = cluster.changes.tokens[token.name] = token
            cluster.emit("token_created", name=token.name, role=token.role, by=by)
            return token

        return _view(await self._writer.write(change)) | {"secret": secret}

    async def revoke(self, name: str, by: str) -> None:
        def change(cluster: Cluster) -> None:
            if not (token := _named(cluster, name)):
                hint = did_you_mean(name, (token.name for token in cluster.tokens.values()))
                raise Refused(f"No token is named {name!r}{hint}.", 404)
            del cluster.tokens[token.digest]
            cluster.changes.tokens[name] = None
            cluster.emit("token_revoked", name=name, by=by)

        await self._writer.write(change)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _named(cluster: Cluster, name: str) -> Token | None:
    return next((token for token in cluster.tokens.values() if token.name == name), None)


def _view(token: Token) -> View:
    created_at = moment(token.created_at)
    return {"name": token.name, "role": token.role, "created_at": created_at, "secret": None}
