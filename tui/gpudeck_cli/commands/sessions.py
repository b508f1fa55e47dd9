"""`gpudeck shell` and `gpudeck jupyter`: queue an interactive job, wait for it, and connect."""

import re
import secrets
import sys
from abc import abstractmethod
from argparse import Namespace
from typing import Any
from urllib.parse import quote

from gpudeck.client.blocking import Client, client_of
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.models.job import Job
from gpudeck.submitting.options import OPTIONS, build_request
from gpudeck.submitting.sessions import SHELL_FIELDS, default_shell
from gpudeck_cli.commands import Command
from gpudeck_cli.commands.interactive import attach_to_job, require_terminal, run_async
from gpudeck_cli.commands.submit import (
    add_request_arguments,
    complete_request,
    local_fields,
    typed_fields,
)
from gpudeck_cli.connect import find_broker
from gpudeck_cli.follow import detachable, wait_for_job, wait_for_start
from gpudeck_cli.job_refs import parse_job_id
from gpudeck_cli.output.jobs import end_message
from gpudeck_cli.output.preflight import print_dry_run
from gpudeck_cli.output.values import format_place
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.terminal import print_line, print_note, warn, write_bytes

# A session is one job, and the command decides whether that job has a terminal.
_OPTIONS = [each for each in OPTIONS if each.group != "Array" and each.field != "tty"]
_JUPYTER = ["jupyter", "lab"]
_JUPYTER_FLAGS = ["--no-browser", "--ip=127.0.0.1", "--allow-root"]
_JUPYTER_URL = re.compile(rb"http://127\.0\.0\.1:(\d+)(/[\w/.%-]*)\?token=")
_LAST_LINES = 20
_URL_BYTES = 4096


class _SessionCommand(Command):
    """A command that submits one interactive job, and connects the user once the job runs."""

    @abstractmethod
    def session_fields(self, typed: dict[str, Any]) -> dict[str, Any]:
        """Return the request's fields, given those that the user typed."""

    @abstractmethod
    def connect(self, connection: Connection, client: Client, job: Job) -> int:
        """Connect to the job, which has just started or ended, and return the exit code."""

    def run(self, args: Namespace) -> int:
        fields = local_fields(self.session_fields(typed_fields(args)))
        if build_request(fields).array_count:
            raise UsageError("A session is one job, so remove count and sweep from the job file.")
        connection = find_broker(args.url, "worker")
        with client_of(connection) as client:
            request = complete_request(client, connection, args, fields)
            if args.dry_run:
                return print_dry_run(client.preflight(request), args, timings=False)
            job = client.submit(request)
            if job.warning:
                warn(job.warning)
            try:
                job = wait_for_start(client, job.id)
            except KeyboardInterrupt:
                client.cancel(job.id)  # or the job would later hold a card for nobody
                print_note(f"Cancelled job {job.id}.")
                raise
            return self.connect(connection, client, job)


class ShellCommand(_SessionCommand):
    """Queue an interactive shell, wait for it to start, and connect to it. Takes submit's flags.

    The shell survives a lost connection, and this command reconnects by itself. Press Ctrl+] then d
    to detach, and use `gpudeck attach` to return. Only you and admins can see the screen. A shell
    that stays detached and idle is stopped after a warning.
    """

    examples = """
    gpudeck shell --gpus 1
    gpudeck shell --vram 8G --max-wall 2h -- ipython
    """

    def add_arguments(self, parser: Parser) -> None:
        add_request_arguments(parser, _OPTIONS, can_wait=False)
        parser.usage = "gpudeck shell [FLAGS] [-- COMMAND [ARGUMENT ...]]"

    def run(self, args: Namespace) -> int:
        if not args.dry_run:
            require_terminal("shell")
        return super().run(args)

    def session_fields(self, typed: dict[str, Any]) -> dict[str, Any]:
        from gpudeck_cli.remote_terminal import terminal_env

        if typed.get("tty") is False:
            raise UsageError("A shell needs its terminal, so remove tty from the job file.")
        fields: dict[str, Any] = dict(SHELL_FIELDS)
        if "cmd" in typed:
            del fields["name"]
        fields["cmd"] = default_shell(in_container=bool(typed.get("image")))
        return fields | typed | {"env": terminal_env() | typed.get("env", {})}

    def connect(self, connection: Connection, client: Client, job: Job) -> int:
        from gpudeck_cli.remote_terminal import DETACH_KEYS

        if not job.state.is_final:
            place = format_place(job.worker, job.gpu_indices)
            print_note(f"Job {job.id} runs on {place}; {DETACH_KEYS} detaches.", "dim")
        return attach_to_job(connection, client, job.id, is_new=True)


class JupyterCommand(_SessionCommand):
    """Queue JupyterLab, forward its port, and print a URL for this machine's browser.

    This command takes submit's flags, and runs the `jupyter` on the job's PATH. Ctrl+C leaves the
    server running, and --job reconnects to it. Jupyter's token is never written to a log. A server
    that stays unused and idle is stopped after a warning.
    """

    examples = """
    gpudeck jupyter --gpus 1
    gpudeck jupyter --vram 8G -- jupyter notebook
    gpudeck jupyter --job 7
    """

    def add_arguments(self, parser: Parser) -> None:
        add_request_arguments(parser, _OPTIONS, can_wait=False)
        parser.usage = "gpudeck jupyter [FLAGS] [-- COMMAND [ARGUMENT ...]]"
        help_text = "reconnect to this Jupyter job instead of queueing a new one"
        parser.add_argument("--job", type=parse_job_id, metavar="JOB", help=help_text)

    def run(self, args: Namespace) -> int:
        if not args.job:
            return super().run(args)
        connection = find_broker(args.url)
        with client_of(connection) as client:
            if "JUPYTER_TOKEN" not in client.job(args.job).env:
                raise GpudeckError(
                    f"Job {args.job} was not started by `gpudeck jupyter`; use `gpudeck forward`."
                )
            return self.connect(connection, client, wait_for_start(client, args.job))

    def session_fields(self, typed: dict[str, Any]) -> dict[str, Any]:
        """Pass the token in a variable, which the broker masks and Jupyter then does not print."""
        defaults = {"name": "jupyter", "interactive": True, "requeue": False}
        cmd = [*typed.get("cmd", _JUPYTER), *_JUPYTER_FLAGS]
        env = {"JUPYTER_TOKEN": secrets.token_hex(24)} | typed.get("env", {})
        return defaults | typed | {"cmd": cmd, "env": env}

    def connect(self, connection: Connection, client: Client, job: Job) -> int:
        from gpudeck_cli.forwarding import LOOPBACK, PortForward, listen

        with detachable(str(job.id)):
            address = _wait_for_jupyter(client, job.id)
            if address:
                port, path = address
                token = run_async(_read_token(connection, job.id))
                with listen(port, or_any_port=True) as listener:
                    place = format_place(job.worker, job.gpu_indices)
                    again = f"`gpudeck jupyter --job {job.id}` connects again after Ctrl+C"
                    print_note(f"Job {job.id} runs on {place}; {again}.", "dim")
                    print_line(f"http://{LOOPBACK}:{listener.getsockname()[1]}{path}?token={token}")
                    forward = PortForward(connection, job.id, 0, port)
                    run_async(forward.serve(listener, lambda: wait_for_job(client, job.id)))
        job = wait_for_job(client, job.id)
        if not address:
            write_bytes(client.output(job.id, lines=_LAST_LINES).tail.encode())
        print_note(end_message(job) if job.wait_code else f"Job {job.id} has ended.")
        return job.wait_code


def _wait_for_jupyter(client: Client, job_id: int) -> tuple[int, str] | None:
    """Return the port and the path that the server announces, or None if the job ends first."""
    seen = b""
    for chunk in client.follow(job_id, attempt=client.job(job_id).attempt):
        seen = seen[-_URL_BYTES:] + chunk
        found = _JUPYTER_URL.search(seen)
        if found and not client.job(job_id).state.is_final:
            return int(found[1]), found[2].decode()
    return None


async def _read_token(connection: Connection, job_id: int) -> str:
    """Ask the job itself for its token, since the broker gives nobody a variable's value."""
    from gpudeck.client.tunnel import OutputBuffer, run_in_job

    token = OutputBuffer()

    async def show(data: bytes) -> None:
        sys.stderr.buffer.write(data)

    cmd = ["/bin/sh", "-c", 'printf %s "$JUPYTER_TOKEN"']
    await run_in_job(connection, job_id, cmd, stdout=token, stderr=show)
    return quote(bytes(token.data), safe="")
