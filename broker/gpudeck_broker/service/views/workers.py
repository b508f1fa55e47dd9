"""Workers and their cards."""

from msgspec import Raw

from gpudeck_broker.core.changes import Changes
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Worker
from gpudeck_broker.core.readings import worker_warnings
from gpudeck_broker.core.scheduling import CardBudget, card_budgets, host_budget
from gpudeck_broker.service.sessions import Sessions
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.telemetry import Telemetry
from gpudeck_broker.service.views.encoding import View, encode, moment

_OUTSIDER = {"pid", "user", "name", "vram_gb"}


def hosts_in(changes: Changes) -> set[str]:
    attempts = (*changes.new_attempts.values(), *changes.attempts.values())
    return {*changes.workers, *(attempt.host for attempt in attempts)}


class WorkerViews:
    """Each is encoded once for all who look, until its worker changes."""

    def __init__(self, telemetry: Telemetry, sessions: Sessions, config: Config) -> None:
        self._telemetry, self._sessions, self._config = telemetry, sessions, config
        self._encoded: dict[str, Raw] = {}

    def encoded(self, cluster: Cluster, host: str) -> Raw:
        if host not in self._encoded:
            self._encoded[host] = Raw(encode(self._view(cluster, cluster.workers[host])))
        return self._encoded[host]

    def changed(self, host: str) -> None:
        self._encoded.pop(host, None)

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        for host in hosts_in(changes):
            self.changed(host)

    def reset(self) -> None:
        self._encoded.clear()

    def _view(self, cluster: Cluster, worker: Worker) -> View:
        facts, room = worker.facts, host_budget(worker)
        cards = [self._card(cluster, worker, card) for card in card_budgets(worker, cluster.policy)]
        twin = self._sessions.turned_away().get(worker.host)
        return {
            "host": worker.host,
            "kind": "slurm" if facts.partition else "host",
            "state": worker.state,
            "last_heartbeat": moment(worker.last_heartbeat),
            "version": facts.version,
            "arch": facts.arch,
            "os": facts.os,
            "tags": facts.tags,
            "runtimes": facts.runtimes,
            "simulated": facts.simulated,
            "draining": worker.drain_reason is not None,
            "drain_reason": worker.drain_reason,
            "running": len(worker.attempts),
            "job_ids": [attempt.job.id for attempt in worker.attempts.values()],
            "cpus": facts.cpus,
            "idle_cpus": round(room.idle_cpus, 3),
            "cpu_percent": worker.reading.cpu_percent,
            "ram_gb": facts.ram_gb,
            "free_ram_gb": round(room.free_ram_gb, 3),
            "ram_used_gb": worker.reading.ram_used_gb,
            "free_vram_gb": round(sum(card["free_gb"] for card in cards), 3),
            "gpus": cards,
            "warnings": worker_warnings(worker) + ([twin] if twin else []),
            "notes": facts.notes,
        }

    def _card(self, cluster: Cluster, worker: Worker, budget: CardBudget) -> View:
        card = budget.reading
        track = self._telemetry.card(worker.host, card.uuid)
        idle_s = cluster.now - track.idle_since if track.idle_since and budget.attempts else -1
        return {
            "index": card.index,
            "uuid": card.uuid,
            "model": card.model,
            "total_gb": budget.total_gb or None,
            "used_gb": round(budget.used_gb, 3),
            "reserved_gb": round(budget.reserved_gb, 3),
            "outside_gb": budget.outside_gb,
            "free_gb": round(budget.free_gb, 3),
            "whole": budget.whole,
            "utilization": card.utilization,
            "recent_utilization": list(track.utilization),
            "temperature_c": card.temperature_c,
            "power_w": card.power_w,
            "power_limit_w": card.power_limit_w,
            "job_ids": [attempt.job.id for attempt in budget.attempts],
            "outsiders": [process.model_dump(include=_OUTSIDER) for process in budget.outsiders],
            "idle_s": round(idle_s) if idle_s >= self._config.broker.idle_card_after_s else None,
            "lost": card.lost,
            "draining": card.uuid in worker.drained_cards,
            "simulated": worker.facts.simulated,
        }
