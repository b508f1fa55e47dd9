"""Keeps the recent CPU, memory and GPU readings of attempts, hosts and cards.

Readings are held in memory, and saved downsampled every few minutes and at shutdown. An attempt's
running totals (its peaks, mean GPU utilization and idle time) are saved with them. Readings are no
part of any commit, so a crash loses the latest ones.
"""

import asyncio
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from math import isnan, nan

from gpudeck.errors import Unreachable
from gpudeck.models.agent import Heartbeat
from gpudeck.models.history import Sample
from gpudeck.models.worker import AttemptUsage
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.idle import IDLE_BELOW_PERCENT, MAX_READING_GAP_S
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.service.writer import Writer, run_in_db_thread

_Point = Sequence[float | None]
"""The values of a `Sample`'s fields in order, its time first. This is far smaller than a model."""

_FIELDS = tuple(Sample.model_fields)
_MAX_SERIES_POINTS = 240
_RECENT_HOST_POINTS = 150
_RECENT_CARD_READINGS = 30
_HOST_SAVE_INTERVAL_S = 60
_ATTEMPT_SAVE_INTERVAL_S = 300
_ATTEMPTS_PER_SAVE = 40


class _DownsampledSeries:
    """Holds samples over any length of time in a fixed amount of memory.

    When the series is full, neighbours are averaged, and each later point stands for twice as
    many readings as before.
    """

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._values = array("d")
        """The points end to end, with NaN for None."""
        self._readings_per_point = 1
        self._pending: list[_Point] = []
        for sample in samples:
            self.add([getattr(sample, name) for name in _FIELDS])

    def add(self, reading: _Point) -> None:
        self._pending.append(reading)
        if len(self._pending) >= self._readings_per_point:
            self._append(_mean_point(self._pending))
            self._pending = []
        if len(self._values) >= _MAX_SERIES_POINTS * len(_FIELDS):
            self._halve()

    def samples(self) -> list[Sample]:
        points = self._points()
        if self._pending:
            points.append(_mean_point(self._pending))
        return [_to_sample(point) for point in points]

    def _halve(self) -> None:
        points = self._points()
        self._values = array("d")
        for start in range(0, len(points), 2):
            self._append(_mean_point(points[start : start + 2]))
        self._readings_per_point *= 2

    def _append(self, point: _Point) -> None:
        self._values.extend(nan if value is None else value for value in point)

    def _points(self) -> list[_Point]:
        width = len(_FIELDS)
        values = [None if isnan(value) else value for value in self._values]
        return [values[start : start + width] for start in range(0, len(values), width)]


@dataclass(slots=True)
class CardTelemetry:
    """A card's latest utilization readings."""

    utilization: deque[float | None] = field(
        default_factory=lambda: deque(maxlen=_RECENT_CARD_READINGS)
    )
    idle_since: float | None = None
    """Since when a running job has held the card without using it."""


@dataclass(slots=True)
class _HostTelemetry:
    """A host's latest readings. The database gets their mean once in each save interval."""

    saved_until: float
    recent: deque[_Point] = field(default_factory=lambda: deque(maxlen=_RECENT_HOST_POINTS))
    cards: dict[str, CardTelemetry] = field(default_factory=dict)

    def take_unsaved(self) -> Sample | None:
        """Return the mean of the readings since the last save, and mark them as saved."""
        points = [point for point in self.recent if _time_of(point) >= self.saved_until]
        if not points:
            return None
        self.saved_until = _time_of(points[-1]) + 0.001
        return _to_sample(_mean_point(points))


@dataclass(slots=True)
class _AttemptTelemetry:
    """An attempt's readings over its whole run. Each save replaces the stored series."""

    save_at: float
    series: _DownsampledSeries = field(default_factory=_DownsampledSeries)
    includes_stored: bool = False
    """Whether the series includes what an earlier broker stored."""
    gpu_read_at: float | None = None
    """When this broker last added a reading to the attempt's mean GPU utilization."""
    gpu_measured_s: float = 0
    """How much time that mean stands for."""

    def add_to_mean(self, attempt: Attempt, percent: float, now: float) -> None:
        """Add a reading to an attempt's mean GPU utilization, weighted by the time since the last.

        A mean that an earlier broker stored stands for the attempt's whole run until now.
        """
        mean = attempt.mean_gpu_percent
        if mean is None or self.gpu_read_at is None:
            run_s = max(now - (attempt.started_at or now), 0)
            self.gpu_measured_s = min(run_s, MAX_READING_GAP_S) if mean is None else run_s
            attempt.mean_gpu_percent = percent if mean is None else mean
        elif now > self.gpu_read_at:
            # One reading says little about a long silence before it.
            elapsed_s = min(now - self.gpu_read_at, MAX_READING_GAP_S)
            self.gpu_measured_s += elapsed_s
            attempt.mean_gpu_percent = mean + (percent - mean) * elapsed_s / self.gpu_measured_s
        self.gpu_read_at = now


class Telemetry:
    """Records the readings in heartbeats, answers queries for them, and saves them."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._history = writer.database.history
        self._hosts: dict[str, _HostTelemetry] = {}
        self._attempts: dict[str, _AttemptTelemetry] = {}

    def record(self, worker: Worker, beat: Heartbeat, now: float) -> None:
        """Add a heartbeat's readings.

        Call it within `Writer.write_volatile`: it also updates the attempts' mean GPU utilization.
        """
        if worker.host not in self._hosts:
            self._hosts[worker.host] = _HostTelemetry(saved_until=now)
        host = self._hosts[worker.host]
        reading = beat.reading
        used_gb = [card.used_gb for card in reading.cards if card.used_gb is not None]
        vram_gb = sum(used_gb) if used_gb else None
        gpu_percent = _mean(card.utilization for card in reading.cards)
        host.recent.append(
            (now, reading.cpu_percent, reading.ram_used_gb, vram_gb, gpu_percent, reading.cache_gb)
        )
        _record_cards(host, worker, now)
        for usage in beat.usage:
            attempt = worker.attempts.get(usage.key)
            if attempt and attempt.started_at is not None:
                self._record_attempt(attempt, usage, now)

    def of_card(self, host: str, uuid: str) -> CardTelemetry:
        """Return a card's latest readings, which are empty if there have been none."""
        cards = self._hosts[host].cards if host in self._hosts else {}
        return cards.get(uuid) or CardTelemetry()

    async def of_attempt(self, key: str) -> list[Sample]:
        """Return an attempt's samples over its whole run."""
        if key in self._attempts:
            by_key = await self._whole_series([key])
        else:
            by_key = await run_in_db_thread(self._history.attempt_samples, [key])
        return by_key.get(key, [])

    async def of_worker(self, host: str, since: float | None, until: float | None) -> list[Sample]:
        """Return a host's samples in a period: the stored means, and then the latest readings."""
        stored = await asyncio.to_thread(self._history.worker_samples, host, since, until)
        points = self._hosts[host].recent if host in self._hosts else ()
        start = since or 0
        end = until or float("inf")
        recent = [_to_sample(point) for point in points if start <= _time_of(point) <= end]
        if not recent:
            return stored
        return [sample for sample in stored if sample.at < recent[0].at] + recent

    async def save(self, *, everything: bool = False) -> None:
        """Store the readings that are due, or at shutdown all, and forget ended attempts."""
        now = float("inf") if everything else self._writer.clock()
        due_keys = (key for key, attempt in self._attempts.items() if attempt.save_at <= now)
        keys = list(islice(due_keys, None if everything else _ATTEMPTS_PER_SAVE))
        attempt_samples = await self._whole_series(keys)
        host_samples = {}
        for name, host in self._hosts.items():
            if host.saved_until + _HOST_SAVE_INTERVAL_S <= now:
                sample = host.take_unsaved()
                if sample:
                    host_samples[name] = [sample]
        if attempt_samples or host_samples:
            open_attempts = self._writer.peek().attempts
            running = [open_attempts[key] for key in keys if key in open_attempts]
            await self._writer.run_between_commits(
                self._writer.database.save_samples, attempt_samples, host_samples, running
            )
        open_attempts = self._writer.peek().attempts
        for key in keys:
            if key in open_attempts:
                self._attempts[key].save_at = now + _ATTEMPT_SAVE_INTERVAL_S
            else:
                self._attempts.pop(key, None)

    async def store_running_totals(self) -> None:
        """Store the peaks and means of the running attempts, so that `usage` can add them up.

        Otherwise an attempt's row may be a few minutes behind.
        """

        def mark_changed(cluster: Cluster) -> None:
            for attempt in cluster.attempts.values():
                if attempt.usage:
                    cluster.mark_attempt_changed(attempt)

        if self._attempts and not self._writer.fault:
            with suppress(Unreachable):  # a full disk must not keep the older figures from a reader
                await self._writer.write(mark_changed)

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Make ended attempts due for saving, and forget deleted workers."""
        for key, attempt in changes.attempts.items():
            if attempt.finished_at is not None and key in self._attempts:
                self._attempts[key].save_at = 0
        for host, worker in changes.workers.items():
            if worker is None:
                self._hosts.pop(host, None)

    def reset(self) -> None:
        """Keep everything: readings stay true when the cluster is reloaded."""

    async def _whole_series(self, keys: list[str]) -> dict[str, list[Sample]]:
        """Return attempts' samples by key, after merging in what was stored before a restart."""
        attempts = {key: self._attempts[key] for key in keys}
        unmerged = [key for key, attempt in attempts.items() if not attempt.includes_stored]
        if unmerged:
            stored = await run_in_db_thread(self._history.attempt_samples, unmerged)
            for key, attempt in attempts.items():
                # Checked again, since another request may have merged it during the read.
                if key in stored and not attempt.includes_stored:
                    attempt.series = _DownsampledSeries([*stored[key], *attempt.series.samples()])
                attempt.includes_stored = True
        return {key: attempt.series.samples() for key, attempt in attempts.items()}

    def _record_attempt(self, attempt: Attempt, usage: AttemptUsage, now: float) -> None:
        if attempt.key not in self._attempts:
            self._attempts[attempt.key] = _AttemptTelemetry(save_at=now + _ATTEMPT_SAVE_INTERVAL_S)
        telemetry = self._attempts[attempt.key]
        percent = usage.gpu_percent
        telemetry.series.add((now, usage.cpu_percent, usage.ram_gb, usage.vram_gb, percent, None))
        if percent is not None:
            telemetry.add_to_mean(attempt, percent, now)


def _record_cards(host: _HostTelemetry, worker: Worker, now: float) -> None:
    allocated: set[str] = set()
    for attempt in worker.attempts.values():
        if attempt.started_at is not None:
            allocated.update(attempt.task.claim.cards)
    cards = worker.reading.cards
    host.cards = {card.uuid: host.cards.get(card.uuid) or CardTelemetry() for card in cards}
    for card in cards:
        telemetry = host.cards[card.uuid]
        telemetry.utilization.append(card.utilization)
        is_unused = card.utilization is not None and card.utilization < IDLE_BELOW_PERCENT
        if is_unused and card.uuid in allocated:
            telemetry.idle_since = telemetry.idle_since or now
        else:
            telemetry.idle_since = None


def _time_of(point: _Point) -> float:
    return point[0] or 0


def _mean_point(points: Sequence[_Point]) -> _Point:
    if len(points) == 1:
        return points[0]
    return [_mean(column) for column in zip(*points, strict=True)]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 3) if known else None


def _to_sample(point: _Point) -> Sample:
    return Sample.model_validate(dict(zip(_FIELDS, point, strict=True)))
