"""Copy the broker's jobs, tokens, logs and staged files into a new folder, while it runs.

Run it on the broker's host. The folder is private, since it holds the environment of every job
that has not ended. It does not hold config.toml or the admin token.
"""

from argparse import Namespace
from pathlib import Path

from gpudeck_cli.commands.broker import add_storage
from gpudeck_cli.parser import Parser
from gpudeck_cli.storage import contents, storage
from gpudeck_cli.terminal import line

EXAMPLES = """
gpudeck backup /backups/gpudeck-$(date +%F)
gpudeck backup before-upgrade --no-logs
"""


def arguments(parser: Parser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--no-logs", action="store_true", help="leave out the jobs' output")
    add_storage(parser)


def run(args: Namespace) -> None:
    from gpudeck_broker.store.transfer import back_up

    folder = args.folder.expanduser().resolve()
    copied = back_up(*storage(args), folder, logs=not args.no_logs)
    line(f"Backed up {contents(copied)} to {folder}.")
