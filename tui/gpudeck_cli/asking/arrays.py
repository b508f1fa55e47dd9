"""Arrays whose members come from a table or from standard input."""

import sys
from argparse import Namespace
from typing import Any

from gpudeck import limits
from gpudeck.errors import GpudeckError
from gpudeck.submitting.shell import shell_command
from gpudeck_cli.parser import UsageError
from gpudeck_cli.terminal import say


def array_fields(args: Namespace, fields: dict[str, Any]) -> dict[str, Any]:
    sources = [args.sweep_file, args.stdin_lines, fields.get("sweep"), fields.get("count")]
    if not any(sources[:2]):
        return {}
    if sum(map(bool, sources)) > 1:
        raise UsageError("Give only one of --count, --sweep, --sweep-file and --stdin.")
    if args.stdin_lines:
        return _from_lines(fields)
    from gpudeck_cli.sweepfile import read_sweep_file

    columns = read_sweep_file(args.sweep_file)
    return {"sweep": [{"key": k, "values": v} for k, v in columns.items()], "sweep_mode": "zip"}


def _from_lines(fields: dict[str, Any]) -> dict[str, Any]:
    from gpudeck_cli.sweepfile import read_command_lines

    cmd = fields.get("cmd") or shell_command("{line}", bool(fields.get("image")))
    if not any("{line}" in word for word in cmd):
        raise UsageError("With --stdin, give no command, or one with {line} where each line goes.")
    if sys.stdin.isatty():
        say("Type one command a line, then ctrl+d.", "dim")
    data = sys.stdin.buffer.read(limits.REQUEST_BYTES + 1)
    if len(data) > limits.REQUEST_BYTES:
        raise GpudeckError("Standard input is over 32 MiB; submit it in parts.")
    return {"cmd": cmd, "sweep": [{"key": "line", "values": read_command_lines(data)}]}
