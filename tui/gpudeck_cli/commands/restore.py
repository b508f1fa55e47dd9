"""Put a backup into an empty database, SQLite or PostgreSQL. Nothing is ever overwritten.

Run it on the broker's host, with the broker stopped.
"""

from argparse import Namespace
from pathlib import Path

from gpudeck.models.state import State
from gpudeck.units import plural
from gpudeck_cli.commands.broker import add_storage
from gpudeck_cli.parser import Parser
from gpudeck_cli.storage import contents, storage
from gpudeck_cli.terminal import line, warn

EXAMPLES = """
gpudeck restore /backups/gpudeck-2031-05-01 --hold
gpudeck restore before-upgrade --db postgresql://gpudeck@db/gpudeck
"""


def arguments(parser: Parser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="what `gpudeck backup` made")
    parser.add_argument(
        "--hold", action="store_true", help="hold the queued jobs, which may have run since"
    )
    add_storage(parser)


def run(args: Namespace) -> None:
    from gpudeck_broker.store.transfer import restore

    copied = restore(args.folder.expanduser(), *storage(args), hold=args.hold)
    line(f"Restored {contents(copied)} into {copied.database}.")
    if not (queued := copied.jobs[State.QUEUED]):
        return
    if args.hold:
        line(f"Held {plural(queued, 'queued job')}; `gpudeck release` lets them start.")
    else:
        warn(f"{plural(queued, 'queued job')} will start, even any that ran after the backup.")
