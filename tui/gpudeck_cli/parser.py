"""Argument parsing: argparse with one-sentence errors, and the shared argument types.

argparse is used because it loads in a twentieth of the time that Typer takes.
"""

import argparse
import re
import textwrap
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeVar

from gpudeck.errors import BadValue, GpudeckError, closest_match
from gpudeck.units import parse_duration, parse_moment, parse_start

T = TypeVar("T")

# What Slurm and others call our flags. They are only suggested, since an alias would have to last.
_FLAG_SYNONYMS = {
    "--gpus": "--gres --gpus-per-node -G",
    "--vram": "--vram-required --gpu-memory",
    "--cpus": "--cpus-per-task -c",
    "--ram": "--mem --memory",
    "--host": "--nodelist --node --worker",
    "--tag": "--constraint --needs --partition -C",
    "--name": "--job-name --label -J",
    "--project": "--account --group -A",
    "--priority": "--nice --qos",
    "--not-before": "--begin --delay",
    "--depends-on": "--dependency --after",
    "--count": "--array",
    "--max-wall": "--time --time-limit --timeout -t",
    "--cwd": "--chdir -D",
    "--env": "--export",
    "--shell": "--wrap",
    "--stdout": "--output -o",
    "--stderr": "--error -e",
    "--dry-run": "--test-only --explain",
    "--owner": "--user -u",
    "--mine": "--me",
}


class UsageError(GpudeckError):
    """The command line itself is wrong."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError`, and suggests a fix for an unknown flag."""

    def __init__(self, prog: str, **options: Any) -> None:
        defaults: dict[str, Any] = {"allow_abbrev": False, "formatter_class": _HelpFormatter}
        super().__init__(prog, **(defaults | options))

    def describe(self, text: str, examples: str) -> None:
        """Set the text that `--help` shows above the flags, and the examples below them."""
        self.description = text
        self.epilog = "examples:\n" + textwrap.indent(examples.strip(), "  ")

    def add_subcommands(self, metavar: str) -> Callable[[str, str], "Parser"]:
        """Require a subcommand, and return a function that adds one by its name and summary.

        The summary is shown in this parser's list of subcommands, and in the subcommand's own help.
        """
        subparsers = self.add_subparsers(metavar=metavar, required=True, prog=self.prog)

        def add_subcommand(name: str, summary: str) -> Parser:
            return subparsers.add_parser(name, help=summary, description=_as_sentence(summary))

        return add_subcommand

    def add_url(self) -> None:
        """Add --url with no default, so that a --url before the subcommand is kept."""
        self.add_argument(
            "--url", default=argparse.SUPPRESS, help="the broker's URL; overrides GPUDECK_URL"
        )

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_csv_or_json(self) -> None:
        formats = self.add_mutually_exclusive_group()
        formats.add_argument("--csv", action="store_true", help="print CSV for a spreadsheet")
        formats.add_argument("--json", action="store_true", help="print JSON")

    def add_rank(self, default: int | None = 0) -> None:
        """Add --rank, which chooses one host of a multi-node job. A default of None means all."""
        unset = "all" if default is None else default
        self.add_argument(
            "--rank",
            type=whole_number(0, 10**6),
            default=default,
            metavar="N",
            help=f"the host of a multi-node job, counted from 0 (default: {unset})",
        )

    def read(self, words: Sequence[str], into: argparse.Namespace) -> argparse.Namespace:
        """Parse `words` into a namespace, allowing flags to stand between operands.

        If the parser takes a job's command (`cmd`), the words after `--` are added to that.
        """
        words = list(words)
        after_dashes = None
        if "--" in words and self.get_default("cmd") is not None:
            dashes = words.index("--")
            after_dashes = words[dashes + 1 :]
            words = words[:dashes]
        # argparse cannot intermix flags with subcommands, or with an operand that takes the rest.
        if any(action.nargs in (argparse.PARSER, argparse.REMAINDER) for action in self._actions):
            args, unknown = self.parse_known_args(words, into)
        else:
            args, unknown = self.parse_known_intermixed_args(words, into)
        if unknown:
            self._reject(unknown[0])
        if after_dashes is not None:
            args.cmd = [*args.cmd, "--", *after_dashes] if args.cmd else after_dashes
        return args

    def error(self, message: str) -> NoReturn:
        """Raise argparse's message as one sentence that ends with the fix."""
        message = re.sub(r"^argument (?:-\w/|[A-Z]+: )?", "", message)
        missing = re.match(r"the following arguments are required: (.*)", message)
        if missing:
            message = f"give {self._describe_operand(missing[1])}"
        fix = "" if "; " in message else f"; see `{self.prog} --help`"
        raise UsageError(f"{message[0].upper()}{message[1:].rstrip('.')}{fix}.")

    def _describe_operand(self, metavar: str) -> str:
        for action in self._actions:
            if action.metavar == metavar and action.help and not action.option_strings:
                return f"{metavar}, {action.help}"
        return metavar

    def _reject(self, word: str) -> NoReturn:
        if not word.startswith("-"):
            self.error(f"unexpected argument {word!r}")
        flag = word.partition("=")[0]
        guess = self._nearest_flag(flag)
        self.error(f"there is no flag {flag}" + (f" (did you mean {guess!r}?)" if guess else ""))

    def _nearest_flag(self, typed: str) -> str | None:
        """Return the flag that the user probably meant: a synonym's, or one spelled alike."""
        # Compared with their dashes, any two short flags would look alike.
        flags = {flag.lstrip("-"): flag for flag in self._option_string_actions}
        for flag, synonyms in _FLAG_SYNONYMS.items():
            if typed in synonyms.split() and flag in flags.values():
                return flag
        return flags.get(closest_match(typed.lstrip("-"), flags) or "")


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Shows each argument's help as a sentence, and wraps text without splitting flags."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)

    def _get_help_string(self, action: argparse.Action) -> str:
        return _as_sentence(action.help or "")

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wrap each paragraph, except one with indented lines: a list of commands or examples."""
        paragraphs = [
            each if "\n " in each else "\n".join(self._split_lines(each, width))
            for each in text.split("\n\n")
        ]
        return textwrap.indent("\n\n".join(paragraphs), indent)


def _as_sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap `parse` as an argument type that keeps its message, which argparse would replace."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except BadValue as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


@argument_type
def past_moment(text: str) -> datetime:
    """Parse a date, or a time ago such as `2h`."""
    return parse_moment(text, time.time())


@argument_type
def start_moment(text: str) -> datetime:
    """Parse when a period begins, such as `fri 09:00`."""
    return parse_start(text, time.time())


@argument_type
def length_of_time(text: str) -> float:
    """Parse how long a period lasts, as seconds."""
    seconds = parse_duration(text)
    if not seconds:
        raise BadValue("give a length of time above zero, like 8h")
    return seconds


@argument_type
def plain_name(text: str) -> str:
    """Check the name of a worker or a token."""
    from pydantic import TypeAdapter, ValidationError

    from gpudeck.models.fields import Name

    try:
        return TypeAdapter(Name).validate_python(text)
    except ValidationError:
        raise BadValue(f"{text!r} is not a valid name; use letters, digits and . _ - @ +") from None


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Return an argument type for a whole number within the given bounds."""

    def parse(text: str) -> int:
        if (
            not re.fullmatch(r"\d{1,18}", text.strip(), re.ASCII)
            or not lowest <= int(text) <= highest
        ):
            raise BadValue(
                f"{text!r} is not valid; give a whole number from {lowest} to {highest:,}"
            )
        return int(text)

    return argument_type(parse)
