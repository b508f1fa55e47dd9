"""Reads real NVIDIA cards, through a helper process (nvml.py) that may hang or crash safely."""

import json
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from gpudeck.models.worker import CardFault, CardReading
from gpudeck.units import GIB
from gpudeck_agent.gpus.nvidia_faults import condition_fault, xid_fault
from gpudeck_agent.gpus.source import UNNAMED, CardsReading, is_named, named_devices

WAIT_S = 1
FIRST_WAIT_S = 5  # Without persistence mode NVML has to wake each card first.
HUNG_AFTER_S = 5
RETRY_AFTER_S = 10
REPLACE_AFTER_S = 120

_FAULTS = {
    "mismatch": "The NVIDIA driver and its library differ in version; reboot to load the new one.",
    "not loaded": "The NVIDIA driver is not loaded; see what nvidia-smi says.",
    "no library": "This host has NVIDIA device files but no libnvidia-ml.so.1; install it.",
    "no cards": "The NVIDIA driver finds no GPU, though this host has some; see dmesg.",
    "crash": "NVIDIA's library crashed while reading the GPUs; see what nvidia-smi says.",
    "hung": "The NVIDIA driver does not answer; see dmesg.",
}

_STATIC_FIELDS = (
    "uuid", "model", "total_gb", "driver_gb", "unified", "power_limit_w", "device_files",
)  # fmt: skip
Fields = dict[str, Any]


NvmlReply = dict[str, Any]


class NvidiaCards:
    """The source of readings for real cards.

    A driver that fails, hangs or crashes is reported as a fault, and is tried again.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        root: Path = Path("/"),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._environ = dict(environ)
        self._root = root
        self._clock = clock
        setting = environ.get("CUDA_VISIBLE_DEVICES")
        allowed = None if setting is None else named_devices(setting)
        self._has_visible_cards = allowed != []
        self._tracker = DeviceTracker(allowed)
        self._nvml: NvmlProcess | None = None
        self._stuck: NvmlProcess | None = None
        self._silent_since: float | None = None
        self._retry_at = clock()
        self._fault: str | None = None
        self._is_released = False
        self._refresh(FIRST_WAIT_S)

    def read(self) -> CardsReading:
        """Return the cards, as last read if the driver takes over a second."""
        self._refresh(FIRST_WAIT_S if self._is_released else WAIT_S)
        self._is_released = False
        return CardsReading(self._tracker.cards(), self._fault)

    def release(self) -> bool:
        """End the helper, whose open device files make a reset or a change of MIG mode fail."""
        if not self._tracker:
            return False
        self.close()
        self._retry_at = self._clock()
        self._is_released = True
        return True

    def close(self) -> None:
        """End the helper process. The next reading that is due starts another."""
        if self._nvml and not self._nvml.kill():
            self._stuck = self._nvml
        self._nvml = None
        self._silent_since = None

    def _refresh(self, wait_s: float) -> None:
        if not self._nvml and self._clock() >= self._retry_at:
            self._start()
        if not self._nvml:
            return
        asked_at = self._clock()
        reply = self._nvml.query(wait_s)
        if reply:
            self._handle_reply(reply)
        else:
            self._handle_no_reply(asked_at)

    def _start(self) -> None:
        """Start a helper, unless the host has no cards or the last one is stuck in the kernel."""
        self._retry_at = self._clock() + RETRY_AFTER_S
        if self._stuck and not self._stuck.kill():
            return
        self._stuck = None
        if self._has_visible_cards and (self._has_devices() or self._library_on_path()):
            try:
                self._nvml = NvmlProcess(self._environ)
            except OSError as error:
                self._fail(error.strerror or "no process")

    def _handle_reply(self, reply: NvmlReply) -> None:
        """Take in a reading or a failure. On a host without cards a missing driver is no fault."""
        self._silent_since = None
        devices = reply.get("devices")
        if devices:
            self._tracker.update(devices, reply["xids"])
            self._fault = None
            if reply["outdated"]:
                self.close()
                self._retry_at = self._clock()
            return
        self.close()
        self._retry_at = self._clock() + RETRY_AFTER_S
        failure = reply.get("failure", "no cards")
        if self._has_devices() or failure not in ("no cards", "not loaded", "no library"):
            self._fail(failure)
        else:
            self._retry_at += REPLACE_AFTER_S

    def _handle_no_reply(self, asked_at: float) -> None:
        """Count a long silence as a fault. Until then the last reading stands in for the reply."""
        if self._silent_since is None:
            self._silent_since = asked_at
        silent_s = self._clock() - self._silent_since
        if silent_s >= HUNG_AFTER_S:
            self._fail("hung")
        if silent_s >= REPLACE_AFTER_S:
            self.close()

    def _fail(self, failure: str) -> None:
        self._fault = _FAULTS.get(failure, f"The GPUs cannot be read: {failure.rstrip('.')}.")
        self._tracker.forget_readings()

    def _has_devices(self) -> bool:
        """Return whether the host has cards, whatever NVML says, on Linux, Jetson or WSL."""
        patterns = ("dev/nvidia[0-9]*", "dev/nvgpu", "usr/lib/wsl/lib/libnvidia-ml.so.1")
        found = any(any(self._root.glob(pattern)) for pattern in patterns)
        return bool(self._tracker) or found or self._driver_is_expected()

    def _driver_is_expected(self) -> bool:
        """Return whether there is nvidia-smi and a card on the bus.

        That is so after a kernel upgrade that left the driver out.
        """
        if not (self._root / "usr/bin/nvidia-smi").exists():
            return False
        return any(map(_is_nvidia_gpu, self._root.glob("sys/bus/pci/devices/*")))

    def _library_on_path(self) -> bool:
        folders = filter(None, self._environ.get("LD_LIBRARY_PATH", "").split(":"))
        return any(os.path.exists(f"{folder}/libnvidia-ml.so.1") for folder in folders)


def _is_nvidia_gpu(device: Path) -> bool:
    with suppress(OSError):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        return vendor.startswith("0x10de") and kind.startswith("0x03")
    return False


@dataclass(frozen=True)
class _Device:
    """The helper's description of one physical card, with the PCI address and MIG slices."""

    card: Fields
    bus: list[int] | None = None
    slices: list[Fields] | None = None
    conditions: dict[str, bool] = field(default_factory=dict)

    def lost(self, why: str | None) -> "_Device":
        """Return the device without its live readings, marked with the reason."""
        slices = [_without_readings(piece, why) for piece in self.slices or []]
        return replace(self, card=_without_readings(self.card, why), slices=slices)


class DeviceTracker:
    """Turns NVML's replies into numbered cards, and remembers the cards that stop answering."""

    def __init__(self, allowed: list[str] | None) -> None:
        self._allowed = allowed
        self._devices: list[_Device] = []
        self._xid_faults: dict[str, CardFault] = {}
        """By the UUID of the physical card, until `cards` has passed them on."""

    def __bool__(self) -> bool:
        return bool(self._devices)

    def update(self, found: list[Fields], xids: Mapping[str, list[int]]) -> None:
        """Take in a new reading, in which a lost card keeps its identity and place."""
        known = {device.card["uuid"]: device for device in self._devices}
        named = []
        unnamed = []
        for position, fields in enumerate(found):
            device = _Device(**fields)
            if "uuid" not in device.card:
                unnamed.append((position, device.card["lost"]))
                continue
            before = known.pop(device.card["uuid"], None)
            if before and "lost" in device.card:
                named.append(before.lost(device.card["lost"]))
            else:
                named.append(device)
        for uuid, missing in known.items():
            if not uuid.startswith(UNNAMED):
                why = unnamed.pop(0)[1] if unnamed else "the driver no longer lists it"
                named.append(missing.lost(why))
        if all(device.bus for device in named):
            named.sort(key=lambda device: device.bus or [])
        for position, why in unnamed:
            card = {"uuid": f"{UNNAMED}{position}", "model": "NVIDIA GPU", "lost": why}
            named.insert(position, _Device(card))
        self._devices = named
        for index, device in enumerate(named):
            fault = xid_fault(xids.get(device.card["uuid"], ()), index)
            if fault:
                self._xid_faults.setdefault(device.card["uuid"], fault)

    def forget_readings(self) -> None:
        """Drop the live readings, and keep what identifies each card."""
        self._devices = [device.lost(device.card.get("lost")) for device in self._devices]

    def cards(self) -> list[CardReading]:
        """Return the cards that this agent may use.

        Slices are numbered after the last card, so that cards keep nvidia-smi's numbers. A card's
        fault is that of all its slices, and one for an Xid is returned only once.
        """
        cards = []
        slice_numbers = count(len(self._devices))
        for index, device in enumerate(self._devices):
            fault = self._xid_faults.pop(device.card["uuid"], None)
            fault = fault or condition_fault(device.conditions, index)
            for fields in device.slices or [device.card]:
                number = next(slice_numbers) if device.slices else index
                uuids = (fields["uuid"], device.card["uuid"])
                if self._allowed is None or is_named(self._allowed, index, *uuids):
                    values = fields | _unified_memory(fields)
                    cards.append(CardReading(index=number, fault=fault, **values))
        return sorted(cards, key=lambda card: card.index)


def _without_readings(card: Fields, why: str | None) -> Fields:
    return {key: card[key] for key in _STATIC_FIELDS if key in card} | {"lost": why}


def _unified_memory(card: Fields) -> Fields:
    """Return the host's RAM as the memory of a card that has none of its own."""
    if not card.get("unified"):
        return {}
    memory = psutil.virtual_memory()
    return {"total_gb": memory.total / GIB, "used_gb": (memory.total - memory.available) / GIB}


class NvmlProcess:
    """The agent's end of the helper process that calls NVML."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("nvml.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environ,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._answers = self._process.stdout
        self._received = b""
        self._asked = False

    def query(self, wait_s: float) -> NvmlReply | None:
        """Ask for a reading. Return None after `wait_s`; later calls then look without waiting."""
        deadline = time.monotonic() + (0 if self._asked else wait_s)
        if not self._asked:
            self._asked = True
            with suppress(BrokenPipeError):  # The helper may have written why it exited.
                self._requests.write(b"\n")
        while not self._received.endswith(b"\n"):
            if not self._readable(deadline - time.monotonic()):
                return None
            more = os.read(self._answers.fileno(), 2**16)
            if not more:
                return {"failure": "crash"}
            self._received += more
        reply: NvmlReply = json.loads(self._received)
        self._received = b""
        self._asked = False
        return reply

    def kill(self) -> bool:
        """Kill the helper. Return False if the helper is stuck in the kernel despite SIGKILL."""
        self._process.kill()
        self._requests.close()
        self._answers.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        return self._process.returncode is not None

    def _readable(self, wait_s: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            return bool(selector.select(wait_s))
