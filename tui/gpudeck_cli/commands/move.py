"""Move a SQLite broker's data, whole, into an empty PostgreSQL database.

Run it on the broker's host, with the broker stopped; running jobs go on. The old file is kept, and
marked so that no broker starts on it by mistake.
"""

from argparse import Namespace
from pathlib import Path

from gpudeck_cli.commands.broker import add_storage
from gpudeck_cli.parser import Parser
from gpudeck_cli.storage import contents, storage
from gpudeck_cli.terminal import line

EXAMPLES = """
gpudeck move postgresql://gpudeck@db/gpudeck
gpudeck move postgresql://gpudeck@db/gpudeck --to-data-dir /srv/gpudeck
"""


def arguments(parser: Parser) -> None:
    parser.add_argument("to", metavar="URL", help="the new database")
    parser.add_argument(
        "--to-data-dir", type=Path, metavar="DIR", help="also copy the logs and files there"
    )
    add_storage(parser)


def run(args: Namespace) -> None:
    from gpudeck_broker.store.transfer import move

    db_url, data_dir = storage(args)
    to_dir = args.to_data_dir.expanduser().absolute() if args.to_data_dir else data_dir
    copied = move(db_url, data_dir, args.to, to_dir)
    line(f"Moved {contents(copied)} to {copied.database} and {to_dir}.")
    line("Start the broker with those as --db and --data-dir, or set them under [broker].")
