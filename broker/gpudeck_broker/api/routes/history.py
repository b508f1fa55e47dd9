"""What has happened, and what it used."""

import asyncio
from typing import Any

from gpudeck.models.history import Sample, Timeline, UsageRow
from gpudeck.models.job import Event
from gpudeck_broker.api.call import Call
from gpudeck_broker.api.endpoint import Routes
from gpudeck_broker.api.parameters import (
    EventsQuery,
    OfAttempt,
    PeriodQuery,
    TimelineQuery,
    UsageQuery,
)
from gpudeck_broker.service.queries import Period, timeline
from gpudeck_broker.service.views import event_view
from gpudeck_broker.service.writer import run_in_db_thread
from gpudeck_broker.store import EventFilter

route = Routes()


@route("GET", "/events", list[Event])
async def list_events(call: Call, query: EventsQuery) -> Any:
    """The latest events, or with `after_id` the next ones; oldest first."""
    call.broker.writer.peek()
    wanted = EventFilter(**query.model_dump(exclude={"limit"}))
    events = await run_in_db_thread(call.broker.history.events, wanted, query.limit)
    return [event_view(event) for event in events]


@route("GET", "/timeline", Timeline)
async def get_timeline(call: Call, query: TimelineQuery) -> Any:
    """The attempts that ran in a period and, with no `until`, those that are forecast."""
    call.broker.writer.peek()
    period = Period(query.since, query.until, query.project, query.array_id)
    return await timeline(call.broker, period, query.limit)


@route("GET", "/usage", list[UsageRow])
async def get_usage(call: Call, query: UsageQuery) -> Any:
    """GPU hours, waits and failures by owner, project or host."""
    now, usage = call.broker.writer.peek().now, call.broker.history.usage
    return await asyncio.to_thread(usage, query.by, query.since, query.until, now)


@route("GET", "/jobs/{job_id}/samples", list[Sample])
async def get_job_samples(call: Call, job_id: int, query: OfAttempt) -> Any:
    """An attempt's CPU, memory and GPU use over time."""
    place = await call.broker.logs.locate(job_id, query.attempt)
    return await call.broker.telemetry.of_attempt(place.key) if place.key else []


@route("GET", "/workers/{host}/samples", list[Sample])
async def get_worker_samples(call: Call, host: str, query: PeriodQuery) -> Any:
    """A host's CPU, memory and GPU use over time. It may have been deleted since."""
    call.broker.writer.peek()
    return await call.broker.telemetry.of_worker(host, query.since, query.until)
