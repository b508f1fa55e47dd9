"""Reads AMD cards from sysfs, which needs none of ROCm's libraries.

class/kfd/kfd/topology/nodes/N    the compute devices, in the order in which ROCm numbers them
class/drm/renderDM/device         a card's memory, load, sensors and error counts, where M is the
                                  node's `drm_render_minor`
class/kfd/kfd/proc/PID/vram_ID    a process's memory on the node whose `gpu_id` is ID
"""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from gpudeck.models.worker import CardFault, CardProcess, CardReading
from gpudeck.units import GIB
from gpudeck_agent.gpus.source import AMD_PREFIX, CardsReading, is_named, named_devices

# The graphics in a desktop processor have up to this much, and are of no use for training.
_INTEGRATED_GRAPHICS_BYTES = 2 * GIB
# ROCm opens every card for each process, and a few pages there do not make it a user of the card.
_LEAST_PROCESS_BYTES = 16 * 2**20
_NO_ACCESS = "The agent may not open /dev/kfd; add its user to the groups render and video."
_ECC_FAULT = CardFault(
    reason="uncorrectable ECC errors",
    remedy="Reboot the host. If the errors return, have the GPU replaced.",
)
_STATIC_FIELDS = {"uuid", "index", "model", "vendor", "total_gb", "power_limit_w", "device_files"}


class _Node(NamedTuple):
    """A compute device in the kernel's topology: a card, or one partition of a card."""

    folder: Path
    gpu_id: int
    properties: dict[str, int]

    @property
    def render_name(self) -> str:
        return f"renderD{self.properties.get('drm_render_minor', 0)}"

    @property
    def pci_address(self) -> str:
        """The domain, bus and device, which all partitions of a card share."""
        location = self.properties.get("location_id", 0)
        domain = self.properties.get("domain", 0)
        return f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}"


class AmdCards:
    """The source of readings for AMD cards. A card that disappears is reported as lost."""

    def __init__(self, environ: Mapping[str, str], root: Path = Path("/")) -> None:
        self._root = root
        self._kfd = root / "sys/class/kfd/kfd"
        self._environ = environ
        self._seen: dict[str, CardReading] = {}

    def read(self) -> CardsReading:
        """Return the cards that this agent may use, numbered as ROCm numbered them at first."""
        nodes = self._nodes()
        holders = self._processes_by_gpu_id()
        partitions = Counter(node.pci_address for node in nodes)
        ordinals: Counter[str] = Counter()
        allowed = self._allowed(nodes)
        present = {}
        for index, node in enumerate(nodes):
            # Not by `unique_id`, which partitions share and many cards lack.
            uuid = f"{AMD_PREFIX}{node.pci_address}.{ordinals[node.pci_address]}"
            ordinals[node.pci_address] += 1
            # Only the first partition has the card's files.
            first = next(other for other in nodes if other.pci_address == node.pci_address)
            card = self._read_card(
                node, first, holders.get(node.gpu_id, []), partitions[node.pci_address] > 1
            )
            if uuid in self._seen:
                present[uuid] = CardReading(uuid=uuid, index=self._seen[uuid].index, **card)
            elif node in allowed and card["total_gb"] * GIB > _INTEGRATED_GRAPHICS_BYTES:
                present[uuid] = CardReading(uuid=uuid, index=index, **card)
        self._seen = {uuid: _as_lost(card) for uuid, card in self._seen.items()} | present
        cards = sorted(self._seen.values(), key=lambda card: card.index)
        may_open = os.access(self._root / "dev/kfd", os.R_OK | os.W_OK)
        return CardsReading(cards, _NO_ACCESS if cards and not may_open else None)

    def release(self) -> bool:
        return False

    def close(self) -> None:
        """Do nothing: no file is kept open."""

    def _nodes(self) -> list[_Node]:
        """Return the GPU nodes that no cgroup or container hides, as ROCm does."""
        folders = sorted(self._kfd.glob("topology/nodes/[0-9]*"), key=lambda path: int(path.name))
        nodes = (
            _Node(folder, _number(folder / "gpu_id") or 0, _table(folder / "properties"))
            for folder in folders
        )
        return [
            node
            for node in nodes
            if node.properties.get("simd_count")
            and (self._root / "dev/dri" / node.render_name).exists()
        ]

    def _allowed(self, nodes: list[_Node]) -> list[_Node]:
        """Apply the agent's own variables as ROCm would: HIP's indexes what ROCr's has left."""
        environ = self._environ
        hip = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
        for setting in (environ.get("ROCR_VISIBLE_DEVICES"), hip):
            if setting is not None:
                nodes = [
                    node
                    for name in named_devices(setting)
                    for index, node in enumerate(nodes)
                    if is_named([name], index, f"GPU-{node.properties.get('unique_id', 0):016x}")
                ]
        return nodes

    def _read_card(
        self, node: _Node, first: _Node, processes: list[CardProcess], is_partition: bool
    ) -> dict[str, Any]:
        """Return the fields of a node's reading. `first` is the card's first partition."""
        device = self._root / "sys/class/drm" / first.render_name / "device"
        sensors = next(device.glob("hwmon/hwmon*"), device)
        total = None if is_partition else _number(device / "mem_info_vram_total")
        total = total or _table(node.folder / "mem_banks/0/properties").get("size_in_bytes", 0)
        if is_partition:
            used_gb: float | None = sum(process.vram_gb or 0 for process in processes)
        else:
            used_gb = _scaled(GIB, device / "mem_info_vram_used")
        has_ecc_errors = _table(device / "ras/umc_err_count").get("ue")
        return {
            "vendor": "amd",
            "model": _model(node, device, self._root) + (" partition" if is_partition else ""),
            "total_gb": total / GIB,
            "used_gb": used_gb,
            # The card's load says nothing of any one partition.
            "utilization": None if is_partition else _number(device / "gpu_busy_percent"),
            "temperature_c": _scaled(1e3, sensors / "temp1_input", sensors / "temp2_input"),
            "power_w": _scaled(1e6, sensors / "power1_average", sensors / "power1_input"),
            "power_limit_w": _scaled(1e6, sensors / "power1_cap"),
            "processes": processes,
            "fault": _ECC_FAULT if has_ecc_errors else None,
            "device_files": [f"/dev/dri/{node.render_name}"],
        }

    def _processes_by_gpu_id(self) -> dict[int, list[CardProcess]]:
        found: dict[int, list[CardProcess]] = {}
        # A process may end while its folder is listed.
        for folder in self._kfd.glob("proc/[0-9]*"):
            with suppress(OSError, ValueError):
                for file in folder.glob("vram_[0-9]*"):
                    size = _number(file) or 0
                    if size >= _LEAST_PROCESS_BYTES:
                        gpu_id = int(file.name.removeprefix("vram_"))
                        found.setdefault(gpu_id, []).append(_process(int(folder.name), size))
        return found


def _as_lost(card: CardReading) -> CardReading:
    fields = {name: getattr(card, name) for name in _STATIC_FIELDS}
    return CardReading(**fields, lost="the driver no longer lists it")


def _process(pid: int, size: int) -> CardProcess:
    holder = CardProcess(pid=pid, vram_gb=size / GIB)
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        holder.name, holder.user = process.name(), process.username()
    return holder


def _model(node: _Node, device: Path, root: Path) -> str:
    """Name a card: by its own product name, by libdrm's table, or else by its architecture."""
    name = _text(device / "product_name")
    if not name:
        device_id = f"{node.properties.get('device_id', 0):04X}"
        revision = _text(device / "revision").removeprefix("0x").upper()
        for line in _text(root / "usr/share/libdrm/amdgpu.ids").splitlines():
            cells = [cell.strip() for cell in line.split(",", 2)]
            if cells[:2] == [device_id, revision]:
                name = cells[-1]
    if not name:
        version = node.properties.get("gfx_target_version", 0)
        name = f"gfx{version // 10000}{version // 100 % 100}{version % 100:x}"
    return name if name.startswith("AMD") else f"AMD {name}"


def _text(path: Path) -> str:
    """Return a file's text, or none: a card that is asleep or being reset refuses many reads."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None


def _scaled(unit: float, *paths: Path) -> float | None:
    """Return the number in the first of some files that has one, in a larger unit."""
    return next((value / unit for value in map(_number, paths) if value is not None), None)


def _table(path: Path) -> dict[str, int]:
    """Read lines like `simd_count 1216` or `ue: 0`."""
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
