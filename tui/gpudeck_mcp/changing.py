"""The tools that add or stop work."""

from gpudeck.errors import BadValue, Unreachable
from gpudeck.refs import JobRef
from gpudeck_mcp import arguments
from gpudeck_mcp.bounds import Answer
from gpudeck_mcp.broker import Broker
from gpudeck_mcp.looking import state_within
from gpudeck_mcp.views import hosts, jobs


async def submit(broker: Broker, asked: arguments.Submit) -> Answer:
    """Queue a command. For a shell line, give cmd ["sh", "-c", LINE]. Ask for gpus (whole cards)
    or vram_gb (a share of one card). The job inherits no folder or variables from here: give cwd
    and env, or send scripts in files. With dry_run nothing is queued, and the answer says where
    and when it would run."""
    request = asked.request()
    if request.dry_run:
        return hosts.preflight(await broker.preflight(request))
    if request.array_count:
        array = await broker.submit_array(request)
        ref = JobRef(array.array_id, array.array_id, is_array=True)
        return await _attend(broker, ref, jobs.submitted(array), asked.wait_s)
    job = await broker.submit(request)
    return await _attend(broker, JobRef(job.id, job.id), jobs.detail(job), asked.wait_s)


async def rerun(broker: Broker, asked: arguments.Rerun) -> Answer:
    """Queue jobs again as new ones, with new ids and any changes."""
    changes = dict(asked.changes)
    if asked.resume:
        changes["resume"] = True
    dry_run = changes.pop("dry_run", False) or asked.dry_run
    if dry_run and isinstance(asked.job_id, int):
        return hosts.preflight(await broker.preflight_rerun(asked.job_id, **changes))
    makes_array = changes.get("count") or changes.get("sweep")
    if isinstance(asked.job_id, int) and not (asked.failed or makes_array):
        job = await broker.rerun(asked.job_id, **changes)
        return await _attend(broker, JobRef(job.id, job.id), jobs.detail(job), asked.wait_s)
    if dry_run or asked.wait_s:
        raise BadValue("dry_run and wait_s are for one job; leave them out, then call status.")
    outcome = await broker.bulk("rerun", [asked.job_id], changes=changes, failed=asked.failed)
    return jobs.outcome(outcome)


async def cancel(broker: Broker, asked: arguments.Cancel) -> Answer:
    """End jobs for good. A running one gets TERM, and KILL after its grace time."""
    if isinstance(asked.job_id, int):
        return jobs.detail(await broker.cancel(asked.job_id, reason=asked.reason))
    return jobs.outcome(await broker.bulk("cancel", [asked.job_id], reason=asked.reason))


async def preempt(broker: Broker, asked: arguments.Preempt) -> Answer:
    """Stop running jobs that were submitted as preemptible. They go back in the queue, and lose
    what they have not checkpointed."""
    if isinstance(asked.job_id, int):
        return jobs.detail(await broker.preempt(asked.job_id))
    return jobs.outcome(await broker.bulk("preempt", [asked.job_id]))


async def edit(broker: Broker, asked: arguments.Edit) -> Answer:
    """Change queued jobs. Of running ones, max_wall_s, name and priority_delta can change."""
    if "dry_run" in asked.changes:
        raise BadValue("edit has no dry run; leave dry_run out.")
    if isinstance(asked.job_id, int):
        return jobs.detail(await broker.edit(asked.job_id, **asked.changes))
    return jobs.outcome(await broker.bulk("edit", [asked.job_id], changes=asked.changes))


async def signal(broker: Broker, asked: arguments.Signal) -> Answer:
    """Send a signal to running jobs. One that does not handle the signal usually ends."""
    if isinstance(asked.job_id, int):
        return jobs.detail(await broker.signal(asked.job_id, asked.signal))
    return jobs.outcome(await broker.bulk("signal", [asked.job_id], signal=asked.signal))


async def worker_delete(broker: Broker, asked: arguments.WorkerDelete) -> Answer:
    """Forget a silent worker and give up its jobs, which may still be running there. An online
    worker cannot be deleted. It takes an admin's token."""
    await broker.delete_worker(asked.host)
    return {"host": asked.host, "deleted": True}


async def _attend(broker: Broker, ref: JobRef, queued: Answer, wait_s: float) -> Answer:
    if not wait_s:
        return queued
    try:
        later = await state_within(broker, ref, wait_s)
    except Unreachable as outage:
        # An error would hide the id, and invite a second submit.
        return queued | {"next": f"It is queued, but the wait broke off: {outage} Call status."}
    return queued | later if ref.is_array else later
