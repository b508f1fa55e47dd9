"""Builds the parts of a running broker and connects them to the writer."""

import time
from collections.abc import Callable
from pathlib import Path

from gpudeck.models.access import Caller
from gpudeck.units import GIB
from gpudeck_broker.service.agent_requests import FileRelay, Prober, SignalRelay
from gpudeck_broker.service.auth import Authenticator
from gpudeck_broker.service.background_queue import BackgroundQueue
from gpudeck_broker.service.forecasts import ForecastCache
from gpudeck_broker.service.idempotency import ResponseCache
from gpudeck_broker.service.idle_shells import IdleShells
from gpudeck_broker.service.job_metrics import JobMetricsRecorder
from gpudeck_broker.service.leadership import Leadership
from gpudeck_broker.service.logs import JobLogs
from gpudeck_broker.service.metrics import Metrics
from gpudeck_broker.service.notify import Notifier
from gpudeck_broker.service.outside_use import OutsideUseMeter
from gpudeck_broker.service.privacy import Privacy
from gpudeck_broker.service.records import Records
from gpudeck_broker.service.sessions import AgentSessions
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.stream import UpdateStream
from gpudeck_broker.service.telemetry import Telemetry
from gpudeck_broker.service.tunnels import Tunnels
from gpudeck_broker.service.views import WorkerViews
from gpudeck_broker.service.wakeups import Wakeups
from gpudeck_broker.service.writer import Writer
from gpudeck_broker.store import BlobStore, Database, LogFiles


class Broker:
    """Holds the stateful parts of a running broker.

    The operations are functions that take a `Broker`, in `submissions`, `actions`, `revisions`,
    `queries`, `hosts` and `agents`. `maintenance` runs the background tasks.
    """

    def __init__(
        self,
        config: Config,
        database: Database,
        data_dir: Path,
        admin_secret: str,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.config = config
        self.history = database.history
        self.blobs = BlobStore(
            data_dir / "blobs", max_total_bytes=lambda: config.broker.max_staged_gb * GIB
        )
        self.writer = Writer(database, clock)
        self.leadership = Leadership(self.writer, config)
        self.auth = Authenticator(self.writer, admin_secret)
        self.wakeups = Wakeups()
        self.background = BackgroundQueue()

        self.sessions = AgentSessions()
        self.probes = Prober(self.wakeups)
        self.fetches = FileRelay(self.wakeups)
        self.signals = SignalRelay(self.wakeups)
        self.tunnels = Tunnels(self.writer, self.wakeups)
        self.idle_shells = IdleShells(self.writer, self.tunnels, config)
        self.telemetry = Telemetry(self.writer)
        self.outside_use = OutsideUseMeter(self.writer)

        self.records = Records(self.writer)
        self.logs = JobLogs(LogFiles(data_dir / "logs"), self.records, self.wakeups, config)
        self.forecasts = ForecastCache(self.writer, self.background)
        self.worker_views = WorkerViews(self.telemetry, self.sessions, config)
        self.stream = UpdateStream(self.writer, self.wakeups, self.background, self.worker_views)
        self.job_metrics = JobMetricsRecorder(self.writer, self.stream)
        self.submit_responses = ResponseCache()
        self.metrics = Metrics(self.writer)
        self.notifier = Notifier(config)
        self.open_streams = 0
        """How many server-sent event responses are open. The API counts and limits them."""

        self.writer.listeners += [
            self.records,
            self.forecasts,
            self.telemetry,
            self.job_metrics,
            self.logs.pacer,
            self.submit_responses,
            self.worker_views,
            self.stream,
            self.wakeups,
            self.metrics,
            self.notifier,
        ]

    def privacy_for(self, caller: Caller) -> Privacy:
        """Return what a caller may see of other people's jobs."""
        return Privacy.of(caller, private_jobs=self.config.broker.private_jobs)

    def warnings(self) -> list[str]:
        """Return what is wrong with the broker now, as sentences for /health."""
        faults = (self.writer.fault, self.logs.fault, self.config.fault)
        return [
            *filter(None, faults),
            *self.notifier.warnings(),
            *self.sessions.rejection_warnings().values(),
        ]
