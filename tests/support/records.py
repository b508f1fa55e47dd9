"""Jobs and attempts made by hand, for tests of the store."""

import dataclasses

from gpudeck.models.agent import Claim
from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck.models.worker import CardReading, HostFacts, HostReading
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.model import Adjustments, Attempt, Event, Job, Spec, Task, Worker

ODD = "it's 100% a ? \"; DROP TABLE jobs; -- \\ ü 🙂"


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
    of_task = {name: fields.pop(name) for name in Task.__slots__ if name in fields}
    task = Task(host, Claim(cpus=cpus), **of_task)
    return Attempt(f"{of.id}.{number}.n", of, number, task, start, **fields)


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
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.model_dump() if isinstance(value, JobRequest) else value


def full_job():
    request = JobRequest(
        cmd=["python", ODD],
        env={"KEY": ODD},
        project=ODD,
        vram_gb=7.5,
        requires={"needs": ["fast"], "idempotent": True},
        not_before="2030-01-02T03:04:05.678Z",
        depends_on=[3, "A4"],
        sweep=[{"key": "lr", "values": ["1", ODD]}],
        files={"a/b": ODD},
    )
    timings = [{"name": "validate", "ms": 0.5, "children": []}]
    given, lacking = frozenset({"cmd"}), frozenset({"b"})
    made = Spec(2**40, "n", ODD, request, given, -5, "ab" * 32, lacking, 9.5, 77, timings=timings)
    learned = Adjustments(lacking, "c", "/ckpt", vram_gb=12.0, spilled=True, failed_on=("d",))
    return Job(
        *(2**41, made, 1_800_000_000.123456, State.RUNNING, 2**41, 0, 1, True, ODD, 3, 2, 1),
        *(4.5, 5.5, learned, "a", (1, 3), 6.5, None, 137),
        *("signal", ODD, 2**39, ODD),
    )


def full_attempt(of):
    claim = Claim(cpus=2.5, cards=["GPU-1"], gpu_indices=[1], vram_gb=7.5)
    return Attempt(
        *(
            "9.3.n",
            of,
            3,
            Task("a", claim, "A100", 0.25, 7.5, 4321, 2**33, True),
            1.5,
            2.5,
            True,
            3.5,
            "preempted",
        ),
        *(True, None, State.RUNNING, 1, "exit", ODD, 4.5, 5.5, 6.5, {"spawn": 1.5}),
    )


def worker(host):
    facts = HostFacts(version="1", arch="x86_64", os="linux", cpus=8, ram_gb=64, tags=[ODD])
    reading = HostReading(cards=[CardReading(uuid="GPU-1", index=0, model="A100", total_gb=80)])
    return Worker(host, "agent", facts, reading, 7.5, ODD, frozenset({"GPU-1"}))
