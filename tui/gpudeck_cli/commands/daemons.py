"""The commands that run the broker and the agent: `up`, `down`, `broker`, `agent`, `service`.

Each command imports what it runs only when it runs, so that a long-lived broker or agent carries
none of the others' code.
"""

from __future__ import annotations

import os
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpudeck.connection import Connection, configured_url
from gpudeck.errors import BadValue, GpudeckError
from gpudeck.home import Home
from gpudeck.units import parse_size, plural
from gpudeck.version import __version__
from gpudeck_cli.commands import Command
from gpudeck_cli.local import processes
from gpudeck_cli.local.processes import DAEMONS, Daemon
from gpudeck_cli.parser import Parser, UsageError, argument_type, plain_name, whole_number
from gpudeck_cli.terminal import print_line, warn

if TYPE_CHECKING:
    from gpudeck.models.job import JobPage

_MAX_JOBS_LISTED = 20
# The flags of `service install` that are passed on to each daemon.
_SERVICE_FLAGS = {
    "broker": ("host", "port"),
    "agent": ("name", "cpus", "tags", "simulate_gpus", "slurm"),
}


class UpCommand(Command):
    """Start your own broker and agent in the background, unless they are already running.

    Other commands also start them when no broker URL is set. If CUDA_VISIBLE_DEVICES is set, the
    agent uses only those GPUs. That variable and the flags are remembered for later starts.
    Changing them restarts the agent; its jobs keep running.
    """

    examples = """
    gpudeck up
    gpudeck up --cpus 4 --simulate-gpus 24G,24G
    """

    def add_arguments(self, parser: Parser) -> None:
        add_worker_flags(parser)
        parser.add_argument(
            "--reset",
            action="store_true",
            help="forget the settings of earlier `gpudeck up` commands",
        )

    def run(self, args: Namespace) -> None:
        from gpudeck.client.blocking import client_of
        from gpudeck_cli.local import setup
        from gpudeck_cli.output.workers import hardware_summary

        home = Home.find()
        given = setup.AgentFlags(
            name=args.name,
            cpus=args.cpus,
            tags=args.tags,
            simulate_gpus=args.simulate_gpus,
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        kept = setup.AgentFlags() if args.reset else setup.saved_flags(home)
        flags = kept.model_copy(update=given.model_dump(exclude_defaults=True))
        started = setup.bring_up(home, flags)
        if started.agent_error:
            raise started.agent_error
        name = setup.worker_name(home, setup.saved_flags(home))
        with client_of(setup.admin_connection(home)) as client:
            print_line(f"The broker {_started_or_running(started.broker)} at {client.url}.")
            for worker in client.workers():
                if worker.host == name:
                    verb = _started_or_running(started.agent)
                    print_line(f"The agent {verb} as {name}, with {hardware_summary(worker)}.")
                    for warning in worker.warnings:
                        warn(warning)
            if flags != given:
                print_line(
                    "The agent keeps settings from an earlier `gpudeck up`; --reset clears them."
                )
            print_line(f"The broker's and agent's logs are in {processes.local_dir(home)}.")
            version = client.health().version
            if version != __version__:
                fix = f"restart it (`gpudeck down`) for {__version__}"
                warn(f"The broker is version {version}; {fix}.")
            other = args.url or configured_url(home)
            if other and other != client.url:
                warn(
                    f"Other commands go to {other}; unset GPUDECK_URL or `url` to use this broker."
                )


def _started_or_running(started: bool) -> str:
    return "started" if started else "is running"


class DownCommand(Command):
    """Stop the broker and agent that run in the background. Jobs keep running.

    The jobs' output and exit codes are collected when the broker and agent start again.
    """

    examples = "gpudeck down"

    def run(self, args: Namespace) -> None:
        from gpudeck_cli.output.jobs import job_label

        home = Home.find()
        with processes.setup_lock(home):
            running = _running_jobs(home)
            # The broker goes first, so that it hands out no job that goes unmentioned.
            roles: list[Daemon] = ["broker", "agent"]
            stopped = [role for role in roles if processes.daemon_lock(home, role).stop_holder()]
            by_hand = processes.broker_is_running(home)
        if stopped:
            print_line(f"Stopped the local {' and '.join(stopped)}.")
        if by_hand:
            print_line("The broker was started by hand or as a service; stop it there.")
        elif not stopped:
            print_line("The local broker and agent are not running.")
        if running and running.total:
            print_line(
                f"{plural(running.total, 'job')} will keep running, and `gpudeck up` will track "
                "them again:"
            )
            for job in reversed(running.jobs):
                print_line(f"  {job.id}  {job_label(job)}")
            if running.total > len(running.jobs):
                print_line(f"  and {running.total - len(running.jobs):,} more")


def _running_jobs(home: Home) -> JobPage | None:
    """Ask the background broker, if one answers, which jobs are running."""
    from gpudeck.client.blocking import client_of
    from gpudeck_cli.local import setup

    if processes.daemon_lock(home, "broker").holder() is not None:
        with suppress(GpudeckError), client_of(setup.admin_connection(home), timeout_s=3) as client:
            return client.jobs(states=["assigned", "running"], limit=_MAX_JOBS_LISTED)
    return None


class BrokerCommand(Command):
    """Run a broker in the foreground. Flags override [broker] in config.toml.

    The admin token is GPUDECK_TOKEN. If that is unset, the broker creates a token and writes it to
    a file that only you can read.
    """

    examples = """
    gpudeck broker
    gpudeck broker --host 0.0.0.0 --tls-cert cert.pem --tls-key key.pem
    gpudeck broker --db postgresql://gpudeck@db/gpudeck --data-dir /srv/gpudeck
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
        parser.add_argument(
            "--port",
            type=whole_number(0, 65535),
            help="the port to listen on; 0 picks a free one (default: 8787)",
        )
        add_storage_flags(parser)
        parser.add_argument(
            "--tls-cert", type=Path, metavar="FILE", help="serve HTTPS with this certificate (PEM)"
        )
        parser.add_argument(
            "--tls-key", type=Path, metavar="FILE", help="the certificate's private key (PEM)"
        )

    def run(self, args: Namespace) -> None:
        from gpudeck_broker.main import run_broker

        run_broker(
            Home.find(),
            host=args.host,
            port=args.port,
            db=args.db,
            data_dir=args.data_dir,
            tls_cert=args.tls_cert,
            tls_key=args.tls_key,
        )


def add_storage_flags(parser: Parser) -> None:
    """Add the flags that say where the broker keeps its data."""
    parser.add_argument(
        "--db",
        metavar="URL",
        help="the database's URL (default: an SQLite file in the data folder)",
    )
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="the broker's data folder, which holds logs and staged files",
    )


class AgentCommand(Command):
    """Run this host's agent in the foreground. Flags override [agent] in config.toml.

    The agent joins the broker at GPUDECK_URL with the token in GPUDECK_TOKEN. Jobs keep running
    when the agent stops.
    """

    examples = """
    GPUDECK_URL=http://head:8787 GPUDECK_TOKEN=... gpudeck agent --tag nvlink
    gpudeck agent --name test --cpus 4 --simulate-gpus 24G,24G
    gpudeck agent --name cluster --slurm gpu
    """

    def add_arguments(self, parser: Parser) -> None:
        add_worker_flags(parser)
        _add_slurm_flag(parser)
        parser.add_argument(
            "--run-as-owner",
            action="store_true",
            help="run each job under its owner's Unix account (needs root)",
        )

    def run(self, args: Namespace) -> None:
        from gpudeck_agent.main import run_agent

        home = Home.find()
        if not (args.url or configured_url(home)):
            from gpudeck_cli.local.setup import become_local_agent

            become_local_agent(home)
        run_agent(
            home,
            Connection.find(args.url, home=home),
            name=args.name,
            cpus=args.cpus,
            tags=args.tags,
            simulate_gpus=args.simulate_gpus,
            slurm=args.slurm,
            run_as_owner=args.run_as_owner,
        )


def add_worker_flags(parser: Parser) -> None:
    """Add the flags that say what an agent offers, and under which name."""
    parser.add_argument(
        "--name", type=plain_name, help="the worker's name (default: the host's name)"
    )
    parser.add_argument(
        "--cpus",
        type=argument_type(_parse_cpus),
        metavar="N",
        help="the number of CPU cores that jobs may use (default: all)",
    )
    parser.add_argument(
        "--tag",
        dest="tags",
        action="extend",
        type=lambda text: [tag.strip() for tag in text.split(",") if tag.strip()],
        default=[],
        metavar="TAG",
        help="a tag that jobs can ask for, like nvlink; may be repeated",
    )
    parser.add_argument(
        "--simulate-gpus",
        type=argument_type(_parse_card_sizes),
        metavar="SIZES",
        help="simulate GPUs of these sizes, like 24G,24G",
    )


def add_owner_flags(parser: Parser) -> None:
    """Add the flags that install an agent as a system service, through sudo."""
    parser.add_argument(
        "--run-as-owner",
        action="store_true",
        help="run each job under its owner's Unix account (uses sudo)",
    )
    parser.add_argument(
        "--confine-gpus",
        action="store_true",
        help="with --run-as-owner, let each job open only its own GPUs",
    )


def owner_settings(args: Namespace) -> dict[str, bool]:
    """Return the keys of [agent] that the flags of `add_owner_flags` set."""
    if args.confine_gpus and not args.run_as_owner:
        raise UsageError("--confine-gpus needs --run-as-owner.")
    return {name: True for name in ("run_as_owner", "confine_gpus") if getattr(args, name)}


def _add_slurm_flag(parser: Parser) -> None:
    parser.add_argument(
        "--slurm",
        metavar="PARTITION",
        help="submit jobs to this Slurm partition instead of running them here",
    )


def _parse_cpus(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", text.strip(), re.ASCII) or float(text) == 0:
        raise BadValue(f"{text!r} is not a number of CPUs; write it like 8")
    return float(text)


def _parse_card_sizes(text: str) -> list[float]:
    sizes = [parse_size(size) for size in text.split(",")]
    if not all(sizes):
        raise BadValue("a GPU's size must be above zero; write the sizes like 24G,24G")
    return sizes


class ServiceCommand(Command):
    """Run the broker and the agent as systemd user services, which start at boot and need no root.

    With no ROLE, both are installed, or only the agent if a broker's URL is set. Install again
    after an upgrade or to change a flag; jobs keep running. With --run-as-owner, sudo is used to
    install the agent as a system service that runs as root.
    """

    examples = """
    gpudeck service install --host 0.0.0.0
    gpudeck service install agent --run-as-owner
    GPUDECK_URL=http://head:8787 GPUDECK_TOKEN=... gpudeck service install agent --tag nvlink
    gpudeck service uninstall
    """

    def add_arguments(self, parser: Parser) -> None:
        add_subcommand = parser.add_subcommands("install|uninstall")
        install = add_subcommand("install", "write the systemd units, and start them")
        install.add_argument(
            "--no-start", action="store_true", help="write the units without starting them"
        )
        install.add_argument(
            "--host", help="the address that the broker listens on (default: 127.0.0.1)"
        )
        install.add_argument(
            "--port", type=whole_number(1, 65535), help="the broker's port (default: 8787)"
        )
        add_worker_flags(install)
        _add_slurm_flag(install)
        add_owner_flags(install)
        install.add_url()
        uninstall = add_subcommand("uninstall", "stop the services, and remove their units")
        uninstall.add_argument(
            "--run-as-owner",
            action="store_true",
            help="remove the agent's system service (uses sudo)",
        )
        for subparser, handler in ((install, _install_services), (uninstall, _uninstall_services)):
            subparser.add_argument(
                "roles", nargs="*", type=_parse_role, metavar="ROLE", help="broker or agent"
            )
            subparser.set_defaults(handler=handler)
        serve = add_subcommand("run", "run one role in the foreground (used by the units)")
        serve.add_argument("role", type=_parse_role, metavar="ROLE", help="broker or agent")
        serve.set_defaults(handler=_run_service)

    def run(self, args: Namespace) -> None:
        args.handler(Home.find(), args)


def _install_services(home: Home, args: Namespace) -> None:
    from gpudeck_cli.service.install import default_roles, install

    if args.url:
        os.environ["GPUDECK_URL"] = args.url
    roles = args.roles or default_roles(home)
    flags = {role: _given_flags(args, role) for role in DAEMONS}
    for role in DAEMONS:
        if flags[role] and role not in roles:
            raise UsageError(
                f"Those flags apply to the {role}; give that role: `service install {role}`."
            )
    chosen = {role: flags[role] for role in DAEMONS if role in roles}
    as_owner = owner_settings(args)
    if not as_owner:
        install(home, chosen, start=not args.no_start)
        return
    from gpudeck_cli.service.system_agent import install_system_agent

    if args.slurm or args.no_start or args.roles == ["broker"]:
        raise UsageError(
            "--run-as-owner installs and starts an agent for this host's own GPUs, so it cannot "
            "be combined with --slurm, --no-start or the role broker alone."
        )
    chosen.pop("agent", None)
    if chosen:
        install(home, chosen, start=True)
    install_system_agent(home, flags["agent"] | as_owner)


def _uninstall_services(home: Home, args: Namespace) -> None:
    from gpudeck_cli.service.install import uninstall

    if args.run_as_owner:
        from gpudeck_cli.service.system_agent import uninstall_system_agent

        if "broker" in args.roles:
            raise UsageError(
                "--run-as-owner applies only to the agent; uninstall the broker without that flag."
            )
        uninstall_system_agent()
    else:
        uninstall(home, args.roles or DAEMONS)


def _run_service(home: Home, args: Namespace) -> None:
    from gpudeck_cli.service.run import run_service

    run_service(home, args.role)


def _given_flags(args: Namespace, role: Daemon) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _SERVICE_FLAGS[role] if getattr(args, name)}


@argument_type
def _parse_role(text: str) -> str:
    if text not in DAEMONS:
        raise BadValue(f"{text!r} is not a role; give broker or agent")
    return text
