"""The helper that calls NVML: answers each line on standard input with all cards, as JSON.

This is a script for a process of its own, which can hang, crash or be replaced after a driver
upgrade without harm to the agent. To stay small it imports nothing of gpudeck's.
"""

import json
import os
import pwd
import re
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p, cast
from functools import cache
from pathlib import Path
from typing import Any

import pynvml as nv

GIB = 2**30
_GONE = (nv.NVML_ERROR_GPU_IS_LOST, nv.NVML_ERROR_RESET_REQUIRED)
_MPS_SERVER = "nvidia-cuda-mps"  # The kernel cuts a process's name to 15 characters.
_UTILIZATION_WINDOW_S = 5
# Some of these queries are slow, and an Xid announces nearly every change in their answers.
_CONDITIONS_KEPT_S = 10
_MAX_EVENTS_PER_READING = 256
# As in nvml.h. Older bindings lack the names.
_RECOVERY_ACTION_FIELD = 230
_REBOOT_ACTIONS = (2, 7)
_SLOWDOWNS = {0x40: "too hot", 0x80: "power brake", 0x08: "too hot or short of power"}
Fields = dict[str, Any]


class HealthReader:
    """Collects the cards' Xid errors, and reads the conditions that can make a card unfit."""

    def __init__(self) -> None:
        self._events = _query_optional(nv.nvmlEventSetCreate)
        self._uuids: dict[int | None, str] = {}
        """By the address of the handle, which is all that an event says of its card."""
        self._conditions: dict[str, tuple[float, Fields]] = {}

    def watch(self, handle: Any, uuid: str) -> None:
        """Have the driver keep a card's Xids for `take_xids`."""
        if self._events and _address(handle) not in self._uuids:
            self._uuids[_address(handle)] = uuid
            kind = nv.nvmlEventTypeXidCriticalError
            _query_optional(nv.nvmlDeviceRegisterEvents, handle, kind, self._events)

    def take_xids(self) -> dict[str, list[int]]:
        """Return by UUID the Xids since the last call."""
        xids: dict[str, list[int]] = {}
        # A timeout is how the driver says that no event is left.
        with suppress(nv.NVMLError):
            for _ in range(_MAX_EVENTS_PER_READING if self._uuids else 0):
                event = nv.nvmlEventSetWait_v2(self._events, 1)
                uuid = self._uuids.get(_address(event.device), "")
                xids.setdefault(uuid, []).append(event.eventData)
                self._conditions.pop(uuid, None)
        return xids

    def conditions(self, handle: Any, uuid: str) -> Fields:
        """Return whether each condition holds, by the names that nvidia_faults.py knows."""
        now = time.monotonic()
        if uuid not in self._conditions or now > self._conditions[uuid][0] + _CONDITIONS_KEPT_S:
            self._conditions[uuid] = now, _read_conditions(handle)
        return self._conditions[uuid][1]


def _address(handle: Any) -> int | None:
    return cast(handle, c_void_p).value


def _read_conditions(handle: Any) -> Fields:
    # Volatile counts start again from zero at a reset.
    counter = (nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC)
    _, _, pending, failed = _query_optional(nv.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
    # Before Ampere, cards retire whole pages instead of remapping rows.
    pending = pending or _query_optional(nv.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    fields = _query_optional(nv.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION_FIELD])
    action = fields[0].value.uiVal if fields and fields[0].nvmlReturn == nv.NVML_SUCCESS else 0
    mode = _query_optional(nv.nvmlDeviceGetComputeMode, handle)
    return {
        "uncorrectable_errors": bool(
            _query_optional(nv.nvmlDeviceGetTotalEccErrors, handle, *counter)
        ),
        "remap_pending": bool(pending),
        "remap_failed": bool(failed),
        "needs_reset": action != 0,
        "needs_reboot": action in _REBOOT_ACTIONS,
        "compute_prohibited": mode == nv.NVML_COMPUTEMODE_PROHIBITED,
    }


def read_devices(health: HealthReader) -> Fields:
    """Read every card that this user may use."""
    xids = health.take_xids()
    devices = (_read_device(position, health) for position in range(nv.nvmlDeviceGetCount()))
    return {"devices": [device for device in devices if device], "xids": xids}


def _read_device(position: int, health: HealthReader) -> Fields | None:
    """Read one card. Return None for a card that a cgroup hides, which CUDA skips too."""
    card: Fields = {}
    device: Fields = {"card": card}
    try:
        handle = nv.nvmlDeviceGetHandleByIndex(position)
        card["uuid"] = nv.nvmlDeviceGetUUID(handle)
        card["model"] = _read_model(handle)
        health.watch(handle, card["uuid"])
        device["conditions"] = health.conditions(handle, card["uuid"])
        pci = _query_optional(nv.nvmlDeviceGetPciInfo, handle)
        if pci:
            device["bus"] = [pci.domain, pci.bus, pci.device]
        # The minor number follows the order in which the kernel found the cards, not NVML's.
        minor = _query_optional(nv.nvmlDeviceGetMinorNumber, handle)
        card["device_files"] = [] if minor is None else [f"/dev/nvidia{minor}"]
        mode = _query_optional(nv.nvmlDeviceGetMigMode, handle)
        if mode and mode[0] == nv.NVML_DEVICE_MIG_ENABLE:
            device["slices"] = _read_slices(handle, minor)
            if not device["slices"]:
                card["lost"] = "MIG is on, but the GPU has no slices"
        else:
            card.update(
                _read_memory(handle), **_read_sensors(handle), processes=_read_processes(handle)
            )
            _add_process_utilization(handle, card)
            card["exclusive_process"] = _admits_one_process(handle, card["processes"])
    except nv.NVMLError as error:
        if error.value == nv.NVML_ERROR_NO_PERMISSION and not card:
            return None
        card["lost"] = str(error)
    return device


def _read_slices(parent: Any, minor: int | None) -> list[Fields]:
    slots = range(nv.nvmlDeviceGetMaxMigDeviceCount(parent))
    handles = (
        _query_optional(nv.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot) for slot in slots
    )
    temperature = _read_temperature(parent)
    return [
        {
            "uuid": nv.nvmlDeviceGetUUID(handle),
            "model": _read_model(handle),
            "temperature_c": temperature,
            "device_files": _slice_device_files(handle, minor),
            "processes": _read_processes(handle),
            **_read_memory(handle),
        }
        for handle in handles
        if handle
    ]


def _slice_device_files(handle: Any, minor: int | None) -> list[str]:
    """Return the file of a slice's card, and the two that grant the use of the slice itself."""
    if minor is None:
        return []
    files = [f"/dev/nvidia{minor}"]
    with suppress(OSError, nv.NVMLError):
        instances = Path(f"/proc/driver/nvidia/capabilities/gpu{minor}/mig")
        gpu_instance = instances / f"gi{nv.nvmlDeviceGetGpuInstanceId(handle)}"
        compute_instance = gpu_instance / f"ci{nv.nvmlDeviceGetComputeInstanceId(handle)}"
        for folder in (gpu_instance, compute_instance):
            numbers = re.findall(r"DeviceFileMinor: (\d+)", (folder / "access").read_text())
            files += [f"/dev/nvidia-caps/nvidia-cap{number}" for number in numbers]
    return files


def _read_model(handle: Any) -> str:
    try:
        return str(_query_optional(nv.nvmlDeviceGetName, handle) or "NVIDIA GPU")
    except UnicodeDecodeError:  # Some WSL drivers answer with bytes that are no text.
        return "NVIDIA GPU"


def _read_memory(handle: Any) -> Fields:
    try:
        memory = _query_optional(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)
        memory = memory or nv.nvmlDeviceGetMemoryInfo(handle)
    except nv.NVMLError as error:
        if error.value != nv.NVML_ERROR_NOT_SUPPORTED:
            raise
        return {"unified": True}
    reserved = getattr(memory, "reserved", 0)
    # NVIDIA's references disagree on whether `used` includes `reserved`; `free` is never in doubt.
    used = max(0, memory.total - memory.free - reserved)
    return {"total_gb": memory.total / GIB, "driver_gb": reserved / GIB, "used_gb": used / GIB}


def _read_sensors(handle: Any) -> Fields:
    rates = _query_optional(nv.nvmlDeviceGetUtilizationRates, handle)
    queries = (
        "nvmlDeviceGetCurrentClocksEventReasons",
        "nvmlDeviceGetCurrentClocksThrottleReasons",
    )
    reasons = _first_supported(queries, handle) or 0
    return {
        "slowdown": next((cause for bit, cause in _SLOWDOWNS.items() if reasons & bit), None),
        "utilization": rates.gpu if rates else None,
        "temperature_c": _read_temperature(handle),
        "power_w": _watts(_query_optional(nv.nvmlDeviceGetPowerUsage, handle)),
        "power_limit_w": _watts(_query_optional(nv.nvmlDeviceGetEnforcedPowerLimit, handle)),
    }


def _read_temperature(handle: Any) -> Any:
    queries = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
    return _first_supported(queries, handle, nv.NVML_TEMPERATURE_GPU)


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _read_processes(handle: Any) -> list[Fields]:
    """Return a card's processes, once each.

    A process that both computes and draws is in two lists, with the same memory in each.
    """
    sizes: dict[int, float | None] = {}
    computing = set()
    for kind in ("Compute", "Graphics", "MPSCompute"):
        queries = tuple(f"nvmlDeviceGet{kind}RunningProcesses_v{n}" for n in (3, 2))
        for process in _first_supported(queries, handle) or []:
            if kind != "Graphics":
                computing.add(process.pid)
            if sizes.get(process.pid) is None:
                size = process.usedGpuMemory
                sizes[process.pid] = None if size is None or size >= 2**63 else size / GIB
    return [
        {"pid": pid, "vram_gb": size, "graphics_only": pid not in computing, **_read_owner(pid)}
        for pid, size in sizes.items()
    ]


def _add_process_utilization(handle: Any, card: Fields) -> None:
    """Give each of a card's processes its own utilization, where the driver can tell.

    NVML has samples only of processes that did some work. One without a sample is idle only if the
    card is idle too, or if the samples of the others show that the driver tells them apart. Under
    MPS it does not, since the clients' work is put down to the server.
    """
    processes = card["processes"]
    if not processes or _has_mps_server(processes):
        return
    since_us = int((time.time() - _UTILIZATION_WINDOW_S) * 1e6)
    percents: dict[int, int] = {}
    for sample in _query_optional(nv.nvmlDeviceGetProcessUtilization, handle, since_us) or []:
        percent = max(sample.smUtil, sample.encUtil, sample.decUtil)
        if percent <= 100:
            percents[sample.pid] = max(percent, percents.get(sample.pid, 0))
    if card["utilization"] == 0 or any(percents.get(process["pid"]) for process in processes):
        for process in processes:
            process["utilization"] = percents.get(process["pid"], 0)


def _admits_one_process(handle: Any, processes: list[Fields]) -> bool:
    """Return whether the compute mode keeps a second process out. MPS clients count as one."""
    mode = _query_optional(nv.nvmlDeviceGetComputeMode, handle)
    return mode == nv.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and not _has_mps_server(processes)


def _has_mps_server(processes: list[Fields]) -> bool:
    return any(process.get("name", "").startswith(_MPS_SERVER) for process in processes)


def _read_owner(pid: int) -> Fields:
    """Return a process's name and user, unless hidden by /proc or in another PID namespace."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
    except OSError:
        return {}
    status = dict(line.split(":", 1) for line in lines if ":" in line)
    return {"name": status["Name"].strip(), "user": _user_name(int(status["Uid"].split()[0]))}


@cache
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _first_supported(queries: tuple[str, ...], *arguments: Any) -> Any:
    """Return the first answer among versions of a query; old drivers and bindings lack some."""
    known = (getattr(nv, query) for query in queries if hasattr(nv, query))
    answers = (_query_optional(query, *arguments) for query in known)
    return next((answer for answer in answers if answer is not None), None)


def _query_optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return a query's answer, or None if the query is unsupported. Raises for a lost card."""
    try:
        return query(*arguments)
    except nv.NVMLError as error:
        if error.value in _GONE:
            raise
        return None


def _library_was_replaced() -> bool:
    """Return whether an upgrade has replaced the NVML library that this process loaded.

    New jobs load the new library, so only a new process can tell whether it fits the driver.
    """
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return any(b"libnvidia-ml" in line and line.endswith(b"(deleted)\n") for line in maps)
    return False


def _failure(error: Any) -> Fields:
    kinds = {
        nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
        nv.NVML_ERROR_DRIVER_NOT_LOADED: "not loaded",
        nv.NVML_ERROR_LIBRARY_NOT_FOUND: "no library",
    }
    return {"failure": kinds.get(error.value, str(error))}


def main() -> None:
    """Answer requests until standard input closes or NVML fails."""
    warnings.simplefilter("ignore")
    # The driver's libraries print messages of their own on standard output.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        nv.nvmlInit()
        health = HealthReader()
        for _ in sys.stdin:
            answer = read_devices(health) | {"outdated": _library_was_replaced()}
            print(json.dumps(answer), file=answers)
    except nv.NVMLError as error:
        print(json.dumps(_failure(error)), file=answers)


if __name__ == "__main__":
    main()
