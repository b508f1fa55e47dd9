"""Routes that submit, change and show jobs."""

from functools import partial
from typing import Annotated, Any, get_args

from litestar import Controller, Response, get, patch, post
from litestar.openapi import ResponseSpec
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter, SkipValidation
from litestar.response import Stream

from gpudeck import limits
from gpudeck.errors import Refused, did_you_mean
from gpudeck.models.actions import Action, Cancel, Outcome, Selection, SignalRequest
from gpudeck.models.job import ArrayStatus, ArraySubmitted, Attempt, Job, Timing
from gpudeck.models.preflight import Preflight, Why
from gpudeck.models.request import JobRequest
from gpudeck.models.stream import Outlooks, Update
from gpudeck_broker.api.guards import READERS, USERS, is_token_still_valid, require_leader
from gpudeck_broker.api.parameters import (
    IdList,
    InjectedBroker,
    LineCount,
    PageSize,
    PathId,
    StateList,
    Timestamp,
    WaitSeconds,
    WholeNumber,
)
from gpudeck_broker.api.request import ApiRequest
from gpudeck_broker.api.responses import EVENT_STREAM, event_stream, json_response
from gpudeck_broker.service import actions, arrays, queries, revisions, submissions
from gpudeck_broker.service.background_queue import Background
from gpudeck_broker.store import JobFilter

OutputLines = Annotated[
    LineCount | None,
    QueryParameter(description="For a job that has ended, add its last lines as `output`."),
]

_UPDATE_EVENTS = ResponseSpec(
    Update,
    media_type=EVENT_STREAM,
    description="Server-sent events, each with this as its data.",
    generate_examples=False,
)


class JobController(Controller):
    """Submits, changes and shows jobs. For a change, the service checks who owns the job."""

    @post("/submit", roles=USERS, status_code=200)
    async def submit(
        self, broker: InjectedBroker, request: ApiRequest, data: JSONBody[JobRequest]
    ) -> Response[Job | ArraySubmitted | Preflight]:
        """Queue a job or an array, or with `dry_run` say what would happen.

        A repeat with the same `Idempotency-Key` header, within a day, makes nothing new.
        """
        key = await request.idempotency_key()
        result = await submissions.submit(broker, data, request.user, key, request.stopwatch)
        return json_response(result)

    @post("/jobs/{job_id:str}/cancel", roles=USERS, status_code=200)
    async def cancel(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId, data: JSONBody[Cancel]
    ) -> Response[Job]:
        """Stop a running job, or remove a queued one. A job that has ended is left unchanged."""
        return json_response(
            await actions.act_on_job(broker, request.user, "cancel", job_id, data.reason)
        )

    @post("/jobs/{job_id:str}/preempt", roles=USERS, status_code=200)
    async def preempt(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId
    ) -> Response[Job]:
        """Stop a running job and queue it again.

        Only an admin may do so if the job is not preemptible.
        """
        return json_response(await actions.act_on_job(broker, request.user, "preempt", job_id))

    @post("/jobs/{job_id:str}/requeue", roles=USERS, status_code=200)
    async def requeue(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId
    ) -> Response[Job]:
        """Stop a running job, and queue it again behind the jobs that are already waiting."""
        return json_response(await actions.act_on_job(broker, request.user, "requeue", job_id))

    @post("/jobs/{job_id:str}/signal", roles=USERS, status_code=200)
    async def send_signal(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        job_id: PathId,
        data: JSONBody[SignalRequest],
    ) -> Response[Job]:
        """Send a signal to a running job. The answer comes once the job's agent has sent it."""
        return json_response(await actions.send_signal(broker, request.user, job_id, data.signal))

    @post("/jobs/{job_id:str}/hold", roles=USERS, status_code=200)
    async def hold(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId
    ) -> Response[Job]:
        """Keep a queued job from starting."""
        return json_response(await actions.act_on_job(broker, request.user, "hold", job_id))

    @post("/jobs/{job_id:str}/release", roles=USERS, status_code=200)
    async def release(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId
    ) -> Response[Job]:
        """Let a held job start."""
        return json_response(await actions.act_on_job(broker, request.user, "release", job_id))

    @patch("/jobs/{job_id:str}", roles=USERS)
    async def edit(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        job_id: PathId,
        data: JSONBody[dict[str, Any]],
    ) -> Response[Job | Preflight]:
        """Change fields of a job's request. Null resets one; `env` and `requires` are merged.

        Of a running job, only `max_wall_s`, `name` and `priority_delta` can change.
        """
        result = await revisions.edit_job(broker, request.user, job_id, data, request.stopwatch)
        return json_response(result)

    @post("/jobs/{job_id:str}/rerun", roles=USERS, status_code=200)
    async def rerun(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        job_id: PathId,
        data: JSONBody[dict[str, Any]],
    ) -> Response[Job | ArraySubmitted | Preflight]:
        """Queue a new job like this one, with the given fields changed.

        With `"resume": true` it continues in the old job's checkpoint folder and private folder.
        """
        key = await request.idempotency_key()
        result = await revisions.rerun_job(
            broker, request.user, job_id, data, key, request.stopwatch
        )
        return json_response(result)

    @post("/bulk/{action:str}", roles=USERS, status_code=200)
    async def bulk(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        action: FromPath[SkipValidation[Action]],
        data: JSONBody[Selection],
    ) -> Response[Outcome]:
        """Cancel, hold, release, preempt, requeue, edit, rerun or signal many jobs."""
        # Checked here and not by Litestar, so that the error can suggest a spelling.
        known = get_args(Action)
        if action not in known:
            raise Refused(f"There is no action {action[:40]!r}{did_you_mean(action, known)}.", 404)
        return json_response(await actions.act_on_many(broker, request.user, action, data))

    @get("/jobs", roles=READERS)
    async def list_jobs(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        limit: PageSize = limits.PAGE_SIZE,
        state_filter: StateList = None,
        project: FromQuery[str | None] = None,
        owner: FromQuery[str | None] = None,
        worker: FromQuery[str | None] = None,
        array_id: FromQuery[WholeNumber | None] = None,
        warnings_only: FromQuery[bool] = False,
        before_id: FromQuery[WholeNumber | None] = None,
        ended_since: Timestamp = None,
        offset: FromQuery[WholeNumber] = 0,
    ) -> Response[list[Job]]:
        """List jobs, newest first. `X-Total-Count` says how many match."""
        job_filter = JobFilter(
            tuple(state_filter or ()),
            project=project,
            owner=owner,
            worker=worker,
            array_id=array_id,
            warnings_only=warnings_only,
            before_id=before_id,
            ended_since=ended_since,
        )
        jobs, total = await queries.list_jobs(broker, request.privacy, job_filter, limit, offset)
        return json_response(jobs, headers={"X-Total-Count": str(total)})

    @get("/jobs/{job_id:str}", roles=READERS, shows_queue=True)
    async def get_job(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        job_id: PathId,
        wait_s: WaitSeconds = 0,
        lines: OutputLines = None,
    ) -> Response[Job]:
        """Get a job. With `wait_s`, first wait up to that long for the job to end."""
        job = request.privacy.job(await queries.wait_for_job(broker, job_id, wait_s))
        is_others_screen = job["interactive"] and not request.user.may_change(job["owner"])
        if lines and job["state"].is_final and not (job["private"] or is_others_screen):
            rank = next((task["rank"] for task in job["tasks"] if task["is_cause"]), 0)
            location = await broker.logs.locate(job_id, None, rank)
            job["output"] = await broker.logs.tail(location, 0, lines)
        return json_response(job)

    @get("/arrays/{array_id:str}", roles=READERS, shows_queue=True)
    async def get_array(
        self, broker: InjectedBroker, array_id: PathId, wait_s: WaitSeconds = 0
    ) -> Response[ArrayStatus]:
        """Count an array's jobs by state.

        With `wait_s`, first wait up to that long for them to end.
        """
        return json_response(await arrays.wait_for_array(broker, array_id, wait_s))

    @get("/arrays/{array_id:str}/members", roles=READERS, shows_queue=True)
    async def list_members(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        array_id: PathId,
        limit: PageSize = limits.PAGE_SIZE,
        offset: FromQuery[WholeNumber] = 0,
    ) -> Response[list[Job]]:
        """List an array's members in order, each as its latest run. `X-Total-Count` is its size."""
        jobs, total = await queries.list_members(broker, request.privacy, array_id, limit, offset)
        return json_response(jobs, headers={"X-Total-Count": str(total)})

    @get("/jobs/{job_id:str}/why", roles=READERS, shows_queue=True)
    async def why(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId
    ) -> Response[Why]:
        """Explain why a job is waiting, by host and GPU."""
        return json_response(await queries.explain_wait(broker, request.privacy, job_id))

    @get("/jobs/{job_id:str}/dependants", roles=READERS, shows_queue=True)
    async def list_dependants(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        job_id: PathId,
        limit: PageSize = limits.PAGE_SIZE,
    ) -> Response[list[Job]]:
        """List the jobs that wait for a job or its array, or that its end cancelled.

        The newest come first, and `X-Total-Count` says how many there are.
        """
        jobs, total = await queries.list_dependants(broker, request.privacy, job_id, limit)
        return json_response(jobs, headers={"X-Total-Count": str(total)})

    @get("/jobs/{job_id:str}/attempts", roles=READERS, shows_queue=True)
    async def list_attempts(
        self, broker: InjectedBroker, request: ApiRequest, job_id: PathId
    ) -> Response[list[Attempt]]:
        """List each run of a job."""
        return json_response(await queries.list_attempts(broker, request.privacy, job_id))

    @get("/jobs/{job_id:str}/timings", roles=READERS, shows_queue=True)
    async def get_timings(self, broker: InjectedBroker, job_id: PathId) -> Response[list[Timing]]:
        """Show how long each stage took, from the submission to the job's first output."""
        return json_response(await queries.get_timings(broker, job_id))

    @get("/outlooks", roles=READERS, queued_as=Background.ETA)
    async def get_outlooks(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        jobs: IdList = None,
        arrays: IdList = None,
    ) -> Response[Outlooks]:
        """Get the ETAs, progress and wait reasons of some jobs and arrays."""
        return json_response(
            await queries.get_outlooks(broker, request.privacy, jobs or [], arrays or [])
        )

    @get("/stream", roles=READERS, guards=[require_leader], responses={200: _UPDATE_EVENTS})
    async def follow_everything(self, broker: InjectedBroker, request: ApiRequest) -> Stream:
        """Stream a snapshot of the queue and the workers, and then numbered changes."""
        updates = broker.stream.follow(
            request.user, partial(is_token_still_valid, request), request.privacy
        )
        return event_stream(broker, updates)
