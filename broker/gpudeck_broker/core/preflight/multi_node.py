"""The checks of a request for several hosts: its options, and whether the hosts can work together.

The network is tested for real. Each host that the job would get opens a port for a moment, and the
others call it. That takes two rounds of probes, which the service sends.
"""

from collections.abc import Mapping
from dataclasses import replace

from gpudeck.models.agent import PeerAddress, Probe, ProbeResult
from gpudeck.models.base import Offer
from gpudeck.units import join_first
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.preflight.dry_run import hypothetical_job
from gpudeck_broker.core.preflight.hosts import FORCE_OFFER, hosts_that_failed_probe, list_hosts

# Up to this many hosts call each other. In a larger job each calls rank 0 and its next neighbours.
_PEERS_CALLED = 8
_FAULTS_NAMED = 3


def hosts_to_test(cluster: Cluster, draft: JobDraft) -> tuple[str, ...]:
    """Return the hosts that a draft's job would start on now, or else would wait for."""
    job = hypothetical_job(cluster, draft)
    job.adjustments = replace(job.adjustments, lacking=hosts_that_failed_probe(draft))
    return cluster.scheduler.likely_hosts(job, cluster.now)


def connection_probes(
    cluster: Cluster, hosts: tuple[str, ...], listening: Mapping[str, ProbeResult]
) -> list[tuple[Probe, list[str]]]:
    """Return, each with its host, the probes that call the ports which the other hosts opened."""
    peers = [
        PeerAddress(host=host, address=cluster.workers[host].facts.address or host, port=port)
        for host in hosts
        if host in listening and host in cluster.workers and (port := listening[host].port)
    ]
    probes = []
    for at, caller in enumerate(peers):
        others = [*peers[at + 1 :], *peers[:at]]
        called = [each for n, each in enumerate(others) if n < _PEERS_CALLED or each is peers[0]]
        if called:
            probes.append((Probe(id="", connect=called), [caller.host]))
    return probes


def check_nodes(cluster: Cluster, draft: JobDraft) -> None:
    """Add the problems of a multi-node request. The other checks have found its `lacking`."""
    request = draft.spec.request
    if request.nodes == 1:
        return
    if request.spill_after_s is not None:
        draft.warn("spill_after_s", "A multi-node job is never sent to Slurm; it waits here.")
    if "--standalone" in request.cmd:
        cmd = [word for word in request.cmd if word != "--standalone"]
        offer = Offer(label="Drop --standalone", changes={"cmd": cmd})
        draft.warn("cmd", "With --standalone, torchrun trains on each host separately.", [offer])
    shape = draft.shape()._replace(lacking=draft.spec.lacking)
    if shape.lacking and not cluster.scheduler.eligible_hosts(shape, request.max_wall_s):
        hosts = list_hosts(list(shape.lacking))
        text = f"Without {hosts}, too few hosts are left for {request.nodes} nodes."
        _refuse_unless_forced(draft, f"{text} Add what is missing there, or ask for fewer nodes.")
    _check_network(cluster, draft)


def _check_network(cluster: Cluster, draft: JobDraft) -> None:
    faults = [
        f"{caller} cannot reach {host} at {cluster.workers[host].facts.address} ({why})"
        for caller, result in draft.connections.items()
        for host, why in result.unreachable.items()
        if host in cluster.workers
    ]
    if faults:
        named = join_first(faults, _FAULTS_NAMED, "; ")
        text = f"The job's hosts must be able to reach each other: {named}."
        fix = "Open the firewall between them, or set address or network in their [agent] tables."
        _refuse_unless_forced(draft, f"{text} {fix}")


def _refuse_unless_forced(draft: JobDraft, message: str) -> None:
    if draft.spec.request.force:
        draft.warn("nodes", message, keep_on_job=True)
    else:
        draft.refuse("nodes", message, [FORCE_OFFER])
