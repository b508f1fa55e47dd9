"""The one thread that submits, lists and cancels, so that Slurm is asked one thing at a time."""

import os
import time
from contextlib import suppress
from math import inf
from threading import Event, Thread

from gpudeck.models.state import Ending
from gpudeck_agent.executors.base import Alive, Gone
from gpudeck_agent.executors.slurm import commands
from gpudeck_agent.executors.slurm.commands import Failure, Listed, SlurmError
from gpudeck_agent.executors.slurm.job import SlurmJob

_TICK_S = 0.5
# A job that Slurm did not acknowledge may still be on its way in; it gets this many polls.
_POLLS_TO_APPEAR = 8
_OFFERS_TO_FIND_A_NODE = 8
# The last words of a supervisor may be on their way through a network file system.
_LAST_WORDS_S = 3
_POLL_AFTER_CANCEL_S = 2


class Clerk:
    def __init__(self, poll_s: float) -> None:
        self.jobs: dict[str, SlurmJob] = {}
        self.fault: str | None = None
        self._poll_s = poll_s
        self._polled_at = -inf
        self._pause_s = poll_s
        self._submit_at = -inf
        self._wake, self._closed = Event(), False
        Thread(target=self._work, name="slurm", daemon=True).start()

    def add(self, job: SlurmJob) -> None:
        self.jobs[job.folder.key] = job
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def _work(self) -> None:
        while not self._closed:
            self._wake.wait(_TICK_S if self.jobs else None)
            self._wake.clear()
            try:
                self._cancel()
                self._submit()
                if time.monotonic() >= self._polled_at + self._pause_s:
                    self._poll()
            except (SlurmError, OSError) as error:
                self.fault = f"Slurm does not answer: {error}."
            self._give_up()

    def _live(self) -> list[SlurmJob]:
        return [job for job in list(self.jobs.values()) if isinstance(job.sighting, Alive)]

    def _submit(self) -> None:
        for job in self._live():
            if self._closed or time.monotonic() < self._submit_at:
                return
            if job.sbatch and job.stop_asked_at is None and time.monotonic() >= job.offer_at:
                self._offer(job)

    def _offer(self, job: SlurmJob) -> None:
        failure = job.submit()
        kind = failure and commands.kind_of(failure)
        job.offer_at = time.monotonic() + self._poll_s
        if kind is Failure.BUSY:
            self._submit_at = job.offer_at
        elif kind is Failure.NO_NODE:
            job.refusals += 1
        if kind is Failure.REFUSED or job.refusals >= _OFFERS_TO_FIND_A_NODE:
            job.sighting = Gone(Ending.START_FAILED, f"Slurm refused it: {failure}.")
        elif kind in (Failure.BUSY, Failure.NO_NODE):
            job.withdraw_offer()
            job.sighting = Alive(f"Slurm cannot take it yet: {failure}")
        else:
            job.sbatch = None
            if not failure:
                job.sighting = Alive(f"Slurm job {job.id}")

    def _cancel(self) -> None:
        now, ids = time.monotonic(), []
        for job in self._live():
            if now < job.cancelled_at + self._poll_s or not job.needs_scancel():
                continue
            if job.sbatch:
                job.sighting = Gone(Ending.CANCELLED, "It was stopped before Slurm had it.")
            elif number := job.id:
                job.cancelled_at = now
                ids.append(number)
        if ids:
            self._pause_s = min(self._poll_s, _POLL_AFTER_CANCEL_S)
            with suppress(SlurmError):  # The next poll tells whether it worked.
                commands.cancel(ids)

    def _poll(self) -> None:
        for key, job in list(self.jobs.items()):
            if not os.path.exists(job.folder.path) or job.folder.status().ended_at is not None:
                del self.jobs[key]
        if not (offered := [job for job in self._live() if not job.sbatch]):
            self.fault = None
            return
        try:
            listed = commands.list_jobs()
        finally:
            self._polled_at, self._pause_s = time.monotonic(), self._poll_s
        self.fault = None
        for job in offered:
            self._take(job, listed.get(job.name))

    def _take(self, job: SlurmJob, listed: Listed | None) -> None:
        job.listed = listed or job.listed
        if listed and not listed.has_ended:
            job.gone_at, job.sighting = None, _waiting(listed)
        elif job.id:
            job.gone_at = job.gone_at or time.monotonic() + _LAST_WORDS_S
        else:
            job.unlisted_polls += 1
            if job.unlisted_polls >= _POLLS_TO_APPEAR:
                job.gone_at = time.monotonic()

    def _give_up(self) -> None:
        for job in self._live():
            if job.gone_at is not None and job.gone_at <= time.monotonic():
                with suppress(OSError):
                    job.sighting = job.ending()


def _waiting(listed: Listed) -> Alive:
    pending = listed.state == "PENDING"
    why = listed.reason if pending and listed.reason != "None" else listed.state.lower()
    start_in_s = max(0, listed.start_at - time.time()) if listed.start_at else None
    return Alive(f"Slurm job {listed.id}: {why}", start_in_s)
