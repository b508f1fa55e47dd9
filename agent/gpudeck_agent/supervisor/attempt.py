"""One attempt, from taking its folder to writing its end."""

import os
import time
from contextlib import ExitStack, closing, suppress

from gpudeck_agent.supervisor.control import accepted_orders, read_time_limit
from gpudeck_agent.supervisor.journal import ENV, LOG, PLAN, Journal, stop_asked
from gpudeck_agent.supervisor.launch import CannotStart, Launch
from gpudeck_agent.supervisor.log import LogWriter
from gpudeck_agent.supervisor.output import Output
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.removal import remove_traces
from gpudeck_agent.supervisor.senses import Senses, ring
from gpudeck_agent.supervisor.system import boot_id, process
from gpudeck_agent.supervisor.verdict import exit_code, judge
from gpudeck_agent.supervisor.watch import Watch

_Facts = dict[str, object]

_RETRY_S = 0.25
_LOG_PATIENCE_S = 10
# The broker has a short job's end sooner than the disk would, so only longer ones are synced.
_WORTH_A_SYNC_S = 1
_COMPLETED_WHEN_WARNED = (
    "The job exited with code 0 after the warning of its time limit, so it counts as completed. "
    "A job that stops early should exit with another code; a pipeline needs `set -o pipefail`."
)


def supervise(plan: Plan, senses: Senses) -> None:
    """Does nothing if the attempt has or had an owner. Raises OSError if it cannot be marked."""
    began_at = time.monotonic()
    try:
        journal = Journal(plan.folder)
    except BlockingIOError:
        return
    with ExitStack() as held:
        held.callback(journal.close)
        if not journal.is_new:
            return
        plan = plan._replace(max_wall_s=read_time_limit(plan.folder, plan.max_wall_s))
        _mark(plan, journal)
        log = held.enter_context(closing(LogWriter(f"{plan.folder}/{LOG}", plan.log_cap_bytes)))
        try:
            end = _run(plan, senses, journal, log, began_at)
        except Exception:
            # Not at the top, since it would add to the memory of every supervisor.
            from traceback import format_exc

            # No end is written, so the agent stops what is left of the job, and reports this.
            journal.add(fault=format_exc())
            raise SystemExit(1) from None
        if plan.shared:
            log.sync()  # or the agent could see the end before the last bytes
        journal.add(**end)
        ring(plan.doorbell, os.path.basename(plan.folder))
        # Only now, since a large folder takes minutes, and a kill meanwhile would cost the end.
        remove_traces(plan.tmp_dir, plan.cgroup)
        while not journal.flush() and os.path.exists(plan.folder):
            time.sleep(_RETRY_S)
        if plan.shared or time.monotonic() - began_at > _WORTH_A_SYNC_S:
            log.sync()
            journal.sync()


def _mark(plan: Plan, journal: Journal) -> None:
    # A folder that is found after a reboot is never started, so it alone must be on the disk.
    spool = os.open(os.path.dirname(plan.folder), os.O_RDONLY)
    with suppress(OSError):
        os.fsync(spool)
    os.close(spool)
    if not journal.add(
        boot=boot_id(),
        clock=time.time() - time.monotonic(),
        supervisor=os.getpid(),
        tmp_dir=plan.tmp_dir,
        cgroup=plan.cgroup,
        cleanup_cmd=plan.cleanup_cmd,
        checkpoint_dir=plan.env.get("GPUDECK_CHECKPOINT_DIR"),
        accepts=accepted_orders(in_slurm=plan.shared),
        max_wall_s=plan.max_wall_s,
    ):
        raise OSError(0, "the disk is full or broken")
    for name in (ENV, PLAN):
        with suppress(OSError):
            os.unlink(f"{plan.folder}/{name}")


def _run(plan: Plan, senses: Senses, journal: Journal, log: LogWriter, began_at: float) -> _Facts:
    if stop_asked(plan.folder, shared=plan.shared):
        return {"ended_at": time.monotonic(), "stopped": True}
    if plan.notice:
        log.add(f"[gpudeck: {plan.notice}]\n".encode())
    pipe, job_end = os.pipe()
    with closing(Launch(plan)) as launch, open(pipe, "rb", buffering=0):
        try:
            pid = launch.spawn(job_end)
        except CannotStart as error:
            facts = {"reason": error.reason, "detail": str(error), "exit_code": error.exit_code}
            return {"ended_at": time.monotonic(), **facts}
        finally:
            os.close(job_end)
        now, first = time.monotonic(), process(pid)
        spawn_ms = (now - began_at) * 1000
        journal.add(pid=pid, pid_born=first and first.born, started_at=now, spawn_ms=spawn_ms)
        output = Output(plan, journal, log, pipe, launch.files.values())
        watch = Watch(plan, senses, journal, pid, output, launch.env)
        watch.run()
        return _end(plan, watch, log)


def _end(plan: Plan, watch: Watch, log: LogWriter) -> _Facts:
    ended_at, status = time.monotonic(), watch.wait_status or 0
    kernel_killed = bool(status) and watch.kernel_killed
    while not log.finish() and time.monotonic() < ended_at + _LOG_PATIENCE_S:
        time.sleep(_RETRY_S)
    log.abandon()
    if log.lost_in_all:
        watch.notes.append(f"{log.lost_in_all:,} bytes of output are missing from the log.")
    reason, detail = watch.limit or (None, None)
    if not (watch.limit or watch.stopped):
        outputs = filter(None, (f"{plan.folder}/{LOG}", plan.stderr, plan.stdout))
        reason, detail = judge(status, outputs, kernel_killed=kernel_killed)
        # Only its exit code tells a job that saved and left from one that finished just in time.
        if watch.ended_when_warned and not status:
            watch.notes.append(_COMPLETED_WHEN_WARNED)
        elif watch.ended_when_warned and reason in (None, "signal"):
            reason, detail = watch.time_limit.ended_on_warning()
    return {
        "ended_at": ended_at,
        "clock": time.time() - time.monotonic(),
        "exit_code": exit_code(status),
        "reason": reason,
        "detail": detail,
        "stopped": watch.stopped,
        "note": " ".join(watch.notes) or None,
        "peak_ram_gb": watch.peak_ram_gb,
    }
