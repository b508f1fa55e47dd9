"""Short jobs beside a long queue in which no two jobs are alike.

The scenarios drive a `Lab`, which is a real broker in unlike_jobs.py and the core alone in
scheduling.py. Its hosts have eight cards each.
"""

import random
from collections.abc import Callable
from math import ceil
from typing import Any, Protocol

from load_generator.workload import host_name

Json = dict[str, Any]

_OWNERS = 50
_HOUR = 3600
_JOBS_PER_PAGE_READ = 10
_PAGE = 40
_SHORT_JOB = {"cmd": ["true"], "max_wall_s": 60}
# Higher than what any queued job can reach by its priority and fair share.
_URGENT = 10


class Lab(Protocol):
    """A scheduler with hosts, on which jobs run until they are told to end."""

    def submit(self, request: Json, owner: str) -> int:
        """Submit a job, get its wait reason and estimated times, and return its id."""

    def await_start(self, job_id: int) -> None:
        """Return once a job runs."""

    def running(self) -> list[int]:
        """Return the ids of the running jobs, the oldest first."""

    def end(self, job_id: int) -> None:
        """Complete a running job."""

    def read_etas(self, job_ids: list[int]) -> None:
        """Get the wait reasons and estimated times of some jobs, as a cockpit does."""


def gpu_caps(hosts: int, projects: int) -> tuple[int, dict[str, int]]:
    """Return a cap for all owners, which a full fleet reaches, and caps for half the projects."""
    return 4 + 8 * ceil(hosts / _OWNERS), {f"project{n}": 8 for n in range(0, projects, 2)}


class Scenario:
    """Keeps a queue of unlike jobs at a given length, while short jobs run one after another."""

    def __init__(self, lab: Lab, hosts: int) -> None:
        self._lab, self._hosts = lab, hosts
        self._random = random.Random(1)
        self._queued: list[int] = []
        self._length = self._short_jobs = 0
        self._set_up()

    def grow_queue(self, length: int) -> None:
        """Submit unlike jobs until about that many wait."""
        while (missing := length - self._count_waiting()) > 0:
            for _ in range(missing):
                self._submit_unlike_job()
        self._length = length

    def run_short_job(self) -> None:
        """Have one job submitted, one started and one ended, and now and then a page read."""
        self._run_one()
        self._short_jobs += 1
        if self._short_jobs % _JOBS_PER_PAGE_READ == 0:
            self._lab.read_etas(self._random.sample(self._queued[-self._length :], _PAGE))

    def _set_up(self) -> None:
        """Take every card but one with long jobs."""
        for number in range(self._hosts):
            request = {"cmd": ["pretrain.py"], "gpus": 8 if number else 7, "max_wall_s": 2 * _HOUR}
            pinned = request | {"host_pin": host_name(number)}
            self._lab.await_start(self._lab.submit(pinned, f"user{number % _OWNERS}"))

    def _run_one(self) -> None:
        raise NotImplementedError

    def _count_waiting(self) -> int:
        return len(self._queued)

    def _submit_unlike_job(self) -> None:
        pick = self._random
        cards = pick.choice([{"gpus": n} for n in (1, 1, 2, 4, 8)] + [{}] * 5)
        request = cards | {
            "cmd": [f"train{pick.randrange(30)}.py", f"--lr={pick.random():.4f}"],
            "vram_gb": round(pick.uniform(1, 23), 2),
            "cpus": pick.randint(1, 16),
            "ram_gb": round(pick.uniform(1, 128), 2),
            "max_wall_s": pick.choice([None, pick.randint(3 * _HOUR, 72 * _HOUR)]),
            "priority_delta": pick.choice([-1, 0, 0, 0, 1, 2]),
            "project": f"project{len(self._queued)}",
        }
        self._queued.append(self._lab.submit(request, f"user{pick.randrange(_OWNERS)}"))

    def _submit_short_job(self, **request: object) -> int:
        return self._lab.submit(_SHORT_JOB | request, "tester")


class CpuOnly(Scenario):
    """All cards are taken, and the short jobs need none."""

    def _set_up(self) -> None:
        super()._set_up()
        self._lab.await_start(self._submit_short_job(gpus=1, max_wall_s=2 * _HOUR))

    def _run_one(self) -> None:
        job_id = self._submit_short_job()
        self._lab.await_start(job_id)
        self._lab.end(job_id)


class Urgent(Scenario):
    """The short jobs outrank the queue, and hand on a card that most of the queue would fit."""

    def _set_up(self) -> None:
        super()._set_up()
        self._running = self._submit_short_job(gpus=1, max_wall_s=2 * _HOUR)
        self._lab.await_start(self._running)

    def _run_one(self) -> None:
        following = self._submit_short_job(gpus=1, max_wall_s=2 * _HOUR, priority_delta=_URGENT)
        self._lab.end(self._running)
        self._lab.await_start(following)
        self._running = following


class Backfill(Scenario):
    """A queue whose jobs mostly fit a free but reserved card. Only the short ones end in time."""

    def _set_up(self) -> None:
        super()._set_up()
        wide = {"cmd": ["pretrain.py"], "gpus": 8, "host_pin": host_name(0)}
        self._lab.submit(wide | {"priority_delta": _URGENT}, "lead")

    def _run_one(self) -> None:
        job_id = self._submit_short_job(gpus=1)
        self._lab.await_start(job_id)
        self._lab.end(job_id)


class Turnover(Scenario):
    """The unlike jobs are themselves the short ones: one more is queued as the oldest ends."""

    def _set_up(self) -> None:
        pass

    def _run_one(self) -> None:
        self._submit_unlike_job()
        self._lab.end(self._lab.running()[0])

    def _count_waiting(self) -> int:
        return len(self._queued) - self._short_jobs - len(self._lab.running())


SCENARIOS: dict[str, Callable[[Lab, int], Scenario]] = {
    "cpu-only": CpuOnly,
    "urgent": Urgent,
    "backfill": Backfill,
    "turnover": Turnover,
}


def table_row(name: str, cpu_ms: list[float]) -> str:
    """Format the cost at each length of the queue, and its ratio to the cost at the first."""
    first, *later = cpu_ms
    return f"{name:32}{first:8.2f}" + "".join(f"{ms:10.2f} {ms / first:4.1f}×" for ms in later)


def table_heading(lengths: list[int]) -> str:
    first, *later = lengths
    return f"{'CPU ms a job, by jobs queued':32}{first:8,}" + "".join(
        f"{n:10,}{'':6}" for n in later
    )
