"""The broker's tables in config.toml, read again whenever the file changes."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import BaseModel, Field

from gpudeck.config import ConfigFile
from gpudeck.connection import DEFAULT_PORT
from gpudeck.errors import GpudeckError
from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Gib, Seconds, TimeLimit
from gpudeck_broker.core.presets import Presets, Profile, Project
from gpudeck_broker.core.scheduler import Policy

log = logging.getLogger(__name__)

M = TypeVar("M", bound=BaseModel)
Occasion = Literal["job_ended", "array_ended", "worker_lost"]

_DAY = 86400


class BrokerSettings(StrictModel):
    host: str = "127.0.0.1"
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    db: str | None = None
    data_dir: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    stale_after_s: TimeLimit = 15
    offline_after_s: TimeLimit = 60
    give_up_after_s: TimeLimit = _DAY
    idle_card_after_s: Seconds = 300

    max_queued_jobs: int = Field(500_000, ge=1)
    max_streams: int = Field(500, ge=1)
    log_cap_gb: Gib = Field(8, gt=0)

    keep_env_s: Seconds = 7 * _DAY
    keep_files_s: Seconds = 7 * _DAY
    keep_logs_s: Seconds = 90 * _DAY
    keep_jobs_s: Seconds | None = None


class Target(StrictModel):
    """One `[notify.NAME]` table. An empty list of owners or projects means all."""

    url: str = Field(min_length=1)
    events: list[Occasion] = ["job_ended", "array_ended", "worker_lost"]
    only_failures: bool = False
    owners: list[str] = []
    projects: list[str] = []


@dataclass(frozen=True)
class Settings:
    broker: BrokerSettings
    policy: Policy
    presets: Presets
    notify: dict[str, Target]

    @classmethod
    def read(cls, path: Path) -> Self:
        file = ConfigFile.read(path)
        presets = Presets(_named(file, Project, "projects"), _named(file, Profile, "profiles"))
        return cls(
            file.table(BrokerSettings, "broker"),
            file.table(Policy, "scheduling"),
            presets,
            _named(file, Target, "notify"),
        )

    def project_caps(self) -> dict[str, int]:
        projects = self.presets.projects.items()
        return {name: p.max_gpus for name, p in projects if p.max_gpus is not None}


class Config:
    """The settings in force. A bad file leaves them as they were, and `fault` says why."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = self._stamp()
        self.settings = Settings.read(path)
        self.fault: str | None = None

    @property
    def broker(self) -> BrokerSettings:
        return self.settings.broker

    def reload(self) -> bool:
        """Whether new settings are in force."""
        stamp = self._stamp()
        # An editor that saves by renaming or truncating leaves no file for a moment.
        vanished = stamp is None or stamp[1] == 0
        if stamp == self._seen:
            return False
        if vanished and self._seen != (0, 0):
            self._seen = (0, 0)
            return False
        self._seen = stamp
        try:
            self.settings, self.fault = Settings.read(self._path), None
        except GpudeckError as error:
            self.fault = f"{error} The earlier settings stay in force."
            log.warning("%s", self.fault)
            return False
        log.info("Read %s again.", self._path)
        return True

    def _stamp(self) -> tuple[int, int] | None:
        try:
            found = self._path.stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_size


def _named(file: ConfigFile, model: type[M], table: str) -> dict[str, M]:
    return {name: file.table(model, table, name) for name in file.values.get(table, {})}
