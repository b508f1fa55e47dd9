"""The commands that work inside a running job: attach, exec, forward, ssh and stack.

Each opens a tunnel (`gpudeck.client.tunnel`). That module loads the WebSocket library, so it is
imported only once a command runs: completion and `--help` load this module too.
"""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from gpudeck.client.blocking import Client, client_of
from gpudeck.client.calls import LogCursor
from gpudeck.connection import Connection
from gpudeck.errors import BadValue, GpudeckError, Refused
from gpudeck.home import Home
from gpudeck.models.job import Job
from gpudeck.models.state import Ending
from gpudeck.models.tunnel import Exit
from gpudeck_cli import ssh_client
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import find_broker
from gpudeck_cli.follow import LogFollower, retry_until_reachable, wait_for_job, wait_for_start
from gpudeck_cli.job_refs import parse_job_id
from gpudeck_cli.output.jobs import end_message
from gpudeck_cli.parser import Parser, UsageError, argument_type
from gpudeck_cli.terminal import has_terminal, print_line, print_note

T = TypeVar("T")

_END_REPORT_S = 3


class AttachCommand(Command):
    """Reconnect to the terminal of a shell, or of a job that was submitted with --tty.

    This command shows the recent output, reconnects after a network failure, and exits with the
    job's exit code. Press Ctrl+] then d to detach and leave the job running.
    """

    examples = """
    gpudeck attach 7
    """

    def add_arguments(self, parser: Parser) -> None:
        _add_job(parser)

    def run(self, args: Namespace) -> int:
        require_terminal("attach")
        connection = find_broker(args.url)
        with client_of(connection) as client:
            job = client.job(args.job)
            is_new = job.tty and job.state in ("queued", "assigned")
            if is_new:
                wait_for_start(client, job.id)
            return attach_to_job(connection, client, job.id, args.rank, is_new=is_new)


class ExecCommand(Command):
    """Run a command, or a shell, inside a running job.

    The command has the job's environment, folder, GPUs, limits and container, and ends when the job
    ends. It gets a terminal if your input and output are both terminals; otherwise its input,
    output and exit code pass through unchanged.
    """

    examples = """
    gpudeck exec 7
    gpudeck exec 7 -- nvidia-smi
    gpudeck exec 7 -- tar c results | tar x
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.usage = "gpudeck exec [--rank N] JOB [-- COMMAND [ARGUMENT ...]]"
        _add_job(parser)
        help_text = "the program and its arguments (default: a shell)"
        parser.add_argument("cmd", nargs="*", default=[], metavar="COMMAND", help=help_text)

    def run(self, args: Namespace) -> int:
        from gpudeck_cli.remote_terminal import Console

        connection = find_broker(args.url)
        if has_terminal():
            end = run_async(Console().run(connection, args.job, args.cmd, args.rank))
        else:
            end = run_async(_pipe(connection, args.job, kind="exec", cmd=args.cmd, rank=args.rank))
        if end and end.job_ended:
            print_note(f"Job {args.job} has ended, which also ended the command.", "yellow")
        return end.code if end else 128 + signal.SIGHUP


class ForwardCommand(Command):
    """Forward a port of the job's host to localhost on this machine, until the job ends.

    Without LOCAL, the same port number is used here, or any free port if that one is taken.
    `gpudeck status` lists the ports that a job listens on.
    """

    examples = """
    gpudeck forward 7 6006
    gpudeck forward 7 9000:8888
    """

    def add_arguments(self, parser: Parser) -> None:
        _add_job(parser)
        help_text = "the port on the job's host, like 8888; 9000:8888 makes it port 9000 here"
        parser.add_argument("ports", type=_parse_ports, metavar="[LOCAL:]REMOTE", help=help_text)

    def run(self, args: Namespace) -> int:
        from gpudeck_cli.forwarding import LOOPBACK, PortForward, listen

        local, remote = args.ports
        connection = find_broker(args.url)
        with client_of(connection) as client:
            wait_for_start(client, args.job)
            run_async(check_access(connection, args.job, args.rank))
            with listen(remote if local is None else local, or_any_port=local is None) as listener:
                address = f"{LOOPBACK}:{listener.getsockname()[1]}"
                print_line(f"http://{address}")
                print_note(
                    f"{address} forwards to port {remote} of job {args.job}; press Ctrl+C to stop.",
                    "dim",
                )
                forward = PortForward(connection, args.job, args.rank, remote)
                run_async(forward.serve(listener, lambda: wait_for_job(client, args.job)))
        print_note(f"Job {args.job} has ended.", "dim")
        return 0


class SshCommand(Command):
    """Log in to a running job with ssh, or print the config entry for ssh, scp, rsync and VS Code.

    The session has the job's environment, folder and GPUs. OpenSSH's sshd must be installed on the
    job's host, but you need neither an open port nor a login there.
    """

    examples = """
    gpudeck ssh 7
    gpudeck ssh 7 --print-config >> ~/.ssh/config
    rsync -a data/ gpudeck-7:data/
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.usage = "gpudeck ssh [--rank N] JOB [--print-config | -- COMMAND ...]"
        _add_job(parser)
        add = parser.add_argument
        add(
            "cmd",
            nargs="*",
            default=[],
            metavar="COMMAND",
            help="the command to run (default: a shell)",
        )
        add("--print-config", action="store_true", help="print the job's entry for ~/.ssh/config")
        add(
            "--proxy",
            action="store_true",
            help="act as the ProxyCommand of that entry (ssh runs this for you)",
        )

    def run(self, args: Namespace) -> int:
        if bool(args.cmd) + args.print_config + args.proxy > 1:
            raise UsageError("Give only one of --print-config, --proxy and a command.")
        home = Home.find()
        connection = find_broker(args.url)
        if args.proxy:
            key = ssh_client.public_key(home)
            fields = {"kind": "ssh", "rank": args.rank, "public_key": key}
            return run_async(_pipe(connection, args.job, **fields)).code
        account = run_async(_ask_account(connection, args.job, args.rank))
        options = ssh_client.ssh_options(home, args.job, args.rank, account, args.url)
        alias = ssh_client.host_alias(args.job, args.rank)
        if not args.print_config:
            flags = [f"-o{name}={value}" for name, value in options.items()]
            os.execv(ssh_client.find_program("ssh"), ["ssh", *flags, "--", alias, *args.cmd])
        print_line(f"Host {alias}")
        for name, value in options.items():
            print_line(f"    {name} {value}")
        return 0


class StackCommand(Command):
    """Print the Python stack of every thread in every process of a running job.

    This needs py-spy on the job's host. Each process is paused only for a moment.
    """

    examples = """
    gpudeck stack 7
    """

    def add_arguments(self, parser: Parser) -> None:
        _add_job(parser, default_rank=None)

    def run(self, args: Namespace) -> None:
        from gpudeck.client.tunnel import read_stacks

        connection = find_broker(args.url)
        with client_of(connection) as client:
            nodes = client.job(args.job).nodes
        ranks = range(nodes) if args.rank is None else [args.rank]
        for line in run_async(read_stacks(connection, args.job, ranks)).splitlines():
            print_line(line)


def attach_to_job(
    connection: Connection, client: Client, job_id: int, rank: int = 0, *, is_new: bool = False
) -> int:
    """Use a started job's terminal until the user detaches, or else return the job's exit code.

    A job that `is_new` may end before the client gets there, and its output is then printed.
    """
    from gpudeck_cli.remote_terminal import Console

    console = Console()
    try:
        end = run_async(console.attach(connection, job_id, rank))
    except Refused as refusal:
        if refusal.status != 409 or not (is_new or console.offset is not None):
            raise
        # The job may have ended during an outage, or just now.
        job = _job_once_ended(client, job_id)
        if not job.state.is_final:
            raise
        if rank == 0 and not job.stdout:
            LogFollower(client).copy(LogCursor(job_id, job.attempt, console.offset or 0))
        return _report_end(job, 0)
    if not end:
        print_note(f"Detached; `gpudeck attach {job_id}` returns to job {job_id}.")
        return 0
    return _report_end(_job_once_ended(client, job_id), end.code)


def _job_once_ended(client: Client, job_id: int) -> Job:
    """Return a job whose end the broker is about to hear of."""
    return retry_until_reachable(lambda: client.job(job_id, wait_s=_END_REPORT_S))


def _report_end(job: Job, code: int) -> int:
    """Say why a terminal has closed, unless its program simply exited. Return the exit code."""
    if not job.state.is_final:
        print_note(f"The terminal of job {job.id} has closed; see `gpudeck status {job.id}`.")
        return code
    if job.wait_code and job.termination_reason != Ending.EXIT_CODE:
        print_note(end_message(job), "red")
    return job.wait_code


def require_terminal(command: str) -> None:
    """Raise an error unless both input and output are a terminal."""
    if not has_terminal():
        raise GpudeckError(
            f"`gpudeck {command}` needs a terminal; in a script, use `gpudeck exec` or "
            "`gpudeck submit --wait`."
        )


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that writes to the standard streams by their descriptors."""
    sys.stdout.flush()
    return asyncio.run(work)


async def check_access(connection: Connection, job_id: int, rank: int) -> None:
    """Raise at once the refusal that a later tunnel into a job would meet."""
    from gpudeck.client.tunnel import open_tunnel

    async with open_tunnel(connection, job_id, kind="forward", rank=rank):
        return


async def _ask_account(connection: Connection, job_id: int, rank: int) -> str:
    from gpudeck.client.tunnel import open_tunnel

    async with open_tunnel(connection, job_id, kind="ssh", rank=rank) as tunnel:
        return tunnel.ready.account or ""


async def _pipe(connection: Connection, job_id: int, **fields: Any) -> Exit:
    """Join this process's standard streams to a tunnel, byte for byte."""
    from gpudeck.client.tunnel import open_tunnel
    from gpudeck_cli.streams import Stream

    async with open_tunnel(connection, job_id, **fields) as tunnel:
        return await tunnel.relay(Stream(0), Stream(1).write, Stream(2).write)


def _add_job(parser: Parser, default_rank: int | None = 0) -> None:
    parser.add_argument("job", type=parse_job_id, metavar="JOB", help="the id of a running job")
    parser.add_rank(default_rank)


@argument_type
def _parse_ports(text: str) -> tuple[int | None, int]:
    """Read [LOCAL:]REMOTE. A local port of 0 means any free one."""
    words: Sequence[str] = text.split(":")
    if len(words) > 2 or not all(word.isascii() and word.isdigit() for word in words):
        raise BadValue(
            f"{text!r} is not a port or a pair of ports; write it like 8888 or 9000:8888, with no "
            "address, since both ends are always on localhost"
        )
    *local, remote = (int(word[:10]) for word in words)
    if not 0 < remote < 2**16 or any(port >= 2**16 for port in local):
        raise BadValue(f"{text!r} is not valid; a port is a number from 1 to 65535")
    return local[0] if local else None, remote
