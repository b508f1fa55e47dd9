"""Turns `--dependency` into the fields of a request that name the jobs to wait for."""

from gpudeck.client.blocking import Client
from gpudeck.errors import BadValue, GpudeckError
from gpudeck.models.job import Job
from gpudeck_slurm.flags import split_lists
from gpudeck_slurm.messages import unsupported
from gpudeck_slurm.selection import JobId, current_jobs, find_job, jobs_with_id

_FIELDS = {
    "afterok": "depends_on",
    "afterany": "after_end",
    "afternotok": "after_failure",
    "aftercorr": "after_each",
}

Parents = dict[str, list[int | str]]


def dependency_fields(client: Client, dependency: str, job_name: str) -> Parents:
    """Return the parents that a `--dependency` names, by the request's field for each."""
    if "?" in dependency:
        raise unsupported("dependency with ?", "a job waits for all its dependencies; use commas")
    fields: Parents = {}
    kind = "afterany"  # of a bare id
    for item in split_lists([dependency.lower()]):
        words = item.split(":")
        if item == "singleton":
            fields.setdefault("after_end", []).extend(_live_jobs_named(client, job_name))
            continue
        if not item[0].isdigit():
            kind = words.pop(0)
        if not words or kind not in (*_FIELDS, "after"):
            raise _problem(f"{item[:40]!r} is not like afterok:7, afterany:7:8 or singleton.")
        for word in words:
            jobs, is_array = _find_parents(client, word)
            if kind in _FIELDS:
                parents = fields.setdefault(_FIELDS[kind], [])
                parents += (f"A{job.id}" if is_array else job.id for job in jobs)
            elif is_array or not all(job.started_at or job.state.is_final for job in jobs):
                raise unsupported("dependency=after", "a job can wait for an end, not for a start")
    return fields


def _find_parents(client: Client, word: str) -> tuple[list[Job], bool]:
    """Return the jobs that an id names, and whether the id stands for a whole array.

    For a whole array, only its first member is returned.
    """
    try:
        wanted = JobId.parse(word)
    except BadValue:
        wanted = None
    if wanted is None or wanted.step:
        raise _problem(f"{word[:40]!r} is not a job id.")
    if wanted.tasks:
        members = jobs_with_id(client, wanted)
        if members:
            return sorted(members, key=lambda job: job.id), False
    else:
        job = find_job(client, wanted.number)
        if job:
            return [job], job.array_id == job.id
    raise _problem(f"there is no job {word}.")


def _live_jobs_named(client: Client, name: str) -> list[int | str]:
    """Return this user's live jobs and arrays of that name, which `singleton` waits for."""
    jobs = (job for job in current_jobs(client, [client.whoami().name]) if job.name == name)
    return list(dict.fromkeys(f"A{job.array_id}" if job.array_id else job.id for job in jobs))


def _problem(text: str) -> GpudeckError:
    return GpudeckError(f"Job dependency problem: {text}")
