"""Stops an interactive job that nobody uses, after a warning, so that its cards are freed.

A job is in use while any tunnel into it is open, or while its cards are busy; for a job without
cards, its CPU. The time is counted in memory, so a restart of the broker gives every job its whole
time again.
"""

from gpudeck.units import format_duration
from gpudeck_broker.core import actions, idle
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.tunnels import Tunnels
from gpudeck_broker.service.writer import Writer

_BUSY_CPU_PERCENT = 20
_WARNING_S = 900
_WARNING_OPENS = "Nobody is connected to this session"


class IdleShells:
    """Keeps the time since each interactive job was last in use."""

    def __init__(self, writer: Writer, tunnels: Tunnels, config: Config) -> None:
        self._writer = writer
        self._tunnels = tunnels
        self._config = config
        self._used_at: dict[int, float] = {}
        self._warned_at: dict[int, float] = {}

    async def review(self) -> None:
        """Warn of or stop the jobs whose time has come, and take back warnings that are over."""
        cluster = await self._writer.read_committed()
        attempts = cluster.attempts.values()
        jobs = {a.job.id: a.job for a in attempts if a.job.spec.request.interactive and a.is_live}
        connected = self._tunnels.take_used_jobs()
        self._used_at = {
            job.id: cluster.now
            if job.id in connected or _is_busy(cluster, job)
            else self._used_at.get(job.id, cluster.now)
            for job in jobs.values()
        }
        self._warned_at = {key: at for key, at in self._warned_at.items() if key in jobs}
        for job in jobs.values():
            if not job.cancel_wish:
                await self._review_job(job, cluster.now)

    async def _review_job(self, job: Job, now: float) -> None:
        limit_s = self._config.settings.idle.stop_shell_after_s
        notice_s = min(_WARNING_S, limit_s / 2)
        if not limit_s or now - self._used_at[job.id] < limit_s - notice_s:
            self._warned_at.pop(job.id, None)
            if job.warning and job.warning.startswith(_WARNING_OPENS):
                await self._writer.write(lambda cluster: _set_warning(cluster, job, None))
        elif job.id not in self._warned_at:
            way_back = "attach" if job.spec.request.tty else "exec"
            text = (
                f"{_WARNING_OPENS} and it is idle, so it will be stopped within "
                f"{format_duration(notice_s)}; reconnect with `gpudeck {way_back} {job.id}` to "
                "keep it."
            )
            await self._writer.write(lambda cluster: _set_warning(cluster, job, text))
            self._warned_at[job.id] = now
        elif now - self._warned_at[job.id] >= notice_s:
            await self._writer.write(lambda cluster: _stop(cluster, job, limit_s))


def _is_busy(cluster: Cluster, job: Job) -> bool:
    """Return whether a job is at work, or may be: nothing is stopped for a lack of readings."""
    return not job.live or any(_is_task_busy(cluster, each) for each in job.live.ranks)


def _is_task_busy(cluster: Cluster, attempt: Attempt) -> bool:
    worker = cluster.workers.get(attempt.task.host)
    usage = attempt.usage
    if not (worker and worker.state == "online" and attempt.started_at and usage):
        return attempt.is_live
    if attempt.task.claim.cards:
        return not idle.idle_for_s(attempt, cluster.now)
    return usage.cpu_percent is None or usage.cpu_percent >= _BUSY_CPU_PERCENT


def _set_warning(cluster: Cluster, job: Job, text: str | None) -> None:
    if job.live:
        job.warning = text
        cluster.mark_job_changed(job)
        if text:
            cluster.emit("job_idle", job, worker=job.worker, warning=text)


def _stop(cluster: Cluster, job: Job, limit_s: float) -> None:
    if job.live:
        _set_warning(cluster, job, None)
        detail = (
            f"The session was stopped after {format_duration(limit_s)} of being idle with nobody "
            "connected."
        )
        actions.cancel_jobs(cluster, [job], detail, by="broker")
