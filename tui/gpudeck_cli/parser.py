"""argparse with our manners. It loads in a twentieth of the time that Typer takes."""

import argparse
import re
import textwrap
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeVar

from gpudeck.errors import BadValue, GpudeckError, near_miss
from gpudeck.units import parse_moment

T = TypeVar("T")

# What Slurm and others call our flags. They are only suggested, since an alias would have to last.
_ELSEWHERE = {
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
    def __init__(self, prog: str, **options: Any) -> None:
        defaults: dict[str, Any] = {"allow_abbrev": False, "formatter_class": _Formatter}
        super().__init__(prog, **(defaults | options))

    def describe(self, text: str, examples: str) -> None:
        self.description = text
        self.epilog = "examples:\n" + textwrap.indent(examples.strip(), "  ")

    def add_url(self) -> None:
        self.add_argument("--url", default=argparse.SUPPRESS, help="the broker; beats GPUDECK_URL")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def read(self, words: Sequence[str], into: argparse.Namespace) -> argparse.Namespace:
        """Flags may stand between operands. What follows `--` joins `cmd`, if there is one."""
        words, after = list(words), None
        if "--" in words and self.get_default("cmd") is not None:
            words, after = words[: words.index("--")], words[words.index("--") + 1 :]
        in_order = any(a.nargs in (argparse.PARSER, argparse.REMAINDER) for a in self._actions)
        parse = self.parse_known_args if in_order else self.parse_known_intermixed_args
        args, unknown = parse(words, into)
        if unknown:
            self._refuse(unknown[0])
        if after is not None:
            args.cmd = [*args.cmd, "--", *after] if args.cmd else after
        return args

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"^argument (?:-\w/|[A-Z]+: )?", "", message)
        if lacking := re.match(r"the following arguments are required: (.*)", message):
            about = {
                a.metavar: f", {a.help}" for a in self._actions if not a.option_strings and a.help
            }
            message = f"give {lacking[1]}{about.get(lacking[1], '')}"
        fix = "" if "; " in message else f"; see `{self.prog} --help`"
        raise UsageError(f"{message[0].upper()}{message[1:].rstrip('.')}{fix}.")

    def _refuse(self, word: str) -> NoReturn:
        if not word.startswith("-"):
            self.error(f"{word!r} is one word too many")
        flag = word.partition("=")[0]
        guess = self._nearest(flag)
        self.error(f"there is no flag {flag}" + (f" (did you mean {guess!r}?)" if guess else ""))

    def _nearest(self, typed: str) -> str | None:
        # Compared with their dashes, any two short flags would look alike.
        flags = {flag.lstrip("-"): flag for flag in self._option_string_actions}
        for flag, others in _ELSEWHERE.items():
            if typed in others.split() and flag in flags.values():
                return flag
        return flags.get(near_miss(typed.lstrip("-"), flags) or "")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)

    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        return text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")


def is_text(word: str) -> bool:
    """False if it holds bytes that the system could not decode."""
    return word.encode(errors="replace").decode() == word


def reader(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argument type that shows the sentence of `parse`, which argparse would replace."""

    def read(text: str) -> T:
        try:
            return parse(text)
        except BadValue as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


@reader
def past_moment(text: str) -> datetime:
    return parse_moment(text, time.time())


@reader
def plain_name(text: str) -> str:
    """A worker's or a token's."""
    from pydantic import TypeAdapter, ValidationError

    from gpudeck.models.fields import Name

    try:
        return TypeAdapter(Name).validate_python(text)
    except ValidationError:
        raise BadValue(f"{text!r} will not do; use letters, digits and . _ - @ +") from None


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"\d{1,18}", text.strip(), re.ASCII) or not least <= int(text) <= most:
            raise BadValue(f"{text!r} will not do; give a whole number from {least} to {most:,}")
        return int(text)

    return reader(read)
