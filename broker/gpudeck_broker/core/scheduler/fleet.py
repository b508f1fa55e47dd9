"""All rooms, and for each need the spots that it fits, kept up by looking only at what changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gpudeck_broker.core.model import Shape
from gpudeck_broker.core.scheduler.fit import SLACK, Need, Spot, fit, never
from gpudeck_broker.core.scheduler.placement import part_of_card
from gpudeck_broker.core.scheduler.room import Room

_MOST_NEEDS = 20_000


@dataclass(slots=True)
class _Offers:
    version: int = 0
    spots: dict[str, Spot] = field(default_factory=dict)


class GpuRange(NamedTuple):
    """How many GPUs a job counts as. For a share that depends on the size of its cards."""

    least: float
    most: float


class Rooms(dict[str, Room]):
    """By host. Change it only through `put` and `drop`."""

    def __init__(self) -> None:
        super().__init__()
        self.version = 0
        self.fits = 0
        """A count of the work done."""
        self._changed: dict[str, int] = {}
        """Each host's last change, the latest last."""
        self._offers: dict[Need, _Offers] = {}

    def put(self, room: Room) -> bool:
        host = room.frame.host
        old, self[host] = self.get(host), room
        if old is not None and old.offers_the_same(room):
            return False
        self._touch(host)
        return True

    def drop(self, host: str) -> None:
        del self[host]
        self._touch(host)

    def spots(self, need: Need) -> dict[str, Spot]:
        offers = self._offers.get(need)
        if offers is None:
            if len(self._offers) >= _MOST_NEEDS:
                self._offers.clear()
            offers = self._offers[need] = _Offers()
        if offers.version != self.version:
            self._refresh(need, offers)
        return offers.spots

    def fork(self) -> Rooms:
        twin = Rooms()
        twin.update(self)
        twin.version, twin._changed = self.version, self._changed.copy()
        twin._offers = {
            need: _Offers(offers.version, offers.spots.copy())
            for need, offers in self._offers.items()
        }
        return twin

    def _touch(self, host: str) -> None:
        self.version += 1
        self._changed.pop(host, None)
        self._changed[host] = self.version

    def _refresh(self, need: Need, offers: _Offers) -> None:
        for host, version in reversed(self._changed.items()):
            if version <= offers.version:
                break
            self.fits += 1
            room = self.get(host)
            if room is not None and (spot := fit(need, room)):
                offers.spots[host] = spot
            else:
                offers.spots.pop(host, None)
        offers.version = self.version


class Fleet:
    def __init__(self) -> None:
        self.rooms = Rooms()
        self.emptied = Rooms()
        """The same hosts once all our jobs have ended."""
        self.gpus = 0
        self.cpus = 0.0
        self._able: dict[Need, list[str]] = {}
        self._largest: tuple[int, float] | None = None
        self._card_sizes: set[float] | None = None

    def put(self, room: Room) -> bool:
        """Whether anything that a fit depends on has changed."""
        old = self.rooms.get(room.frame.host)
        if old is None or old.frame != room.frame:
            self.emptied.put(Room.empty(room.frame))
            if old is None or old.frame.site != room.frame.site:
                self._resize(old, room)
        return self.rooms.put(room)

    def drop(self, host: str) -> bool:
        if host not in self.rooms:
            return False
        self._resize(self.rooms[host], None)
        self.rooms.drop(host)
        self.emptied.drop(host)
        return True

    def able(self, need: Need) -> list[str]:
        """The hosts that could ever run it."""
        if need not in self._able:
            if len(self._able) >= _MOST_NEEDS:
                self._able.clear()
            self._able[need] = sorted(
                host for host, room in self.rooms.items() if not any(never(need, room.frame))
            )
        return self._able[need]

    def gpu_range(self, need: Need) -> GpuRange:
        shape = need.shape
        if shape.exclusive or not shape.vram_gb:
            return GpuRange(shape.gpus, shape.gpus)
        if self._card_sizes is None:
            frames = (room.frame for room in self.rooms.values())
            self._card_sizes = {card.size_gb for frame in frames for card in frame.cards}
        large_enough = (size for size in self._card_sizes if size + SLACK >= shape.vram_gb)
        counts = [shape.gpus * part_of_card(shape, size) for size in large_enough] or [shape.gpus]
        return GpuRange(max(min(counts), 2 * SLACK), max(counts))

    def width(self, shape: Shape) -> float:
        """The part of the largest host that it takes. One card or CPU is never hard to find."""
        if shape.gpus <= 1 and shape.cpus <= 1:
            return 0
        if self._largest is None:
            sites = [room.frame.site for room in self.rooms.values() if not room.frame.site.slurm]
            most_gpus = max((len(site.sizes) for site in sites), default=0)
            self._largest = most_gpus, max((site.cpus for site in sites), default=0)
        return max(_part(shape.gpus, self._largest[0]), _part(shape.cpus, self._largest[1]))

    def fork(self) -> Fleet:
        twin = Fleet()
        twin.rooms, twin.emptied = self.rooms.fork(), self.emptied.fork()
        twin.gpus, twin.cpus = self.gpus, self.cpus
        return twin

    def _resize(self, old: Room | None, new: Room | None) -> None:
        self._able, self._largest, self._card_sizes = {}, None, None
        for room, sign in ((old, -1), (new, 1)):
            if room is not None:
                self.gpus += sign * len(room.frame.cards)
                self.cpus += sign * room.frame.site.cpus


def _part(wanted: float, most: float) -> float:
    return wanted / max(most, wanted) if wanted > 1 else 0
