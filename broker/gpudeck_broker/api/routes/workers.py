"""Workers and their cards."""

from typing import Any

from gpudeck.models.job import Job
from gpudeck.models.preflight import Choices
from gpudeck.models.worker import Adopt, Drain, Worker
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import ADMINS, USERS, Routes
from gpudeck_broker.service import hosts

route = Routes()


@route("GET", "/workers", list[Worker])
async def list_workers(call: Call) -> Any:
    """Every known worker, by name."""
    return await hosts.list_workers(call.broker)


@route("DELETE", "/workers/{host}", dict[str, Any], ADMINS)
async def delete_worker(call: Call, host: str) -> Any:
    """Forget a silent worker, and give up its jobs."""
    await hosts.delete(call.broker, call.caller, host)
    return {"host": host, "deleted": True}


@route("POST", "/workers/{host}/drain", Worker, ADMINS)
async def drain(call: Call, host: str, body: Drain) -> Any:
    """Start no more jobs on a host, or on one of its cards."""
    return await hosts.drain(call.broker, call.caller, host, body)


@route("POST", "/workers/{host}/undrain", Worker, ADMINS)
async def undrain(call: Call, host: str, body: Drain) -> Any:
    """Use a drained host or card again."""
    return await hosts.undrain(call.broker, host, body)


@route("POST", "/adopt", Job, USERS)
async def adopt(call: Call, body: Adopt) -> Any:
    """Count a process that was started outside the queue as a job."""
    return await hosts.adopt(call.broker, call.caller, body)


@route("GET", "/choices", Choices)
async def get_choices(call: Call) -> Any:
    """The hosts, tags, projects and profiles that a request can name."""
    return await hosts.choices(call.broker)
