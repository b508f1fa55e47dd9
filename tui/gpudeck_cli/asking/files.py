"""Sends the files of --file and --snapshot, with a progress bar on a terminal."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpudeck.client.blocking import Client
from gpudeck.staging.bundle import gather
from gpudeck.staging.upload import Progress, upload
from gpudeck.submitting.folder import current_folder


def stage(client: Client, args: Namespace) -> str:
    """The digest for the request. A dry run sends nothing."""
    bundle = gather(args.files, snapshot=args.snapshot, folder=Path(current_folder()))
    if args.dry_run:
        return bundle.digest
    if not sys.stderr.isatty():
        return upload(client, bundle)
    with _bar() as progress:
        return upload(client, bundle, progress)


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
