"""Recent readings of attempts, hosts and cards. They are stored thinned, apart from commits.

Samples over any length of time in a fixed amount of memory.
"""

import asyncio
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import isnan, nan

from gpudeck.models.agent import Heartbeat
from gpudeck.models.history import Sample
from gpudeck.models.worker import AttemptUsage
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.service.writer import Writer, run_in_db_thread

FIELDS = tuple(Sample.model_fields)
MOST_POINTS = 240

Point = Sequence[float | None]
"""The fields of a `Sample`, in order."""

_WIDTH = len(FIELDS)


class Series:
    """When it is full, neighbours are averaged and each later point stands for twice as many."""

    def __init__(self, earlier: Iterable[Sample] = ()) -> None:
        self._values = array("d")
        self._stride = 1
        self._gathered: list[Point] = []
        for sample in earlier:
            self.add([getattr(sample, name) for name in FIELDS])

    def add(self, point: Point) -> None:
        self._gathered.append(point)
        if len(self._gathered) >= self._stride:
            self._append(mean(self._gathered))
            self._gathered = []
        if len(self._values) >= MOST_POINTS * _WIDTH:
            points, self._values = self._points(), array("d")
            for at in range(0, len(points), 2):
                self._append(mean(points[at : at + 2]))
            self._stride *= 2

    def samples(self) -> list[Sample]:
        last = [mean(self._gathered)] if self._gathered else []
        return [as_sample(point) for point in (*self._points(), *last)]

    def _append(self, point: Point) -> None:
        self._values.extend(nan if value is None else value for value in point)

    def _points(self) -> list[Point]:
        values = [None if isnan(value) else value for value in self._values]
        return [values[at : at + _WIDTH] for at in range(0, len(values), _WIDTH)]


def mean(points: Sequence[Point]) -> Point:
    if len(points) == 1:
        return points[0]
    return [mean_of(column) for column in zip(*points, strict=True)]


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 3) if known else None


def as_sample(point: Point) -> Sample:
    return Sample.model_validate(dict(zip(FIELDS, point, strict=True)))


_IDLE_PERCENT = 2
_HOST_SAVED_EVERY_S = 60
_ATTEMPT_SAVED_EVERY_S = 300
_ATTEMPTS_PER_SAVE = 40


@dataclass(slots=True)
class CardTrack:
    utilization: deque[float | None] = field(default_factory=lambda: deque(maxlen=30))
    idle_since: float | None = None


@dataclass(slots=True)
class _HostTrack:
    saved_at: float
    recent: deque[Point] = field(default_factory=lambda: deque(maxlen=150))
    cards: dict[str, CardTrack] = field(default_factory=dict)


@dataclass(slots=True)
class _AttemptTrack:
    save_at: float
    series: Series = field(default_factory=Series)
    joined: bool = False
    """Whether the series includes what an earlier broker stored."""
    gpu_readings: int = 0


class Telemetry:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._history = writer, writer.database.history
        self._hosts: dict[str, _HostTrack] = {}
        self._attempts: dict[str, _AttemptTrack] = {}

    def record(self, worker: Worker, beat: Heartbeat, now: float) -> None:
        reading, cards = beat.reading, beat.reading.cards
        track = self._hosts.get(worker.host) or self._hosts.setdefault(worker.host, _HostTrack(now))
        used = [card.used_gb for card in cards if card.used_gb is not None]
        vram_gb, busy = sum(used) if used else None, mean_of(card.utilization for card in cards)
        host = reading.cpu_percent, reading.ram_used_gb
        track.recent.append((now, *host, vram_gb, busy, reading.cache_gb))
        _record_cards(track, worker, now)
        for usage in beat.usage:
            if (attempt := worker.attempts.get(usage.key)) and attempt.started_at is not None:
                self._record_attempt(attempt, usage, now)

    def card(self, host: str, uuid: str) -> CardTrack:
        track = self._hosts.get(host)
        return (track and track.cards.get(uuid)) or CardTrack()

    async def of_attempt(self, key: str) -> list[Sample]:
        if key in self._attempts:
            return (await self._joined([key]))[key]
        return (await run_in_db_thread(self._history.attempt_samples, [key])).get(key, [])

    async def of_worker(self, host: str, since: float | None, until: float | None) -> list[Sample]:
        stored = await asyncio.to_thread(self._history.worker_samples, host, since, until)
        track = self._hosts.get(host)
        recent = [as_sample(point) for point in track.recent] if track else []
        recent = [s for s in recent if (since or 0) <= s.at <= (until or s.at)]
        return [s for s in stored if not recent or s.at < recent[0].at] + recent

    async def save(self, *, everything: bool = False) -> None:
        now = float("inf") if everything else self._writer.clock()
        due = (key for key, track in self._attempts.items() if track.save_at <= now)
        keys = list(islice(due, None if everything else _ATTEMPTS_PER_SAVE))
        series = await self._joined(keys)
        hosts = {
            host: samples
            for host, track in self._hosts.items()
            if track.saved_at + _HOST_SAVED_EVERY_S <= now and (samples := _unsaved(track))
        }
        if series or hosts:
            await self._writer.between_commits(self._writer.database.save_samples, series, hosts)
        live = self._writer.peek().attempts
        for key in keys:
            if key in live:
                self._attempts[key].save_at = now + _ATTEMPT_SAVED_EVERY_S
            else:
                self._attempts.pop(key, None)

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        for key, attempt in changes.attempts.items():
            if attempt.finished_at is not None and key in self._attempts:
                self._attempts[key].save_at = 0
        for host, worker in changes.workers.items():
            if worker is None:
                self._hosts.pop(host, None)

    def reset(self) -> None:
        """Readings stay true."""

    async def _joined(self, keys: list[str]) -> dict[str, list[Sample]]:
        tracks = {key: self._attempts[key] for key in keys}
        if new := [key for key, track in tracks.items() if not track.joined]:
            stored = await run_in_db_thread(self._history.attempt_samples, new)
            for key, track in tracks.items():
                if key in stored and not track.joined:
                    track.series = Series([*stored[key], *track.series.samples()])
                track.joined = True
        return {key: track.series.samples() for key, track in tracks.items()}

    def _record_attempt(self, attempt: Attempt, usage: AttemptUsage, now: float) -> None:
        if attempt.key not in self._attempts:
            self._attempts[attempt.key] = _AttemptTrack(now + _ATTEMPT_SAVED_EVERY_S)
        track = self._attempts[attempt.key]
        busy = usage.gpu_percent
        track.series.add((now, usage.cpu_percent, usage.ram_gb, usage.vram_gb, busy, None))
        if busy is not None:
            track.gpu_readings += 1
            so_far = attempt.mean_gpu_percent or 0
            attempt.mean_gpu_percent = so_far + (busy - so_far) / track.gpu_readings


def _record_cards(track: _HostTrack, worker: Worker, now: float) -> None:
    started = (a for a in worker.attempts.values() if a.started_at is not None)
    held = {uuid for attempt in started for uuid in attempt.task.claim.cards}
    track.cards = {c.uuid: track.cards.get(c.uuid) or CardTrack() for c in worker.reading.cards}
    for card in worker.reading.cards:
        seen = track.cards[card.uuid]
        seen.utilization.append(card.utilization)
        unused = card.utilization is not None and card.utilization < _IDLE_PERCENT
        seen.idle_since = (seen.idle_since or now) if unused and card.uuid in held else None


def _unsaved(track: _HostTrack) -> list[Sample]:
    points = [point for point in track.recent if (point[0] or 0) >= track.saved_at]
    if not points:
        return []
    track.saved_at = (points[-1][0] or 0) + 0.001
    return [as_sample(mean(points))]
