"""Starts a trial process in the way that an agent starts a job."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from gpudeck_agent.executors.supervisors import Supervisors
from gpudeck_agent.supervisor.journal import read_status
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_cli.doctor.finding import Finding

_TRIAL = ("/bin/sh", "-c", ":")
_TIMEOUT_S = 20
_POLL_S = 0.01


def check_job_start(cmd: Sequence[str] = _TRIAL) -> Iterator[Finding]:
    """Run a command under a real supervisor, in a temporary folder."""
    try:
        with tempfile.TemporaryDirectory(prefix="gpudeck-doctor-") as folder:
            failure = _run_trial(Plan(folder, cmd, folder, {}, 2**16, max_wall_s=_TIMEOUT_S))
    except OSError as error:
        failure = f"{error}."
    if failure:
        yield Finding("jobs", "fault", f"A trial job failed under {sys.executable}: {failure}")
    else:
        yield Finding("jobs", "ok", "A trial job ran.")


def _run_trial(plan: Plan) -> str | None:
    """Return what went wrong as a sentence, or None if the command succeeded."""
    with closing(Supervisors(os.environ)) as supervisors:
        supervisors.hand_over("trial", plan)
        deadline = time.monotonic() + _TIMEOUT_S
        while supervisors.is_busy_with("trial") and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        supervisors.log_errors()
        status = read_status(plan.folder)
        if error := status.fault or supervisors.last_error or supervisors.refusals.get("trial"):
            return f"{error.strip().splitlines()[-1]}."
    if status.ended_at is None:
        return "its supervisor was killed or did not answer."
    return status.detail or (
        f"it exited with code {status.exit_code}." if status.exit_code else None
    )
