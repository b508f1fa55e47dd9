"""The one fit function: whether a job can run on a host, on which cards, or why not."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpudeck_broker.core.model import Shape
from gpudeck_broker.core.scheduler.room import Frame, Room, Site, canonical

Never = Literal[
    "host", "slurm", "tag", "arch", "os", "container", "lacking",
    "cpus", "ram", "gpus", "vram", "time",
]  # fmt: skip
NotNow = Literal["closed", "pending", "gpu_fault", "gpus", "vram", "cpus", "ram"]

# Sums of fractions such as 0.1 are not exact.
SLACK = 1e-6
# Dearer than any host of our own, even a doubted one.
_IN_SLURM = 2


class Need(NamedTuple):
    shape: Shape
    limit_s: float | None = None


def need_of(shape: Shape, limit_s: float | None) -> Need:
    """Only Slurm refuses a time limit, so jobs that cannot go there are alike whatever theirs."""
    return Need(shape, limit_s if shape.host or shape.spilled else None)


class Spot(NamedTuple):
    """Of two spots, the lesser is the better."""

    cost: tuple[float, ...]
    host: str
    cards: tuple[int, ...]


def fit(need: Need, room: Room) -> Spot | None:
    shape = need.shape
    if _plainly_full(shape, room):
        return None
    cards = fitting_cards(shape, room)
    if any(not_now(shape, room, cards)) or any(never(need, room.frame)):
        return None
    return _best_spot(shape, room, cards)


def never(need: Need, frame: Frame) -> Iterator[Never]:
    shape, site = need.shape, frame.site
    if shape.host not in (None, frame.host):
        yield "host"
    if frame.host in shape.lacking:
        yield "lacking"
    yield from _wrong_kind(shape, site)
    yield from _too_small(shape, site)
    if site.slurm and not (shape.host or shape.spilled):
        yield "slurm"
    if site.slurm and (need.limit_s or 0) > site.slurm.limit_s:
        yield "time"


def not_now(shape: Shape, room: Room, cards: list[int]) -> Iterator[NotNow]:
    """`cards` are the room's `fitting_cards`."""
    site = room.frame.site
    if not room.frame.open:
        yield "closed"
    if site.slurm:
        if room.pending >= site.slurm.max_pending:
            yield "pending"
        return
    if shape.gpus and site.gpu_fault:
        yield "gpu_fault"
    elif len(cards) < shape.gpus:
        yield "gpus" if shape.exclusive else "vram"
    if shape.cpus and shape.cpus > room.cpus + SLACK:
        yield "cpus"
    if shape.ram_gb and shape.ram_gb > free_ram_gb(room) + SLACK:
        yield "ram"


def fitting_cards(shape: Shape, room: Room) -> list[int]:
    if not shape.gpus:
        return []
    cards, free_gb, wanted_gb = room.frame.cards, room.free_gb, shape.vram_gb - SLACK
    unified = room.frame.site.unified
    if shape.exclusive:
        fitting = [at for at in room.whole_cards() if cards[at].size_gb >= wanted_gb]
    else:
        fitting = [
            at
            for at, card in enumerate(cards)
            if not room.locks[at]
            and card.open
            and (
                free_gb[at] >= wanted_gb
                or (not room.users[at] and card.clean and card.largest_share_gb >= wanted_gb)
            )
        ]
    return [at for at in fitting if free_gb[at] >= wanted_gb + shape.ram_gb] if unified else fitting


def free_ram_gb(room: Room) -> float:
    return min(room.ram_gb, *room.free_gb) if room.frame.site.unified else room.ram_gb


def missing_tags(shape: Shape, site: Site) -> list[str]:
    return sorted(tag for tag in shape.tags if tag.casefold() not in site.tags)


def card_sizes(shape: Shape, site: Site) -> list[float]:
    """The most that each card could ever give to such a job."""
    if site.slurm:
        return [site.slurm.size_gb] * site.slurm.gpus
    if site.unified:
        return [share_gb - shape.ram_gb for _, share_gb in site.sizes]
    return [size_gb if shape.exclusive else share_gb for size_gb, share_gb in site.sizes]


def _plainly_full(shape: Shape, room: Room) -> bool:
    """A short cut for the commonest refusals; `not_now` would give the same."""
    if shape.cpus > max(room.cpus, 0) + SLACK:
        return True
    return shape.exclusive and not room.frame.site.slurm and len(room.idle) < shape.gpus


def _wrong_kind(shape: Shape, site: Site) -> Iterator[Never]:
    if shape.tags and missing_tags(shape, site):
        yield "tag"
    if shape.arch and canonical(shape.arch) != site.arch:
        yield "arch"
    if shape.os and canonical(shape.os) != site.os:
        yield "os"
    if shape.container and not site.containers:
        yield "container"


def _too_small(shape: Shape, site: Site) -> Iterator[Never]:
    # A host whose driver is at fault may have cards that it cannot list.
    if shape.gpus and not site.gpu_fault:
        count = site.slurm.gpus if site.slurm else len(site.sizes)
        if count < shape.gpus:
            yield "gpus"
        if shape.vram_gb or site.unified:
            large = sum(size_gb + SLACK >= shape.vram_gb for size_gb in card_sizes(shape, site))
            if large < min(shape.gpus, count):
                yield "vram"
    if shape.cpus > site.cpus + SLACK:
        yield "cpus"
    if shape.ram_gb > site.ram_gb + SLACK:
        yield "ram"


def _best_spot(shape: Shape, room: Room, fitting: list[int]) -> Spot:
    """Packs tightly, so that whole cards, large cards and whole hosts stay free."""
    host, cards = room.frame.host, room.frame.cards
    if room.frame.site.slurm:
        return Spot((_IN_SLURM, room.pending), host, ())
    whole, is_suspect = room.whole_cards(), room.frame.is_suspect
    if not shape.gpus:
        cpus_left = room.cpus - shape.cpus
        stranded = max(len(whole) - cpus_left, 0)
        return Spot((is_suspect, stranded, bool(cards), len(whole), cpus_left), host, ())
    if shape.exclusive:
        costs = [(1, cards[at].size_gb, at) for at in fitting]
    else:
        costs = [
            (1, cards[at].size_gb, at) if at in whole else (0, room.free_gb[at], at)
            for at in fitting
        ]
    broken, sizes, chosen = zip(*sorted(costs)[: shape.gpus], strict=True)
    return Spot((is_suspect, sum(broken), sum(sizes), len(whole)), host, tuple(sorted(chosen)))
