"""List the workers, with what is free on each. Name hosts to see their cards too."""

from argparse import Namespace

from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.models.worker import Worker
from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser
from gpudeck_cli.show.workers import print_cards, print_workers
from gpudeck_cli.terminal import line, print_json, say

EXAMPLES = """
gpudeck workers
gpudeck workers --cards
gpudeck workers gpu1 --json
"""


def arguments(parser: Parser) -> None:
    parser.add_argument("hosts", nargs="*", default=[], metavar="HOST", help="only these")
    parser.add_argument("--cards", action="store_true", help="list each card, and who holds it")
    parser.add_json()


def run(args: Namespace) -> None:
    with connect(args.url) as client:
        workers = _chosen(client.workers(), args.hosts)
    if args.json:
        print_json(workers)
        return
    if not workers:
        say("No worker has joined yet; run `gpudeck agent` on a host.")
        return
    print_workers(workers)
    if (args.cards or args.hosts) and any(worker.gpus for worker in workers):
        line()
        print_cards(workers)
    for worker in workers:
        _say_remarks(worker, with_notes=bool(args.hosts))


def _chosen(workers: list[Worker], hosts: list[str]) -> list[Worker]:
    by_host = {worker.host: worker for worker in workers}
    for host in hosts:
        if host not in by_host:
            guess = did_you_mean(host, by_host)
            raise GpudeckError(f"There is no worker {host!r}{guess}; see `gpudeck workers`.")
    return [by_host[host] for host in hosts or by_host]


def _say_remarks(worker: Worker, *, with_notes: bool) -> None:
    reason = worker.drain_reason
    drained = [reason if reason.startswith("drained") else f"drained: {reason}"] if reason else []
    for warning in [*drained, *worker.warnings]:
        say(f"{worker.host}: {warning}", "yellow")
    for note in worker.notes if with_notes else ():
        say(f"{worker.host}: {note}", "dim")
