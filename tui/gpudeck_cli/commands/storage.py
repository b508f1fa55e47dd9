"""The commands that copy the broker's data: `backup`, `restore` and `move`.

These work on the database and the data folder directly, so they run on the broker's host.
"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gpudeck.home import Home
from gpudeck.models.state import State
from gpudeck.units import plural
from gpudeck_cli.commands import Command
from gpudeck_cli.commands.daemons import add_storage_flags
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.terminal import print_line, warn

if TYPE_CHECKING:
    from gpudeck_broker.store.backup import CopyResult


class BackupCommand(Command):
    """Copy the broker's jobs, tokens, logs and staged files into a new folder, while it runs.

    Run this on the broker's host. Only you can read the backup, because it holds the environment
    variables of every job that has not ended. It does not include config.toml or the admin token.
    """

    examples = """
    gpudeck backup /backups/gpudeck-$(date +%F)
    gpudeck backup before-upgrade --no-logs
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
        parser.add_argument("--no-logs", action="store_true", help="leave out the jobs' logs")
        add_storage_flags(parser)

    def run(self, args: Namespace) -> None:
        from gpudeck_broker.store.backup import back_up

        folder = args.folder.expanduser().resolve()
        copied = back_up(*_locate_storage(args), folder, logs=not args.no_logs)
        print_line(f"Backed up {_describe_contents(copied)} to {folder}.")


class RestoreCommand(Command):
    """Restore a backup into an empty SQLite or PostgreSQL database. Nothing is ever overwritten.

    Run this on the broker's host, with the broker stopped.
    """

    examples = """
    gpudeck restore /backups/gpudeck-2031-05-01 --hold
    gpudeck restore before-upgrade --db postgresql://gpudeck@db/gpudeck
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument(
            "folder", type=Path, metavar="DIR", help="a folder that `gpudeck backup` wrote"
        )
        parser.add_argument(
            "--hold",
            action="store_true",
            help="hold all queued jobs, since some may have run after the backup was made",
        )
        add_storage_flags(parser)

    def run(self, args: Namespace) -> None:
        from gpudeck_broker.store.backup import restore

        copied = restore(args.folder.expanduser(), *_locate_storage(args), hold=args.hold)
        print_line(f"Restored {_describe_contents(copied)} into {copied.database}.")
        queued = copied.jobs[State.QUEUED] + copied.jobs[State.ASSIGNED]
        if not queued:
            return
        if args.hold:
            print_line(f"Held {plural(queued, 'queued job')}; `gpudeck release` lets them start.")
        else:
            warn(f"{plural(queued, 'queued job')} will start, even any that ran after the backup.")


class MoveCommand(Command):
    """Move all of a broker's data from SQLite into an empty PostgreSQL database.

    Run this on the broker's host, with the broker stopped; jobs keep running. The SQLite file is
    kept, and marked so that no broker starts on it by mistake.
    """

    examples = """
    gpudeck move postgresql://gpudeck@db/gpudeck
    gpudeck move postgresql://gpudeck@db/gpudeck --to-data-dir /srv/gpudeck
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument("to", metavar="URL", help="the URL of the new PostgreSQL database")
        parser.add_argument(
            "--to-data-dir",
            type=Path,
            metavar="DIR",
            help="also copy the logs and staged files to this folder",
        )
        add_storage_flags(parser)

    def run(self, args: Namespace) -> None:
        from gpudeck_broker.store.backup import move

        db_url, data_dir = _locate_storage(args)
        to_dir = args.to_data_dir.expanduser().absolute() if args.to_data_dir else data_dir
        copied = move(db_url, data_dir, args.to, to_dir)
        print_line(f"Moved {_describe_contents(copied)} to {copied.database} and {to_dir}.")
        print_line(
            "Start the broker with those as --db and --data-dir, or set them under [broker]."
        )


def _locate_storage(args: Namespace) -> tuple[str, Path]:
    """Return the database URL and data folder that `gpudeck broker` would use with these flags."""
    from gpudeck_broker.main import locate

    if args.url:
        raise UsageError(
            "This command works on the broker's files; run it on the broker's host, without --url."
        )
    return locate(Home.find(), args.db, args.data_dir)


def _describe_contents(copied: CopyResult) -> str:
    return f"{plural(copied.jobs.total(), 'job')} and {plural(copied.files, 'file')}"
