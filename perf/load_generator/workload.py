"""The jobs of a large, busy lab: requests to submit, and a long history of ended ones."""

import random
import time
from itertools import count
from typing import Any

from gpudeck import JobRequest, State
from gpudeck.models.agent import Claim
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.model import Attempt, Event, Job, Spec, Task
from gpudeck_broker.store import Database

OWNERS = [f"user{number}" for number in range(40)]
PROJECTS = [f"project{number}" for number in range(12)]

_REQUEST_WEIGHTS: list[tuple[dict[str, Any], int]] = [
    ({"gpus": 1}, 40),
    ({"gpus": 2}, 10),
    ({"gpus": 4}, 5),
    ({"gpus": 8}, 2),
    ({"vram_gb": 7}, 10),
    ({"vram_gb": 16}, 15),
    ({"vram_gb": 30}, 10),
    ({"gpus": 1, "requires": {"needs": ["fast"]}}, 5),
    ({"cpus": 8, "ram_gb": 32}, 3),
]


def random_request(rng: random.Random) -> dict[str, Any]:
    """Draw a request from the lab's mix of sizes, projects and priorities."""
    [shape] = rng.choices(
        [shape for shape, _ in _REQUEST_WEIGHTS], [weight for _, weight in _REQUEST_WEIGHTS]
    )
    return {
        "cmd": ["python", f"train{rng.randrange(30)}.py", "--seed", "{i}"],
        "cwd": "/data",
        "env": {f"VARIABLE_{number}": "x" * 40 for number in range(30)},
        "project": rng.choice(PROJECTS),
        "priority_delta": rng.choice([0, 0, 0, 5]),
        "cpus": rng.choice([1, 2, 4]),
    } | shape


def random_run_s(rng: random.Random) -> float:
    """Draw a run time. Runs are short, so the fleet turns over far faster than a real one."""
    return rng.uniform(20, 400)


def host_name(number: int) -> str:
    return f"gpu{number:03}"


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
        request = JobRequest(**random_request(rng), count=_ARRAY_SIZE)
        spec = Spec(spec_id, "0", rng.choice(OWNERS), request)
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
