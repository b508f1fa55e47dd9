"""Keeps a faulty card out of use: remembers faults, and runs the admin's health check.

A fault is either a condition, which the driver reports for as long as it lasts, or an event, such
as an Xid or a failed health check, which is seen only once. An event has an id. It is remembered
until the host reboots or an admin undrains the card, also across a restart of the agent.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Lock

from pydantic import TypeAdapter

from gpudeck.ansi import one_line
from gpudeck.home import write_private
from gpudeck.models.agent import Welcome
from gpudeck.models.worker import CardFault, CardReading
from gpudeck.units import format_duration
from gpudeck_agent.gpus.source import CardSource, CardsReading

HEALTH_CHECK_TIMEOUT_S = 300
_MAX_MESSAGE_BYTES = 200

_LIVE_VALUES = dict.fromkeys(("utilization", "temperature_c", "power_w", "slowdown"))

_FaultsByBoot = dict[str, dict[str, CardFault]]


class WatchedCards:
    """Reads a source's cards, with the faults that are remembered of them."""

    def __init__(self, source: CardSource, file: Path, boot: str) -> None:
        self._source = source
        self._file = file
        self._boot = boot
        self._lock = Lock()
        self._dismissed: set[str] = set()
        self._faults: dict[str, CardFault] = {}
        self._latest: CardsReading | None = None
        self.is_drained = False
        with suppress(OSError, ValueError):
            stored = file.read_bytes()
            self._faults = TypeAdapter(_FaultsByBoot).validate_json(stored).get(boot, {})

    def read(self) -> CardsReading:
        """Read the cards. An event names the cause, and so is preferred to a condition."""
        found = self._source.read()
        for card in found.cards:
            if card.fault and card.fault.id:
                self.remember(card.uuid, card.fault)
                card.fault = None
            card.fault = self._faults.get(card.uuid, card.fault)
        self._latest = found
        return found

    def pause(self) -> CardsReading | None:
        """Let go of a drained host's cards, so that an admin can reset them or change MIG mode.

        Return the cards as last read, or None if the readings can go on.
        """
        if not (self.is_drained and self._latest and self._source.release()):
            return None
        cards = [card.model_copy(update=_LIVE_VALUES) for card in self._latest.cards]
        return self._latest._replace(cards=cards)

    def follow(self, welcome: Welcome) -> None:
        """Take in the broker's answer to a heartbeat."""
        self.is_drained = welcome.drained
        if welcome.dismissed_faults:
            self._dismiss(welcome.dismissed_faults)

    def close(self) -> None:
        self._source.close()

    def remember(self, uuid: str, fault: CardFault) -> None:
        """Keep a card out for an event, unless an earlier one does. Safe from any thread."""
        with self._lock:
            if uuid not in self._faults and fault.id not in self._dismissed:
                self._store(self._faults | {uuid: fault})

    def _dismiss(self, ids: Iterable[str]) -> None:
        """Forget the events that an admin has dealt with."""
        with self._lock:
            self._dismissed.update(ids)
            faults = self._faults.items()
            kept = {uuid: fault for uuid, fault in faults if fault.id not in self._dismissed}
            if kept != self._faults:
                self._store(kept)

    def _store(self, faults: dict[str, CardFault]) -> None:
        self._faults = faults
        with suppress(OSError):  # On a full disk the fault still holds until the agent restarts.
            text = TypeAdapter(_FaultsByBoot).dump_json({self._boot: faults}).decode()
            write_private(self._file, text)


def run_health_check(
    command: str,
    card: CardReading,
    visibility: Mapping[str, str],
    timeout_s: float = HEALTH_CHECK_TIMEOUT_S,
) -> CardFault | None:
    """Run the admin's shell command for one card, and return a fault if the command fails."""
    names = {"GPUDECK_GPU_INDEX": str(card.index), "GPUDECK_GPU_UUID": card.uuid}
    try:
        failure = _run_shell(command, {**os.environ, **visibility, **names}, timeout_s)
    except OSError as error:
        failure = f"could not be run: {error.strerror}"
    if failure is None:
        return None
    return CardFault(
        reason=f"the health check {failure}",
        remedy="Fix the GPU, or health_check in [agent], and then undrain the GPU.",
        id=os.urandom(8).hex(),
    )


def _run_shell(command: str, env: Mapping[str, str], timeout_s: float) -> str | None:
    """Return how a command failed, with its last line of output, or None if it succeeded."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            cwd="/",
            start_new_session=True,
        )
        try:
            code = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            # One that hangs in the driver outlasts even SIGKILL.
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            return f"did not end within {format_duration(timeout_s)}"
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MAX_MESSAGE_BYTES))
        lines = output.read().decode(errors="replace").strip().splitlines()
    message = f": {one_line(lines[-1]).rstrip('.')}" if lines else ""
    return f"exited with code {code}{message}" if code else None
