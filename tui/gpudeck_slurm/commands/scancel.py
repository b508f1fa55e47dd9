"""Cancels or signals jobs, given by id or by filters. Without ids or --user, only your own."""

import asyncio
import sys

from gpudeck import limits
from gpudeck.client.blocking import Client
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.job import Job
from gpudeck.models.state import State
from gpudeck.signals import parse_signal
from gpudeck_slurm import selection
from gpudeck_slurm.flags import Flag, Flags, split_lists
from gpudeck_slurm.messages import print_error
from gpudeck_slurm.records import JobRecord, parse_states
from gpudeck_slurm.selection import JobId

_FILTERS = (
    Flag("u user", "NAME", "SCANCEL_USER"),
    Flag("me"),
    Flag("n name jobname", "NAME", "SCANCEL_NAME"),
    Flag("p partition", "NAME", "SCANCEL_PARTITION"),
    Flag("A account", "NAME", "SCANCEL_ACCOUNT"),
    Flag("q qos", "NAME", "SCANCEL_QOS"),
    Flag("w nodelist", "HOSTS"),
    Flag("t state", "STATE", "SCANCEL_STATE"),
)
_FLAGS = (
    *_FILTERS,
    Flag("s signal", "NAME"),
    Flag("b batch"),
    Flag("f full"),
    Flag("Q quiet"),
    Flag("v verbose"),
)


def main(argv: list[str]) -> int:
    flags = Flags("scancel", __doc__, _FLAGS, argv)
    ids = [JobId.parse(text) for text in split_lists(flags.operands)]
    if not ids and not any(flag.name in flags for flag in _FILTERS):
        raise GpudeckError("No job identification provided")
    steps = [each.text for each in ids if each.step]
    if steps:
        raise GpudeckError(f"{steps[0]} is a job step; gpudeck cancels and signals whole jobs.")
    typed_signal = flags.value("signal")
    signal = "KILL" if typed_signal is None else parse_signal(typed_signal)
    with Client() as client:
        jobs = _chosen_jobs(client, flags, ids)
        if "verbose" in flags:
            for job in jobs:
                verb = "Terminating" if signal == "KILL" else f"Signal {signal} to"
                print(f"scancel: {verb} job {JobRecord(job).id}", file=sys.stderr)
        if signal == "KILL":
            errors = _cancel(client, jobs)
        else:
            running = [job for job in jobs if job.state is State.RUNNING]
            if ids and not running and "quiet" not in flags:
                raise GpudeckError(f"Kill job error on job id {ids[0].text}: it is not running")
            errors = _send_signal(client, running, signal, to_script="batch" in flags)
    for error in errors:
        print_error("scancel", error)
    return 1 if errors else 0


def _chosen_jobs(client: Client, flags: Flags, ids: list[JobId]) -> list[Job]:
    """Return the live jobs that match. As in Slurm, an unknown or ended job is no error."""
    owners = selection.chosen_owners(client, flags)
    if ids:
        jobs = selection.jobs_with_ids(client, ids)
    else:
        # A lab's admin runs jobs too, and means only those with `scancel --name train`.
        owners = {client.whoami().name} if owners is None else owners
        jobs = selection.current_jobs(client, owners)
    typed_states = flags.items("state")
    states = None if typed_states is None else parse_states(typed_states)
    return [
        job
        for job in selection.apply_filters(jobs, flags, owners)
        if not job.state.is_final and (states is None or JobRecord(job).state in states)
    ]


def _cancel(client: Client, jobs: list[Job]) -> list[str]:
    """Cancel jobs together, so that none starts in the place of another, and return the errors."""
    if not jobs:
        return []
    caller = client.whoami()
    own_ids = [job.id for job in jobs if caller.may_change(job.owner)]
    for start in range(0, len(own_ids), limits.ARRAY_SIZE):
        client.bulk("cancel", own_ids[start : start + limits.ARRAY_SIZE])
    others = dict.fromkeys(
        job.array_id or job.id for job in jobs if not caller.may_change(job.owner)
    )
    return [f"Kill job error on job id {job_id}: Access/permission denied" for job_id in others]


def _send_signal(client: Client, jobs: list[Job], signal: str, *, to_script: bool) -> list[str]:
    errors = []
    for job in jobs:
        try:
            if to_script:
                _signal_script(client, job, signal)
            else:
                client.signal(job.id, signal)
        except Refused as refusal:
            errors.append(f"Kill job error on job id {JobRecord(job).id}: {refusal}")
    return errors


def _signal_script(client: Client, job: Job, signal: str) -> None:
    """Signal the batch script alone, by running `kill` inside the job."""
    from gpudeck.client.tunnel import OutputBuffer, run_in_job

    run = max(client.attempts(job.id), key=lambda each: (each.number, -each.rank))
    output = OutputBuffer()
    command = ["/bin/sh", "-c", f"kill -s {signal} {run.pid}"]
    if asyncio.run(run_in_job(Connection.find(), job.id, command, stdout=output, stderr=output)):
        raise Refused(output.text)
