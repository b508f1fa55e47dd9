"""Arrays whose members come from a table or from standard input."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from gpudeck import limits
from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.submitting.placeholders import NAMED_PLACEHOLDER, keys_in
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
    return _from_table(args.sweep_file, fields.get("cmd", []))


def _from_table(path: Path, cmd: list[str]) -> dict[str, Any]:
    from gpudeck_cli.sweepfile import read_sweep_file

    columns = read_sweep_file(path)
    by_folded = {name.casefold(): cells for name, cells in columns.items()}
    wanted = dict.fromkeys(name for word in cmd for name in NAMED_PLACEHOLDER.findall(word))
    for name in [name for name in wanted if name not in columns and name != "i"]:
        if cells := by_folded.get(name.casefold()):
            columns = {k: v for k, v in columns.items() if v is not cells or k in wanted}
            columns[name] = cells
            continue
        # Braces inside a word may be code, so the preflight only warns of those.
        if any(word.rpartition("=")[2] == f"{{{name}}}" for word in cmd):
            lack = f"{path} has no column {name!r}{did_you_mean(name, columns)}"
            raise GpudeckError(f"{lack}; its columns are {', '.join(columns)}.")
    return {"sweep": [{"key": k, "values": v} for k, v in columns.items()], "sweep_mode": "zip"}


def _from_lines(fields: dict[str, Any]) -> dict[str, Any]:
    from gpudeck_cli.sweepfile import read_command_lines, read_value_lines

    cmd = fields.get("cmd") or shell_command("{line}", bool(fields.get("image")))
    if not any(keys_in(word, {"line"}) for word in cmd):
        raise UsageError("With --stdin, give no command, or one with {line} where each line goes.")
    if sys.stdin.isatty():
        say(f"Type one {'value' if fields.get('cmd') else 'command'} a line, then ctrl+d.", "dim")
    data = sys.stdin.buffer.read(limits.REQUEST_BYTES + 1)
    if len(data) > limits.REQUEST_BYTES:
        raise GpudeckError("Standard input is over 32 MiB; submit it in parts.")
    lines = read_value_lines(data) if fields.get("cmd") else read_command_lines(data)
    return {"cmd": cmd, "sweep": [{"key": "line", "values": lines}]}
