"""Makes this broker the leader of its database, and recovers after any failure.

One broker at a time holds the database's lock and serves; with PostgreSQL, others may wait as
standbys. Starting, taking over from another broker and recovering from a failed commit are the
same operation: take the lock, load the stored state, and install it in the writer.
"""

import asyncio
import logging
import os

from gpudeck.errors import GpudeckError
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.service.idempotency import IDEMPOTENCY_TTL_S
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.writer import STARTING, Writer
from gpudeck_broker.store import StoreUnavailable

log = logging.getLogger(__name__)

STANDBY = "This broker is a standby; add the leader's URL to GPUDECK_URL, after a comma."
_STOPPING = "The broker is stopping; try again shortly."
_LOAD_FAILED = "The broker cannot load its state, and keeps trying; see its log."
_CHECK_INTERVAL_S = 0.25


class Leadership:
    """Keeps the writer supplied with a cluster for as long as this broker can lead."""

    def __init__(self, writer: Writer, config: Config) -> None:
        self._writer = writer
        self._database = writer.database
        self._config = config
        self._last_loaded: Cluster | None = None
        self._logged_fault: str | None = STARTING

    async def start(self) -> None:
        """Make the first try to lead, and raise any error that waiting cannot mend.

        A shared database may yet come up or come free, so `run` keeps trying in those cases.
        """
        try:
            await self._take_over()
        except StoreUnavailable as error:
            if not self._database.shared:
                raise
            self._writer.discard(str(error))
        if self._writer.fault == STANDBY and not self._database.shared:
            raise GpudeckError(f"Another broker is using {self._database.name}; stop it first.")
        self._log_status_change()

    async def run(self) -> None:
        """Watch the database and reload whenever the writer has no cluster, until `resign`."""
        while self._writer.fault != _STOPPING:
            self._log_status_change()
            try:
                await self._check_or_recover()
            except GpudeckError as error:
                self._writer.discard(str(error))
            except Exception:
                if self._writer.fault != _LOAD_FAILED:
                    log.exception("The state could not be loaded.")
                self._writer.discard(_LOAD_FAILED)
            self._log_status_change()
            await asyncio.sleep(_CHECK_INTERVAL_S)

    async def keep_lease(self) -> None:
        """Renew the writer's lease on a shared database, which only a freeze should let expire."""
        while self._database.shared:
            try:
                await self._writer.renew_lease()
            except GpudeckError as error:
                self._writer.discard(str(error))
            await asyncio.sleep(_CHECK_INTERVAL_S)

    def resign(self) -> None:
        """Stop serving for good, which ends every open request."""
        self._writer.discard(_STOPPING)

    async def _check_or_recover(self) -> None:
        writer = self._writer
        if writer.cluster is None:
            await self._take_over()
            return
        if self._database.shared:
            await writer.run_between_commits(self._database.ping)
        if writer.fault and writer.cluster:
            writer.set_fault(await writer.run_between_commits(self._find_write_fault))

    async def _take_over(self) -> None:
        """Take the database's lock and load the cluster, or become a standby."""
        writer = self._writer
        if not await writer.run_between_commits(self._database.lead):
            writer.set_fault(STANDBY)
            self._last_loaded = None
            return
        stored = await writer.load()
        since = writer.clock() - IDEMPOTENCY_TTL_S
        records = await writer.run_between_commits(
            self._database.history.idempotency_records_since, since
        )
        cluster = await asyncio.to_thread(recover, stored, records, writer.clock(), _new_nonce)
        if self._last_loaded:
            _copy_worker_status(self._last_loaded, cluster)
        self._config.apply_policy(cluster)
        fault = None
        if self._last_loaded:
            # What made the last cluster fail, such as a full disk, may still prevent writes.
            fault = await writer.run_between_commits(self._find_write_fault)
        self._last_loaded = cluster
        writer.install(cluster, fault)

    def _find_write_fault(self) -> str | None:
        try:
            self._database.check_writable()
        except StoreUnavailable as error:
            return str(error)
        return None

    def _log_status_change(self) -> None:
        fault = self._writer.fault
        if fault != self._logged_fault:
            level = logging.INFO if fault in (None, STANDBY) else logging.ERROR
            log.log(level, "%s", fault or f"Serving from {self._database.name}.")
            self._logged_fault = fault


def _copy_worker_status(old: Cluster, new: Cluster) -> None:
    """Copy the agents' reports, which a failed commit does not affect, into a reloaded cluster."""
    for host, worker in new.workers.items():
        before = old.workers.get(host)
        if before and before.agent_id == worker.agent_id:
            worker.state = before.state
            worker.last_heartbeat = before.last_heartbeat
            worker.reading = before.reading
            worker.unknown_attempts = before.unknown_attempts
            worker.has_unreported_attempts = before.has_unreported_attempts


def _new_nonce() -> str:
    return os.urandom(5).hex()
