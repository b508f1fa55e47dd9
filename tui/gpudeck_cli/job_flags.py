"""The flags that submit, edit and rerun share, and the request fields that they stand for.

Most flags come from the option table that the cockpit's form uses too. The rest describe the job's
folder, environment and files.
"""

import re
import sys
from argparse import SUPPRESS, Namespace, _ArgumentGroup
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpudeck.client.blocking import Client
from gpudeck.submitting.environment import current_folder, full_path, read_assignments
from gpudeck.submitting.options import OPTIONS, Option, read_options
from gpudeck.submitting.shell import shell_command
from gpudeck_cli.parser import Parser, UsageError

if TYPE_CHECKING:
    from gpudeck.staging.upload import Progress


def add_job_flags(parser: Parser, options: Sequence[Option] = OPTIONS) -> dict[str, _ArgumentGroup]:
    """Add the flags that describe a job, and return their groups by title to add more to."""
    parser.set_defaults(cmd=[])
    _add_environment_flags(parser.add_argument_group("folder, environment and files"))
    titles = dict.fromkeys(option.group for option in options)
    groups = {title: parser.add_argument_group(title.lower()) for title in titles}
    for option in options:
        _add_option(groups[option.group], option)
    return groups


def add_result_flags(parser: Parser, *, can_wait: bool) -> None:
    """Add --dry-run, --json and, if the command creates jobs, --wait."""
    add = parser.add_argument
    add("--dry-run", action="store_true", help="show what would happen, without changing anything")
    if can_wait:
        add(
            "-w",
            "--wait",
            action="store_true",
            help="wait for the job, print its output, and exit with its exit code",
        )
    parser.add_json()


def given_fields(args: Namespace) -> dict[str, Any]:
    """Return the request fields of the flags that were typed. None stands for a field to unset."""
    fields = read_options(vars(args))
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


def has_files(args: Namespace) -> bool:
    """Return whether the job is to be sent with files: --file or --snapshot."""
    return bool(args.files or args.snapshot)


def stage_files(
    client: Client, args: Namespace, cmd: Sequence[str], env: Mapping[str, str]
) -> dict[str, Any]:
    """Upload the files of a job with this command and these variables, and return its fields.

    A dry run checks the files, and sends nothing. A terminal is shown a progress bar.
    """
    from gpudeck.staging.bundle import STAND_IN, build_bundle
    from gpudeck.staging.live_tree import live_tree_warnings
    from gpudeck.staging.upload import upload

    here = Path(current_folder())
    bundle = build_bundle(args.files, snapshot=args.snapshot, folder=here, hashed=not args.dry_run)
    fields = bundle.origin_fields() | {"local_warnings": live_tree_warnings(bundle, cmd, env)}
    if args.dry_run:
        return fields | STAND_IN
    if not sys.stderr.isatty():
        return fields | {"snapshot": upload(client, bundle)}
    with _progress_bar() as progress:
        return fields | {"snapshot": upload(client, bundle, progress)}


@contextmanager
def _progress_bar() -> Iterator["Progress"]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("Sending files"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda sent, total: bar.update(task, completed=sent, total=total)


def _check_first_word(args: Namespace) -> None:
    """Catch a mistyped flag that would otherwise become the start of the job's command.

    The command begins at the first word that no flag takes, so such a slip ends up there.
    """
    word = args.cmd[0]
    if word.startswith(("\u2013", "\u2014")):
        raise UsageError(f"{word!r} begins with a typographic dash; type two hyphens instead.")
    for size in filter(None, (args.vram_gb, args.ram_gb)):
        if size[-1].isdigit() and re.fullmatch(r"[KMGT]i?B?", word, re.IGNORECASE):
            raise UsageError(f"Write a size as one word or in quotes, like {size}{word}.")


def _add_environment_flags(group: _ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--cwd",
        metavar="DIR",
        help="The folder to run in, on the job's host (default: the current folder).",
    )
    help_text = (
        "Run in a private folder: a new, empty folder that gpudeck creates for the job on its host."
    )
    add("--no-cwd", dest="cwd", action="store_const", const="", help=help_text)
    help_text = (
        "Set an environment variable; NAME alone copies its value from your shell. May be repeated."
    )
    add("--env", action="append", default=[], metavar="NAME=VALUE", help=help_text)
    add(
        "--no-env",
        action="store_true",
        help=(
            "Do not pass your shell's environment variables, resource limits or niceness to the "
            "job."
        ),
    )
    add(
        "--shell",
        action="store_true",
        help="Run the command through bash, so that pipes and redirections work.",
    )
    help_text = (
        "Copy a file or folder into the job's private folder, and run there. May be repeated."
    )
    add("--file", dest="files", action="append", default=[], metavar="SRC[:DEST]", help=help_text)
    add(
        "--snapshot",
        action="store_true",
        help="Copy the git work tree, including uncommitted changes, and run in that copy.",
    )


def _add_option(group: _ArgumentGroup, option: Option) -> None:
    """Add the flag of one entry in the option table, and its hidden opposite if it has one."""
    common: dict[str, Any] = {"dest": option.field, "default": None}
    help_text = option.help.replace("%", "%%")
    if not option.is_switch:
        action = "append" if option.kind.repeats else "store"
        group.add_argument(
            option.flag, action=action, metavar=option.kind.metavar, help=help_text, **common
        )
        return
    if option.off_flag:
        help_text += f" The opposite is {option.off_flag}."
    group.add_argument(option.flag, action="store_true", help=help_text, **common)
    if option.off_flag:
        group.add_argument(option.off_flag, action="store_false", help=SUPPRESS, **common)
