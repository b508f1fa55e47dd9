"""Takes the lead of the database, loads it, and does so again after any failure."""

import asyncio
import logging
import os

from gpudeck.errors import GpudeckError
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.service.idempotency import RECEIPTS_KEPT_S
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.writer import STARTING, Writer
from gpudeck_broker.store import StoreUnavailable

log = logging.getLogger(__name__)

STANDBY = "This broker is a standby; list the leader in GPUDECK_URL too, with a comma."
_STOPPING = "The broker is stopping; try again shortly."
_UNLOADABLE = "The broker cannot load its state, and keeps trying; see its log."
_CHECK_EVERY_S = 0.25


class Leadership:
    def __init__(self, writer: Writer, config: Config) -> None:
        self._writer, self._database, self._config = writer, writer.database, config
        self._last: Cluster | None = None
        self._told: str | None = STARTING

    async def start(self) -> None:
        """Raises what waiting cannot mend. A shared database may yet come up, or come free."""
        try:
            await self._take_over()
        except StoreUnavailable as error:
            if not self._database.shared:
                raise
            self._writer.drop(str(error))
        if self._writer.fault == STANDBY and not self._database.shared:
            raise GpudeckError(f"Another broker is using {self._database.name}; stop it first.")
        self._tell()

    async def run(self) -> None:
        while self._writer.fault != _STOPPING:
            self._tell()
            try:
                await self._check()
            except GpudeckError as error:
                self._writer.drop(str(error))
            except Exception:
                if self._writer.fault != _UNLOADABLE:
                    log.exception("The state could not be loaded.")
                self._writer.drop(_UNLOADABLE)
            self._tell()
            await asyncio.sleep(_CHECK_EVERY_S)

    def resign(self) -> None:
        self._writer.drop(_STOPPING)

    async def notice_freezes(self) -> None:
        while self._database.shared:
            try:
                await self._writer.renew_trust()
            except GpudeckError as error:
                self._writer.drop(str(error))
            await asyncio.sleep(_CHECK_EVERY_S)

    def configure(self, cluster: Cluster) -> None:
        settings = self._config.settings
        cluster.policy = settings.policy
        cluster.scheduler.configure(settings.policy, settings.project_caps())

    async def _check(self) -> None:
        writer = self._writer
        if writer.cluster is None:
            await self._take_over()
            return
        if self._database.shared:
            await writer.between_commits(self._database.ping)
        if writer.fault and writer.cluster:
            writer.fault = await writer.between_commits(self._write_fault)

    async def _take_over(self) -> None:
        writer = self._writer
        if not await writer.between_commits(self._database.lead):
            writer.fault, self._last = STANDBY, None
            return
        stored = await writer.between_commits(self._database.load)
        since = writer.clock() - RECEIPTS_KEPT_S
        receipts = await writer.between_commits(self._database.history.receipts_since, since)
        cluster = await asyncio.to_thread(recover, stored, receipts, writer.clock(), _nonce)
        if self._last:
            _carry_over(self._last, cluster)
        self.configure(cluster)
        fault = await writer.between_commits(self._write_fault) if self._last else None
        self._last = cluster
        writer.install(cluster, fault)

    def _write_fault(self) -> str | None:
        try:
            self._database.check_writable()
        except StoreUnavailable as error:
            return str(error)
        return None

    def _tell(self) -> None:
        fault = self._writer.fault
        if fault != self._told:
            level = logging.INFO if fault in (None, STANDBY) else logging.ERROR
            log.log(level, "%s", fault or f"Serving from {self._database.name}.")
            self._told = fault


def _carry_over(old: Cluster, new: Cluster) -> None:
    """What agents have said is still true after a failed commit."""
    for host, worker in new.workers.items():
        if (was := old.workers.get(host)) and was.agent_id == worker.agent_id:
            worker.state, worker.last_heartbeat = was.state, was.last_heartbeat
            worker.reading, worker.unknown_attempts = was.reading, was.unknown_attempts
            worker.unaccounted = was.unaccounted


def _nonce() -> str:
    return os.urandom(5).hex()
