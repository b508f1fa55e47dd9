"""Builders of the core's objects, for tests of the store."""

import dataclasses

from gpudeck.models.agent import Claim
from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck.models.worker import CardReading, HostFacts, HostReading
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.model import (
    Adjustments,
    Attempt,
    Event,
    IdempotencyRecord,
    Job,
    Spec,
    Task,
    TaskStatus,
    Token,
    Worker,
)
from gpudeck_broker.core.submit_timings import SubmitTimings

SPECIAL_TEXT = "it's 100% a ? \"; DROP TABLE jobs; -- \\ ü 🙂"


def spec(spec_id, owner="ada", manifest=None, **request):
    request = JobRequest(**{"cmd": ["true"], **request})
    return Spec(id=spec_id, nonce=f"n{spec_id}", owner=owner, request=request, manifest=manifest)


def job(job_id, ended=None, state=None, worker=None, **request):
    """Build a job that has its own spec, with the same id as the job."""
    state = state or (State.QUEUED if ended is None else State.COMPLETED)
    return Job(
        id=job_id,
        spec=spec(job_id, **request),
        submitted_at=1.0,
        state=state,
        finished_at=ended,
        worker=worker,
    )


def array(first, size, **request):
    """Build the queued members of an array, with ids from `first`."""
    shared = spec(first, count=size, **request)
    return [
        Job(
            id=first + i,
            spec=shared,
            submitted_at=1.0,
            array_id=first,
            array_index=i,
            array_size=size,
        )
        for i in range(size)
    ]


def attempt(of, start=1.0, number=0, host="a", cpus=1, **fields):
    """Build an attempt of the job `of`, which by default has that job's state and end time."""
    fields = {"started_at": start, "finished_at": of.finished_at, "state": of.state} | fields
    task_fields = {name: fields.pop(name) for name in Task.__slots__ if name in fields}
    task = Task(host=host, claim=Claim(cpus=cpus), **task_fields)
    return Attempt(
        key=f"{of.id}.{number}.n", job=of, number=number, task=task, assigned_at=start, **fields
    )


def event(event_id, name="job_submitted", at=1.0, **fields):
    return Event(id=event_id, event=name, at=at, **fields)


def token(name, role="user", digest="d", created_at=1.0):
    return Token(name=name, role=role, digest=digest, created_at=created_at)


def idempotency_record(key, at, owner="ada", first_job_id=1, warnings=()):
    return IdempotencyRecord(
        owner=owner, key=key, fingerprint="f", first_job_id=first_job_id, at=at, warnings=warnings
    )


def adding(*records):
    """Return the changes that store new jobs with their specs, new attempts and events."""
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
    """Return the changes that update stored jobs."""
    return Changes(jobs={job.id: job for job in jobs})


def ids(records):
    return [record.id for record in records]


def contents(value):
    """Return the core's objects as dicts, which compare by content instead of identity."""
    if dataclasses.is_dataclass(value):
        return {
            f.name: contents(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init
        }
    if isinstance(value, list):
        return [contents(item) for item in value]
    return value.model_dump() if isinstance(value, JobRequest) else value


def full_job():
    """Build a job whose fields have distinct values, so that a mix-up of columns shows."""
    request = JobRequest(
        cmd=["python", SPECIAL_TEXT],
        env={"KEY": SPECIAL_TEXT},
        project=SPECIAL_TEXT,
        vram_gb=7.5,
        requires={"needs": ["fast"], "idempotent": True},
        not_before="2030-01-02T03:04:05.678Z",
        depends_on=[3, "A4"],
        sweep=[{"key": "lr", "values": ["1", SPECIAL_TEXT]}],
        files={"a/b": SPECIAL_TEXT},
    )
    full_spec = Spec(
        id=2**40,
        nonce="n",
        owner=SPECIAL_TEXT,
        request=request,
        given=frozenset({"cmd"}),
        priority=-5,
        manifest="ab" * 32,
        lacking=frozenset({"b"}),
        expected_run_s=9.5,
        adopt_pid=77,
        timings=SubmitTimings({"validate": 0.5}),
    )
    adjustments = Adjustments(
        rank_hosts=("a", None),
        lacking=frozenset({"b"}),
        resume_on="c",
        checkpoint_dir="/ckpt",
        vram_gb=12.0,
        spilled=True,
        failed_on=("d",),
    )
    return Job(
        id=2**41,
        spec=full_spec,
        submitted_at=1_800_000_000.123456,
        state=State.RUNNING,
        array_id=2**41,
        array_index=0,
        array_size=1,
        held=True,
        cancel_wish=SPECIAL_TEXT,
        attempt=3,
        retries=2,
        preemptions=1,
        retry_at=4.5,
        ready_at=5.5,
        adjustments=adjustments,
        worker="a",
        gpu_indices=(1, 3),
        started_at=6.5,
        finished_at=None,
        exit_code=137,
        reason="signal",
        detail=SPECIAL_TEXT,
        cause_id=2**39,
        warning=SPECIAL_TEXT,
        tasks=(TaskStatus("a", (1, 3), State.FAILED, 1), TaskStatus("b", (), State.RUNNING, None)),
    )


def full_attempt(of):
    """Build an open attempt whose fields have distinct values."""
    task = Task(
        host="a",
        claim=Claim(cpus=2.5, cards=["GPU-1"], gpu_indices=[1], vram_gb=7.5),
        card_model="A100",
        gpu_share=0.25,
        vram_reserved_gb=7.5,
        pid=4321,
        log_size=2**33,
        log_pruned=True,
        rank=2,
    )
    return Attempt(
        key="9.3.n",
        job=of,
        number=3,
        task=task,
        assigned_at=1.5,
        waited_s=2.5,
        master_port=29500,
        accepted=True,
        started_at=3.5,
        stop="preempted",
        given_up=True,
        finished_at=None,
        state=State.RUNNING,
        exit_code=1,
        reason="exit",
        detail=SPECIAL_TEXT,
        peak_vram_gb=4.5,
        peak_ram_gb=5.5,
        mean_gpu_percent=6.5,
        idle_s=7.5,
        timings_ms={"spawn": 1.5},
    )


def worker(host):
    facts = HostFacts(
        version="1", arch="x86_64", os="linux", cpus=8, ram_gb=64, tags=[SPECIAL_TEXT]
    )
    reading = HostReading(cards=[CardReading(uuid="GPU-1", index=0, model="A100", total_gb=80)])
    return Worker(
        host=host,
        agent_id="agent",
        facts=facts,
        reading=reading,
        last_heartbeat=7.5,
        drain_reason=SPECIAL_TEXT,
        drained_cards=frozenset({"GPU-1"}),
    )
