"""The entry point: finds the subcommand, runs it, and reports any error as a sentence."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from gpudeck.errors import GpudeckError, Refused, did_you_mean
from gpudeck.home import Home
from gpudeck.stdio import discard_stdout, prepare_streams
from gpudeck.text import is_utf8
from gpudeck.version import __version__
from gpudeck_cli import commands
from gpudeck_cli.connect import find_broker
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.startup import tuned_for_cockpit, tuned_for_imports
from gpudeck_cli.terminal import print_note, require_cockpit_terminal

_ABOUT = "A GPU job queue for the machines that you own. With no command, it opens the cockpit."
_EXAMPLES = """
gpudeck submit --vram 16G -- python train.py --lr 3e-4
gpudeck logs -f 7
gpudeck submit --help
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line in `argv`, or this process's own, and return the exit code.

    The code is 2 for a wrong command line, 1 for any other error, and 128 plus the signal's number
    after Ctrl+C or a closed pipe, as a shell would report it.
    """
    prepare_streams()
    words = sys.argv[1:] if argv is None else argv
    try:
        try:
            return _dispatch(words, owns_process=argv is None) or 0
        finally:
            sys.stdout.flush()
    except GpudeckError as error:
        _print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        discard_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:
        discard_stdout()
        target = error.filename or "a file or the output"
        print_note(f"Cannot use {target}: {error.strerror or error}.")
        return 1


def _dispatch(words: Sequence[str], *, owns_process: bool = False) -> int | None:
    """Run the subcommand that `words` name, or open the cockpit if there is none.

    The garbage collector is tuned only if `owns_process` says that no other program called `main`.
    """
    if "_ARGCOMPLETE" in os.environ:
        from gpudeck_cli.completion import complete

        complete()
    _require_text(words)
    position = _command_position(words)
    args = _top_parser().read(words[:position], argparse.Namespace(url=None))
    if position == len(words):
        _open_cockpit(args.url)
        return 0
    name, rest = words[position], words[position + 1 :]
    if name == "help":
        return _dispatch([*rest, "--help"])
    if name not in commands.SUMMARIES:
        guess = did_you_mean(commands.SYNONYMS.get(name, name), commands.SUMMARIES)
        raise UsageError(f"There is no command {name!r}{guess}; see `gpudeck --help`.")
    parser = Parser(f"gpudeck {name}")
    with tuned_for_imports() if owns_process else nullcontext():
        command = commands.load(name, parser)
    return command.run(command.read(parser, rest, args))


def _open_cockpit(url: str | None) -> None:
    require_cockpit_terminal()
    connection = find_broker(url, "worker")
    with tuned_for_cockpit():
        from gpudeck_tui.app import run_cockpit

    run_cockpit(connection, Home.find())


def _require_text(words: Sequence[str]) -> None:
    for word in words:
        if not is_utf8(word):
            raise UsageError(f"{os.fsencode(word)!r} is not UTF-8 text; put it in a script.")


def _command_position(words: Sequence[str]) -> int:
    """Return the index of the subcommand's name, or the length of `words` if there is none."""
    for position, word in enumerate(words):
        is_url = position > 0 and words[position - 1] == "--url"
        if not word.startswith("-") and not is_url:
            return position
    return len(words)


def _top_parser() -> Parser:
    """Build the parser of the flags before the subcommand, whose help lists every subcommand."""
    sections = [_ABOUT]
    for title, group in commands.GROUPS.items():
        rows = [f"  {entry.name:16}{entry.summary}" for entry in group]
        sections.append("\n".join([f"{title.lower()}:", *rows]))
    parser = Parser("gpudeck", usage="gpudeck [--url URL] [COMMAND ...]")
    parser.describe("\n\n".join(sections), _EXAMPLES)
    parser.add_argument("--version", action="version", version=f"gpudeck {__version__}")
    parser.add_url()
    return parser


def _print_error(error: GpudeckError) -> None:
    if isinstance(error, Refused) and error.problems:
        from gpudeck_cli.output.preflight import print_problems

        print_problems(error.problems)
    else:
        print_note(str(error))
