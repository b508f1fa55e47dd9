"""Compares what the broker says with what the jobs wrote down."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from rig.fleet import Fleet
from rig.waiting import until

from gpudeck import Job, JobRequest

_EXIT_PATIENCE_S = 10


@dataclass
class Verdict:
    faults: Counter[str] = field(default_factory=Counter)
    details: list[str] = field(default_factory=list)
    log_bytes: int = 0

    def count(self, fault: str, number: int, detail: str) -> None:
        self.faults[fault] += number
        if number:
            self.details.append(f"{fault}: {detail}")


def judge(
    fleet: Fleet, folder: Path, requests: Sequence[JobRequest], followed: Mapping[int, bytes]
) -> Verdict:
    verdict = Verdict()
    by_name: dict[str | None, list[Job]] = {}
    for offset in range(0, fleet.client.jobs(limit=0).total, 1000):
        for job in fleet.client.jobs(limit=1000, offset=offset).jobs:
            by_name.setdefault(job.name, []).append(job)
    for request in requests:
        record, jobs = folder / str(request.name), by_name.get(request.name, [])
        _judge_run(verdict, record, jobs)
        if jobs and jobs[0].state.is_final:
            log = b"".join(fleet.client.follow(jobs[0].id))
            _judge_log(verdict, record, [log, followed.get(jobs[0].id, log)])
    strays = _strays(fleet)
    verdict.count("stray processes", len(strays), str(strays))
    return verdict


def _judge_run(verdict: Verdict, record: Path, jobs: list[Job]) -> None:
    starts = _read(record, "starts").splitlines()
    code = _read(record, "exit").decode().strip()
    told = [(job.id, str(job.state), job.exit_code, job.termination_reason) for job in jobs]
    detail = f"{record.name} started {starts} and exited {code!r}; the broker has {told}"
    true_end = ("completed" if code == "0" else "failed", int(code)) if code else None
    is_true = bool(jobs) and (jobs[0].state, jobs[0].exit_code) == true_end
    verdict.count("jobs lost", not is_true, detail)
    verdict.count("started twice", len(starts) > 1 or len(jobs) > 1, detail)
    verdict.count("cards given twice", record.with_suffix(".shared").exists(), detail)


def _judge_log(verdict: Verdict, record: Path, logs: list[bytes]) -> None:
    printed = _read(record, "output")
    verdict.log_bytes += len(printed)
    for log in logs:
        differing = 0 if log == printed else sum(a != b for a, b in zip(log, printed, strict=False))
        wrong = differing + abs(len(log) - len(printed))
        verdict.count("log bytes wrong", wrong, f"{record.name}: {len(log)} of {len(printed)}")


def _read(record: Path, kind: str) -> bytes:
    file = record.with_suffix(f".{kind}")
    return file.read_bytes() if file.exists() else b""


def _strays(fleet: Fleet) -> set[psutil.Process]:
    """A job's process that outlived its job, and anything at all that outlives the agents."""
    of_jobs = {p for p in fleet.leftovers() if "GPUDECK_JOB_ID" in p.info["environ"]}
    for agent in fleet.agents:
        agent.stop()
    with suppress(AssertionError):
        until(lambda: not fleet.leftovers(), _EXIT_PATIENCE_S)
    return of_jobs | set(fleet.leftovers())
