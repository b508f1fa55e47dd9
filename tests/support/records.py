"""Jobs and attempts made by hand, for tests of the store."""

import dataclasses

from gpudeck.wire.agent import Claim
from gpudeck.wire.request import JobRequest
from gpudeck.wire.state import State
from gpudeck_broker.core.changes import Changes
from gpudeck_broker.core.model import Attempt, Event, Job, Spec


def spec(spec_id, owner="ada", manifest=None, **request):
    request = JobRequest(**{"cmd": ["true"], **request})
    return Spec(spec_id, f"n{spec_id}", owner, request, manifest=manifest)


def job(job_id, ended=None, state=None, worker=None, **request):
    """With a spec of its own, under the same id."""
    state = state or (State.QUEUED if ended is None else State.COMPLETED)
    return Job(job_id, spec(job_id, **request), 1.0, state, finished_at=ended, worker=worker)


def array(first, size, **request):
    shared = spec(first, count=size, **request)
    return [Job(first + i, shared, 1.0, State.QUEUED, first, i, size) for i in range(size)]


def attempt(of, start=1.0, number=0, host="a", cpus=1, **fields):
    """It ends when and as its job did."""
    fields = {"started_at": start, "finished_at": of.finished_at, "state": of.state} | fields
    return Attempt(f"{of.id}.{number}.n", of, number, host, Claim(cpus=cpus), start, **fields)


def event(event_id, name="job_submitted", at=1.0, **fields):
    return Event(at, name, id=event_id, **fields)


def adding(*records):
    changes = Changes()
    for record in records:
        if isinstance(record, Job):
            changes.new_jobs[record.id] = record
        elif isinstance(record, Attempt):
            changes.new_attempts[record.key] = record
        else:
            changes.events.append(record)
    changes.specs = list(dict.fromkeys(job.spec for job in changes.new_jobs.values()))
    return changes


def changing(*jobs):
    return Changes(jobs={job.id: job for job in jobs})


def ids(records):
    return [record.id for record in records]


def plain(value):
    """The core's objects compare by identity; this compares by content."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.model_dump() if isinstance(value, JobRequest) else value
