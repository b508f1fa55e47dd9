"""Measures the broker: the time that each stage of a submit and a start takes, and /metrics.

The same stage timings are shown for one job, as a tree, and for all jobs, as Prometheus histograms.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter

import prometheus_client
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpudeck.models.state import State
from gpudeck.units import GIB
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.scheduler import card_budgets
from gpudeck_broker.core.submit_timings import SUBMIT_STAGES, SubmitTimings
from gpudeck_broker.core.workers import card_availability
from gpudeck_broker.service.views import View
from gpudeck_broker.service.writer import Writer

_AGENT_STAGES = ("get files", "stage files", "get inputs", "get the image", "spawn")
_START_STAGES = ("queue wait", "dispatch", *_AGENT_STAGES, "first output")

_SHORT_BUCKETS_S = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 60)
_LONG_BUCKETS_S = (0.01, 0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)

_GaugeValues = dict[tuple[str, ...], float]
"""A gauge's values, each under the values of its labels."""


class Stopwatch:
    """Times the stages of one submit as they pass."""

    def __init__(self) -> None:
        self.timings = SubmitTimings()
        self._lap_began = perf_counter()

    def lap(self, stage: str) -> None:
        """Count the time since the last lap as the given stage."""
        now = perf_counter()
        self.timings.record(stage, (now - self._lap_began) * 1000)
        self._lap_began = now


def build_timing_tree(job: Job, attempt: Attempt | None, now: float) -> list[View]:
    """Return the stages of a job's submit and of an attempt's start, and the time that it ran."""
    laps_ms = job.spec.timings.by_stage()
    if attempt:
        laps_ms |= attempt.timings_ms | _start_laps_ms(attempt)
    else:
        waited_s = (job.finished_at or now) - (job.ready_at or job.submitted_at)
        laps_ms["queue wait"] = max(0, waited_s) * 1000
    tree = [
        timing_branch("submit", SUBMIT_STAGES, laps_ms),
        timing_branch("start", _START_STAGES, laps_ms),
    ]
    if attempt and attempt.started_at is not None:
        ran_s = (attempt.finished_at or now) - attempt.started_at
        tree.append(_timing_leaf("run", max(0, ran_s) * 1000))
    return tree


def timing_branch(name: str, stages: Iterable[str], laps_ms: Mapping[str, float]) -> View:
    """Return a node of a timing tree, with a child for each of the stages that has a lap."""
    children = [_timing_leaf(stage, laps_ms[stage]) for stage in stages if stage in laps_ms]
    total_ms = sum(child["ms"] for child in children)
    return {"name": name, "ms": round(total_ms, 3), "children": children}


def _timing_leaf(name: str, ms: float) -> View:
    return {"name": name, "ms": round(ms, 3), "children": []}


def _start_laps_ms(attempt: Attempt) -> dict[str, float]:
    """Return the stages of a start. Dispatch is the time that the agent's stages leave over."""
    laps_ms = {name: ms for name, ms in attempt.timings_ms.items() if name in _START_STAGES}
    laps_ms["queue wait"] = attempt.waited_s * 1000
    if attempt.started_at is not None:
        start_ms = (attempt.started_at - attempt.assigned_at) * 1000
        agent_ms = sum(laps_ms.get(name, 0) for name in _AGENT_STAGES)
        laps_ms["dispatch"] = max(0, start_ms - agent_ms)
    return laps_ms


class Metrics(Collector):
    """The broker's Prometheus metrics.

    Gauges are read from the cluster at each scrape. Stage timings are only noted while a request
    is served, and `flush` moves them into the histograms between requests.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._registry = CollectorRegistry()
        self._stage_seconds = Histogram(
            "gpudeck_stage_seconds",
            "Time spent in each stage of a submission or a job's start.",
            ["stage"],
            buckets=_SHORT_BUCKETS_S,
            registry=self._registry,
        )
        self._queue_wait_seconds = Histogram(
            "gpudeck_queue_wait_seconds",
            "Time from when a job is ready to run until it is given a host.",
            buckets=_LONG_BUCKETS_S,
            registry=self._registry,
        )
        self._pass_seconds = Histogram(
            "gpudeck_scheduling_pass_seconds",
            "The duration of one scheduling pass.",
            buckets=_SHORT_BUCKETS_S,
            registry=self._registry,
        )
        self._attempts_ended = prometheus_client.Counter(
            "gpudeck_attempts_ended",
            "Attempts that have ended, by final state.",
            ["state"],
            registry=self._registry,
        )
        self._unflushed_submits: list[Mapping[str, float]] = []
        self._unflushed_attempts: list[Attempt] = []
        self._registry.register(self)
        writer.on_pass = self._pass_seconds.observe

    def render(self) -> bytes:
        """Return every metric in Prometheus's text format."""
        self.flush()
        return generate_latest(self._registry)

    def record_submit(self, laps_ms: Mapping[str, float]) -> None:
        """Note the stage timings of a finished submit."""
        self._unflushed_submits.append(laps_ms)

    def flush(self) -> None:
        """Count the submits and the ended attempts that have been noted since the last flush."""
        for attempt in self._unflushed_attempts:
            self._attempts_ended.labels(attempt.state).inc()
        for laps_ms in (*self._unflushed_submits, *map(_start_laps_ms, self._unflushed_attempts)):
            for stage, ms in laps_ms.items():
                self._stage_seconds.labels(stage).observe(ms / 1000)
        self._unflushed_submits.clear()
        self._unflushed_attempts.clear()

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Count the waits of new attempts, and note the attempts that have ended."""
        for attempt in changes.new_attempts.values():
            if not attempt.task.rank:
                self._queue_wait_seconds.observe(attempt.waited_s)
        for attempt in changes.attempts.values():
            if attempt.finished_at is not None:
                self._unflushed_attempts.append(attempt)

    def reset(self) -> None:
        """Keep everything: histograms count for the life of the process."""

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges. The registry calls this at each scrape."""
        cluster = self._writer.peek()
        jobs = {state.value: cluster.state_counts[state] for state in State}
        yield _gauge_by_state("gpudeck_jobs", "Jobs in the database, by state.", jobs)
        counts = Counter(worker.state for worker in cluster.workers.values())
        workers = {
            "online": counts["online"],
            "stale": counts["stale"],
            "offline": counts["offline"],
        }
        yield _gauge_by_state("gpudeck_workers", "Known workers, by state.", workers)
        yield from _card_gauges(cluster)


def _card_gauges(cluster: Cluster) -> Iterator[Metric]:
    counts = {"free": 0, "busy": 0, "unavailable": 0}
    vram_bytes: _GaugeValues = {}
    utilization: _GaugeValues = {}
    for worker in cluster.workers.values():
        for budget in card_budgets(worker, cluster.policy):
            card = budget.reading
            availability = card_availability(worker, budget)
            counts[{"free": "free", "in_use": "busy"}.get(availability, "unavailable")] += 1
            labels = (worker.host, str(card.index))
            vram_bytes[*labels, "used"] = round(budget.used_gb * GIB)
            vram_bytes[*labels, "reserved"] = round(budget.reserved_gb * GIB)
            vram_bytes[*labels, "outside"] = round(budget.outside_gb * GIB)
            vram_bytes[*labels, "free"] = round(budget.free_gb * GIB)
            if card.utilization is not None:
                utilization[labels] = card.utilization / 100
    yield _gauge_by_state(
        "gpudeck_cards", "GPUs by state; a GPU is free only if all of it is free.", counts
    )
    yield _gauge("gpudeck_card_vram_bytes", "A card's VRAM.", ["host", "card", "kind"], vram_bytes)
    yield _gauge(
        "gpudeck_card_utilization_ratio",
        "A GPU's utilization, from 0 to 1.",
        ["host", "card"],
        utilization,
    )


def _gauge_by_state(name: str, description: str, counts: Mapping[str, int]) -> Metric:
    values: _GaugeValues = {(state,): count for state, count in counts.items()}
    return _gauge(name, description, ["state"], values)


def _gauge(name: str, description: str, label_names: list[str], values: _GaugeValues) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=label_names)
    for labels, value in values.items():
        gauge.add_metric(labels, value)
    return gauge
