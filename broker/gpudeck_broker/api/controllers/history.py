"""Routes that report on the past: events, the timeline, usage and resource samples."""

import asyncio
from typing import Annotated

from annotated_types import Interval
from litestar import Controller, Response, get
from litestar.params import FromPath, FromQuery, QueryParameter

from gpudeck import limits
from gpudeck.models.history import Event, Sample, Timeline, UsageKey, UsageRow
from gpudeck.models.metrics import JobMetrics
from gpudeck_broker.api.guards import READERS, require_leader
from gpudeck_broker.api.parameters import (
    AttemptNumber,
    InjectedBroker,
    PageSize,
    PathId,
    Rank,
    Timestamp,
    WholeNumber,
)
from gpudeck_broker.api.request import ApiRequest
from gpudeck_broker.api.responses import json_response
from gpudeck_broker.service import queries
from gpudeck_broker.service.timeline import TimelineScope, build_timeline
from gpudeck_broker.store import EventFilter

TimelineSize = Annotated[int, Interval(ge=1, le=limits.ARRAY_SIZE), QueryParameter()]


class HistoryController(Controller):
    """Reports what has happened, and which resources were used."""

    @get("/events", roles=READERS, guards=[require_leader])
    async def list_events(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        since: Timestamp = None,
        after_id: FromQuery[WholeNumber | None] = None,
        job_id: FromQuery[WholeNumber | None] = None,
        project: FromQuery[str | None] = None,
        event: FromQuery[str | None] = None,
        source: FromQuery[str | None] = None,
        limit: PageSize = 1000,
        count: FromQuery[bool] = False,
    ) -> Response[list[Event]]:
        """List the latest events, or with `after_id` the next ones; oldest first.

        With `count`, `X-Total-Count` says how many match.
        """
        event_filter = EventFilter(
            since=since,
            after_id=after_id,
            job_id=job_id,
            project=project,
            event=event,
            source=source,
        )
        events = await queries.list_events(broker, request.privacy, event_filter, limit)
        if not count:
            return json_response(events)
        total = await asyncio.to_thread(broker.history.count_events, event_filter)
        return json_response(events, headers={"X-Total-Count": str(total)})

    @get("/timeline", roles=READERS, guards=[require_leader])
    async def get_timeline(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        since: Timestamp = None,
        until: Timestamp = None,
        project: FromQuery[str | None] = None,
        array_id: FromQuery[WholeNumber | None] = None,
        limit: TimelineSize = 5000,
    ) -> Response[Timeline]:
        """Get the attempts that ran in a period and, with no `until`, those that are forecast."""
        period = TimelineScope(since, until, project, array_id)
        return json_response(await build_timeline(broker, request.privacy, period, limit))

    @get("/usage", roles=READERS)
    async def get_usage(
        self,
        broker: InjectedBroker,
        since: Timestamp = None,
        until: Timestamp = None,
        by: FromQuery[UsageKey] = "owner",
    ) -> Response[list[UsageRow]]:
        """Total the GPU hours, wait times and failures by owner, project or host."""
        await broker.telemetry.store_running_totals()
        now = broker.writer.peek().now
        return json_response(await asyncio.to_thread(broker.history.usage, by, since, until, now))

    @get("/jobs/{job_id:str}/samples", roles=READERS, shows_queue=True)
    async def get_job_samples(
        self, broker: InjectedBroker, job_id: PathId, attempt: AttemptNumber = None, rank: Rank = 0
    ) -> Response[list[Sample]]:
        """Get an attempt's CPU, memory and GPU use over time."""
        location = await broker.logs.locate(job_id, attempt, rank)
        if not location.key:
            return json_response([])
        return json_response(await broker.telemetry.of_attempt(location.key))

    @get("/jobs/{job_id:str}/metrics", roles=READERS)
    async def get_job_metrics(self, broker: InjectedBroker, job_id: PathId) -> Response[JobMetrics]:
        """Get the curves that were read from a job's output, over all its attempts."""
        return json_response(await broker.job_metrics.of_job(await broker.records.job(job_id)))

    @get("/workers/{host:str}/samples", roles=READERS, guards=[require_leader])
    async def get_worker_samples(
        self,
        broker: InjectedBroker,
        host: FromPath[str],
        since: Timestamp = None,
        until: Timestamp = None,
    ) -> Response[list[Sample]]:
        """Get a host's CPU, memory and GPU use over time, even if the host has been deleted."""
        return json_response(await broker.telemetry.of_worker(host, since, until))
