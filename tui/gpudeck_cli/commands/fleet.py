"""Add machines over your own ssh, upgrade them, and see which version each one runs.

`add` needs an admin's token here, and Python 3.11 or later there; no root, and no package index
if that Python is like this one. Run it again to upgrade a host: its jobs go on.
"""

from argparse import Namespace

from gpudeck.client.blocking import client_of
from gpudeck.connection import parse_urls
from gpudeck.errors import GpudeckError
from gpudeck.models.worker import Worker
from gpudeck.units import format_duration, plural
from gpudeck.version import __version__
from gpudeck_cli.commands.agent import add_worker_flags
from gpudeck_cli.connect import connect, find_broker
from gpudeck_cli.parser import Parser, UsageError, whole_number
from gpudeck_cli.show.table import Cell, Column, Styled, print_table
from gpudeck_cli.show.values import seconds_between
from gpudeck_cli.terminal import line, print_json, say

EXAMPLES = """
gpudeck fleet add ana@gpu1 ana@gpu2
gpudeck fleet add gpu3 --tag nvlink --broker-url http://head.lab:8787
gpudeck fleet status
"""

_AGENT_SETTINGS = ("name", "cpus", "tags", "simulate_gpus")
_COLUMNS = (
    Column("HOST"),
    Column("STATE"),
    Column("VERSION"),
    Column("DRIFT"),
    Column("JOBS", right=True, drop=2),
    Column("LAST HEARD", right=True, drop=1),
)


def arguments(parser: Parser) -> None:
    verbs = parser.add_subparsers(metavar="add|status", required=True, prog=parser.prog)
    add = verbs.add_parser("add", help="install or upgrade the agent on hosts, and start it")
    add.add_argument("hosts", nargs="+", metavar="[USER@]HOST", help="as you would give it to ssh")
    add_worker_flags(add)
    add.add_argument("--broker-url", metavar="URL", help="the broker, as the host reaches it")
    add.add_argument("--python", metavar="PATH", help="the host's Python (the first that fits)")
    ssh = add.add_argument_group("passed to ssh").add_argument
    ssh("-p", "--port", type=whole_number(1, 65535))
    ssh("-i", "--identity", metavar="FILE")
    ssh("-F", "--ssh-config", metavar="FILE")
    ssh("-o", "--ssh-option", action="append", default=[], metavar="OPTION", help="may be repeated")
    status = verbs.add_parser("status", help="compare each worker's version with the broker's")
    status.add_json()
    for verb, act in ((add, _add), (status, _status)):
        verb.set_defaults(act=act)
        verb.add_url()


def run(args: Namespace) -> int:
    return int(args.act(args))


def _add(args: Namespace) -> int:
    from gpudeck_cli.fleet.adding import Adding
    from gpudeck_cli.fleet.build import Build

    if args.name and len(args.hosts) > 1:
        raise UsageError("--name is for one host; add them one by one.")
    broker_url = args.broker_url and ",".join(parse_urls(args.broker_url))
    settings = {name: value for name in _AGENT_SETTINGS if (value := getattr(args, name))}
    broker = find_broker(args.url, "broker")
    with client_of(broker) as admin:
        if (caller := admin.whoami()).role != "admin":
            raise GpudeckError(f"Adding a host takes an admin's token, and {caller.name}'s is not.")
        build, flags = Build.running(), _ssh_flags(args)
        adding = Adding(admin, broker, build, flags, args.python, broker_url, settings)
        failed = []
        for host in args.hosts:
            try:
                adding.add(host)
            except GpudeckError as error:
                say(f"{host}: {error}")
                failed.append(host)
    if failed and len(args.hosts) > 1:
        say(f"{len(failed)} of {plural(len(args.hosts), 'host')} failed: {' '.join(failed)}")
    return 1 if failed else 0


def _ssh_flags(args: Namespace) -> list[str]:
    flags = [("-p", args.port), ("-i", args.identity), ("-F", args.ssh_config)]
    flags += [("-o", option) for option in args.ssh_option]
    return [word for flag, value in flags if value for word in (flag, str(value))]


def _status(args: Namespace) -> int:
    from gpudeck_cli.fleet.drift import drift

    with connect(args.url) as client:
        version, workers = client.health().version, client.workers()
    drifts = {worker.host: drift(worker.version, version) for worker in workers}
    if args.json:
        shown = {"host", "state", "version", "running", "last_heartbeat"}
        rows = [
            w.model_dump(mode="json", include=shown) | {"drift": drifts[w.host]} for w in workers
        ]
        print_json({"broker_version": version, "client_version": __version__, "workers": rows})
        return 0
    line(f"The broker at {client.url} runs {version}, and this command {__version__}.")
    if not workers:
        say("No worker has joined yet; add one with `gpudeck fleet add USER@HOST`.")
        return 0
    print_table(_COLUMNS, (_row(worker, drifts[worker.host]) for worker in workers))
    if older := [host for host, found in drifts.items() if found == "older"]:
        say(f"Upgrade with `gpudeck fleet add {' '.join(older)}`; their jobs go on.", "yellow")
    if "newer" in drifts.values():
        say("The broker is older than some workers; upgrade it.", "yellow")
    return 0


def _row(worker: Worker, drift: str) -> list[Cell]:
    heard = worker.last_heartbeat
    return [
        worker.host,
        Styled(worker.state, "green" if worker.state == "online" else "red"),
        worker.version,
        None if drift == "same" else Styled(drift, "yellow"),
        worker.running,
        f"{format_duration(seconds_between(heard))} ago" if heard else None,
    ]
