"""Describes every request that the clients offer, apart from the means of sending it.

Each function here returns a `Call`, and becomes a method of both clients, docstring included.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from gpudeck import limits, models
from gpudeck.errors import BadValue
from gpudeck.models.job import (
    ArrayStatus,
    ArraySubmitted,
    Attempt,
    Job,
    JobPage,
    LogChunk,
    Output,
    Timing,
)
from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck.models.validation import validated

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
When = datetime | str | None

# Short, so that a frozen broker or a dead link is noticed soon.
POLL_S = 10.0


@dataclass(frozen=True)
class Call(Generic[T]):
    """One HTTP request, and how to read its answer."""

    method: str
    path: str
    read: Callable[[httpx.Response], T]
    params: Mapping[str, Any] = field(default_factory=dict)
    body: Any = None
    content: bytes | Iterable[bytes] | AsyncIterable[bytes] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    wait_s: float = 0
    """How long the broker may hold the request open on purpose."""
    repeatable: bool = False
    """Whether the call may be sent again after a lost reply. A GET always may."""

    def answer(self, response: httpx.Response) -> T:
        """Turn a successful response into the call's result."""
        # A response and its stream refer to each other, so a log's chunks would wait for the GC.
        response.stream = httpx.ByteStream(b"")
        return self.read(response)

    def encoded(self) -> bytes | Iterable[bytes] | AsyncIterable[bytes] | None:
        """Return the request's body, without the fields that were never set."""
        if isinstance(self.body, BaseModel):
            return self.body.model_dump_json(exclude_unset=True).encode()
        return self.content if self.body is None else to_json(self.body)


def one(model: type[M]) -> Callable[[httpx.Response], M]:
    """Make a reader for an answer that is one model."""
    return lambda response: model.model_validate_json(response.content)


def many(model: type[M]) -> Callable[[httpx.Response], list[M]]:
    """Make a reader for an answer that is a list of models."""
    return lambda response: _list_of(model).validate_json(response.content)


def nothing(response: httpx.Response) -> None:
    return None


def submit(request: JobRequest, *, idempotency_key: str | None = None) -> Call[Job]:
    """Queue one job."""
    if _checked(request).array_count or request.dry_run:
        raise BadValue("Use submit_array() for count or sweep, and preflight() for a dry run.")
    return Call("POST", "/submit", one(Job), body=request, **_idempotent(idempotency_key))


def submit_array(
    request: JobRequest, *, idempotency_key: str | None = None
) -> Call[ArraySubmitted]:
    """Queue an array: a request that has `count` or `sweep`."""
    if not _checked(request).array_count or request.dry_run:
        raise BadValue("Use submit() for a single job, and preflight() for a dry run.")
    return Call(
        "POST", "/submit", one(ArraySubmitted), body=request, **_idempotent(idempotency_key)
    )


def preflight(request: JobRequest) -> Call[models.preflight.Preflight]:
    """Ask what would happen if the request were submitted now."""
    dry = _checked(request).model_copy(update={"dry_run": True})
    return Call("POST", "/submit", one(models.preflight.Preflight), body=dry, repeatable=True)


def job(job_id: int, *, wait_s: float = 0) -> Call[Job]:
    """Get a job. With `wait_s` (at most 60), wait up to that long for its end first."""
    return Call("GET", f"/jobs/{job_id}", one(Job), {"wait_s": wait_s or None}, wait_s=wait_s)


def jobs(
    *,
    states: Iterable[str] = (),
    project: str | None = None,
    owner: str | None = None,
    worker: str | None = None,
    array_id: int | None = None,
    warnings_only: bool = False,
    before_id: int | None = None,
    ended_since: When = None,
    limit: int = 100,
    offset: int = 0,
) -> Call[JobPage]:
    """List a page of jobs, newest first."""
    params = {
        "state_filter": (states if isinstance(states, str) else ",".join(states)) or None,
        "project": project,
        "owner": owner,
        "worker": worker,
        "array_id": array_id,
        "warnings_only": warnings_only or None,
        "before_id": before_id,
        "ended_since": ended_since,
        "limit": limit,
        "offset": offset or None,
    }
    return Call("GET", "/jobs", _page, params)


def dependants(job_id: int, *, limit: int = 100) -> Call[JobPage]:
    """List the jobs that wait for a job or its array, or that its end cancelled."""
    return Call("GET", f"/jobs/{job_id}/dependants", _page, {"limit": limit})


def array(array_id: int, *, wait_s: float = 0) -> Call[ArrayStatus]:
    """Get an array's tally. With `wait_s`, wait up to that long for its end first."""
    params = {"wait_s": wait_s or None}
    return Call("GET", f"/arrays/{array_id}", one(ArrayStatus), params, wait_s=wait_s)


def members(array_id: int, *, limit: int = limits.PAGE_SIZE, offset: int = 0) -> Call[JobPage]:
    """List an array's members in order, each as its latest run, with sweep values and metrics."""
    params = {"limit": limit, "offset": offset or None}
    return Call("GET", f"/arrays/{array_id}/members", _page, params)


def why(job_id: int) -> Call[models.preflight.Why]:
    """Ask what a job waits for, by host and card."""
    return Call("GET", f"/jobs/{job_id}/why", one(models.preflight.Why))


def attempts(job_id: int) -> Call[list[Attempt]]:
    """List each run of a job."""
    return Call("GET", f"/jobs/{job_id}/attempts", many(Attempt))


def timings(job_id: int) -> Call[list[Timing]]:
    """Get the time that each stage took, from a job's submit to its first output."""
    return Call("GET", f"/jobs/{job_id}/timings", many(Timing))


def outlooks(
    job_ids: Iterable[int] = (), array_ids: Iterable[int] = ()
) -> Call[models.stream.Outlooks]:
    """Get the ETAs, progress and wait reasons of up to 1,000 live jobs."""
    params = {"jobs": ",".join(map(str, job_ids)), "arrays": ",".join(map(str, array_ids))}
    return Call("GET", "/outlooks", one(models.stream.Outlooks), params)


def output(
    job_id: int, *, lines: int = 20, attempt: int | None = None, rank: int = 0
) -> Call[Output]:
    """Get the last lines of a log as a terminal would have drawn them, without colours."""
    params = {"lines": lines, "attempt": attempt, "rank": rank or None}
    return Call("GET", f"/jobs/{job_id}/output", one(Output), params)


def read_log(
    job_id: int,
    *,
    attempt: int | None = None,
    rank: int = 0,
    offset: int = 0,
    limit: int = limits.LOG_CHUNK_BYTES,
    wait_s: float = 0,
) -> Call[LogChunk]:
    """Read the exact bytes of a log.

    A negative `offset` counts from the end. With `wait_s`, wait for new bytes or for the log's end.
    """

    def read(response: httpx.Response) -> LogChunk:
        headers = response.headers
        return LogChunk.model_construct(
            data=response.content,
            offset=int(headers["X-Log-Offset"]),
            attempt=int(headers["X-Log-Attempt"]),
            size=int(headers["X-Log-Size"]),
            complete=headers["X-Log-Complete"] == "true",
            pruned=headers["X-Log-Pruned"] == "true",
            latest_attempt=int(headers["X-Job-Attempt"]),
            state=State(headers["X-Job-State"]),
        )

    params = {"attempt": attempt, "offset": offset, "limit": limit, "wait_s": wait_s or None}
    params["rank"] = rank or None
    return Call("GET", f"/jobs/{job_id}/log", read, params, wait_s=wait_s)


def files(job_id: int, path: str | None, *, checkpoint: bool, rank: int) -> Call[None]:
    """Ask for a tar of a job's files. Each client's `fetch` streams the answer."""
    params = {"path": path, "checkpoint": checkpoint or None, "rank": rank or None}
    return Call("GET", f"/jobs/{job_id}/files", nothing, params, wait_s=60)


def cancel(job_id: int, *, reason: str | None = None) -> Call[Job]:
    """Stop a job, or take a queued one out of the queue."""
    return Call("POST", f"/jobs/{job_id}/cancel", one(Job), body={"reason": reason})


def hold(job_id: int) -> Call[Job]:
    """Keep a queued job from starting."""
    return Call("POST", f"/jobs/{job_id}/hold", one(Job))


def release(job_id: int) -> Call[Job]:
    """Let a held job start."""
    return Call("POST", f"/jobs/{job_id}/release", one(Job))


def preempt(job_id: int) -> Call[Job]:
    """Stop a preemptible job, or as an admin any job, which is then queued again."""
    return Call("POST", f"/jobs/{job_id}/preempt", one(Job))


def requeue(job_id: int) -> Call[Job]:
    """Stop a running job and queue it again under its id, behind the jobs that already wait."""
    return Call("POST", f"/jobs/{job_id}/requeue", one(Job))


def signal(job_id: int, name: str | int) -> Call[Job]:
    """Send a signal, such as "USR1", to a running job."""
    return Call("POST", f"/jobs/{job_id}/signal", one(Job), body={"signal": name})


def edit(job_id: int, /, **changes: Any) -> Call[Job]:
    """Change a job. None resets a field; `env` and `requires` are merged.

    Of a running job, only `max_wall_s`, `name` and `priority_delta` can change.
    """
    return Call("PATCH", f"/jobs/{job_id}", one(Job), body=changes)


def rerun(job_id: int, /, *, idempotency_key: str | None = None, **changes: Any) -> Call[Job]:
    """Queue a new job like an earlier one. `resume=True` continues in the old job's folders."""
    if changes.get("count") or changes.get("sweep") or changes.get("dry_run"):
        raise BadValue('Use bulk("rerun") for count or sweep, and preflight_rerun() for a dry run.')
    return Call(
        "POST", f"/jobs/{job_id}/rerun", one(Job), body=changes, **_idempotent(idempotency_key)
    )


def preflight_edit(job_id: int, /, **changes: Any) -> Call[models.preflight.Preflight]:
    """Ask what an edit would do."""
    return Call(
        "PATCH",
        f"/jobs/{job_id}",
        one(models.preflight.Preflight),
        body=changes | {"dry_run": True},
    )


def preflight_rerun(job_id: int, /, **changes: Any) -> Call[models.preflight.Preflight]:
    """Ask what a rerun would do."""
    return Call(
        "POST",
        f"/jobs/{job_id}/rerun",
        one(models.preflight.Preflight),
        body=changes | {"dry_run": True},
    )


def bulk(
    action: models.actions.Action,
    jobs: Sequence[int | str] = (),
    *,
    owner: str | None = None,
    reason: str | None = None,
    changes: dict[str, Any] | None = None,
    failed: bool = False,
    skip_cancelled: bool = False,
    failed_on: str | None = None,
    chain: bool = False,
    resume: bool = False,
    signal: str | None = None,
) -> Call[models.actions.Outcome]:
    """Apply one action to ids, ranges ("3-9") and arrays ("A42"), or to an owner's live jobs."""
    body: dict[str, Any] = {"jobs": list(jobs), "reason": reason, "changes": changes or {}}
    rerun_options = {"failed": failed, "failed_on": failed_on, "chain": chain}
    # Left out unless given, since an older broker refuses a field that it does not know.
    body |= {name: value for name, value in (("resume", resume), ("signal", signal)) if value}
    if skip_cancelled:
        body["skip_cancelled"] = True
    if owner is not None:
        body["owner"] = owner
    return Call(
        "POST", f"/bulk/{action}", one(models.actions.Outcome), body=body | rerun_options, wait_s=30
    )


def workers() -> Call[list[models.worker.Worker]]:
    """List the hosts with their cards."""
    return Call("GET", "/workers", many(models.worker.Worker))


def drain(
    host: str,
    *,
    gpu: int | None = None,
    reason: str | None = None,
    at: When = None,
    duration_s: float | str | None = None,
) -> Call[models.worker.Worker]:
    """Start no new job on a host, or on one of its cards.

    With `at` or `duration_s`, plan maintenance: it is empty by then, and returns afterwards.
    """
    body: dict[str, Any] = {"gpu": gpu, "reason": reason}
    if at is not None or duration_s is not None:
        # Read here, so that a time without an offset is the caller's local time.
        period = validated(models.worker.Drain, {"at": at, "duration_s": duration_s})
        body |= {"at": period.at, "duration_s": period.duration_s}
    return Call("POST", f"/workers/{_segment(host)}/drain", one(models.worker.Worker), body=body)


def undrain(host: str, *, gpu: int | None = None) -> Call[models.worker.Worker]:
    """Use a drained host or card again."""
    return Call(
        "POST", f"/workers/{_segment(host)}/undrain", one(models.worker.Worker), body={"gpu": gpu}
    )


def book(**fields: Any) -> Call[models.booking.Booking]:
    """Book cards, like `book(gpus=4, start="fri 09:00", duration_s="2d")`.

    With no `start`, take the earliest free slot. The other fields are `host`, `nodes`, `vram_gb`,
    `gpu_model`, `owner`, `project` and `reason`.
    """
    if fields.get("dry_run"):
        raise BadValue("Use preflight_booking() for a dry run.")
    return Call(
        "POST",
        "/bookings",
        one(models.booking.Booking),
        body=validated(models.booking.BookingRequest, fields),
    )


def preflight_booking(**fields: Any) -> Call[models.booking.BookingPreflight]:
    """Ask for a booking's earliest free slot, and for the jobs that it would delay or meet."""
    body = validated(models.booking.BookingRequest, fields | {"dry_run": True})
    return Call(
        "POST", "/bookings", one(models.booking.BookingPreflight), body=body, repeatable=True
    )


def bookings(*, since: When = None, until: When = None) -> Call[list[models.booking.Booking]]:
    """List bookings and planned maintenance; with `since`, also those that are over."""
    return Call("GET", "/bookings", many(models.booking.Booking), {"since": since, "until": until})


def cancel_booking(booking_id: int) -> Call[models.booking.Booking]:
    """Cancel a booking or planned maintenance, or end one that is in progress."""
    return Call("DELETE", f"/bookings/{booking_id}", one(models.booking.Booking))


def delete_worker(host: str) -> Call[None]:
    """Forget a silent worker, and give up its jobs."""
    return Call("DELETE", f"/workers/{_segment(host)}", nothing)


def adopt(host: str, pid: int, *, name: str | None = None, project: str | None = None) -> Call[Job]:
    """Count a process that was started outside the queue as a job."""
    body = {"host": host, "pid": pid, "name": name, "project": project}
    return Call("POST", "/adopt", one(Job), body=body)


def events(
    *,
    since: When = None,
    after_id: int | None = None,
    job_id: int | None = None,
    project: str | None = None,
    event: str | None = None,
    source: str | None = None,
    limit: int = 100,
) -> Call[list[models.history.Event]]:
    """List the latest `limit` events, or with `after_id` the next ones; oldest first."""
    params = {"since": since, "after_id": after_id, "job_id": job_id, "project": project}
    params |= {"event": event, "source": source, "limit": limit}
    return Call("GET", "/events", many(models.history.Event), params)


def count_events(
    *,
    since: When = None,
    job_id: int | None = None,
    project: str | None = None,
    event: str | None = None,
    source: str | None = None,
) -> Call[int]:
    """Count the events that match. An older broker cannot, and answers 0."""

    def read(response: httpx.Response) -> int:
        return int(response.headers.get("X-Total-Count", 0))

    params = {"since": since, "job_id": job_id, "project": project, "event": event}
    params |= {"source": source, "limit": 1, "count": True}
    return Call("GET", "/events", read, params)


def job_samples(
    job_id: int, *, attempt: int | None = None, rank: int = 0
) -> Call[list[models.history.Sample]]:
    """Get a job's resource use over time."""
    params = {"attempt": attempt, "rank": rank or None}
    return Call("GET", f"/jobs/{job_id}/samples", many(models.history.Sample), params)


def metrics(job_id: int) -> Call[models.metrics.JobMetrics]:
    """Get the curves that were read from a job's output. `Job.metrics` has the latest values."""
    return Call("GET", f"/jobs/{job_id}/metrics", one(models.metrics.JobMetrics))


def worker_samples(
    host: str, *, since: When = None, until: When = None
) -> Call[list[models.history.Sample]]:
    """Get a host's resource use over time."""
    params = {"since": since, "until": until}
    return Call("GET", f"/workers/{_segment(host)}/samples", many(models.history.Sample), params)


def timeline(
    *,
    since: When = None,
    until: When = None,
    project: str | None = None,
    array_id: int | None = None,
    limit: int = 5000,
) -> Call[models.history.Timeline]:
    """Get the attempts that ran in a period and, with no `until`, the forecast ones."""
    params = {"since": since, "until": until, "project": project, "array_id": array_id}
    return Call("GET", "/timeline", one(models.history.Timeline), params | {"limit": limit})


def usage(
    *, by: models.history.UsageKey = "owner", since: When = None, until: When = None
) -> Call[list[models.history.UsageRow]]:
    """Add up GPU hours, waits and failures by owner, project or host."""
    return Call(
        "GET", "/usage", many(models.history.UsageRow), {"by": by, "since": since, "until": until}
    )


def missing_blobs(digests: Iterable[str]) -> Call[list[str]]:
    """Ask which of these staged files the broker lacks."""

    def read(response: httpx.Response) -> list[str]:
        return one(models.staging.Digests)(response).digests

    return Call("POST", "/blobs/missing", read, body={"digests": list(digests)}, repeatable=True)


def put_blob(digest: str, content: bytes | Iterable[bytes]) -> Call[None]:
    """Upload a staged file or a manifest under its SHA-256."""
    return Call("PUT", f"/blobs/{digest}", nothing, content=content, wait_s=60)


def health() -> Call[models.access.Health]:
    """Get the broker's version, time and warnings."""
    return Call("GET", "/health", one(models.access.Health))


def whoami() -> Call[models.access.Caller]:
    """Get the name and role that the token stands for."""
    return Call("GET", "/whoami", one(models.access.Caller))


def choices() -> Call[models.preflight.Choices]:
    """Get the names of hosts, tags, projects and profiles, for completion."""
    return Call("GET", "/choices", one(models.preflight.Choices))


def notify_target() -> Call[models.access.NotifyTarget]:
    """Get where you hear of your own jobs, and which targets the admin allows."""
    return Call("GET", "/notify", one(models.access.NotifyTarget))


def set_notify_target(
    url: str | None, *, only_failures: bool = False
) -> Call[models.access.NotifyTarget]:
    """Have the ends of your own jobs sent to an Apprise URL, or with None to nowhere."""
    body = {"url": url, "only_failures": only_failures}
    return Call("PUT", "/notify", one(models.access.NotifyTarget), body=body, repeatable=True)


def tokens() -> Call[list[models.access.Token]]:
    """List the tokens, without their secrets."""
    return Call("GET", "/tokens", many(models.access.Token))


def create_token(
    name: str,
    role: models.access.Role = "user",
    *,
    replace: bool = False,
    account: str | None = None,
) -> Call[models.access.Token]:
    """Make a token. Its secret is in this answer and is never shown again.

    `account` is the Unix account that the person's jobs run under, if that is not `name`.
    """
    body = {"name": name, "role": role, "replace": replace}
    if account is not None:
        body["account"] = account
    return Call("POST", "/tokens", one(models.access.Token), body=body)


def revoke_token(name: str) -> Call[None]:
    """Make a token stop working."""
    return Call("DELETE", f"/tokens/{_segment(name)}", nothing)


@dataclass
class LogCursor:
    """A reader's place in a job's log, kept through reconnects and from attempt to attempt."""

    job_id: int
    attempt: int | None
    offset: int
    done: bool = False
    rank: int = 0

    def next_call(self) -> Call[LogChunk]:
        return read_log(
            self.job_id, attempt=self.attempt, rank=self.rank, offset=self.offset, wait_s=POLL_S
        )

    def advance(self, chunk: LogChunk) -> bytes:
        """Move past a chunk, on to the next attempt if this one is over, and return its bytes."""
        self.attempt, self.offset = chunk.attempt, chunk.offset + len(chunk.data)
        if chunk.complete and (self.offset >= chunk.size or not chunk.data):
            if chunk.attempt < chunk.latest_attempt:
                self.attempt, self.offset = chunk.attempt + 1, 0
            else:
                self.done = chunk.state.is_final
        return chunk.data


@cache
def _list_of(model: type[M]) -> TypeAdapter[list[M]]:
    return TypeAdapter(list[model])  # type: ignore[valid-type]


def _idempotent(key: str | None) -> dict[str, Any]:
    """Return the settings that make a call safe to repeat after a lost reply."""
    return {"headers": {"Idempotency-Key": key or os.urandom(16).hex()}, "repeatable": True}


def _page(response: httpx.Response) -> JobPage:
    total = int(response.headers["X-Total-Count"])
    return JobPage.model_construct(jobs=many(Job)(response), total=total)


def _segment(name: str) -> str:
    """Escape a name so that it stays one segment of a URL's path."""
    return quote(name, safe="").replace(".", "%2E") or "%20"


def _checked(request: object) -> JobRequest:
    if not isinstance(request, JobRequest):
        raise TypeError('Give a JobRequest, like JobRequest(cmd=["python", "train.py"]).')
    return request
