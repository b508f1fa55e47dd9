"""How the broker itself is."""

from typing import Any

from litestar import Response

from gpudeck.models.access import Health
from gpudeck.version import __version__
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import EVERYONE, NO_TOKEN, Routes
from gpudeck_broker.service.views import moment

route = Routes()

_PROMETHEUS = "text/plain; version=0.0.4"


@route("GET", "/livez", dict[str, str], NO_TOKEN)
async def is_alive(call: Call) -> Any:
    """The process answers, be it leader or standby."""
    return {"status": "ok"}


@route("GET", "/readyz", dict[str, str], NO_TOKEN)
async def is_ready(call: Call) -> Any:
    """This broker leads, and its database takes writes."""
    call.broker.writer.check()
    call.broker.writer.peek()
    return {"status": "ok"}


@route("GET", "/health", Health, EVERYONE)
async def get_health(call: Call) -> Any:
    """The version and the clock. The status is `degraded` while submits are refused."""
    broker = call.broker
    now = broker.writer.peek().now
    status = "degraded" if broker.writer.fault or broker.logs.fault else "ok"
    warnings = broker.warnings()
    return {"status": status, "version": __version__, "time": moment(now), "warnings": warnings}


@route("GET", "/metrics", "text/plain")
async def get_metrics(call: Call) -> Any:
    """Prometheus text."""
    await call.broker.writer.readable()
    return Response(call.broker.metrics.text(), media_type=_PROMETHEUS)
