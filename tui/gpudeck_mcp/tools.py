"""The MCP tools, and the table that lists them.

The docstring of a tool's function is the description that a model reads, so changing one changes
the server's interface.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from mcp import types
from pydantic import BaseModel

from gpudeck.display import free_card_count
from gpudeck.errors import BadValue, Refused, Unreachable, did_you_mean
from gpudeck.models.booking import BookingRequest
from gpudeck.models.worker import Worker
from gpudeck.refs import JobRef, parse_ref
from gpudeck_mcp import arguments, bookings, metrics, views
from gpudeck_mcp.arguments import input_schema
from gpudeck_mcp.broker import McpBrokerClient
from gpudeck_mcp.truncation import MAX_LOG_CHARS, Answer, count_of_total, log_tail


@dataclass(frozen=True)
class Tool:
    """A tool: its name, its effect on the queue, the model of its arguments, and its function."""

    name: str
    effect: Literal["reads", "adds", "destroys"]
    arguments: type[BaseModel]
    run: Callable[[McpBrokerClient, Any], Awaitable[Answer]]

    def describe(self) -> types.Tool:
        """Return the tool as MCP lists it, with hints that tell a client when to ask the user."""
        hints = types.ToolAnnotations(
            read_only_hint=self.effect == "reads",
            destructive_hint=self.effect == "destroys",
            # A job can do whatever its command does.
            open_world_hint=self.effect == "adds",
        )
        return types.Tool(
            name=self.name,
            description=" ".join((self.run.__doc__ or "").split()),
            input_schema=input_schema(self.arguments),
            annotations=hints,
        )


# The tools that change nothing


async def status(broker: McpBrokerClient, args: arguments.StatusArguments) -> Answer:
    """A job's state, host, ETAs and wait reason; once ended, its exit code, failure cause and
    last lines. For an array: how many members are in each state."""
    return await _status_after_wait(broker, parse_ref(args.job_id), args.wait_s)


async def logs(broker: McpBrokerClient, args: arguments.LogsArguments) -> Answer:
    """The last lines of a job's output as a terminal would show them: a progress bar is one
    line."""
    output = await broker.output(
        args.job_id, lines=args.lines, attempt=args.attempt, rank=args.rank
    )
    log, cut = log_tail(output.tail, MAX_LOG_CHARS)
    return {
        "job_id": args.job_id,
        "state": output.state,
        "log": log,
        "truncated": output.truncated or cut,
        "size_bytes": output.size_bytes,
        "note": "The log is old and has been deleted." if output.pruned else None,
    }


async def show_metrics(broker: McpBrokerClient, args: arguments.MetricsArguments) -> Answer:
    """A job's loss and other metrics, with one metric's curve. For an array ("A42"): its members
    sorted by that metric, lowest first."""
    ref = parse_ref(args.job_id)
    if ref.is_array:
        members = await broker.members(ref.first)
        return metrics.ranking(members, args.metric, args.reverse, args.limit)
    if ref.first != ref.last:
        raise BadValue("Give one job or one array.")
    return metrics.job_curves(await broker.metrics(ref.first), args.metric, args.limit)


async def list_jobs(broker: McpBrokerClient, args: arguments.ListArguments) -> Answer:
    """Jobs, newest first, with how many match in all."""
    page = await broker.jobs(**dict(args))
    return {
        "showing": count_of_total(len(page.jobs), page.total),
        "jobs": [views.job_row(job) for job in page.jobs],
        "next": _next_page(args.offset + len(page.jobs), page.total),
    }


async def why(broker: McpBrokerClient, args: arguments.WhyArguments) -> Answer:
    """What a queued job waits for, by host and GPU, and when it should start."""
    answer = await broker.why(args.job_id)
    head = {"job_id": answer.job_id, "state": answer.state, "summary": answer.summary}
    return head | views.eta_fields(answer) | views.host_verdicts(answer.hosts)


async def events(broker: McpBrokerClient, args: arguments.EventsArguments) -> Answer:
    """The latest events of jobs and workers, oldest first."""
    found = await broker.events(**args.model_dump(exclude={"limit"}), limit=args.limit + 1)
    shown = found[-args.limit :] if args.after_id is None else found[: args.limit]
    answer: Answer = {"showing": count_of_total(len(shown), len(found))}
    if len(found) > len(shown) and args.after_id is None:
        answer = {"showing": f"the last {len(shown)}", "next": "For earlier ones, use a filter."}
    elif len(found) > len(shown):
        step = f"For more, call again with after_id {shown[-1].id}."
        answer = {"showing": f"the next {len(shown)}", "next": step}
    return answer | {"events": [views.event_row(event) for event in shown]}


async def workers(broker: McpBrokerClient, args: arguments.WorkersArguments) -> Answer:
    """The hosts, with their GPUs and what is free on each."""
    fleet = await broker.workers()
    if args.host:
        return views.worker_detail(_find_worker(fleet, args.host))
    matching = [worker for worker in fleet if args.state in (None, worker.state)]
    shown = matching[args.offset : args.offset + args.limit]
    return {
        "showing": count_of_total(len(shown), len(matching)),
        "states": dict(Counter(worker.state for worker in fleet)),
        "free_cards": sum(map(free_card_count, fleet)),
        "workers": [views.worker_row(worker) for worker in shown],
        "next": _next_page(args.offset + len(shown), len(matching)),
    }


async def _status_after_wait(broker: McpBrokerClient, ref: JobRef, wait_s: float) -> Answer:
    """Describe a job or an array as soon as it ends, or as it is after `wait_s`."""
    if ref.is_array:
        return views.array_status(await broker.wait_for_array(ref.first, wait_s))
    if ref.first != ref.last:
        raise BadValue("Give one job or one array; call list to see several jobs.")
    job = await broker.wait_for_job(ref.first, wait_s)
    return views.job_detail(job, job.output)


def _find_worker(fleet: list[Worker], host: str) -> Worker:
    by_host = {worker.host: worker for worker in fleet}
    if host not in by_host:
        raise Refused(f"There is no worker {host!r}{did_you_mean(host, by_host)}.", 404)
    return by_host[host]


def _next_page(seen: int, total: int) -> str | None:
    return f"For more, call again with offset {seen}, or use a filter." if seen < total else None


# The tools that add, change or stop work


async def submit(broker: McpBrokerClient, args: arguments.SubmitArguments) -> Answer:
    """Queue a command. For a shell line, give cmd ["sh", "-c", LINE]. Ask for gpus (whole GPUs)
    or vram_gb (a share of one GPU). The job inherits no folder or variables from here: give cwd
    and env, or send scripts in files. With dry_run nothing is queued, and the answer says where
    and when it would run."""
    request = args.to_request()
    if request.dry_run:
        return views.dry_run(await broker.preflight(request))
    if request.array_count:
        array = await broker.submit_array(request)
        ref = JobRef(array.array_id, array.array_id, is_array=True)
        return await _wait_if_asked(broker, ref, views.submitted_array(array), args.wait_s)
    job = await broker.submit(request)
    return await _wait_if_asked(broker, JobRef(job.id, job.id), views.job_detail(job), args.wait_s)


async def rerun(broker: McpBrokerClient, args: arguments.RerunArguments) -> Answer:
    """Submit jobs again, with new ids and any changes."""
    changes = dict(args.changes)
    if args.resume:
        changes["resume"] = True
    dry_run = changes.pop("dry_run", False) or args.dry_run
    if dry_run and isinstance(args.job_id, int):
        return views.dry_run(await broker.preflight_rerun(args.job_id, **changes))
    makes_array = changes.get("count") or changes.get("sweep")
    if isinstance(args.job_id, int) and not (args.failed or args.skip_cancelled or makes_array):
        job = await broker.rerun(args.job_id, **changes)
        return await _wait_if_asked(
            broker, JobRef(job.id, job.id), views.job_detail(job), args.wait_s
        )
    if dry_run or args.wait_s:
        raise BadValue("dry_run and wait_s work on one job only; leave them out, then call status.")
    outcome = await broker.bulk(
        "rerun",
        [args.job_id],
        changes=changes,
        failed=args.failed,
        skip_cancelled=args.skip_cancelled,
    )
    return views.bulk_outcome(outcome)


async def cancel(broker: McpBrokerClient, args: arguments.CancelArguments) -> Answer:
    """Cancel jobs. A running job gets SIGTERM, and SIGKILL after its grace time."""
    if args.job_id is None and args.owner is None:
        raise BadValue("job_id is missing; give it, or owner.")
    if isinstance(args.job_id, int) and args.owner is None:
        return views.job_detail(await broker.cancel(args.job_id, reason=args.reason))
    jobs = [] if args.job_id is None else [args.job_id]
    return views.bulk_outcome(
        await broker.bulk("cancel", jobs, owner=args.owner, reason=args.reason)
    )


async def preempt(broker: McpBrokerClient, args: arguments.PreemptArguments) -> Answer:
    """Stop and requeue running preemptible jobs (admins: any job). Work since their last
    checkpoint is lost."""
    if isinstance(args.job_id, int):
        return views.job_detail(await broker.preempt(args.job_id))
    return views.bulk_outcome(await broker.bulk("preempt", [args.job_id]))


async def edit(broker: McpBrokerClient, args: arguments.EditArguments) -> Answer:
    """Change queued jobs. For running jobs: only max_wall_s, name and priority_delta."""
    if "dry_run" in args.changes:
        raise BadValue("edit has no dry run; leave dry_run out.")
    if isinstance(args.job_id, int):
        return views.job_detail(await broker.edit(args.job_id, **args.changes))
    return views.bulk_outcome(await broker.bulk("edit", [args.job_id], changes=args.changes))


async def signal(broker: McpBrokerClient, args: arguments.SignalArguments) -> Answer:
    """Send a signal to running jobs. A job that does not handle it usually ends."""
    if isinstance(args.job_id, int):
        return views.job_detail(await broker.signal(args.job_id, args.signal))
    return views.bulk_outcome(await broker.bulk("signal", [args.job_id], signal=args.signal))


async def worker_delete(broker: McpBrokerClient, args: arguments.WorkerDeleteArguments) -> Answer:
    """Admins only: delete an unresponsive worker and abandon its jobs, which may still be
    running there. An online worker cannot be deleted."""
    await broker.delete_worker(args.host)
    return {"host": args.host, "deleted": True}


async def _wait_if_asked(
    broker: McpBrokerClient, ref: JobRef, queued: Answer, wait_s: float
) -> Answer:
    """Return `queued`, the answer for a new job or array, or its status after `wait_s`."""
    if not wait_s:
        return queued
    try:
        later = await _status_after_wait(broker, ref, wait_s)
    except Unreachable as outage:
        # An error would hide the id, and invite a second submit.
        return queued | {
            "next": f"The job is queued, but the wait was interrupted: {outage} Call status."
        }
    return queued | later if ref.is_array else later


TOOLS = {
    tool.name: tool
    for tool in (
        Tool("submit", "adds", arguments.SubmitArguments, submit),
        Tool("status", "reads", arguments.StatusArguments, status),
        Tool("logs", "reads", arguments.LogsArguments, logs),
        Tool("metrics", "reads", arguments.MetricsArguments, show_metrics),
        Tool("list", "reads", arguments.ListArguments, list_jobs),
        Tool("why", "reads", arguments.WhyArguments, why),
        Tool("cancel", "destroys", arguments.CancelArguments, cancel),
        Tool("preempt", "destroys", arguments.PreemptArguments, preempt),
        Tool("edit", "destroys", arguments.EditArguments, edit),
        Tool("signal", "destroys", arguments.SignalArguments, signal),
        Tool("rerun", "adds", arguments.RerunArguments, rerun),
        Tool("events", "reads", arguments.EventsArguments, events),
        Tool("workers", "reads", arguments.WorkersArguments, workers),
        Tool("bookings", "reads", arguments.BookingsArguments, bookings.list_bookings),
        Tool("book", "adds", BookingRequest, bookings.book),
        Tool(
            "booking_cancel", "destroys", arguments.BookingCancelArguments, bookings.cancel_booking
        ),
        Tool("worker_delete", "destroys", arguments.WorkerDeleteArguments, worker_delete),
    )
}
