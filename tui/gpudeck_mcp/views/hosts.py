"""Workers, their cards, and what the scheduler says of them."""

from collections import Counter

from gpudeck.models.preflight import HostVerdict, Preflight
from gpudeck.models.worker import Gpu, Worker
from gpudeck.units import format_size
from gpudeck_mcp.bounds import Answer, clip, showing, some
from gpudeck_mcp.views.jobs import etas

_MOST_VERDICTS = 10
_MOST_WITH_CARDS = 3
_BEST_FIRST = ("now", "wait", "never")


def row(worker: Worker) -> Answer:
    models = Counter(f"{gpu.model} ({format_size(gpu.total_gb)})" for gpu in worker.gpus)
    return {
        "host": worker.host,
        "state": worker.state,
        "slurm": worker.kind == "slurm" or None,
        "simulated": worker.simulated or None,
        "draining": worker.drain_reason or worker.draining or None,
        "running": worker.running,
        "gpus": ", ".join(f"{count}× {model}" for model, count in models.items()) or None,
        "free_cards": sum(gpu.whole for gpu in worker.gpus) if worker.gpus else None,
        "free_gb_by_card": some([gpu.free_gb for gpu in worker.gpus], 16),
        "idle_cpus": worker.idle_cpus,
        "free_ram_gb": worker.free_ram_gb,
        "tags": some(worker.tags, 10),
        "warnings": some([clip(warning, 200) for warning in worker.warnings], 2),
    }


def detail(worker: Worker) -> Answer:
    return row(worker) | {
        "version": worker.version,
        "arch": worker.arch,
        "os": worker.os,
        "runtimes": tuple(worker.runtimes),
        "last_heartbeat": worker.last_heartbeat,
        "job_ids": some(worker.job_ids, 20),
        "cards": some([_card(gpu) for gpu in worker.gpus], 64),
        "warnings": some(worker.warnings, 10),
        "notes": some(worker.notes, 10),
    }


def preflight(answer: Preflight) -> Answer:
    problems = answer.validation.problems
    offers = [offer.model_dump() for problem in problems for offer in problem.offers]
    head = {
        "state": answer.state,
        "ok": answer.ok,
        "errors": some(answer.validation.errors, 10),
        "warnings": some(answer.validation.warnings, 5),
        "ways_out": some(offers, 5),
        "would_use_worker": answer.would_use_worker,
        "would_route_to": list(some(answer.would_route_to, _MOST_VERDICTS)),
        "gpu_indices": answer.gpu_indices or None,
        "wait_reason": answer.wait_reason,
        "array_count": answer.array_count if answer.array_count > 1 else None,
    }
    step = "Call again without dry_run to queue it." if answer.ok else "Mend the errors first."
    return head | etas(answer) | verdicts(answer.hosts) | {"next": step}


def verdicts(hosts: list[HostVerdict]) -> Answer:
    best = sorted(hosts, key=lambda host: _BEST_FIRST.index(host.verdict))[:_MOST_VERDICTS]
    return {
        "showing_hosts": showing(len(best), len(hosts)) if len(best) < len(hosts) else None,
        "hosts": tuple(_verdict(host, at < _MOST_WITH_CARDS) for at, host in enumerate(best)),
    }


def _verdict(host: HostVerdict, with_cards: bool) -> Answer:
    cards = host.cards if with_cards and host.verdict != "now" else []
    return {
        "host": host.host,
        "verdict": host.verdict,
        "summary": host.summary,
        "simulated": host.simulated or None,
        "cards": some([f"{card.index}: {clip(card.text, 200)}" for card in cards], 8),
    }


def _card(gpu: Gpu) -> Answer:
    sizes = ("total_gb", "used_gb", "reserved_gb", "outside_gb", "free_gb")
    return gpu.model_dump(include={"index", "model", *sizes, "whole", "utilization", "lost"}) | {
        "draining": gpu.draining or None,
        "job_ids": some(gpu.job_ids, 10),
        "outside_users": some(sorted({each.user or "unknown" for each in gpu.outsiders}), 5),
    }
