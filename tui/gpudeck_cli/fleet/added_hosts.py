"""Remembers how `fleet add` reached each worker, for the upgrade hints of `fleet status`.

A worker's name need not be its ssh destination, and ssh's flags name files of this machine. So the
record is kept here and not on the broker.
"""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, write_private
from gpudeck.models.worker import Worker

# By the broker's URL and then by the worker's name: the destination, and then the flags.
_Record = dict[str, dict[str, list[str]]]


class AddedHosts:
    """The workers of one broker that were added from this home."""

    def __init__(self, home: Home, broker_url: str) -> None:
        self._file = Path(home.state_dir, "added-hosts.json")
        self._broker_url = broker_url

    def remember(self, name: str, destination: str, flags: Sequence[str]) -> None:
        """Record how a worker was added. A failure costs only a hint, and is ignored."""
        record = self._read()
        record.setdefault(self._broker_url, {})[name] = [destination, *flags]
        with suppress(OSError, GpudeckError):
            write_private(self._file, json.dumps(record))

    def upgrade_hint(self, workers: Sequence[Worker]) -> str:
        """Return a sentence with the commands that upgrade these workers."""
        known = self._read().get(self._broker_url, {})
        by_flags: dict[tuple[str, ...], list[str]] = {}
        for worker in workers:
            destination, *flags = known.get(worker.host) or [worker.host]
            if worker.run_as_owner:
                flags.append("--run-as-owner")
            by_flags.setdefault(tuple(flags), []).append(destination)
        commands = (
            f"`gpudeck fleet add {shlex.join([*destinations, *flags])}`"
            for flags, destinations in by_flags.items()
        )
        hint = f"Upgrade with {' and '.join(commands)}; running jobs are not affected."
        unknown = [worker.host for worker in workers if worker.host not in known]
        if unknown:
            hint += (
                f" This machine has no record of adding {', '.join(unknown)}; if the agent has an "
                "account of its own, write USER@HOST."
            )
        return hint

    def _read(self) -> _Record:
        try:
            return TypeAdapter(_Record).validate_json(self._file.read_bytes())
        except (OSError, ValueError):
            return {}
