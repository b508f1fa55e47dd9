"""The commands that manage hosts and tokens: `fleet`, `drain`, `undrain`, `forget`, `token`."""

import os
import shlex
from argparse import Namespace
from typing import get_args

from gpudeck.booking_text import newest_maintenance
from gpudeck.client.blocking import Client, client_of
from gpudeck.connection import parse_urls
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.models.access import Role
from gpudeck.models.state import LIVE_STATES
from gpudeck.models.worker import Worker
from gpudeck.units import format_duration, plural
from gpudeck.version import __version__
from gpudeck_cli.commands import Command
from gpudeck_cli.commands.bookings import print_booking
from gpudeck_cli.commands.daemons import add_owner_flags, add_worker_flags, owner_settings
from gpudeck_cli.connect import connect, find_broker
from gpudeck_cli.output.table import Cell, Styled, TableColumn, print_table
from gpudeck_cli.output.values import format_ids, format_time, seconds_between
from gpudeck_cli.parser import (
    Parser,
    UsageError,
    length_of_time,
    plain_name,
    start_moment,
    whole_number,
)
from gpudeck_cli.terminal import print_json, print_line, print_note

_AGENT_SETTINGS = ("name", "cpus", "tags", "simulate_gpus")
_MAX_JOBS_NAMED = 100
_VERSION_COLUMNS = (
    TableColumn("HOST"),
    TableColumn("STATE"),
    TableColumn("VERSION"),
    TableColumn("DRIFT"),
    TableColumn("JOBS", right=True, drop_rank=2),
    TableColumn("LAST HEARD", right=True, drop_rank=1),
)


class FleetCommand(Command):
    """Add or upgrade hosts over ssh, and see which version each host runs.

    `add` needs an admin token here, and Python 3.11 or later on the host. It needs no root, and no
    package index if the host's Python matches the one here. Run it again to upgrade a host; jobs
    keep running. With --run-as-owner it uses sudo on the host, and installs a system service.
    """

    examples = """
    gpudeck fleet add ana@gpu1 ana@gpu2
    gpudeck fleet add gpu3 --tag nvlink --broker-url http://head.lab:8787
    gpudeck fleet add admin@gpu4 --run-as-owner
    gpudeck fleet status
    """

    def add_arguments(self, parser: Parser) -> None:
        add_subcommand = parser.add_subcommands("add|status")
        add = add_subcommand("add", "install or upgrade the agent on hosts, and start it")
        add.add_argument(
            "hosts",
            nargs="+",
            metavar="[USER@]HOST",
            help="a host to install on, written as for ssh",
        )
        add_worker_flags(add)
        add_owner_flags(add)
        add.add_argument(
            "--broker-url", metavar="URL", help="the broker's URL as seen from the host"
        )
        add.add_argument(
            "--python",
            metavar="PATH",
            help="the Python to use on the host (default: the first suitable one)",
        )
        ssh = add.add_argument_group("passed to ssh").add_argument
        ssh("-p", "--port", type=whole_number(1, 65535), help="the port of the ssh server")
        ssh("-i", "--identity", metavar="FILE", help="the private key to log in with")
        ssh("-F", "--ssh-config", metavar="FILE", help="the file to use in place of ~/.ssh/config")
        ssh(
            "-o",
            "--ssh-option",
            action="append",
            default=[],
            metavar="OPTION",
            help="an ssh option, like ProxyJump=gateway; may be repeated",
        )
        status = add_subcommand("status", "compare each worker's version with the broker's")
        status.add_json()
        for subparser, handler in ((add, _add_hosts), (status, _print_versions)):
            subparser.set_defaults(handler=handler)
            subparser.add_url()

    def run(self, args: Namespace) -> int:
        return int(args.handler(args))


def _add_hosts(args: Namespace) -> int:
    """Add or upgrade each host in turn. One that fails does not stop the others."""
    from gpudeck_cli.fleet.add import HostAdder
    from gpudeck_cli.fleet.added_hosts import AddedHosts
    from gpudeck_cli.fleet.build import Build
    from gpudeck_cli.fleet.ssh import SshSession

    if args.name and len(args.hosts) > 1:
        raise UsageError("--name is for one host; add them one by one.")
    broker_url = ",".join(parse_urls(args.broker_url)) if args.broker_url else None
    settings = {name: getattr(args, name) for name in _AGENT_SETTINGS if getattr(args, name)}
    settings |= owner_settings(args)
    flags = _ssh_flags(args)
    flags_to_repeat = [*flags, "--python", args.python] if args.python else flags
    broker = find_broker(args.url, "broker")
    with client_of(broker) as admin:
        caller = admin.whoami()
        if caller.role != "admin":
            raise GpudeckError(
                f"Adding a host needs an admin token, and {caller.name}'s token is not one."
            )
        adder = HostAdder(admin, broker, Build.running(), args.python, broker_url, settings)
        failed = []
        for host in args.hosts:
            try:
                name = adder.add(SshSession(host, flags, as_root=args.run_as_owner), host)
                AddedHosts(Home.find(), broker.urls[0]).remember(name, host, flags_to_repeat)
            except GpudeckError as error:
                print_note(f"{host}: {error}")
                failed.append(host)
    if failed and len(args.hosts) > 1:
        print_note(f"{len(failed)} of {plural(len(args.hosts), 'host')} failed: {' '.join(failed)}")
    return 1 if failed else 0


def _ssh_flags(args: Namespace) -> list[str]:
    """Return the flags for ssh, with paths that hold from any folder."""
    flags = [("-p", args.port), ("-i", _absolute(args.identity))]
    flags.append(("-F", "none" if args.ssh_config == "none" else _absolute(args.ssh_config)))
    flags += [("-o", option) for option in args.ssh_option]
    words = []
    for flag, value in flags:
        if value:
            words += [flag, str(value)]
    return words


def _absolute(path: str | None) -> str | None:
    return path and os.path.abspath(os.path.expanduser(path))


def _print_versions(args: Namespace) -> int:
    """Print each worker's version beside the broker's, and say what to upgrade."""
    from gpudeck_cli.fleet.added_hosts import AddedHosts
    from gpudeck_cli.fleet.versions import version_drift

    with connect(args.url) as client:
        version = client.health().version
        workers = client.workers()
    drifts = {worker.host: version_drift(worker.version, version) for worker in workers}
    if args.json:
        shown = {"host", "state", "version", "running", "last_heartbeat"}
        rows = [
            worker.model_dump(mode="json", include=shown) | {"drift": drifts[worker.host]}
            for worker in workers
        ]
        print_json({"broker_version": version, "client_version": __version__, "workers": rows})
        return 0
    print_line(
        f"The broker at {client.url} runs version {version}, and this command is version "
        f"{__version__}."
    )
    if not workers:
        print_note("No worker has joined yet; add one with `gpudeck fleet add USER@HOST`.")
        return 0
    print_table(_VERSION_COLUMNS, (_version_row(worker, drifts[worker.host]) for worker in workers))
    older = [worker for worker in workers if drifts[worker.host] == "older"]
    if older:
        added = AddedHosts(Home.find(), find_broker(args.url, "broker").urls[0])
        print_note(added.upgrade_hint(older), "yellow")
    if "newer" in drifts.values():
        print_note("The broker is older than some workers; upgrade it.", "yellow")
    return 0


def _version_row(worker: Worker, drift: str) -> list[Cell]:
    heard = worker.last_heartbeat
    return [
        worker.host,
        Styled(worker.state, "green" if worker.state == "online" else "red"),
        worker.version,
        None if drift == "same" else Styled(drift, "yellow"),
        worker.running,
        f"{format_duration(seconds_between(heard))} ago" if heard else None,
    ]


class DrainCommand(Command):
    """Stop starting new jobs on a host, or on one of its GPUs. Jobs that are there keep running.

    With --at, plan maintenance: until that time, a job starts there only if it will be off the host
    by then. With --for, the host returns to service by itself. `gpudeck book cancel` cancels
    planned maintenance, and `gpudeck undrain` ends it early.
    """

    examples = """
    gpudeck drain gpu1 --reason "new driver"
    gpudeck drain gpu1 --gpu 2
    gpudeck drain gpu1 --at "tue 08:00" --for 4h
    """

    def add_arguments(self, parser: Parser) -> None:
        _add_drain_target(parser)
        parser.add_argument("--reason", metavar="TEXT", help="a note that is shown with the worker")
        parser.add_argument(
            "--at",
            type=start_moment,
            metavar="WHEN",
            help="plan maintenance that starts at this time, like 'tue 08:00'",
        )
        help_text = "return to service after this long, like 4h (default: at `gpudeck undrain`)"
        parser.add_argument(
            "--for", dest="duration_s", type=length_of_time, metavar="TIME", help=help_text
        )

    def run(self, args: Namespace) -> None:
        with connect(args.url) as client:
            worker = client.drain(
                args.host, gpu=args.gpu, reason=args.reason, at=args.at, duration_s=args.duration_s
            )
            if (args.at or args.duration_s) and not args.json:
                print_booking(newest_maintenance(client.bookings(), args.host))
                return
        if args.json:
            print_json(worker)
            return
        ids = next((gpu.job_ids for gpu in worker.gpus if gpu.index == args.gpu), worker.job_ids)
        running = f"still running there: {format_ids(ids)}" if ids else "nothing runs there"
        print_line(f"No new job will start on {_describe_target(args)}; {running}.")


class UndrainCommand(Command):
    """Let jobs start again on a drained host or GPU.

    This also applies to a host that was drained automatically because jobs kept failing on it.
    """

    examples = """
    gpudeck undrain gpu1
    gpudeck undrain gpu1 --gpu 2
    """

    def add_arguments(self, parser: Parser) -> None:
        _add_drain_target(parser)

    def run(self, args: Namespace) -> None:
        with connect(args.url) as client:
            worker = client.undrain(args.host, gpu=args.gpu)
        if args.json:
            print_json(worker)
        elif worker.draining:
            print_line(
                f"{args.host} as a whole is still drained; run `gpudeck undrain {args.host}` to "
                "use it again."
            )
        else:
            print_line(f"Jobs may start on {_describe_target(args)} again.")


def _add_drain_target(parser: Parser) -> None:
    parser.add_argument("host", metavar="HOST", help="a worker's name")
    parser.add_argument(
        "--gpu", type=whole_number(0, 100_000), metavar="N", help="only the GPU with this index"
    )
    parser.add_json()


def _describe_target(args: Namespace) -> str:
    return str(args.host) if args.gpu is None else f"GPU {args.gpu} of {args.host}"


class ForgetCommand(Command):
    """Delete a worker whose agent no longer responds.

    The worker's jobs end as orphaned, except that --idempotent jobs are queued again.
    """

    examples = "gpudeck forget gpu1"

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument("host", metavar="HOST", help="a worker's name")

    def run(self, args: Namespace) -> None:
        with connect(args.url, "broker") as client:
            client.delete_worker(args.host)
        print_line(f"Deleted the worker {args.host}.")


class TokenCommand(Command):
    """Create, list and revoke tokens. These commands need an admin token.

    A token has a role. A user can change only their own jobs, a viewer can only read, and an agent
    can serve only the worker that its token is named after.
    """

    examples = """
    gpudeck token create ana
    gpudeck token create bo --account bsmith
    gpudeck token create gpu1 --role agent
    gpudeck token revoke ana
    """

    def add_arguments(self, parser: Parser) -> None:
        add_subcommand = parser.add_subcommands("create|list|revoke")
        create = add_subcommand("create", "create a token, and print its secret (shown only once)")
        help_text = "a person's name, or for an agent's token the worker's name"
        create.add_argument("name", type=plain_name, metavar="NAME", help=help_text)
        create.add_argument(
            "--role",
            choices=get_args(Role),
            default="user",
            help="what the token may do (default: user)",
        )
        create.add_argument(
            "--account",
            metavar="LOGIN",
            help="the Unix account that this person's jobs run under (default: NAME)",
        )
        create.add_argument(
            "--replace", action="store_true", help="revoke any existing token with this name"
        )
        listing = add_subcommand("list", "list the tokens' names and roles")
        revoke = add_subcommand("revoke", "revoke a token, so that it stops working")
        revoke.add_argument("name", metavar="NAME", help="the token's name")
        for subparser, handler in (
            (create, _create_token),
            (listing, _list_tokens),
            (revoke, _revoke_token),
        ):
            subparser.set_defaults(handler=handler)
            subparser.add_url()
        create.add_json()
        listing.add_json()

    def run(self, args: Namespace) -> None:
        with connect(args.url, "broker") as client:
            args.handler(client, args)


def _create_token(client: Client, args: Namespace) -> None:
    token = client.create_token(args.name, args.role, replace=args.replace, account=args.account)
    if args.json:
        print_json(token)
    else:
        print_line(token.secret or "")
        use = f"{token.name} should set it as GPUDECK_TOKEN"
        if token.role != "agent":
            use += ", or give it to `gpudeck login`"
        print_note(f"The token is shown only this once; {use}.", "dim")


def _list_tokens(client: Client, args: Namespace) -> None:
    tokens = client.tokens()
    if args.json:
        print_json(tokens)
    elif tokens:
        rows = (
            [token.name, token.role, token.account, format_time(token.created_at)]
            for token in tokens
        )
        print_table(
            [
                TableColumn("NAME"),
                TableColumn("ROLE"),
                TableColumn("ACCOUNT"),
                TableColumn("CREATED", drop_rank=1),
            ],
            rows,
        )
    else:
        print_note(
            "There is only the admin token; create another with `gpudeck token create NAME`."
        )


def _revoke_token(client: Client, args: Namespace) -> None:
    client.revoke_token(args.name)
    print_line(f"Revoked the token {args.name}.")
    live = client.jobs(owner=args.name, states=sorted(LIVE_STATES), limit=_MAX_JOBS_NAMED)
    if live.total:
        ids = format_ids(sorted(job.id for job in live.jobs))
        more = " and older ones" if live.total > len(live.jobs) else ""
        owner = f"--owner {shlex.quote(args.name)}"
        print_line(
            f"{args.name} still has {plural(live.total, 'job')} queued or running: {ids}{more}."
        )
        print_line(f"  gpudeck hold {owner}      keeps the queued ones from starting")
        print_line(f"  gpudeck cancel {owner}    ends them all")
