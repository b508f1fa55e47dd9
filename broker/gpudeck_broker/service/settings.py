"""Reads the broker's tables in config.toml, and again whenever the file changes."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field

from gpudeck.config import ConfigFile
from gpudeck.connection import DEFAULT_PORT
from gpudeck.errors import GpudeckError
from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Gib, Seconds, TimeLimit
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.idle import IdlePolicy
from gpudeck_broker.core.presets import Presets, Profile, Project
from gpudeck_broker.core.rules import Limits
from gpudeck_broker.core.scheduler import Policy

log = logging.getLogger(__name__)

M = TypeVar("M", bound=BaseModel)
NotifyEvent = Literal[
    "job_ended",
    "job_nan",
    "array_ended",
    "worker_lost",
    "outside_use",
    "gpu_faulty",
    "job_idle",
    "booking",
]

_DAY_S = 86400


class BrokerSettings(StrictModel):
    """The `[broker]` table: where the broker listens and stores, its limits, and retention."""

    host: str = "127.0.0.1"
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    db: str | None = None
    data_dir: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    stale_after_s: TimeLimit = 15
    offline_after_s: TimeLimit = 60
    give_up_after_s: TimeLimit = _DAY_S
    idle_card_after_s: Seconds = 300

    max_queued_jobs: int = Field(500_000, ge=1)
    max_streams: int = Field(500, ge=1)
    log_cap_gb: Gib = Field(8, gt=0)
    max_staged_gb: Gib = Field(200, gt=0)
    max_transfer_gb: Gib = Field(100, gt=0)

    private_jobs: bool = False

    keep_env_s: Seconds = 7 * _DAY_S
    keep_files_s: Seconds = 7 * _DAY_S
    keep_logs_s: Seconds = 90 * _DAY_S
    keep_jobs_s: Seconds | None = None


class NotifyTable(StrictModel):
    """One `[notify.NAME]` table. An empty list of owners or projects means all."""

    url: str = Field(min_length=1)
    events: list[NotifyEvent] = [
        "job_ended",
        "job_nan",
        "array_ended",
        "worker_lost",
        "gpu_faulty",
        "job_idle",
        "booking",
    ]
    only_failures: bool = False
    owners: list[str] = []
    projects: list[str] = []


@dataclass(frozen=True)
class Settings:
    """All that the broker reads from one version of config.toml."""

    broker: BrokerSettings
    policy: Policy
    idle: IdlePolicy
    presets: Presets
    limits: Limits
    notify: dict[str, NotifyTable]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate the file. An error names the line and the key."""
        file = ConfigFile.read(path)
        projects = _named_tables(file, Project, "projects")
        profiles = _named_tables(file, Profile, "profiles")
        return cls(
            broker=file.table(BrokerSettings, "broker"),
            policy=file.table(Policy, "scheduling"),
            idle=file.table(IdlePolicy, "idle"),
            presets=Presets(projects, profiles),
            limits=file.table(Limits, "limits"),
            notify=_named_tables(file, NotifyTable, "notify"),
        )

    def changes_since(self, before: Self) -> dict[str, dict[str, Any]]:
        """Return the old and the new value of each rule that differs, for the event log."""
        old, new = before._rules(), self._rules()
        changed = (key for key in old | new if old.get(key) != new.get(key))
        return {key: {"from": old.get(key), "to": new.get(key)} for key in changed}

    def _rules(self) -> dict[str, Any]:
        """Return the settings that bind users, by dotted key. None of them can hold a secret."""
        tables = {
            "broker": self.broker.model_dump(include={"private_jobs"}),
            "limits": self.limits.model_dump(),
            "scheduling": self.policy.model_dump(),
        }
        for name, project in self.presets.projects.items():
            tables[f"projects.{name}"] = project.model_dump(exclude={"defaults"})
        return {f"{name}.{key}": table[key] for name, table in tables.items() for key in table}

    def project_caps(self) -> dict[str, int]:
        """Return the GPU limit of each project that has one."""
        return {
            name: project.max_gpus
            for name, project in self.presets.projects.items()
            if project.max_gpus is not None
        }


class _FileVersion(NamedTuple):
    """What tells one saved version of a file from the next."""

    modified_ns: int
    size: int


SETTLE_S = 1.5
"""How long a changed file must stay as it is before it is used."""


class Config:
    """Holds the settings in force. A bad file changes no setting, and `fault` says why."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path = path
        self._clock = clock
        self._version_read = self._version_seen = self._file_version()
        self._seen_since = clock()
        self.settings = Settings.read(path)
        self.fault: str | None = None

    @property
    def broker(self) -> BrokerSettings:
        return self.settings.broker

    def apply_policy(self, cluster: Cluster) -> None:
        """Give a cluster the scheduling policy and the project limits in force."""
        cluster.policy = self.settings.policy
        cluster.scheduler.configure(self.settings.policy, self.settings.project_caps())

    def reload(self) -> bool:
        """Read the file again if it has changed, and return whether new settings are in force.

        A file that is being saved may be missing, empty or cut short, and still be valid TOML that
        lifts every limit. So a version is used only once it has stayed the same for `SETTLE_S`.
        """
        version = self._file_version()
        if version != self._version_seen:
            self._version_seen, self._seen_since = version, self._clock()
            return False
        if version == self._version_read or self._clock() - self._seen_since < SETTLE_S:
            return False
        self._version_read = version
        try:
            settings = Settings.read(self._path)
        except GpudeckError as error:
            self.fault = f"{error} The earlier settings stay in force."
            log.warning("%s", self.fault)
            return False
        if self._file_version() != version:  # another save began during the read
            return False
        self.settings = settings
        self.fault = None
        log.info("Read %s again.", self._path)
        return True

    def _file_version(self) -> _FileVersion | None:
        try:
            stat = self._path.stat()
        except OSError:
            return None
        return _FileVersion(stat.st_mtime_ns, stat.st_size)


def _named_tables(file: ConfigFile, model: type[M], table: str) -> dict[str, M]:
    """Return by name the tables that are headed `[TABLE.NAME]`."""
    return {name: file.table(model, table, name) for name in file.values.get(table, {})}
