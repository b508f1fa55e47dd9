"""Real cards. A driver that fails, hangs or crashes is a fault, and is tried again."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from gpudeck_agent.readings.inventory import Inventory
from gpudeck_agent.readings.source import CardsReading
from gpudeck_agent.readings.surveyor import Survey, Surveyor
from gpudeck_agent.readings.visibility import named_devices

WAIT_S = 1
FIRST_WAIT_S = 5  # Without persistence mode NVML has to wake each card first.
HUNG_AFTER_S = 5
RETRY_AFTER_S = 10
REPLACE_AFTER_S = 120

_FAULTS = {
    "mismatch": "The NVIDIA driver and its library differ in version; reboot to load the new one.",
    "not loaded": "The NVIDIA driver is not loaded; see what nvidia-smi says.",
    "no library": "This host has NVIDIA device files but no libnvidia-ml.so.1; install it.",
    "no cards": "The NVIDIA driver finds no card, though this host has some; see dmesg.",
    "crash": "NVIDIA's library crashed while reading the cards; see what nvidia-smi says.",
    "hung": "The NVIDIA driver does not answer; see dmesg.",
}


class NvidiaCards:
    def __init__(
        self,
        environ: Mapping[str, str],
        root: Path = Path("/"),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._environ, self._root, self._clock = dict(environ), root, clock
        setting = environ.get("CUDA_VISIBLE_DEVICES")
        allowed = None if setting is None else named_devices(setting)
        self._wanted = allowed != []
        self._inventory = Inventory(allowed)
        self._surveyor: Surveyor | None = None
        self._stuck: Surveyor | None = None
        self._silent_since: float | None = None
        self._retry_at = clock()
        self._fault: str | None = None
        self._refresh(FIRST_WAIT_S)

    def read(self) -> CardsReading:
        self._refresh(WAIT_S)
        return CardsReading(self._inventory.cards(), self._fault)

    def close(self) -> None:
        if self._surveyor and not self._surveyor.end():
            self._stuck = self._surveyor
        self._surveyor = self._silent_since = None

    def _refresh(self, wait_s: float) -> None:
        if not self._surveyor and self._clock() >= self._retry_at:
            self._start()
        if not self._surveyor:
            return
        asked_at = self._clock()
        if survey := self._surveyor.ask(wait_s):
            self._take(survey)
        else:
            self._bear_silence(asked_at)

    def _start(self) -> None:
        self._retry_at = self._clock() + RETRY_AFTER_S
        if self._stuck and not self._stuck.end():
            return
        self._stuck = None
        if self._wanted and (self._has_devices() or self._library_on_path()):
            try:
                self._surveyor = Surveyor(self._environ)
            except OSError as error:
                self._fail(error.strerror or "no process")

    def _take(self, survey: Survey) -> None:
        self._silent_since = None
        if devices := survey.get("devices"):
            self._inventory.update(devices)
            self._fault = None
            if survey["outdated"]:
                self.close()
                self._retry_at = self._clock()
            return
        self.close()
        self._retry_at = self._clock() + RETRY_AFTER_S
        failure = survey.get("failure", "no cards")
        if self._has_devices() or failure not in ("no cards", "not loaded", "no library"):
            self._fail(failure)
        else:
            self._retry_at += REPLACE_AFTER_S

    def _bear_silence(self, asked_at: float) -> None:
        """A slow answer is no fault yet: the last reading stands in for it."""
        if self._silent_since is None:
            self._silent_since = asked_at
        silent_s = self._clock() - self._silent_since
        if silent_s >= HUNG_AFTER_S:
            self._fail("hung")
        if silent_s >= REPLACE_AFTER_S:
            self.close()

    def _fail(self, failure: str) -> None:
        self._fault = _FAULTS.get(failure, f"The cards cannot be read: {failure.rstrip('.')}.")
        self._inventory.forget_readings()

    def _has_devices(self) -> bool:
        """Whatever NVML says. The patterns are those of Linux, Jetson and WSL."""
        patterns = ("dev/nvidia[0-9]*", "dev/nvgpu", "usr/lib/wsl/lib/libnvidia-ml.so.1")
        found = any(any(self._root.glob(pattern)) for pattern in patterns)
        return bool(self._inventory) or found or self._driver_is_due()

    def _driver_is_due(self) -> bool:
        """nvidia-smi and a card on the bus, as after a kernel upgrade that left the driver out."""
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
