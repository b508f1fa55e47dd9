"""Sends the files of --file and --snapshot, with a progress bar on a terminal."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpudeck.client.blocking import Client
from gpudeck.staging.bundle import STAND_IN, gather
from gpudeck.staging.live_tree import live_tree_warnings
from gpudeck.staging.upload import Progress, upload
from gpudeck.submitting.environment import current_folder


def stage(
    client: Client, args: Namespace, cmd: Sequence[str], env: Mapping[str, str]
) -> dict[str, Any]:
    """Send the files of a job with this command and these variables, and return its fields.

    A dry run checks the files, and sends nothing.
    """
    here = Path(current_folder())
    bundle = gather(args.files, snapshot=args.snapshot, folder=here, hashed=not args.dry_run)
    fields = bundle.origin_fields() | {"local_warnings": live_tree_warnings(bundle, cmd, env)}
    if args.dry_run:
        return fields | STAND_IN
    if not sys.stderr.isatty():
        return fields | {"snapshot": upload(client, bundle)}
    with _bar() as progress:
        return fields | {"snapshot": upload(client, bundle, progress)}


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
