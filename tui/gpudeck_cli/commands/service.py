"""Run the broker and the agent as systemd user services, which start at boot. It needs no root.

With no role named, that is both, or only the agent if a broker's URL is set. Install again after
an upgrade or to change a flag; running jobs go on.
"""

import os
from argparse import Namespace
from typing import Any, get_args

from gpudeck.errors import BadValue
from gpudeck.home import Home
from gpudeck_cli.commands.agent import add_worker_flags
from gpudeck_cli.local.places import Role
from gpudeck_cli.parser import Parser, UsageError, reader, whole_number

EXAMPLES = """
gpudeck service install --host 0.0.0.0
GPUDECK_URL=http://head:8787 GPUDECK_TOKEN=... gpudeck service install agent --tag nvlink
gpudeck service uninstall
"""

_ROLES: tuple[Role, ...] = get_args(Role)
_FLAGS = {"broker": ("host", "port"), "agent": ("name", "cpus", "tags", "simulate_gpus", "slurm")}


def arguments(parser: Parser) -> None:
    verbs = parser.add_subparsers(metavar="install|uninstall", required=True, prog=parser.prog)
    install = verbs.add_parser("install", help="write the units, and start them")
    install.add_argument("--no-start", action="store_true", help="only write the units")
    install.add_argument("--host", help="the address that the broker listens on (127.0.0.1)")
    install.add_argument("--port", type=whole_number(1, 65535), help="the broker's port")
    add_worker_flags(install)
    install.add_argument("--slurm", metavar="PARTITION", help="hand jobs to this Slurm partition")
    install.add_url()
    uninstall = verbs.add_parser("uninstall", help="stop them, and remove the units")
    for verb, act in ((install, _install), (uninstall, _uninstall)):
        verb.add_argument("roles", nargs="*", type=_role, metavar="ROLE", help="broker or agent")
        verb.set_defaults(act=act)
    serve = verbs.add_parser("run", help="what a unit runs")
    serve.add_argument("role", type=_role, metavar="ROLE")
    serve.set_defaults(act=_run)


def run(args: Namespace) -> None:
    args.act(Home.find(), args)


def _install(home: Home, args: Namespace) -> None:
    from gpudeck_cli.service.installing import install, usual_roles

    if args.url:
        os.environ["GPUDECK_URL"] = args.url
    roles = args.roles or usual_roles(home)
    flags = {role: _given(args, role) for role in _ROLES}
    for role in _ROLES:
        if flags[role] and role not in roles:
            raise UsageError(f"Those flags are the {role}'s; name it: `service install {role}`.")
    install(home, {role: flags[role] for role in _ROLES if role in roles}, start=not args.no_start)


def _uninstall(home: Home, args: Namespace) -> None:
    from gpudeck_cli.service.installing import uninstall

    uninstall(home, args.roles or _ROLES)


def _run(home: Home, args: Namespace) -> None:
    from gpudeck_cli.service.running import serve

    serve(home, args.role)


def _given(args: Namespace, role: Role) -> dict[str, Any]:
    return {name: value for name in _FLAGS[role] if (value := getattr(args, name))}


@reader
def _role(text: str) -> str:
    if text not in _ROLES:
        raise BadValue(f"{text!r} is not a role; give broker or agent")
    return text
