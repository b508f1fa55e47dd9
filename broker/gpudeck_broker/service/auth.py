"""Checks tokens, manages them, and decides whose jobs and hosts a caller may touch.

`Authenticator` is the one place where a token is checked. `api.guards` calls it for each request,
and then compares the caller's role with those that the route allows. `check_owner` and
`check_host` add the checks that depend on what the request names.

Only a token's SHA-256 is stored. A fast hash suffices, because the secrets are random and long.
"""

import hashlib
import hmac
import secrets
from dataclasses import replace

from gpudeck.errors import Refused, did_you_mean
from gpudeck.models.access import Caller, NewToken
from gpudeck_broker.core.accounts import PERSON_ROLES
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.model import Job, Token
from gpudeck_broker.service import job_tokens
from gpudeck_broker.service.views import View, format_timestamp
from gpudeck_broker.service.writer import Writer


class Authenticator:
    """Turns a bearer token into a caller, and lists, creates and revokes tokens."""

    def __init__(self, writer: Writer, admin_secret: str) -> None:
        self._writer = writer
        self._admin_digest = _digest(admin_secret)
        self.job_tokens = job_tokens.JobTokens(admin_secret)

    def authenticate(self, secret: str, login: str | None) -> Caller | None:
        """Check a token: return its caller, or None if the token is wrong or revoked.

        The broker's own admin token has no name, and acts under the client's `login` name.
        """
        digest = _digest(secret)
        if hmac.compare_digest(digest, self._admin_digest):
            return Caller(name=login or "admin", role="admin")
        if secret.startswith(job_tokens.PREFIX):
            return self.job_tokens.authenticate(self._writer.peek(), secret)
        # The look-up is by digest, so its timing tells nothing about a secret.
        token = self._writer.peek().tokens.get(digest)
        if token and hmac.compare_digest(digest, token.digest):
            return Caller(name=token.name, role=token.role, revocable=True)
        return None

    async def list_tokens(self) -> list[View]:
        """Return the tokens in order of name, without their secrets."""
        cluster = await self._writer.read()
        tokens = sorted(cluster.tokens.values(), key=lambda token: token.name)
        return [_token_view(token) for token in tokens]

    async def create_token(self, request: NewToken, by: str) -> View:
        """Create or replace a token. The result is the only place where its secret appears."""
        secret = new_secret()
        if request.account and request.role not in PERSON_ROLES:
            raise Refused(
                f"A token with the role {request.role} cannot submit jobs, so it takes no account."
            )
        if request.account == "root":
            raise Refused("No job may run as root; name the person's own account.")

        def change(cluster: Cluster) -> Token:
            existing = _find_token(cluster, request.name)
            if existing and not request.replace:
                raise Conflict(
                    f"A token named {request.name!r} already exists; revoke or replace it."
                )
            if existing:
                del cluster.tokens[existing.digest]
            # A new secret must not move someone's jobs to an account that happens to have the name.
            account = request.account or (existing.account if existing else None)
            token = Token(request.name, request.role, _digest(secret), cluster.now, account)
            if existing and request.role in PERSON_ROLES:
                token = replace(
                    token,
                    notify_url=existing.notify_url,
                    notify_only_failures=existing.notify_only_failures,
                )
            cluster.tokens[token.digest] = token
            cluster.changes.tokens[token.name] = token
            cluster.emit("token_created", name=token.name, role=token.role, account=account, by=by)
            return token

        token = await self._writer.write(change)
        return _token_view(token) | {"secret": secret}

    async def revoke_token(self, name: str, by: str) -> None:
        """Delete the token of that name, or raise `NotFound`."""

        def change(cluster: Cluster) -> None:
            token = _find_token(cluster, name)
            if token is None:
                hint = did_you_mean(name, (known.name for known in cluster.tokens.values()))
                raise NotFound(f"No token is named {name!r}{hint}.")
            del cluster.tokens[token.digest]
            cluster.changes.tokens[name] = None
            cluster.emit("token_revoked", name=name, by=by)

        await self._writer.write(change)


def check_owner(caller: Caller, job: Job) -> None:
    """Refuse a caller who is neither the job's owner nor an admin."""
    error = ownership_error(caller, job)
    if error:
        raise Refused(error, 403)


def ownership_error(caller: Caller, job: Job) -> str | None:
    """Return why the caller may not change the job, or None if they may."""
    if caller.may_change(job.spec.owner):
        return None
    return f"Job {job.id} belongs to {job.spec.owner}; ask them or an admin."


def check_host(caller: Caller, host: str) -> None:
    """Refuse an agent's token that is used for a worker of another name."""
    if caller.role != "admin" and caller.name != host:
        raise Refused(
            f"This token is for the worker {caller.name!r}, not {host!r}; start the agent with "
            f"--name {caller.name}, or make it a token of its own.",
            403,
        )


def new_secret() -> str:
    """Return a random token secret of 256 bits."""
    return f"gd_{secrets.token_urlsafe(32)}"


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _find_token(cluster: Cluster, name: str) -> Token | None:
    return next((token for token in cluster.tokens.values() if token.name == name), None)


def _token_view(token: Token) -> View:
    created_at = format_timestamp(token.created_at)
    return {
        "name": token.name,
        "role": token.role,
        "account": (token.account or token.name) if token.role in PERSON_ROLES else None,
        "created_at": created_at,
        "secret": None,
    }
