"""One attempt under its supervisor: claim the folder, start the job, monitor it, record the end.

The rest of gpudeck relies on three invariants:

- An attempt starts at most once. Only the supervisor that writes the first line of the status
  file may start it, and that line is written before the job starts.
- An end is written only once the job's processes are gone (but for those of other users, which
  cannot be signalled) and its log is closed. So the broker can hand out the job's GPUs again.
- A supervisor that crashes writes no end. The agent then stops what is left of the job.
"""

import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress

from gpudeck_agent.supervisor.job_units import release_slice
from gpudeck_agent.supervisor.journal import (
    LOG_FILE,
    Journal,
    accepted_orders,
    drop_secrets,
    is_stop_requested,
    read_time_limit,
    wake_agent,
)
from gpudeck_agent.supervisor.launch import CannotStart, JobLauncher
from gpudeck_agent.supervisor.monitor import EndReason, JobMonitor, SignalListener
from gpudeck_agent.supervisor.output import LogWriter, OutputPump
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.privileges import try_as
from gpudeck_agent.supervisor.system import (
    boot_id,
    exit_code,
    read_process,
    read_tail,
    remove_job_resources,
)
from gpudeck_agent.supervisor.terminal import Terminal

_Facts = dict[str, object]

_RETRY_S = 0.25
_LOG_TIMEOUT_S = 10
# The broker has a short job's end sooner than the disk would, so only longer ones are synced.
_SYNC_AFTER_S = 1
_COMPLETED_WHEN_WARNED = (
    "The job exited with code 0 after the warning of its time limit, so it counts as completed. "
    "A job that stops early should exit with another code; a pipeline needs `set -o pipefail`."
)

_TAIL_BYTES = 64 * 1024
_CUDA_OOM = re.compile(
    rb"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    rb"|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|cuda\.memory\.OutOfMemoryError"
    rb"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor|cudaMalloc failed: out of mem"
    # ROCm's messages, for AMD cards.
    rb"|HIP out of memory|HIP error: out of memory|hipErrorOutOfMemory|HIP_ERROR_OutOfMemory"
    rb"|HIPBLAS_STATUS_ALLOC_FAILED"
)
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


def supervise(plan: Plan, listener: SignalListener) -> None:
    """Run one attempt to its end, unless another supervisor has or had the attempt.

    Raises OSError if the attempt cannot be claimed, as on a full disk. The job has then not
    started, and the agent may try again.
    """
    began_at = time.monotonic()
    try:
        journal = Journal(plan.folder)
    except BlockingIOError:
        return
    with ExitStack() as resources:
        resources.callback(journal.close)
        if not journal.is_new or (plan.start_record and os.path.exists(plan.start_record)):
            return
        plan.max_wall_s = read_time_limit(plan.folder, plan.max_wall_s)
        _claim_attempt(plan, journal)
        log = resources.enter_context(
            closing(LogWriter(f"{plan.folder}/{LOG_FILE}", plan.log_cap_bytes))
        )
        try:
            end = _run_job(plan, listener, journal, log, began_at)
        except Exception:
            # Not at the top, since it would add to the memory of every supervisor.
            from traceback import format_exc

            # No end is written, so the agent stops what is left of the job, and reports this.
            journal.add(fault=format_exc())
            raise SystemExit(1) from None
        if plan.shared:
            log.sync()  # or the agent could see the end before the last bytes
        journal.add(**end)
        wake_agent(plan.doorbell, os.path.basename(plan.folder))
        # Only now, since a large folder takes minutes, and a kill meanwhile would cost the end.
        remove_job_resources(plan.tmp_dir, plan.cgroup, plan.owner)
        release_slice(plan.slice, is_system=bool(plan.owner))
        while not journal.flush() and os.path.exists(plan.folder):
            time.sleep(_RETRY_S)
        if plan.shared or time.monotonic() - began_at > _SYNC_AFTER_S:
            log.sync()
            journal.sync()


def _claim_attempt(plan: Plan, journal: Journal) -> None:
    """Write the first line of the status file, and delete the files that hold secrets.

    The line has all that the agent needs to clean up if this supervisor is killed.
    """
    # A folder that is found after a reboot is never started, so it alone must be on the disk.
    attempts_fd = os.open(os.path.dirname(plan.folder), os.O_RDONLY)
    with suppress(OSError):
        os.fsync(attempts_fd)
    os.close(attempts_fd)
    facts = {
        "boot": boot_id(),
        "clock": time.time() - time.monotonic(),
        "supervisor": os.getpid(),
        "tmp_dir": plan.tmp_dir,
        "cgroup": plan.cgroup,
        "account": plan.account,
        "scope": plan.scope,
        "slice": plan.slice,
        "cleanup_cmd": plan.cleanup_cmd,
        "checkpoint_dir": plan.env.get("GPUDECK_CHECKPOINT_DIR"),
        "accepts": accepted_orders(in_slurm=plan.shared),
        "max_wall_s": plan.max_wall_s,
    }
    if not journal.add(**facts):
        raise OSError(0, "the disk is full or broken")
    journal.copy_to_start_record(plan.start_record)
    drop_secrets(plan.folder)


def _run_job(
    plan: Plan, listener: SignalListener, journal: Journal, log: LogWriter, began_at: float
) -> _Facts:
    """Start and monitor the job until its last process is gone, and return the facts of the end."""
    if is_stop_requested(plan.folder, shared=plan.shared):
        return {"ended_at": time.monotonic(), "stopped": True}
    if plan.notice:
        log.add(f"[gpudeck: {plan.notice}]\n".encode())
    terminal = Terminal() if plan.tty else None
    pipe, job_end = (terminal.master, terminal.slave) if terminal else os.pipe()
    with closing(JobLauncher(plan)) as launcher, open(pipe, "rb", buffering=0):
        try:
            pid = launcher.spawn(job_end)
        except CannotStart as error:
            facts = {"reason": error.reason, "detail": str(error), "exit_code": error.exit_code}
            return {"ended_at": time.monotonic(), **facts}
        finally:
            os.close(job_end)
        now = time.monotonic()
        first = read_process(pid)
        start = {"pid": pid, "pid_born": first.start_time if first else None, "started_at": now}
        journal.add(**start, spawn_ms=(now - began_at) * 1000)
        journal.copy_to_start_record(plan.start_record)
        output = OutputPump(plan, journal, log, pipe, launcher.file_starts, terminal)
        monitor = JobMonitor(plan, listener, journal, pid, output, launcher.env)
        monitor.run()
        if terminal:
            terminal.send_exit(exit_code(monitor.wait_status or 0))
        return _end_facts(plan, monitor, log)


def _end_facts(plan: Plan, monitor: JobMonitor, log: LogWriter) -> _Facts:
    """Complete the log, and return the status fields that describe the job's end.

    A limit that the supervisor enforced comes first as the reason, and a job that was stopped by
    order needs none. Only the exit of a job that ended by itself is examined.
    """
    ended_at = time.monotonic()
    status = monitor.wait_status or 0
    kernel_killed = bool(status) and monitor.kernel_killed
    while not log.finish() and time.monotonic() < ended_at + _LOG_TIMEOUT_S:
        time.sleep(_RETRY_S)
    log.abandon()
    if log.total_lost:
        monitor.notes.append(f"{log.total_lost:,} bytes of output are missing from the log.")
    reason, detail = monitor.end_reason or EndReason()
    if not (monitor.end_reason or monitor.stopped):
        reason, detail = _classify_as_owner(plan, status, kernel_killed=kernel_killed)
        # Only its exit code tells a job that saved and left from one that finished just in time.
        if monitor.ended_when_warned and not status:
            monitor.notes.append(_COMPLETED_WHEN_WARNED)
        elif monitor.ended_when_warned and reason in (None, "signal"):
            reason, detail = monitor.time_limit.ended_on_warning()
    return {
        "ended_at": ended_at,
        "clock": time.time() - time.monotonic(),
        "exit_code": exit_code(status),
        "reason": reason,
        "detail": detail,
        "stopped": monitor.stopped,
        "note": " ".join(monitor.notes) or None,
        "peak_ram_gb": monitor.peak_ram_gb,
    }


def _classify_as_owner(plan: Plan, wait_status: int, *, kernel_killed: bool) -> EndReason:
    """Call `classify_exit`, with the rights of the job's owner for the job's own output files."""
    log = f"{plan.folder}/{LOG_FILE}"
    own_files = [path for path in (plan.stderr, plan.stdout) if path]
    if not plan.owner:
        return classify_exit(wait_status, [log, *own_files], kernel_killed=kernel_killed)

    def judge_own_files() -> EndReason:
        paths = [os.path.join(plan.cwd, path) for path in own_files]
        return classify_exit(wait_status, paths, kernel_killed=kernel_killed)

    by_log = classify_exit(wait_status, [log], kernel_killed=kernel_killed)
    if wait_status and own_files and by_log.reason in (None, "signal"):
        return EndReason(*try_as(plan.owner, judge_own_files, _LOG_TIMEOUT_S) or by_log)
    return by_log


def classify_exit(wait_status: int, outputs: Iterable[str], *, kernel_killed: bool) -> EndReason:
    """Return why a job ended by itself, judged by its wait status and the tail of its output.

    `kernel_killed` says that the kernel has just killed some process for lack of memory.
    """
    if wait_status == 0:
        return EndReason()
    # A shell or a container passes its child's SIGKILL on as 137.
    if kernel_killed and exit_code(wait_status) == 128 + signal.SIGKILL:
        detail = "The kernel killed the job for lack of RAM; ask for more RAM, or use less."
        return EndReason("out_of_memory", detail)
    if any(_CUDA_OOM.search(read_tail(path, _TAIL_BYTES)) for path in outputs):
        detail = "The job ran out of GPU memory; ask for more VRAM, or use less."
        return EndReason("cuda_out_of_memory", detail)
    if os.WIFSIGNALED(wait_status):
        number = os.WTERMSIG(wait_status)
        name = _SIGNAL_NAMES.get(number, "real-time")
        return EndReason("signal", f"The job was killed by signal {number} ({name}).")
    return EndReason()
