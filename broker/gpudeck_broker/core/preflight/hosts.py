"""Whether any known worker could ever run a request, and if not, why not."""

from collections.abc import Sequence

from gpudeck.errors import near_miss
from gpudeck.models.base import Offer
from gpudeck.models.preflight import HostVerdict
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.preflight.answer import stand_in

_FIELD_OF = {
    "host": "host_pin",
    "tag": "requires.needs",
    "arch": "requires.arch",
    "os": "requires.os",
    "gpus": "gpus",
    "vram": "vram_gb",
    "cpus": "cpus",
    "ram": "ram_gb",
    "container": "image",
}
_MOST_CLAUSES = 5
_FORCE = Offer(label="Queue it anyway", changes={"force": True})


def name_hosts(hosts: Sequence[str], most: int = 8) -> str:
    more = f" and {len(hosts) - most} more" if len(hosts) > most else ""
    return ", ".join(sorted(hosts)[:most]) + more


def match_pin(cluster: Cluster, draft: Draft) -> None:
    """Host names are the same in any case."""
    request = draft.spec.request
    if request.host_pin != "any" and request.host_pin not in cluster.workers:
        for host in ("any", *cluster.workers):
            if host.casefold() == request.host_pin.casefold():
                draft.spec.request = request.model_copy(update={"host_pin": host})


def check_hosts(cluster: Cluster, draft: Draft) -> list[str]:
    """Returns the hosts that are large enough and of the right kind."""
    request = draft.spec.request
    hosts = cluster.scheduler.could_run(draft.shape(), request.max_wall_s)
    if not cluster.workers:
        draft.warn(None, "No worker is known yet; it waits until an agent joins.", lasts=True)
    elif not hosts:
        for field, message, offers in _faults(cluster, draft):
            if request.force:
                draft.warn(field, message, lasts=True)
            else:
                draft.refuse(field, message, [*offers, _FORCE])
    elif not any(cluster.workers[host].state == "online" for host in hosts):
        draft.warn(None, f"Only {name_hosts(hosts)} can run it, and no agent there answers now.")
    return hosts


def _faults(cluster: Cluster, draft: Draft) -> list[tuple[str | None, str, list[Offer]]]:
    faults = _unknown_names(cluster, draft)
    told = {field for field, _, _ in faults}
    verdicts = cluster.scheduler.verdicts(stand_in(cluster, draft), cluster.now, cards=False)
    pinned = [v for v in verdicts if v.host == draft.spec.request.host_pin]
    for field, texts in _reasons(pinned or verdicts).items():
        if field not in told:
            faults.append((field, f"No worker can run it: {_in_short(texts)}.", []))
    return faults or [(None, "No known worker can run it.", [])]


def _in_short(texts: list[str]) -> str:
    """Each host's reason begins with the same need, which is said once."""
    clauses = list(dict.fromkeys(clause for text in texts for clause in text.split("; ")))
    rest = len(clauses) - _MOST_CLAUSES
    return "; ".join(clauses[:_MOST_CLAUSES]) + (f"; and {rest} more" if rest > 0 else "")


def _reasons(verdicts: list[HostVerdict]) -> dict[str | None, list[str]]:
    by_field: dict[str | None, list[str]] = {}
    for verdict in verdicts:
        for reason in verdict.reasons:
            by_field.setdefault(_FIELD_OF.get(reason.code), []).append(reason.text)
    return by_field


def _unknown_names(cluster: Cluster, draft: Draft) -> list[tuple[str | None, str, list[Offer]]]:
    request = draft.spec.request
    faults: list[tuple[str | None, str, list[Offer]]] = []
    pin = request.host_pin
    if pin != "any" and pin not in cluster.workers:
        match = near_miss(pin, cluster.workers)
        hint = (
            f"did you mean {match!r}?" if match else f"there are {name_hosts([*cluster.workers])}"
        )
        offers = [Offer(label=f"Use {match}", changes={"host_pin": match})] if match else []
        faults.append(("host_pin", f"No worker is named {pin!r} ({hint}).", offers))
    tags = {tag.casefold() for worker in cluster.workers.values() for tag in worker.facts.tags}
    for tag in request.requires.needs:
        if tag.casefold() not in tags:
            hint = f" (did you mean {match!r}?)" if (match := near_miss(tag, tags)) else ""
            faults.append(("requires.needs", f"No worker has the tag {tag!r}{hint}.", []))
    return faults
