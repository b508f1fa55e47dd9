"""The tools that change nothing."""

from collections import Counter

from gpudeck.errors import BadValue, Refused, did_you_mean
from gpudeck.models.worker import Worker
from gpudeck.refs import JobRef, parse_ref
from gpudeck_mcp import arguments
from gpudeck_mcp.bounds import LOG_CHARS, Answer, log_end, showing
from gpudeck_mcp.broker import Broker
from gpudeck_mcp.views import hosts, jobs


async def status(broker: Broker, asked: arguments.Status) -> Answer:
    """A job's state, place, ETAs and wait reason. Once it has ended: its exit code, the cause of
    a failure and its last lines. For an array: how many members are in each state."""
    return await state_within(broker, parse_ref(asked.job_id), asked.wait_s)


async def state_within(broker: Broker, ref: JobRef, wait_s: float) -> Answer:
    if ref.is_array:
        return jobs.array(await broker.array_within(ref.first, wait_s))
    if ref.first != ref.last:
        raise BadValue("Give one job or one array; call list to see several jobs.")
    job = await broker.job_within(ref.first, wait_s)
    return jobs.detail(job, job.output)


async def logs(broker: Broker, asked: arguments.Logs) -> Answer:
    """The last lines of a job's output as a terminal would show them: a progress bar is one
    line."""
    output = await broker.output(asked.job_id, lines=asked.lines, attempt=asked.attempt)
    log, cut = log_end(output.tail, LOG_CHARS)
    return {
        "job_id": asked.job_id,
        "state": output.state,
        "log": log,
        "truncated": output.truncated or cut,
        "size_bytes": output.size_bytes,
        "note": "The log is old and has been deleted." if output.pruned else None,
    }


async def listing(broker: Broker, asked: arguments.Listing) -> Answer:
    """Jobs, newest first, with how many match in all."""
    page = await broker.jobs(**dict(asked))
    return {
        "showing": showing(len(page.jobs), page.total),
        "jobs": [jobs.row(job) for job in page.jobs],
        "next": _next_page(asked.offset + len(page.jobs), page.total),
    }


async def why(broker: Broker, asked: arguments.OneJob) -> Answer:
    """What a queued job waits for, by host and card, and when it should start."""
    answer = await broker.why(asked.job_id)
    head = {"job_id": answer.job_id, "state": answer.state, "summary": answer.summary}
    return head | jobs.etas(answer) | hosts.verdicts(answer.hosts)


async def events(broker: Broker, asked: arguments.Events) -> Answer:
    """The latest events of jobs and workers, oldest first."""
    found = await broker.events(**asked.model_dump(exclude={"limit"}), limit=asked.limit + 1)
    shown = found[-asked.limit :] if asked.after_id is None else found[: asked.limit]
    answer: Answer = {"showing": showing(len(shown), len(found))}
    if len(found) > len(shown) and asked.after_id is None:
        answer = {"showing": f"the last {len(shown)}", "next": "For earlier ones, use a filter."}
    elif len(found) > len(shown):
        step = f"For more, call again with after_id {shown[-1].id}."
        answer = {"showing": f"the next {len(shown)}", "next": step}
    return answer | {"events": [jobs.event(event) for event in shown]}


async def workers(broker: Broker, asked: arguments.Workers) -> Answer:
    """The hosts, with their cards and what is free on each."""
    fleet = await broker.workers()
    if asked.host:
        return hosts.detail(_named(fleet, asked.host))
    matching = [worker for worker in fleet if asked.state in (None, worker.state)]
    shown = matching[asked.offset : asked.offset + asked.limit]
    return {
        "showing": showing(len(shown), len(matching)),
        "states": dict(Counter(worker.state for worker in fleet)),
        "free_cards": sum(gpu.whole for w in fleet if w.state == "online" for gpu in w.gpus),
        "workers": [hosts.row(worker) for worker in shown],
        "next": _next_page(asked.offset + len(shown), len(matching)),
    }


def _named(fleet: list[Worker], host: str) -> Worker:
    by_host = {worker.host: worker for worker in fleet}
    if host not in by_host:
        raise Refused(f"There is no worker {host!r}{did_you_mean(host, by_host)}.", 404)
    return by_host[host]


def _next_page(seen: int, total: int) -> str | None:
    return f"For more, call again with offset {seen}, or use a filter." if seen < total else None
