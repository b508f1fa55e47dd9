"""Reads the command lines of the commands that list and control jobs, by getopt's rules."""

import getopt
import os
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpudeck.errors import GpudeckError
from gpudeck.models.slurm import CLUSTER_NAME
from gpudeck_slurm.messages import VERSION_LINE


class Flag(NamedTuple):
    """One option of a command."""

    spellings: str
    """The letter, if any, and the long names: "u user users". Code uses the first long name."""
    value: str | None = None
    """What `--help` calls the value, if the option takes one."""
    variable: str | None = None
    """The environment variable that gives the default."""

    @property
    def name(self) -> str:
        return next(word for word in self.spellings.split() if len(word) > 1)

    @property
    def typed(self) -> list[str]:
        """Every spelling with its hyphens, as a user types it."""
        return [f"-{word}" if len(word) == 1 else f"--{word}" for word in self.spellings.split()]


_COMMON = (Flag("M clusters cluster", "NAME"), Flag("help usage"), Flag("V version"))


class Flags:
    """The options and operands of one command line, with the defaults from its variables."""

    def __init__(self, command: str, about: str, known: Sequence[Flag], argv: list[str]) -> None:
        """Read `argv`. After `--help` or `--version`, print the answer and exit."""
        known = [*known, *_COMMON]
        pairs, self.operands = _getopt(command, known, argv)
        names = {typed: flag.name for flag in known for typed in flag.typed}
        self._given: dict[str, list[str]] = {}
        for typed, value in pairs:
            self._given.setdefault(names[typed], []).append(value)
        self._defaults = {
            flag.name: [os.environ[flag.variable]]
            for flag in known
            if flag.variable and os.environ.get(flag.variable)
        }
        if "help" in self or "version" in self:
            print(_help(command, about, known) if "help" in self else VERSION_LINE)
            sys.exit(0)
        clusters = self.items("clusters")
        if clusters is not None and not {"all", "-1", CLUSTER_NAME}.intersection(clusters):
            raise GpudeckError(f"No cluster {','.join(clusters)!r}; this one is {CLUSTER_NAME}.")

    def __contains__(self, name: str) -> bool:
        """Tell whether an option is on the command line itself."""
        return name in self._given

    def value(self, name: str) -> str | None:
        """Return an option's last value."""
        values = self._given.get(name) or self._defaults.get(name)
        return values[-1] if values else None

    def items(self, name: str) -> list[str] | None:
        """Return all the values of an option that takes lists, or None if it is not given."""
        values = self._given.get(name) or self._defaults.get(name)
        return None if values is None else split_lists(values)

    def refuse_operands(self) -> None:
        if self.operands:
            raise GpudeckError(f"Unrecognized option: {self.operands[0]}")


def split_lists(texts: Iterable[str]) -> list[str]:
    """Split texts at the commas that are outside brackets: `7,8_[1,3]` has two items."""
    items: list[str] = []
    is_open = False
    for text in texts:
        for piece in filter(None, text.split(",")):
            items.append(f"{items.pop()},{piece}" if is_open else piece)
            is_open = "]" not in piece and (is_open or "[" in piece)
    return items


def _getopt(
    command: str, known: Sequence[Flag], argv: list[str]
) -> tuple[list[tuple[str, str]], list[str]]:
    letters, names = "", []
    for flag in known:
        for word in flag.spellings.split():
            if len(word) == 1:
                letters += f"{word}:" if flag.value else word
            else:
                names.append(f"{word}=" if flag.value else word)
    try:
        return getopt.gnu_getopt(argv, letters, names)
    except getopt.GetoptError as error:
        raise GpudeckError(f"{error}; `{command} --help` lists what gpudeck supports.") from None


def _help(command: str, about: str, known: Sequence[Flag]) -> str:
    rows = (f"  {', '.join(flag.typed)} {flag.value or ''}".rstrip() for flag in known)
    return "\n".join([f"gpudeck's {command}. {about}".rstrip(), "", "Options, as in Slurm:", *rows])
