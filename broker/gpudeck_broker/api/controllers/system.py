"""Routes about the broker itself: its health, its metrics, its tokens and their targets."""

from typing import Any

from litestar import Controller, MediaType, Response, delete, get, post, put
from litestar.params import FromPath, JSONBody

from gpudeck.models.access import Caller, Health, NewNotifyTarget, NewToken, NotifyTarget, Token
from gpudeck.version import __version__
from gpudeck_broker.api.guards import ADMINS, ALL_ROLES, READERS, USERS
from gpudeck_broker.api.parameters import InjectedBroker
from gpudeck_broker.api.request import ApiRequest
from gpudeck_broker.api.responses import json_response
from gpudeck_broker.core.rules import advice_on_limits
from gpudeck_broker.service import notify_targets
from gpudeck_broker.service.views import format_timestamp

_PROMETHEUS_TEXT = "text/plain; version=0.0.4"


class HealthController(Controller):
    """Answers probes and monitoring. The two probes are the only routes that need no token."""

    @get("/livez", public=True)
    async def is_alive(self) -> dict[str, str]:
        """Check that the broker's process responds, whether it is the leader or a standby."""
        return {"status": "ok"}

    @get("/readyz", public=True)
    async def is_ready(self, broker: InjectedBroker) -> dict[str, str]:
        """Check that this broker is the leader, and that its database accepts writes."""
        broker.writer.check_writable()
        broker.writer.peek()
        return {"status": "ok"}

    @get("/health", roles=ALL_ROLES)
    async def get_health(self, broker: InjectedBroker) -> Response[Health]:
        """Get the version and the clock. The status is `degraded` while submits are refused."""
        cluster = broker.writer.peek()
        is_degraded = broker.writer.fault or broker.logs.fault
        health = {
            "status": "degraded" if is_degraded else "ok",
            "version": __version__,
            "time": format_timestamp(cluster.now),
            "warnings": broker.warnings(),
            "advice": advice_on_limits(cluster.tokens.values(), broker.config.settings.limits),
        }
        return json_response(health)

    @get("/metrics", roles=READERS, media_type=MediaType.TEXT)
    async def get_metrics(self, broker: InjectedBroker) -> Response[bytes]:
        """Get the metrics in Prometheus's text format."""
        await broker.writer.read()
        return Response(broker.metrics.render(), media_type=_PROMETHEUS_TEXT)


class TokenController(Controller):
    """Creates, lists and revokes tokens. Checking a request's token is the job of `api.guards`."""

    @get("/whoami", roles=ALL_ROLES)
    async def whoami(self, request: ApiRequest) -> Caller:
        """Get the name and role of the caller's token."""
        return request.user

    @get("/notify", roles=USERS)
    async def get_notify_target(
        self, broker: InjectedBroker, request: ApiRequest
    ) -> Response[NotifyTarget]:
        """Get where notifications about the caller's jobs go, and which targets are allowed."""
        cluster = await broker.writer.read()
        return json_response(
            broker.notifier.describe(notify_targets.own_token(cluster, request.user))
        )

    @put("/notify", roles=USERS)
    async def set_notify_target(
        self, broker: InjectedBroker, request: ApiRequest, data: JSONBody[NewNotifyTarget]
    ) -> Response[NotifyTarget]:
        """Set or remove the Apprise URL to which notifications about the caller's jobs go."""
        allowed = broker.config.settings.limits.notify_targets
        token = await broker.writer.write(
            lambda cluster: notify_targets.set_target(cluster, request.user, data, allowed)
        )
        return json_response(broker.notifier.describe(token))

    @get("/tokens", roles=ADMINS)
    async def list_tokens(self, broker: InjectedBroker) -> Response[list[Token]]:
        """List the tokens, without their secrets."""
        return json_response(await broker.auth.list_tokens())

    @post("/tokens", roles=ADMINS, status_code=200)
    async def create_token(
        self, broker: InjectedBroker, request: ApiRequest, data: JSONBody[NewToken]
    ) -> Response[Token]:
        """Create a token. Its secret is shown only in this answer."""
        return json_response(await broker.auth.create_token(data, request.user.name))

    @delete("/tokens/{name:str}", roles=ADMINS, status_code=200)
    async def revoke_token(
        self, broker: InjectedBroker, request: ApiRequest, name: FromPath[str]
    ) -> dict[str, Any]:
        """Revoke a token, which also ends its open streams."""
        await broker.auth.revoke_token(name, request.user.name)
        return {"name": name, "revoked": True}
