"""What a job takes at the spot that was found for it."""

from dataclasses import dataclass

from gpudeck.models.agent import Claim
from gpudeck_broker.core.model import Job, Shape
from gpudeck_broker.core.scheduler.fit import Spot
from gpudeck_broker.core.scheduler.room import Frame, Hold


@dataclass(frozen=True, slots=True)
class Placement:
    host: str
    claim: Claim
    card_model: str | None
    gpu_share: float
    vram_reserved_gb: float


def placement_at(spot: Spot, frame: Frame, shape: Shape) -> Placement:
    cards = [frame.cards[at] for at in spot.cards]
    claim = Claim(
        gpus=shape.gpus,
        cards=[card.uuid for card in cards],
        gpu_indices=[card.number for card in cards],
        vram_gb=shape.vram_gb if shape.gpus else 0,
        exclusive=shape.exclusive,
        cpus=shape.cpus,
        ram_gb=shape.ram_gb,
    )
    whole_gb = sum(card.size_gb for card in cards) if shape.exclusive else 0
    reserved_gb = whole_gb or shape.vram_gb * shape.gpus
    model = cards[0].model if cards else None
    return Placement(spot.host, claim, model, gpu_share(spot, frame, shape), reserved_gb)


def gpu_share(spot: Spot, frame: Frame, shape: Shape) -> float:
    if shape.exclusive or frame.site.slurm:
        return shape.gpus
    return sum(part_of_card(shape, frame.cards[at].size_gb) for at in spot.cards)


def part_of_card(shape: Shape, size_gb: float) -> float:
    """Return how much of each card a job counts as. With no VRAM given, it may use all of it."""
    if shape.exclusive or not shape.vram_gb:
        return 1
    return min(shape.vram_gb / (size_gb or 1), 1)


def hold_at(spot: Spot, frame: Frame, shape: Shape, job: Job, now: float) -> Hold:
    """The hold that the job's attempt would have there."""
    cards = list(spot.cards)
    charges = dict.fromkeys(cards, shape.vram_gb)
    if frame.site.unified:
        charges = {at: charges.get(at, 0) + shape.ram_gb for at in range(len(frame.cards))}
    locks = cards if shape.exclusive else []
    return Hold(shape.cpus, shape.ram_gb, job, None, now, True, cards, locks, charges)
