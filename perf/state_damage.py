"""The chaos run's faults that damage state or starve a process, as an admin or a job might.

Deleted state and a restore destroy what gpudeck knows of a job, so that job may end without its
true result. `StateDamage` notes which jobs those are. They must still start at most once, share
no card and leave no process, and what there is of their logs must be right.
"""

import random
import resource
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

import psutil
from harness.fleet import Fleet
from harness.processes import GpudeckProcess
from harness.waiting import until

from gpudeck import Job
from gpudeck.models.state import LIVE_STATES
from gpudeck_agent.supervisor.journal import STATUS_FILE, read_status
from gpudeck_broker.store.backup import back_up, restore

_FEW_OPEN_FILES = 64
_HALF_SAVED_S = 0.5


def all_jobs(fleet: Fleet) -> Iterator[Job]:
    for offset in range(0, fleet.client.jobs(limit=0).total, 1000):
        yield from fleet.client.jobs(limit=1000, offset=offset).jobs


class StateDamage:
    """Damages a fleet whose jobs keep their records in `records`."""

    def __init__(self, fleet: Fleet, records: Path, rng: random.Random) -> None:
        self._fleet, self._records, self._rng = fleet, records, rng
        self._backup = fleet.folder / "backup"
        self._config_changes: set[str] = set()
        self.damaged_ids: set[int] = set()
        """The jobs that may end as orphaned, since the record of their attempt was destroyed."""
        self.abandoned_names: set[str] = set()
        """The jobs that a restore lost, or left held although they had run."""

    # An agent's state

    def delete_attempts(self, agent: GpudeckProcess) -> None:
        """Kill an agent and delete its `attempts` folder."""
        agent.kill()
        self.damaged_ids.update(map(_job_id, _attempt_folders([agent])))
        for folder in agent.home.state_dir.glob("agents/*/attempts"):
            shutil.rmtree(folder, ignore_errors=True)  # a supervisor may be adding a file

    def empty_status(self, agent: GpudeckProcess) -> None:
        """Kill an agent and empty the status file of one of its attempts."""
        agent.kill()
        folders = _attempt_folders([agent])
        if folders:
            folder = self._rng.choice(folders)
            self.damaged_ids.add(_job_id(folder))
            (folder / STATUS_FILE).write_bytes(b"")

    def has_attempts(self, agent: GpudeckProcess) -> bool:
        return bool(_attempt_folders([agent]))

    def restart_with_few_files(self, agent: GpudeckProcess) -> None:
        """Restart an agent under a hard limit on open files, which lasts until its next start."""
        limit = (_FEW_OPEN_FILES, _FEW_OPEN_FILES)
        resource.prlimit(agent.restart().pid, resource.RLIMIT_NOFILE, limit)

    def stop_supervisor(self) -> bool:
        """Send SIGSTOP to the supervisor of a running job, and return whether there was one."""
        for folder in _attempt_folders(self._fleet.agents):
            status = read_status(str(folder))
            if not status.supervisor or status.ended_at is not None:
                continue
            with suppress(psutil.Error):
                supervisor = psutil.Process(status.supervisor)
                if supervisor.environ().get("TEST_FLEET") != str(self._fleet.folder):
                    continue
                supervisor.suspend()
                status = read_status(str(folder))
                if status.supervisor and status.ended_at is None:
                    return True
                supervisor.resume()  # its job ended meanwhile
        return False

    # The broker's state

    def half_save_config(self, broker: GpudeckProcess) -> None:
        """Leave config.toml empty or cut short at a line for a moment, as a slow save does."""
        file = broker.home.config_file
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(lines[: self._rng.randrange(len(lines))]))
        time.sleep(_HALF_SAVED_S)
        file.write_text("".join(lines))

    def config_changes(self) -> set[str]:
        """Return the changes that a broker has made to its rules, of which there should be none."""
        self._config_changes.update(map(str, self._fleet.client.events(event="config_changed")))
        return self._config_changes

    def back_up(self) -> None:
        """Take a backup of a SQLite broker, even a busy one."""
        shutil.rmtree(self._backup, ignore_errors=True)
        back_up(*self._storage(), self._backup, logs=False)

    def restore(self, submitted_names: Collection[str]) -> None:
        """Replace the broker's database with the backup, and settle the held jobs as an admin."""
        fleet = self._fleet
        self.config_changes()
        fleet.broker.kill()
        for file in fleet.broker.home.broker_dir.glob("gpudeck.db*"):
            file.unlink()
        restore(self._backup, *self._storage(), hold=True)
        self.damaged_ids.update(self._jobs_with_attempts())
        fleet.broker.start()
        until(self._every_agent_has_reported, 120)
        jobs = list(all_jobs(fleet))
        self._abandon(set(submitted_names) - {job.name for job in jobs})
        for job in (job for job in jobs if job.held):
            if self._may_have_run(job):
                self._abandon({job.name or ""})
                fleet.client.cancel(job.id)
            else:
                fleet.client.release(job.id)

    def _storage(self) -> tuple[str, Path]:
        folder = self._fleet.broker.home.broker_dir
        return f"sqlite:///{folder}/gpudeck.db", folder

    def _jobs_with_attempts(self) -> list[int]:
        """Return the jobs that had a host at the time of the backup."""
        with closing(sqlite3.connect(self._backup / "gpudeck.db")) as database:
            rows = database.execute("SELECT id FROM jobs WHERE state IN ('assigned', 'running')")
            return [job_id for (job_id,) in rows]

    def _every_agent_has_reported(self) -> bool:
        client = self._fleet.client
        if any(worker.state != "online" for worker in client.workers()):
            return False
        jobs = client.jobs(states=LIVE_STATES, limit=1000).jobs
        return not any(job.held and job.state != "queued" for job in jobs)

    def _may_have_run(self, job: Job) -> bool:
        is_on_a_host = job.id in map(_job_id, _attempt_folders(self._fleet.agents))
        return is_on_a_host or any(self._records.glob(f"{job.name}-*.starts"))

    def _abandon(self, names: set[str]) -> None:
        """Tell the ranks of these jobs, which no broker will stop, to wait for nothing."""
        for name in names - self.abandoned_names:
            (self._records / f"{name}.abandoned").touch()
        self.abandoned_names |= names


def _attempt_folders(agents: Collection[GpudeckProcess]) -> list[Path]:
    folders: list[Path] = []
    for agent in agents:
        folders += agent.home.state_dir.glob("agents/*/attempts/[0-9]*")
    return sorted(folders)


def _job_id(folder: Path) -> int:
    return int(folder.name.partition(".")[0])
