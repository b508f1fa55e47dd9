"""The workloads, under jobd's names. Each returns a witness that its answer is still right."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from counting.fixture import CARDS_GB, COMMAND, FAILED_JOB, Fixture

Workload = Callable[[Fixture], Awaitable[Any]]

WORKLOADS: dict[str, Workload] = {}

_REQUEST: dict[str, Any] = COMMAND | {"project": "vision", "vram_gb": 16}
_QUEUED_JOB = 35


def workload(function: Workload) -> Workload:
    WORKLOADS[function.__name__] = function
    return function


def pick(answer: dict[str, Any], *fields: str) -> dict[str, Any]:
    return {field: answer.get(field) for field in fields}


def tally(rows: list[dict[str, Any]], field: str) -> dict[str, int]:
    return dict(sorted(Counter(row[field] for row in rows).items()))


@workload
async def api_events(fixture: Fixture) -> Any:
    return tally(await fixture.call("GET", "/events"), "event")


@workload
async def api_heartbeat(fixture: Fixture) -> Any:
    await fixture.heartbeat("big1")
    return tally(await fixture.call("GET", "/workers"), "state")


@workload
async def api_job_output(fixture: Fixture) -> Any:
    return await fixture.call("GET", f"/jobs/{FAILED_JOB}/output?tail=19")


@workload
async def api_job_status(fixture: Fixture) -> Any:
    job = await fixture.call("GET", f"/jobs/{_QUEUED_JOB}")
    return pick(job, "id", "state", "wait_reason", "eta_basis")


@workload
async def api_list_failed_for_project(fixture: Fixture) -> Any:
    return [
        job["id"] for job in await fixture.call("GET", "/jobs?state_filter=failed&project=vision")
    ]


@workload
async def api_list_jobs(fixture: Fixture) -> Any:
    return tally(await fixture.call("GET", "/jobs"), "state")


@workload
async def api_submit(fixture: Fixture) -> Any:
    return pick(await fixture.call("POST", "/submit", _REQUEST), "id", "state", "worker")


@workload
async def api_submit_dry_run(fixture: Fixture) -> Any:
    answer = await fixture.call("POST", "/submit", _REQUEST | {"dry_run": True})
    return pick(answer, "ok", "would_route_to", "would_use_worker")


@workload
async def api_workers(fixture: Fixture) -> Any:
    return {w["host"]: w["free_vram_gb"] for w in await fixture.call("GET", "/workers")}


@workload
async def mcp_events(fixture: Fixture) -> Any:
    return tally((await fixture.tool("events"))["events"], "event")


@workload
async def mcp_list_default(fixture: Fixture) -> Any:
    answer = await fixture.tool("list")
    return [answer["showing"], tally(answer["jobs"], "state")]


@workload
async def mcp_list_project_failed(fixture: Fixture) -> Any:
    answer = await fixture.tool("list", project="vision", states=["failed"])
    return [answer["showing"], tally(answer["jobs"], "state")]


@workload
async def mcp_logs(fixture: Fixture) -> Any:
    return (await fixture.tool("logs", job_id=FAILED_JOB))["log"].splitlines()[-1]


@workload
async def mcp_status(fixture: Fixture) -> Any:
    answer = await fixture.tool("status", job_id=FAILED_JOB)
    return pick(answer, "state", "exit_code") | {"last": answer["last_lines"].splitlines()[-1]}


@workload
async def mcp_submit(fixture: Fixture) -> Any:
    return pick(await fixture.tool("submit", **_REQUEST), "state", "worker")


@workload
async def mcp_submit_dry_run(fixture: Fixture) -> Any:
    return pick(await fixture.tool("submit", **_REQUEST, dry_run=True), "ok", "would_use_worker")


@workload
async def mcp_workers(fixture: Fixture) -> Any:
    answer = await fixture.tool("workers")
    return [answer["showing"], [worker["host"] for worker in answer["workers"]]]


@workload
async def sched_pass(fixture: Fixture) -> Any:
    writer = fixture.broker.writer
    writer.request_scheduling()
    await writer.write(lambda cluster: cluster.scheduler.configure(cluster.policy, {}))
    return {host: [o["job_id"] for o in (await fixture.report(host))["start"]] for host in CARDS_GB}
