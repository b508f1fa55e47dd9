"""Submitting, seeing and changing jobs."""

from typing import Any, get_args

from gpudeck.errors import Refused, did_you_mean
from gpudeck.models.job import ArrayStatus, ArraySubmitted, Attempt, Job, Outcome, Timing
from gpudeck.models.preflight import Preflight, Why
from gpudeck.models.request import Action, Cancel, JobRequest, Selection, SignalRequest
from gpudeck.models.stream import Outlooks, Update
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import USERS, Routes, json_response
from gpudeck_broker.api.parameters import JobQuery, JobsQuery, Limited, OutlooksQuery, Waiting
from gpudeck_broker.api.streams import EVENTS, event_stream
from gpudeck_broker.service import actions, queries, revisions, submissions
from gpudeck_broker.store import JobFilter

route = Routes()


@route("POST", "/submit", Job | ArraySubmitted | Preflight, USERS)
async def submit(call: Call, body: JobRequest) -> Any:
    """Queue a job or an array, or with `dry_run` say what would happen.

    A repeat with the same `Idempotency-Key` header, within a day, makes nothing new.
    """
    return await submissions.submit(
        call.broker, body, call.caller.name, call.idempotency_key(), call.watch
    )


@route("GET", "/jobs", list[Job])
async def list_jobs(call: Call, query: JobsQuery) -> Any:
    """Jobs, newest first. `X-Total-Count` says how many match."""
    others = query.model_dump(exclude={"state_filter", "limit", "offset"})
    wanted = JobFilter(tuple(query.state_filter), **others)
    return _counted(*await queries.page(call.broker, wanted, query.limit, query.offset))


@route("GET", "/jobs/{job_id}", Job)
async def get_job(call: Call, job_id: int, query: JobQuery) -> Any:
    """A job; with `wait_s`, once it has ended or that time is up."""
    view = await queries.job(call.broker, job_id, query.wait_s)
    if query.lines and view["state"].is_final:
        logs = call.broker.logs
        view["output"] = await logs.output(await logs.locate(job_id, None), 0, query.lines)
    return view


@route("GET", "/arrays/{array_id}", ArrayStatus)
async def get_array(call: Call, array_id: int, query: Waiting) -> Any:
    """An array's tally; with `wait_s`, once it has ended or that time is up."""
    return await queries.array(call.broker, array_id, query.wait_s)


@route("GET", "/jobs/{job_id}/why", Why)
async def why(call: Call, job_id: int) -> Any:
    """What a job waits for, by host and card."""
    return await queries.why(call.broker, job_id)


@route("GET", "/jobs/{job_id}/dependants", list[Job])
async def list_dependants(call: Call, job_id: int, query: Limited) -> Any:
    """The jobs that wait for this one or its array, or that its end cancelled; newest first."""
    return _counted(*await queries.dependants(call.broker, job_id, query.limit))


@route("GET", "/jobs/{job_id}/attempts", list[Attempt])
async def list_attempts(call: Call, job_id: int) -> Any:
    """Each run of a job."""
    return await queries.attempts(call.broker, job_id)


@route("GET", "/jobs/{job_id}/timings", list[Timing])
async def get_timings(call: Call, job_id: int) -> Any:
    """Where the time went, from the submit to the first output."""
    return await queries.timing_tree(call.broker, job_id)


@route("GET", "/outlooks", Outlooks)
async def get_outlooks(call: Call, query: OutlooksQuery) -> Any:
    """ETAs, progress and wait reasons of some jobs and arrays."""
    return await queries.outlooks(call.broker, query.jobs, query.arrays)


@route("GET", "/stream", (EVENTS, Update))
async def follow_everything(call: Call) -> Any:
    """A snapshot of the queue and the workers, then numbered changes."""
    call.broker.writer.peek()
    return event_stream(call.broker, call.broker.stream.follow(call.caller, call.is_still_admitted))


@route("POST", "/jobs/{job_id}/cancel", Job, USERS)
async def cancel(call: Call, job_id: int, body: Cancel) -> Any:
    """Stop a job or take it out of the queue. One that has ended stays as it is."""
    return await actions.act(call.broker, call.caller, "cancel", job_id, body.reason)


@route("POST", "/jobs/{job_id}/preempt", Job, USERS)
async def preempt(call: Call, job_id: int) -> Any:
    """Stop a preemptible job, which then queues again."""
    return await actions.act(call.broker, call.caller, "preempt", job_id)


@route("POST", "/jobs/{job_id}/signal", Job, USERS)
async def send_signal(call: Call, job_id: int, body: SignalRequest) -> Any:
    """Send a signal to a running job. The answer comes once its agent has sent it."""
    return await actions.send_signal(call.broker, call.caller, job_id, body.signal)


@route("POST", "/jobs/{job_id}/hold", Job, USERS)
async def hold(call: Call, job_id: int) -> Any:
    """Keep a queued job from starting."""
    return await actions.act(call.broker, call.caller, "hold", job_id)


@route("POST", "/jobs/{job_id}/release", Job, USERS)
async def release(call: Call, job_id: int) -> Any:
    """Let a held job start."""
    return await actions.act(call.broker, call.caller, "release", job_id)


@route("PATCH", "/jobs/{job_id}", Job | Preflight, USERS)
async def edit(call: Call, job_id: int, body: dict[str, Any]) -> Any:
    """Change fields of a job's request. Null resets one; `env` and `requires` are merged.

    Of a running job, only `max_wall_s`, `name` and `priority_delta` can change.
    """
    return await revisions.edit_job(call.broker, call.caller, job_id, body, call.watch)


@route("POST", "/jobs/{job_id}/rerun", Job | ArraySubmitted | Preflight, USERS)
async def rerun(call: Call, job_id: int, body: dict[str, Any]) -> Any:
    """Queue a new job like this one, with the given fields changed.

    With `"resume": true` it continues in the old job's checkpoint folder and private folder.
    """
    idempotency_key = call.idempotency_key()
    return await revisions.rerun_job(
        call.broker, call.caller, job_id, body, idempotency_key, call.watch
    )


@route("POST", "/bulk/{action}", Outcome, USERS)
async def bulk(call: Call, action: Action, body: Selection) -> Any:
    """Cancel, hold, release, preempt, edit, rerun or signal many jobs."""
    if action not in (known := get_args(Action)):
        raise Refused(f"There is no action {action[:40]!r}{did_you_mean(action, known)}.", 404)
    return await actions.bulk(call.broker, call.caller, action, body)


def _counted(jobs: object, total: int) -> Any:
    return json_response(jobs, headers={"X-Total-Count": str(total)})
