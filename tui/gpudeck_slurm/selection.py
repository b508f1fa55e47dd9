"""Finds the jobs that a command is about: by Slurm's ids, and by the filters that commands share.

A job's id is its gpudeck id, and an array's is that of its first member. As in Slurm, `7` names a
whole array, `7_3` the member with index 3, and each member also has a plain id of its own.
"""

import getpass
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self

from gpudeck.client.blocking import JOBS_PER_PAGE, Client, newest_first
from gpudeck.errors import BadValue, Refused
from gpudeck.models.job import Job
from gpudeck.models.slurm import array_task_ids
from gpudeck.models.state import LIVE_STATES
from gpudeck_slurm import hostlist
from gpudeck_slurm.flags import Flags
from gpudeck_slurm.records import JobRecord

MIN_JOB_AGE_S = 300
"""For how long squeue and scontrol list a job that has ended, unless it is asked for by id."""

_JOB_ID = re.compile(r"([0-9]{1,15})(?:_(?:([0-9]+)|\[([^%\]]+)(?:%[0-9]+)?\]|\*))?(?:\.(\w+))?")


class JobId(NamedTuple):
    """A job id in Slurm's notation: `7`, `7_3`, `7_[1,4-6]` or `7.batch`."""

    text: str
    number: int
    tasks: frozenset[int] | None
    step: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _JOB_ID.fullmatch(text.strip())
        if not match or not int(match[1]):
            raise BadValue(f"Invalid job id: {text}")
        tasks = match[2] or match[3]
        indices = frozenset(array_task_ids(tasks)) if tasks else None
        return cls(text, int(match[1]), indices, match[4])


def jobs_with_id(client: Client, wanted: JobId) -> list[Job]:
    """Return the jobs, live or ended, that an id names. An unknown id names none."""
    if wanted.tasks is None:
        job = find_job(client, wanted.number)
        if job and job.array_id != job.id:
            return [job]
    elif len(wanted.tasks) == 1:
        # Most arrays count from 0 or 1, and this saves each member from listing all the others.
        (index,) = wanted.tasks
        for job_id in (wanted.number + index, max(1, wanted.number + index - 1)):
            job = find_job(client, job_id)
            if job and (job.array_id, job.array_index) == (wanted.number, index):
                return [job]
    members = newest_first(client, JOBS_PER_PAGE, array_id=wanted.number)
    return [job for job in members if wanted.tasks is None or job.array_index in wanted.tasks]


def find_job(client: Client, job_id: int) -> Job | None:
    """Return the job with a plain id, or None if there is none."""
    try:
        return client.job(job_id)
    except Refused as refusal:
        if refusal.status != 404:
            raise
        return None


def jobs_with_ids(client: Client, ids: Iterable[JobId]) -> list[Job]:
    """Return the jobs that any of the ids names, each once."""
    return list({job.id: job for wanted in ids for job in jobs_with_id(client, wanted)}.values())


def current_jobs(
    client: Client, owners: Collection[str] | None, ended_since: datetime | None = None
) -> list[Job]:
    """Return the live jobs of some people or of all, and those that have ended since a time."""
    found: dict[int, Job] = {}
    for owner in [None] if owners is None else owners:
        # In this order, a job that ends between the two requests is not missed.
        found |= {
            job.id: job
            for job in newest_first(client, JOBS_PER_PAGE, owner=owner, states=LIVE_STATES)
        }
        if ended_since:
            ended = newest_first(client, JOBS_PER_PAGE, owner=owner, ended_since=ended_since)
            found |= {job.id: job for job in ended}
    return list(found.values())


def chosen_owners(client: Client, flags: Flags) -> set[str] | None:
    """Return the people that `--user` or `--me` names, or None if neither is given.

    Scripts say `-u $USER`, so one's own Unix login stands for the name on one's token.
    """
    names = flags.items("user")
    if "me" in flags:
        return {client.whoami().name}
    if names is None:
        return None
    own_names = {str(os.getuid())}
    with suppress(KeyError, OSError):  # a container's user may have no name
        own_names.add(getpass.getuser())
    return {client.whoami().name if name in own_names else name for name in names}


def apply_filters(jobs: Iterable[Job], flags: Flags, owners: Collection[str] | None) -> list[Job]:
    """Keep the jobs that match `owners`, `--name`, `--partition`, `--account` and so on.

    An option with an empty value, as from a variable that was not set, matches nothing.
    """
    nodes = flags.items("nodelist")
    filters: list[tuple[Collection[str] | None, Callable[[JobRecord], Iterable[str | None]]]] = [
        (owners, lambda record: [record.job.owner]),
        (flags.items("name"), lambda record: [record.name]),
        (flags.items("partition"), lambda record: [record.partition]),
        (flags.items("account"), lambda record: [record.job.project]),
        (flags.items("qos"), lambda record: [record.qos]),
        (nodes and hostlist.expand(",".join(nodes)), lambda record: record.hosts),
    ]
    given = [(set(wanted), read) for wanted, read in filters if wanted is not None]
    return [
        job
        for job in jobs
        if all(wanted.intersection(read(JobRecord(job))) for wanted, read in given)
    ]
