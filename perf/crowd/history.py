"""Writes ended jobs, each with its attempt and four events, through the broker's own store."""

import random
import time
from itertools import count

from crowd import mix
from gpudeck import JobRequest, State
from gpudeck.models.agent import Claim
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.model import Attempt, Event, Job, Spec, Task
from gpudeck_broker.store import Database

_ARRAY_SIZE = 50
_JOBS_PER_COMMIT = 20_000
_SPAN_S = 6 * 86400
_CLAIM = Claim(gpus=1, cards=["GPU-0"], gpu_indices=[0], exclusive=True, cpus=1)


def write_history(url: str, jobs: int, hosts: int, dice: random.Random) -> None:
    database, event_ids, began = Database(url), count(1), time.time() - _SPAN_S - 3600
    database.lead()
    changes = Changes()
    for spec_id, first in enumerate(range(1, jobs + 1, _ARRAY_SIZE), 1):
        request = JobRequest(**mix.request(dice), count=_ARRAY_SIZE)
        changes.specs.append(spec := Spec(spec_id, "0", dice.choice(mix.OWNERS), request))
        at = began + _SPAN_S * first / jobs
        for index in range(_ARRAY_SIZE):
            state = State.FAILED if dice.random() < 0.05 else State.COMPLETED
            job = Job(first + index, spec, at, state, first, index, _ARRAY_SIZE)
            _ran(changes, job, mix.host(dice.randrange(hosts)), mix.run_s(dice))
            for name in ("submitted", "dispatched", "started", state):
                event = Event(at, f"job_{name}", "broker", job.id, request.project)
                event.id = next(event_ids)
                changes.events.append(event)
        if len(changes.new_jobs) >= _JOBS_PER_COMMIT:
            database.commit(changes)
            changes = Changes()
    database.commit(changes)
    database.close()


def _ran(changes: Changes, job: Job, host: str, run_s: float) -> None:
    attempt = Attempt(f"{job.id}.0.0", job, 0, Task(host, _CLAIM, gpu_share=1), job.submitted_at)
    job.worker, job.gpu_indices, attempt.state = host, (0,), job.state
    job.started_at = attempt.started_at = job.submitted_at
    job.finished_at = attempt.finished_at = job.submitted_at + run_s
    job.exit_code = attempt.exit_code = int(job.state is State.FAILED)
    changes.new_jobs[job.id], changes.new_attempts[attempt.key] = job, attempt
