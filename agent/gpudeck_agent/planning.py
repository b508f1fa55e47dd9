"""Turns an assignment into what its supervisor is told."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpudeck.models.agent import Assignment
from gpudeck.models.worker import CardReading
from gpudeck_agent.files.places import JobPlaces
from gpudeck_agent.files.snapshot import map_to_copy
from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.readings import visible_devices
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.stopping import torchrun_settings


@dataclass(frozen=True)
class Planner:
    places: JobPlaces
    tmp_root: str
    doorbell: str
    cards: Callable[[], Sequence[CardReading]]

    def plan(self, folder: AttemptFolder, assignment: Assignment, staged_cwd: str | None) -> Plan:
        checkpoints = self.places.checkpoints(assignment.job_key)
        cwd = staged_cwd or _expanded(assignment.cwd)
        private = self.places.work(assignment.job_key)
        # Short, since the path of a socket in it may have about 100 bytes.
        tmp_dir = f"{self.tmp_root}/gpudeck-{assignment.job_id}-{os.urandom(4).hex()}"
        return Plan(
            folder=folder.path,
            cmd=assignment.cmd,
            cwd=cwd or private,
            env=self._env(assignment, checkpoints, tmp_dir),
            log_cap_bytes=assignment.log_cap_bytes,
            grace_s=assignment.grace_s,
            max_wall_s=assignment.max_wall_s,
            warn_signal=assignment.warn_signal,
            warn_before_s=assignment.warn_before_s,
            idle_timeout_s=assignment.idle_timeout_s,
            python_environment=assignment.python_environment,
            umask=assignment.umask,
            rlimits=assignment.rlimits,
            nice=assignment.nice,
            notice=self.places.resume_warning(assignment),
            stdin=_expanded(assignment.stdin),
            stdout=_expanded(assignment.stdout),
            stderr=_expanded(assignment.stderr),
            append=assignment.attempt > 0 or assignment.resumes,
            make_dirs=[checkpoints, private] if staged_cwd or not cwd else [checkpoints],
            tmp_dir=tmp_dir,
            doorbell=self.doorbell,
        )

    def _env(self, assignment: Assignment, checkpoints: str, tmp_dir: str) -> dict[str, str]:
        own = assignment.env
        if assignment.snapshot_root and assignment.manifest:
            own = map_to_copy(own, assignment.snapshot_root, self.places.work(assignment.job_key))
        env = {
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": tmp_dir,
            **torchrun_settings(assignment.grace_s),
            **own,
            "GPUDECK_JOB_ID": str(assignment.job_id),
            "GPUDECK_ATTEMPT": str(assignment.attempt),
            "GPUDECK_CHECKPOINT_DIR": checkpoints,
            "CUDA_VISIBLE_DEVICES": visible_devices(assignment.claim, self.cards()),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        }
        if assignment.array_index is not None:
            env["GPUDECK_ARRAY_INDEX"] = str(assignment.array_index)
        return env


def _expanded(path: str | None) -> str | None:
    return path and os.path.expanduser(path)
