"""Keeps the demo's queue busy, and never lets it grow."""

import os
import shutil
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import private_folder
from gpudeck.models.request import JobRequest
from gpudeck.models.state import LIVE_STATES
from gpudeck_cli.demo import samples
from gpudeck_cli.demo.parts import PARTS, Part

_LOOK_EVERY_S = 3


class Director:
    def __init__(self, broker: Connection, folder: Path, pace: float) -> None:
        self._admin = client_of(broker)
        self._pace = pace
        self._work = _furnish(folder / "work")
        self._people = {
            owner: client_of(Connection(broker.urls, self._admin.create_token(owner).secret))
            for owner in sorted({part.owner for part in PARTS})
        }
        self._turns: Counter[int] = Counter()
        self._ids: dict[int, list[int]] = {}
        self._last_seen: dict[int, float] = {}

    def open(self) -> None:
        for at, part in enumerate(PARTS):
            if not part.follows:
                self._submit(at)

    def carry_on(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY_S / self._pace)
            with suppress(GpudeckError):  # whoever tries the demo may revoke or delete anything
                self._bring_back_ended()

    def _bring_back_ended(self) -> None:
        live = {job.id for job in self._admin.jobs(states=LIVE_STATES, limit=500).jobs}
        now = time.monotonic()
        for at, ids in self._ids.items():
            if live.intersection(ids):
                self._last_seen[at] = now
            elif now > self._last_seen[at] + PARTS[at].rest_s / self._pace:
                self._submit(at)

    def _submit(self, at: int) -> None:
        self._last_seen[at] = time.monotonic()
        ids = self._send(at, [])
        if at + 1 < len(PARTS) and PARTS[at + 1].follows:
            ids += self._send(at + 1, ids)
        self._ids[at] = ids

    def _send(self, at: int, parents: list[int]) -> list[int]:
        part, client = PARTS[at], self._people[PARTS[at].owner]
        command = part.commands[self._turns[at] % len(part.commands)]
        self._turns[at] += 1
        request = JobRequest(
            cmd=["python", *command.split()],
            cwd=str(self._work),
            env=self._env(part),
            depends_on=[*parents],
            **part.fields,
        )
        if request.array_count:
            return client.submit_array(request).job_ids
        return [client.submit(request).id]

    def _env(self, part: Part) -> dict[str, str]:
        return {
            "PATH": f"{self._work / 'bin'}{os.pathsep}{os.defpath}",
            "PYTHONUTF8": "1",
            samples.SECONDS: str(part.seconds / self._pace),
            "GPUDECK_SIMULATE_VRAM_GB": str(part.vram_used_gb),
            "GPUDECK_SIMULATE_UTILIZATION": str(part.gpu_percent),
            "GPUDECK_SIMULATE_DELAY_S": str(2 / self._pace),
        }


def _furnish(work: Path) -> Path:
    (private_folder(work / "bin") / "python").symlink_to(sys.executable)
    for name in samples.PROGRAMS:
        shutil.copyfile(samples.__file__, work / f"{name}.py")
    return work
