"""The flags that describe a job. Most come from the table that the cockpit's form uses too."""

import re
from argparse import SUPPRESS, Namespace, _ArgumentGroup
from typing import Any

from gpudeck.submitting.environment import full_path, read_assignments
from gpudeck.submitting.options import OPTIONS, Option, read_options
from gpudeck.submitting.shell import shell_command
from gpudeck_cli.parser import Parser, UsageError


def add_job_flags(parser: Parser) -> dict[str, _ArgumentGroup]:
    """Returns the groups by title, for a command to add to."""
    parser.set_defaults(cmd=[])
    _add_surroundings(parser.add_argument_group("folder, environment and files"))
    titles = dict.fromkeys(option.group for option in OPTIONS)
    groups = {title: parser.add_argument_group(title.lower()) for title in titles}
    for option in OPTIONS:
        _add_option(groups[option.group], option)
    return groups


def given_fields(args: Namespace) -> dict[str, Any]:
    """Only what was typed. None stands for a field that is to be unset."""
    fields = read_options({option.field: getattr(args, option.field) for option in OPTIONS})
    if args.cmd:
        _check_first_word(args)
        in_container = bool(fields.get("image"))
        fields["cmd"] = shell_command(" ".join(args.cmd), in_container) if args.shell else args.cmd
    if args.env:
        fields["env"] = read_assignments(args.env)
    if args.cwd and has_files(args):
        raise UsageError("A job with files runs in a private folder, so leave out --cwd.")
    if args.cwd is not None or has_files(args):
        fields["cwd"] = full_path(args.cwd) if args.cwd else None
    return fields


def _check_first_word(args: Namespace) -> None:
    """The command begins at the first word that no flag takes, so a slip in the flags ends here."""
    word = args.cmd[0]
    if word.startswith(("\u2013", "\u2014")):
        raise UsageError(f"{word!r} begins with a typeset dash; type two hyphens in its place.")
    for size in filter(None, (args.vram_gb, args.ram_gb)):
        if size[-1].isdigit() and re.fullmatch(r"[KMGT]i?B?", word, re.IGNORECASE):
            raise UsageError(f"Write a size as one word or in quotes, like {size}{word}.")


def has_files(args: Namespace) -> bool:
    return bool(args.files or args.snapshot)


def _add_surroundings(group: _ArgumentGroup) -> None:
    add = group.add_argument
    add("--cwd", metavar="DIR", help="The folder to run in, on the worker.")
    about = "Run in a private folder on the worker."
    add("--no-cwd", dest="cwd", action="store_const", const="", help=about)
    about = "Set a variable; a bare NAME takes its value from here."
    add("--env", action="append", default=[], metavar="NAME=VALUE", help=about)
    add("--no-env", action="store_true", help="Inherit no variables, limits or niceness.")
    add("--shell", action="store_true", help="Run the command as a line of bash.")
    about = "Send a file or a folder along."
    add("--file", dest="files", action="append", default=[], metavar="SRC[:DEST]", help=about)
    add("--snapshot", action="store_true", help="Send the git work tree as it is now.")


def _add_option(group: _ArgumentGroup, option: Option) -> None:
    common: dict[str, Any] = {"dest": option.field, "default": None}
    about = option.help.replace("%", "%%")
    if not option.is_switch:
        action = "append" if option.kind.repeats else "store"
        group.add_argument(
            option.flag, action=action, metavar=option.kind.metavar, help=about, **common
        )
        return
    if option.off_flag:
        about += f" The opposite is {option.off_flag}."
    group.add_argument(option.flag, action="store_true", help=about, **common)
    if option.off_flag:
        group.add_argument(option.off_flag, action="store_false", help=SUPPRESS, **common)
