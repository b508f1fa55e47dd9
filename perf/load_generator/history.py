"""Writes a lab's last six days into a database, for a broker to start with."""

import random
import time
from itertools import count

from gpudeck import JobRequest, State
from gpudeck.models.agent import Claim
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.model import Attempt, Event, Job, Spec, Task
from gpudeck_broker.store import Database
from load_generator.workload import OWNERS, host_name, random_request, random_run_s

_ARRAY_SIZE = 50
_JOBS_PER_COMMIT = 20_000
_SPAN_S = 6 * 86400
_CLAIM = Claim(gpus=1, cards=["GPU-0"], gpu_indices=[0], exclusive=True, cpus=1)


def write_history(url: str, jobs: int, hosts: int, rng: random.Random) -> None:
    """Store ended jobs, each with its attempt and four events, through the broker's store."""
    database, event_ids, began = Database(url), count(1), time.time() - _SPAN_S - 3600
    database.lead()
    changes = Changes()
    for spec_id, first in enumerate(range(1, jobs + 1, _ARRAY_SIZE), 1):
        owner = rng.choice(OWNERS)
        request = JobRequest(**random_request(rng, owner), count=_ARRAY_SIZE)
        spec = Spec(spec_id, "0", owner, request)
        changes.specs.append(spec)
        at = began + _SPAN_S * first / jobs
        for index in range(_ARRAY_SIZE):
            state = State.FAILED if rng.random() < 0.05 else State.COMPLETED
            job = Job(first + index, spec, at, state, first, index, _ARRAY_SIZE)
            _add_ended_job(changes, job, host_name(rng.randrange(hosts)), random_run_s(rng))
            for name in ("submitted", "dispatched", "started", state):
                event = Event(at, f"job_{name}", "broker", job.id, request.project)
                event.id = next(event_ids)
                changes.events.append(event)
        if len(changes.new_jobs) >= _JOBS_PER_COMMIT:
            database.commit(changes)
            changes = Changes()
    database.commit(changes)
    database.close()


def _add_ended_job(changes: Changes, job: Job, host: str, run_s: float) -> None:
    attempt = Attempt(f"{job.id}.0.0", job, 0, Task(host, _CLAIM, gpu_share=1), job.submitted_at)
    job.worker, job.gpu_indices, attempt.state = host, (0,), job.state
    job.started_at = attempt.started_at = job.submitted_at
    job.finished_at = attempt.finished_at = job.submitted_at + run_s
    job.exit_code = attempt.exit_code = int(job.state is State.FAILED)
    changes.new_jobs[job.id], changes.new_attempts[attempt.key] = job, attempt
