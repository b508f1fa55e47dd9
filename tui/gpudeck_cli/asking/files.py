"""Sends the files of --file and --snapshot, with a progress bar on a terminal."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpudeck.client.blocking import Client
from gpudeck.staging.bundle import STAND_IN, gather
from gpudeck.staging.upload import Progress, upload
from gpudeck.submitting.folder import current_folder


def stage(client: Client, args: Namespace) -> dict[str, Any]:
    """The request's fields for the files. A dry run checks them, and sends nothing."""
    here = Path(current_folder())
    bundle = gather(args.files, snapshot=args.snapshot, folder=here, hashed=not args.dry_run)
    if args.dry_run:
        return STAND_IN
    if not sys.stderr.isatty():
        return {"snapshot": upload(client, bundle)}
    with _bar() as progress:
        return {"snapshot": upload(client, bundle, progress)}


@contextmanager
def _bar() -> Iterator[Progress]:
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
