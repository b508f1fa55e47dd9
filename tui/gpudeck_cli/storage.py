"""What the commands that work on the broker's own files share."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gpudeck.home import Home
from gpudeck.units import plural
from gpudeck_cli.parser import UsageError

if TYPE_CHECKING:
    from gpudeck_broker.store.transfer import Copied


def storage(args: Namespace) -> tuple[str, Path]:
    """The database and the data folder that `gpudeck broker` would use with these flags."""
    from gpudeck_broker.main import locate

    if args.url:
        raise UsageError("This works on the broker's files; run it on that host, without --url.")
    return locate(Home.find(), args.db, args.data_dir)


def contents(copied: Copied) -> str:
    return f"{plural(copied.jobs.total(), 'job')} and {plural(copied.files, 'file')}"
