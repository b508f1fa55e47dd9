"""The entry point: finds the command, runs it, and turns what goes wrong into a sentence."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from gpudeck.errors import GpudeckError, Refused, did_you_mean
from gpudeck.version import __version__
from gpudeck_cli import commands
from gpudeck_cli.lean import loading, skip_unused_imports
from gpudeck_cli.parser import Parser, UsageError, is_text
from gpudeck_cli.terminal import drop_output, prepare_streams, say

_ABOUT = "A GPU job queue for the machines that you own. With no command, it opens the cockpit."
_EXAMPLES = """
gpudeck submit --vram 16G -- python train.py --lr 3e-4
gpudeck logs -f 7
gpudeck submit --help
"""


def main(argv: Sequence[str] | None = None) -> int:
    skip_unused_imports()
    prepare_streams()
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv, owns_process=argv is None) or 0
        finally:
            sys.stdout.flush()
    except GpudeckError as error:
        _explain(error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        drop_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        drop_output()
        say(f"Cannot use {error.filename or 'a file or the output'}: {error.strerror or error}.")
        return 1


def _explain(error: GpudeckError) -> None:
    if isinstance(error, Refused) and error.problems:
        from gpudeck_cli.show.problems import say_problems

        say_problems(error.problems)
    else:
        say(str(error))


def _run(words: Sequence[str], *, owns_process: bool = False) -> int | None:
    if "_ARGCOMPLETE" in os.environ:
        from gpudeck_cli.commands.completion import complete

        complete()
    _require_text(words)
    at = _verb_position(words)
    args = _top_parser().read(words[:at], argparse.Namespace(url=None))
    if at == len(words):
        from gpudeck_cli.cockpit import open_cockpit

        return open_cockpit(args.url)
    verb, rest = words[at], words[at + 1 :]
    if verb == "help":
        return _run([*rest, "--help"])
    if verb not in commands.SUMMARIES:
        guess = did_you_mean(commands.ELSEWHERE.get(verb, verb), commands.SUMMARIES)
        raise UsageError(f"There is no command {verb!r}{guess}; see `gpudeck --help`.")
    parser = Parser(f"gpudeck {verb}")
    with loading() if owns_process else nullcontext():
        command = commands.declare(verb, parser)
    return command.run(parser.read(rest, args))


def _require_text(words: Sequence[str]) -> None:
    for word in words:
        if not is_text(word):
            raise UsageError(f"{os.fsencode(word)!r} is not UTF-8 text; put it in a script.")


def _verb_position(words: Sequence[str]) -> int:
    for at, word in enumerate(words):
        if not word.startswith("-") and (at == 0 or words[at - 1] != "--url"):
            return at
    return len(words)


def _top_parser() -> Parser:
    parser = Parser("gpudeck", usage="gpudeck [--url URL] [COMMAND ...]")
    groups = [
        "\n".join([f"{title.lower()}:", *(f"  {verb:12}{text}" for verb, text in group.items())])
        for title, group in commands.GROUPS.items()
    ]
    parser.describe("\n\n".join([_ABOUT, *groups]), _EXAMPLES)
    parser.add_argument("--version", action="version", version=f"gpudeck {__version__}")
    parser.add_url()
    return parser
