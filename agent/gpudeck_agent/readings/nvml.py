"""Asks NVML about every card, and answers each line on standard input with one line of JSON.

It runs as a script in a process of its own, which can hang, crash or be replaced after a driver
upgrade without harm to the agent. To stay small it imports nothing of gpudeck's.
"""

import json
import os
import pwd
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pynvml as nv

GIB = 2**30
_GONE = (nv.NVML_ERROR_GPU_IS_LOST, nv.NVML_ERROR_RESET_REQUIRED)
Fields = dict[str, Any]


def survey() -> Fields:
    devices = map(_device, range(nv.nvmlDeviceGetCount()))
    return {"devices": [device for device in devices if device]}


def _device(position: int) -> Fields | None:
    """None for a card that a cgroup keeps from this user: CUDA does not count it either."""
    card: Fields = {}
    device: Fields = {"card": card}
    try:
        handle = nv.nvmlDeviceGetHandleByIndex(position)
        card["uuid"] = nv.nvmlDeviceGetUUID(handle)
        card["model"] = _model(handle)
        if pci := _optional(nv.nvmlDeviceGetPciInfo, handle):
            device["bus"] = [pci.domain, pci.bus, pci.device]
        mode = _optional(nv.nvmlDeviceGetMigMode, handle)
        if mode and mode[0] == nv.NVML_DEVICE_MIG_ENABLE:
            device["slices"] = _slices(handle)
            if not device["slices"]:
                card["lost"] = "MIG is on, but the card has no slices"
        else:
            card.update(_memory(handle), **_sensors(handle), processes=_processes(handle))
    except nv.NVMLError as error:
        if error.value == nv.NVML_ERROR_NO_PERMISSION and not card:
            return None
        card["lost"] = str(error)
    return device


def _slices(parent: Any) -> list[Fields]:
    slots = range(nv.nvmlDeviceGetMaxMigDeviceCount(parent))
    handles = (_optional(nv.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot) for slot in slots)
    temperature = _temperature(parent)
    return [
        {
            "uuid": nv.nvmlDeviceGetUUID(handle),
            "model": _model(handle),
            "temperature_c": temperature,
            "processes": _processes(handle),
            **_memory(handle),
        }
        for handle in handles
        if handle
    ]


def _model(handle: Any) -> str:
    try:
        return str(_optional(nv.nvmlDeviceGetName, handle) or "NVIDIA GPU")
    except UnicodeDecodeError:  # Some WSL drivers answer with bytes that are no text.
        return "NVIDIA GPU"


def _memory(handle: Any) -> Fields:
    try:
        memory = _optional(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)
        memory = memory or nv.nvmlDeviceGetMemoryInfo(handle)
    except nv.NVMLError as error:
        if error.value != nv.NVML_ERROR_NOT_SUPPORTED:
            raise
        return {"unified": True}
    reserved = getattr(memory, "reserved", 0)
    # NVIDIA's references disagree on whether `used` includes `reserved`; `free` is never in doubt.
    used = max(0, memory.total - memory.free - reserved)
    return {"total_gb": memory.total / GIB, "driver_gb": reserved / GIB, "used_gb": used / GIB}


def _sensors(handle: Any) -> Fields:
    rates = _optional(nv.nvmlDeviceGetUtilizationRates, handle)
    return {
        "utilization": rates.gpu if rates else None,
        "temperature_c": _temperature(handle),
        "power_w": _watts(_optional(nv.nvmlDeviceGetPowerUsage, handle)),
        "power_limit_w": _watts(_optional(nv.nvmlDeviceGetEnforcedPowerLimit, handle)),
    }


def _temperature(handle: Any) -> Any:
    queries = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
    return _newest(queries, handle, nv.NVML_TEMPERATURE_GPU)


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _processes(handle: Any) -> list[Fields]:
    """A process that both computes and draws is in two lists, with the same memory in each."""
    sizes: dict[int, float | None] = {}
    for kind in ("Compute", "Graphics", "MPSCompute"):
        queries = tuple(f"nvmlDeviceGet{kind}RunningProcesses_v{n}" for n in (3, 2))
        for process in _newest(queries, handle) or []:
            if sizes.get(process.pid) is None:
                size = process.usedGpuMemory
                sizes[process.pid] = None if size is None or size >= 2**63 else size / GIB
    return [{"pid": pid, "vram_gb": size, **_owner(pid)} for pid, size in sizes.items()]


def _owner(pid: int) -> Fields:
    """Nothing for a process in another PID namespace, or one that /proc hides."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
    except OSError:
        return {}
    status = dict(line.split(":", 1) for line in lines if ":" in line)
    return {"name": status["Name"].strip(), "user": _user(int(status["Uid"].split()[0]))}


@cache
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _newest(queries: tuple[str, ...], *arguments: Any) -> Any:
    """The first answer among versions of a query; an old driver or binding lacks the newer."""
    known = (getattr(nv, query) for query in queries if hasattr(nv, query))
    answers = (_optional(query, *arguments) for query in known)
    return next((answer for answer in answers if answer is not None), None)


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except nv.NVMLError as error:
        if error.value in _GONE:
            raise
        return None


def _library_was_replaced() -> bool:
    """New jobs load the new library, so only a new process can tell whether it fits the driver."""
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
    warnings.simplefilter("ignore")
    # The driver's libraries print messages of their own on standard output.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        nv.nvmlInit()
        for _ in sys.stdin:
            answer = survey() | {"outdated": _library_was_replaced()}
            print(json.dumps(answer), file=answers)
    except nv.NVMLError as error:
        print(json.dumps(_failure(error)), file=answers)


if __name__ == "__main__":
    main()
