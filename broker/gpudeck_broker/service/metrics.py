"""What /metrics says. Gauges are read at a scrape, and histograms filled between requests."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client import Counter as Total
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpudeck.models.state import State
from gpudeck.units import GIB
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.core.scheduler import card_budgets
from gpudeck_broker.service.timings import start_laps
from gpudeck_broker.service.writer import Writer

_SHORT = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 60)
_LONG = (0.01, 0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)


class Metrics(Collector):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._registry = registry = CollectorRegistry()
        self._stages = Histogram(
            "gpudeck_stage_seconds",
            "The stages of a submit and of a start.",
            ["stage"],
            buckets=_SHORT,
            registry=registry,
        )
        self._waits = Histogram(
            "gpudeck_queue_wait_seconds", "From ready to placed.", buckets=_LONG, registry=registry
        )
        self._passes = Histogram(
            "gpudeck_scheduling_pass_seconds", "One pass.", buckets=_SHORT, registry=registry
        )
        self._ends = Total(
            "gpudeck_attempts_ended", "By how they went.", ["state"], registry=registry
        )
        self._submits: list[Mapping[str, float]] = []
        self._ended: list[Attempt] = []
        registry.register(self)
        writer.on_pass = self._passes.observe

    def text(self) -> bytes:
        self.catch_up()
        return generate_latest(self._registry)

    def submitted(self, laps_ms: Mapping[str, float]) -> None:
        self._submits.append(laps_ms)

    def catch_up(self) -> None:
        for attempt in self._ended:
            self._ends.labels(attempt.state).inc()
        for laps_ms in (*self._submits, *map(start_laps, self._ended)):
            for stage, ms in laps_ms.items():
                self._stages.labels(stage).observe(ms / 1000)
        self._submits, self._ended = [], []

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        for attempt in changes.new_attempts.values():
            self._waits.observe(attempt.waited_s)
        self._ended += [a for a in changes.attempts.values() if a.finished_at is not None]

    def reset(self) -> None:
        """Histograms count for the life of the process."""

    def collect(self) -> Iterator[Metric]:
        cluster = self._writer.peek()
        jobs = {(state.value,): cluster.state_counts[state] for state in State}
        yield _gauge("gpudeck_jobs", "Jobs that are kept.", ["state"], jobs)
        states = Counter(worker.state for worker in cluster.workers.values())
        workers = {(state,): states[state] for state in ("online", "stale", "offline")}
        yield _gauge("gpudeck_workers", "Known workers.", ["state"], workers)
        yield from _cards(cluster)


def _cards(cluster: Cluster) -> Iterator[Metric]:
    counts = dict.fromkeys([("free",), ("busy",), ("unavailable",)], 0)
    vram: dict[tuple[str, ...], float] = {}
    utilization: dict[tuple[str, ...], float] = {}
    for worker in cluster.workers.values():
        closed = worker.state != "online" or worker.drain_reason is not None
        for budget in card_budgets(worker, cluster.policy):
            card, place = budget.reading, (worker.host, str(budget.reading.index))
            off = closed or card.lost or card.uuid in worker.drained_cards
            counts["unavailable" if off else "free" if budget.whole else "busy",] += 1
            for kind in ("used", "reserved", "outside", "free"):
                vram[*place, kind] = round(getattr(budget, f"{kind}_gb") * GIB)
            if card.utilization is not None:
                utilization[place] = card.utilization / 100
    yield _gauge("gpudeck_cards", "Cards; a free one is wholly free.", ["state"], counts)
    yield _gauge("gpudeck_card_vram_bytes", "A card's VRAM.", ["host", "card", "kind"], vram)
    yield _gauge("gpudeck_card_utilization_ratio", "From 0 to 1.", ["host", "card"], utilization)


def _gauge(
    name: str,
    text: str,
    labels: list[str],
    values: Mapping[tuple[str], float] | Mapping[tuple[str, ...], float],
) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=labels)
    for place, value in values.items():
        gauge.add_metric(place, value)
    return gauge
