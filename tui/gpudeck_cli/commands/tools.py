"""The commands that `--help` lists last, such as `login`, `doctor` and `demo`.

They need different libraries, so each command imports its own only when it runs.
"""

from __future__ import annotations

import getpass
import os
import shlex
import signal
import sys
import textwrap
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gpudeck.ansi import one_line
from gpudeck.connection import Connection, parse_urls
from gpudeck.errors import GpudeckError, Refused, needs_extra
from gpudeck.home import Home
from gpudeck.units import plural
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import find_broker
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.startup import tuned_for_cockpit
from gpudeck_cli.terminal import (
    colourize,
    print_json,
    print_line,
    print_note,
    require_cockpit_terminal,
    terminal_width,
    warn,
)

if TYPE_CHECKING:
    from gpudeck.models.access import Caller
    from gpudeck_cli.doctor import Finding

_FINDING_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "fault": "red"}
_FINDING_INDENT = 21
_SHELLS = ("bash", "zsh", "fish")


class LoginCommand(Command):
    """Check a broker's URL and a token, and save both for all later commands.

    The token is read from GPUDECK_TOKEN, or else from a prompt or a pipe. It cannot be given on the
    command line, where other users could see it.
    """

    examples = """
    gpudeck login http://head:8787
    gpudeck login https://head:8787 --ca-file cert.pem < token.txt
    gpudeck login --forget
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument(
            "broker",
            nargs="?",
            metavar="URL",
            help="the broker's URL; add a standby's URL after a comma",
        )
        parser.add_argument(
            "--ca-file", type=Path, metavar="FILE", help="the certificate to trust for HTTPS"
        )
        parser.add_argument(
            "--forget",
            action="store_true",
            help="delete the saved URL and token, and use the local broker again",
        )

    def run(self, args: Namespace) -> None:
        from gpudeck_cli.config_writer import save_settings

        home = Home.find()
        url = args.broker or args.url
        if bool(url) == args.forget:
            raise UsageError(
                "Give a URL, like `gpudeck login http://head:8787`, or --forget alone."
            )
        if args.forget:
            save_settings(home.config_file, dict.fromkeys(("url", "token", "ca_file")))
            print_line(f"Removed the broker's URL and the token from {home.config_file}.")
        else:
            _log_in(home, ",".join(parse_urls(url)), args.ca_file)
        other = os.environ.get("GPUDECK_URL")
        if other and (not url or parse_urls(other) != parse_urls(url)):
            warn(f"GPUDECK_URL is set to {other} here, and overrides the saved settings; unset it.")


def _log_in(home: Home, url: str, ca_file: Path | None) -> None:
    """Ask for a token, and save the token and `url` once the broker has accepted them."""
    from gpudeck_cli.config_writer import save_settings

    trusted = str(ca_file.expanduser().absolute()) if ca_file else None
    # The token is always given, so that one saved for another broker is not sent to this one.
    connection = Connection.find(url, _read_token(), trusted, home)
    caller = _check_token(connection)
    settings = {"url": url, "token": connection.token, "ca_file": connection.ca_file}
    save_settings(home.config_file, settings)
    print_line(f"Logged in to {url} as {caller.name} ({caller.role}); saved in {home.config_file}.")
    if caller.role == "agent":
        warn("This is an agent's token: it runs `gpudeck agent`, and cannot submit or list jobs.")


def _read_token() -> str:
    """Read the token from GPUDECK_TOKEN, a hidden prompt or a pipe."""
    token = os.environ.get("GPUDECK_TOKEN", "").strip()
    if token:
        print_note("Using the token in GPUDECK_TOKEN.", "dim")
    elif sys.stdin.isatty():
        try:
            token = getpass.getpass("Token: ")
        except EOFError:
            token = ""
    else:
        token = sys.stdin.buffer.readline(4096).decode("utf-8-sig", "replace")
    if not token.strip():
        raise GpudeckError("No token was given; an admin creates one with `gpudeck token create`.")
    return token


def _check_token(connection: Connection) -> Caller:
    """Return whose token `connection` holds, or raise an error if the broker does not know it."""
    from gpudeck.client.blocking import client_of

    with client_of(connection) as client:
        try:
            return client.whoami()
        except Refused as refusal:
            if refusal.status != 401:
                raise
    raise GpudeckError(
        f"The broker at {client.url} does not know this token, so nothing was saved; an admin "
        "creates one with `gpudeck token create NAME`."
    )


class DoctorCommand(Command):
    """Check the config, the connection, the token, versions, the clock, GPUs, containers and disks.

    This command starts one trial process in the same way as a job, and changes nothing. It exits
    with 1 if it finds a fault, and with 0 if there are only warnings.
    """

    examples = """
    gpudeck doctor
    gpudeck doctor --json
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_json()

    def run(self, args: Namespace) -> int:
        from gpudeck_cli.doctor import run_checks

        findings = []
        for finding in run_checks(Home.find(), args.url):
            findings.append(finding)
            if not args.json:
                _print_finding(finding)
        faults = sum(finding.status == "fault" for finding in findings)
        warnings = sum(finding.status == "warning" for finding in findings)
        if args.json:
            print_json({"ok": not faults, "findings": [asdict(finding) for finding in findings]})
        else:
            print_line()
            counts = f"{plural(faults, 'fault')} and {plural(warnings, 'warning')}."
            print_line(counts if faults or warnings else "All is well.")
        return 1 if faults else 0


def _print_finding(finding: Finding) -> None:
    lines = [one_line(finding.detail)]
    available = (terminal_width() or 0) - _FINDING_INDENT
    if available > _FINDING_INDENT:
        lines = textwrap.wrap(lines[0], available, break_long_words=False, break_on_hyphens=False)
    status = colourize(f"{finding.status:9}", _FINDING_STYLES[finding.status], sys.stdout)
    detail = ("\n" + " " * _FINDING_INDENT).join(lines)
    print(f"{status}{finding.check:12}{detail}", flush=True)


class McpCommand(Command):
    """Let an AI assistant use the queue, through an MCP server on standard input and output.

    The assistant's own program starts this command. The server uses the same token as your other
    commands, so with a viewer's token the assistant can only read.
    """

    examples = """
    gpudeck mcp
    GPUDECK_URL=http://head:8787 GPUDECK_TOKEN=... gpudeck mcp
    """

    def run(self, args: Namespace) -> None:
        if find_spec("mcp") is None:
            raise GpudeckError(needs_extra("The MCP server", "mcp"))
        from gpudeck_mcp.main import run_server

        run_server(find_broker(args.url))


class SlurmCommandsCommand(Command):
    """Write stand-ins for sbatch, srun, squeue, sacct, scancel, sinfo and scontrol into a folder.

    Slurm's other common commands are included too. With that folder on PATH, batch scripts,
    submitit, Hydra, Dask and Snakemake use gpudeck as if it were Slurm. Jobs call these commands
    too, so every host must see the folder, and this installation of gpudeck, at the same paths.
    """

    examples = "gpudeck slurm-commands ~/.local/share/gpudeck-slurm"

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument(
            "folder",
            type=Path,
            metavar="DIR",
            help="the folder to write them to; it is created if needed",
        )

    def run(self, args: Namespace) -> None:
        from gpudeck.slurm_commands import find_real_command
        from gpudeck_slurm.install import write_commands
        from gpudeck_slurm.main import COMMANDS

        folder = args.folder.expanduser().absolute()
        if os.pathsep in str(folder):
            raise UsageError(f"{folder} has a colon in its path, so it cannot be put on PATH.")
        write_commands(folder)
        print_note(f"Wrote {', '.join(COMMANDS)}. To use them, run:")
        print_line(f'export PATH={shlex.quote(str(folder))}:"$PATH"')
        real = find_real_command("sbatch")
        if real:
            warn(f"They will hide Slurm's own commands, such as {real}, from that shell.")


class DemoCommand(Command):
    """Open the cockpit on a temporary fleet: three hosts with simulated GPUs, and sample jobs.

    The broker, the agents and the jobs are real processes on this machine. They are all stopped and
    removed when you quit.
    """

    examples = "gpudeck demo"

    def run(self, args: Namespace) -> None:
        from gpudeck_cli.demo.fleet import demo_fleet

        require_cockpit_terminal()
        print_note("Starting a broker and three hosts with simulated GPUs…", "dim")
        with ExitStack() as stack:
            _clean_up_on_signals(stack)
            fleet = stack.enter_context(demo_fleet())
            with tuned_for_cockpit():
                from gpudeck_tui.app import run_cockpit

            run_cockpit(fleet.connection, fleet.home)
        print_note(
            "The demo has ended. Run `gpudeck` to open the cockpit on this machine's own GPUs.",
            "dim",
        )


def _clean_up_on_signals(stack: ExitStack) -> None:
    """Make SIGHUP and SIGTERM close `stack`, so that the demo's fleet is removed."""

    def hang_up(*_: object) -> None:
        stack.close()
        os._exit(128 + signal.SIGHUP)  # there is no terminal left to restore

    def terminate(*_: object) -> None:
        raise SystemExit(128 + signal.SIGTERM)

    signal.signal(signal.SIGHUP, hang_up)
    signal.signal(signal.SIGTERM, terminate)


class CompletionCommand(Command):
    """Print the script that makes Tab complete commands, flags, hosts and job ids."""

    examples = """
    gpudeck completion bash >> ~/.bashrc
    gpudeck completion zsh >> ~/.zshrc
    gpudeck completion fish > ~/.config/fish/completions/gpudeck.fish
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument(
            "shell", nargs="?", choices=_SHELLS, help="the shell (default: your login shell)"
        )

    def run(self, args: Namespace) -> None:
        from argcomplete.shell_integration import shellcode

        shell = args.shell or os.path.basename(os.environ.get("SHELL", ""))
        print(shellcode(["gpudeck"], shell=shell if shell in _SHELLS else "bash"))
