"""The parts of a running broker. What it does is in the modules that take one as an argument."""

import time
from collections.abc import Callable
from pathlib import Path

from gpudeck_broker.service.agent_requests import Fetches, Probes, SignalRelay
from gpudeck_broker.service.auth import Access
from gpudeck_broker.service.forecasts import Forecasts
from gpudeck_broker.service.idempotency import FirstAnswers
from gpudeck_broker.service.leadership import Leadership
from gpudeck_broker.service.logs import Logs
from gpudeck_broker.service.metrics import Metrics
from gpudeck_broker.service.notify import Notifier
from gpudeck_broker.service.records import Records
from gpudeck_broker.service.sessions import Sessions
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.stream import Stream
from gpudeck_broker.service.telemetry import Telemetry
from gpudeck_broker.service.views import WorkerViews
from gpudeck_broker.service.wakeups import Wakeups
from gpudeck_broker.service.writer import Writer
from gpudeck_broker.store import Blobs, Database, LogFiles


class Broker:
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
        self.blobs = Blobs(data_dir / "blobs")
        self.writer = Writer(database, clock)
        self.leadership = Leadership(self.writer, config)
        self.access = Access(self.writer, admin_secret)
        self.wakeups = Wakeups()
        self.sessions = Sessions()
        self.probes = Probes(self.wakeups)
        self.fetches = Fetches(self.wakeups)
        self.signals = SignalRelay(self.wakeups)
        self.records = Records(self.writer)
        self.logs = Logs(LogFiles(data_dir / "logs"), self.records, self.wakeups)
        self.forecasts = Forecasts(self.writer)
        self.telemetry = Telemetry(self.writer)
        self.worker_views = WorkerViews(self.telemetry, self.sessions, config)
        self.stream = Stream(self.writer, self.wakeups, self.worker_views)
        self.metrics = Metrics(self.writer)
        self.notifier = Notifier(config)
        self.first_answers = FirstAnswers()
        self.open_streams = 0
        self.writer.listeners += [
            self.records,
            self.forecasts,
            self.telemetry,
            self.worker_views,
            self.stream,
            self.wakeups,
            self.metrics,
            self.notifier,
        ]

    def warnings(self) -> list[str]:
        faults = (self.writer.fault, self.logs.fault, self.config.fault)
        return [
            *filter(None, faults),
            *self.notifier.warnings(),
            *self.sessions.turned_away().values(),
        ]
