"""Turns NVML's answers into numbered cards, and remembers those that stop answering."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import psutil

from gpudeck.models.worker import CardReading
from gpudeck.units import GIB
from gpudeck_agent.readings.visibility import is_named

UNNAMED = "GPU-unnamed-"
_LASTING = ("uuid", "model", "total_gb", "driver_gb", "unified", "power_limit_w")
Fields = dict[str, Any]


@dataclass(frozen=True)
class _Device:
    card: Fields
    bus: list[int] | None = None
    slices: list[Fields] | None = None

    def lost(self, why: str | None) -> "_Device":
        slices = [_unread(piece, why) for piece in self.slices or []]
        return replace(self, card=_unread(self.card, why), slices=slices)


class Inventory:
    def __init__(self, allowed: list[str] | None) -> None:
        self._allowed = allowed
        self._devices: list[_Device] = []

    def __bool__(self) -> bool:
        return bool(self._devices)

    def update(self, found: list[Fields]) -> None:
        known = {device.card["uuid"]: device for device in self._devices}
        named, unnamed = [], []
        for position, fields in enumerate(found):
            device = _Device(**fields)
            if "uuid" not in device.card:
                unnamed.append((position, device.card["lost"]))
            elif (before := known.pop(device.card["uuid"], None)) and "lost" in device.card:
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

    def forget_readings(self) -> None:
        self._devices = [device.lost(device.card.get("lost")) for device in self._devices]

    def cards(self) -> list[CardReading]:
        """Slices are numbered after the last card, so that cards keep nvidia-smi's numbers."""
        cards = []
        slice_numbers = count(len(self._devices))
        for index, device in enumerate(self._devices):
            for fields in device.slices or [device.card]:
                number = next(slice_numbers) if device.slices else index
                uuids = (fields["uuid"], device.card["uuid"])
                if self._allowed is None or is_named(self._allowed, index, *uuids):
                    cards.append(CardReading(index=number, **fields | _host_pool(fields)))
        return sorted(cards, key=lambda card: card.index)


def _unread(card: Fields, why: str | None) -> Fields:
    return {key: card[key] for key in _LASTING if key in card} | {"lost": why}


def _host_pool(card: Fields) -> Fields:
    if not card.get("unified"):
        return {}
    memory = psutil.virtual_memory()
    return {"total_gb": memory.total / GIB, "used_gb": (memory.total - memory.available) / GIB}
