"""Routes for the GPU hosts: those that people use to manage workers, and those that agents call."""

import asyncio
from typing import Any

from litestar import Controller, Response, delete, get, post, put
from litestar.params import FromPath, FromQuery, JSONBody, RawBody
from litestar.response import Stream

from gpudeck.models.agent import Heartbeat, LogSize, Orders, Report, Welcome
from gpudeck.models.job import Job
from gpudeck.models.preflight import Choices
from gpudeck.models.worker import Adopt, Drain, Worker
from gpudeck_broker.api.guards import ADMINS, AGENTS, READERS, USERS
from gpudeck_broker.api.openapi import UploadOperation
from gpudeck_broker.api.parameters import InjectedBroker, WholeNumber
from gpudeck_broker.api.request import ApiRequest
from gpudeck_broker.api.responses import json_response
from gpudeck_broker.service import agents, hosts, transfers
from gpudeck_broker.service.auth import check_host
from gpudeck_broker.service.background_queue import Background


class WorkerController(Controller):
    """Shows workers and their cards, and takes them out of use or back into it."""

    @get("/workers", roles=READERS)
    async def list_workers(self, broker: InjectedBroker) -> Response[list[Worker]]:
        """List every known worker, by name."""
        return json_response(await hosts.list_workers(broker))

    @delete("/workers/{host:str}", roles=ADMINS, status_code=200)
    async def delete_worker(
        self, broker: InjectedBroker, request: ApiRequest, host: FromPath[str]
    ) -> dict[str, Any]:
        """Delete a worker that no longer responds.

        Its jobs are orphaned, or requeued if idempotent.
        """
        await hosts.delete_worker(broker, request.user, host)
        return {"host": host, "deleted": True}

    @post("/workers/{host:str}/drain", roles=ADMINS, status_code=200)
    async def drain(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        host: FromPath[str],
        data: JSONBody[Drain],
    ) -> Response[Worker]:
        """Stop starting jobs on a host or on one of its GPUs, now or for a planned period."""
        return json_response(await hosts.drain(broker, request.user, host, data))

    @post("/workers/{host:str}/undrain", roles=ADMINS, status_code=200)
    async def undrain(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        host: FromPath[str],
        data: JSONBody[Drain],
    ) -> Response[Worker]:
        """Put a drained host or GPU back into service."""
        return json_response(await hosts.undrain(broker, request.user, host, data))

    @post("/adopt", roles=USERS, status_code=200)
    async def adopt(
        self, broker: InjectedBroker, request: ApiRequest, data: JSONBody[Adopt]
    ) -> Response[Job]:
        """Track a process that was started outside the queue as a job."""
        return json_response(await hosts.adopt_process(broker, request.user, data))

    @get("/choices", roles=READERS)
    async def get_choices(self, broker: InjectedBroker) -> Response[Choices]:
        """List the hosts, tags, projects and profiles that a request can name."""
        return json_response(await hosts.get_choices(broker))


class AgentController(Controller):
    """Serves the agent protocol, which `gpudeck.models.agent` describes.

    An agent's token speaks only for the worker of the same name, which `check_host` enforces.
    """

    path = "/agent/v1"

    @post("/heartbeat", roles=AGENTS, queued_as=Background.HEARTBEAT, status_code=200)
    async def heartbeat(
        self, broker: InjectedBroker, request: ApiRequest, data: JSONBody[Heartbeat]
    ) -> Response[Welcome]:
        """Register a worker, and report its readings."""
        check_host(request.user, data.host)
        return json_response(await agents.handle_heartbeat(broker, data))

    @post("/next-job", roles=AGENTS, queued_as=Background.REPORT, status_code=200)
    async def next_job(
        self, broker: InjectedBroker, request: ApiRequest, data: JSONBody[Report]
    ) -> Response[Orders]:
        """Report the attempts that an agent holds, and wait for the agent's orders."""
        check_host(request.user, data.host)
        # uvicorn does not cancel a request whose client has gone. The body has been read, so the
        # only message that can still arrive is the disconnect.
        disconnect = asyncio.ensure_future(request.receive())
        try:
            orders = await agents.handle_report(broker, data, lambda: not disconnect.done())
        finally:
            disconnect.cancel()
        return json_response(orders)

    @put(
        "/log/{key:str}",
        roles=AGENTS,
        queued_as=Background.LOG,
        operation_class=UploadOperation,
    )
    async def put_log(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        key: FromPath[str],
        offset: FromQuery[WholeNumber],
        body: RawBody,
    ) -> Response[LogSize]:
        """Add the body to an attempt's log."""
        return json_response(await agents.append_log(broker, request.user, key, offset, body))

    @get("/input/{key:str}", roles=AGENTS, media_type="application/x-tar")
    async def get_input(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        key: FromPath[str],
        job_id: FromQuery[WholeNumber],
        checkpoint: FromQuery[bool] = False,
    ) -> Stream:
        """Get a tar of the files that an attempt starts with: a parent's, or its own job's."""
        chunks, size = await transfers.open_download(
            broker, request.user, key, job_id, checkpoint=checkpoint
        )
        return Stream(chunks, media_type="application/x-tar", headers={"X-Size": str(size)})

    @put(
        "/fetch/{fetch_id:str}",
        roles=AGENTS,
        request_max_body_size=None,
        operation_class=UploadOperation,
    )
    async def put_files(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        fetch_id: FromPath[str],
        error: FromQuery[str | None] = None,
    ) -> dict[str, str]:
        """Pass a tar on to the client that asked for it."""
        check_host(request.user, broker.fetches.host_of(fetch_id))
        await broker.fetches.deliver(fetch_id, request.stream(), error)
        return {}
