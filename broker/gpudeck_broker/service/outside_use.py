"""Adds up the use of cards outside the queue by Unix account, and reports when such use begins.

An account uses a card while its outside processes would, by themselves, keep that card from being
given out whole. So a desktop's window system counts for nothing. The totals come from heartbeats,
and are saved once a minute, apart from any commit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpudeck.models.worker import CardProcess, CardReading
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Worker
from gpudeck_broker.core.scheduler import Policy
from gpudeck_broker.service.writer import Writer
from gpudeck_broker.store import OutsideUse

_HOUR_S = 3600
_SAVE_INTERVAL_S = 60
# A quick `python -c "import torch..."` is not worth a message.
_REPORT_AFTER_S = 60
# A longer gap between readings is a silence, in which nobody knows what ran.
_MAX_GAP_S = 30
# One person who starts run after run is reported once.
_FORGET_AFTER_S = 1800


@dataclass(slots=True)
class _Episode:
    """One account's continuing use of one host's cards."""

    totals: OutsideUse
    """Since the start of the episode or of the hour, whichever is later."""
    gpu_indices: list[int]
    vram_gb: float = 0
    used_s: float = 0
    measured_hours: float = 0
    """The part of `totals.gpu_hours` in which the processes' utilization was known."""
    is_reported: bool = False


class OutsideUseMeter:
    """Follows the outside processes in the workers' readings."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._episodes: dict[tuple[str, str], _Episode] = {}
        """By host and account."""
        self._unsaved: dict[tuple[float, str, str], OutsideUse] = {}
        self._saved_at = 0.0

    def record(self, worker: Worker, policy: Policy, now: float) -> None:
        """Count the time since the last reading for each account that uses a card of the host."""
        by_account: dict[str, list[tuple[CardReading, list[CardProcess]]]] = {}
        for card in worker.reading.cards:
            for account, processes in _accounts_using(worker, card, policy):
                by_account.setdefault(account, []).append((card, processes))
        for account, cards in by_account.items():
            self._add_reading(worker.host, account, cards, now)

    async def maintain(self) -> None:
        """Emit `outside_use` for each episode that has lasted, and save the totals when due."""
        now = self._writer.clock()
        for key, episode in list(self._episodes.items()):
            if now - episode.totals.until > _FORGET_AFTER_S:
                del self._episodes[key]
        if any(map(_is_due_for_report, self._episodes.values())):
            await self._writer.write(self._report)
        if abs(now - self._saved_at) >= _SAVE_INTERVAL_S:
            await self.save()

    async def save(self) -> None:
        """Store the totals that have grown, each over its earlier row."""
        self._saved_at = self._writer.clock()
        saving = dict(self._unsaved)
        if not saving:
            return
        save = self._writer.database.save_outside_use
        await self._writer.run_between_commits(save, list(saving.values()))
        self._unsaved = {key: use for key, use in self._unsaved.items() if saving.get(key) != use}

    def _add_reading(
        self,
        host: str,
        account: str,
        cards: list[tuple[CardReading, list[CardProcess]]],
        now: float,
    ) -> None:
        episode = self._episodes.get((host, account))
        if episode is None:
            episode = _Episode(OutsideUse(now, host, account, now), [])
            self._episodes[host, account] = episode
        elapsed_s = now - episode.totals.until
        is_gap = not 0 <= elapsed_s <= _MAX_GAP_S
        if is_gap or episode.totals.until - episode.totals.at >= _HOUR_S:
            start = now if is_gap else episode.totals.until
            episode.totals = OutsideUse(start, host, account, start)
            episode.measured_hours = 0
        episode.gpu_indices = [card.index for card, _ in cards]
        episode.vram_gb = sum(_vram_gb(processes) for _, processes in cards)
        if is_gap or not elapsed_s:
            return

        hours = elapsed_s / _HOUR_S
        totals = episode.totals
        mean = totals.mean_gpu_percent
        for _, processes in cards:
            percents = [each.utilization for each in processes if each.utilization is not None]
            if percents:
                episode.measured_hours += hours
                weight = hours / episode.measured_hours
                mean = (mean or 0) * (1 - weight) + min(sum(percents), 100) * weight
        episode.used_s += elapsed_s
        episode.totals = replace(
            totals,
            until=now,
            gpu_hours=totals.gpu_hours + hours * len(cards),
            vram_gb_hours=totals.vram_gb_hours + hours * episode.vram_gb,
            mean_gpu_percent=mean,
        )
        self._unsaved[totals.at, host, account] = episode.totals

    def _report(self, cluster: Cluster) -> None:
        for (host, account), episode in self._episodes.items():
            if _is_due_for_report(episode):
                episode.is_reported = True
                cluster.emit(
                    "outside_use",
                    source="worker",
                    host=host,
                    account=account,
                    gpu_indices=episode.gpu_indices,
                    vram_gb=round(episode.vram_gb, 1),
                )


def _accounts_using(
    worker: Worker, card: CardReading, policy: Policy
) -> Iterator[tuple[str, list[CardProcess]]]:
    """Yield each account that uses a card outside the queue, with its processes on the card.

    A process with no known user is in another PID namespace, and may well be a job's.
    """
    by_account: dict[str, list[CardProcess]] = {}
    for process in card.processes:
        if process.attempt is None and process.user:
            by_account.setdefault(process.user, []).append(process)
    for account, processes in by_account.items():
        is_busy = any((card.uuid, each.pid) in worker.busy_outsiders for each in processes)
        if is_busy or _vram_gb(processes) > policy.whole_card_outside_gb:
            yield account, processes


def _vram_gb(processes: list[CardProcess]) -> float:
    return sum(process.vram_gb or 0 for process in processes)


def _is_due_for_report(episode: _Episode) -> bool:
    return not episode.is_reported and episode.used_s >= _REPORT_AFTER_S
