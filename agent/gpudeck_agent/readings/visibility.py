"""CUDA_VISIBLE_DEVICES: read from the agent's environment, written into a job's."""

from collections.abc import Sequence
from itertools import takewhile

from gpudeck.models.agent import Claim
from gpudeck.models.worker import CardReading


def is_slice(uuid: str) -> bool:
    return uuid.startswith("MIG-")


def visible_devices(claim: Claim, cards: Sequence[CardReading] = ()) -> str:
    """Indices, which every library accepts, unless CUDA may count this host's `cards` otherwise.

    CUDA leaves out a card that has fallen off the bus, and does not number MIG slices.
    """
    last = max(claim.gpu_indices, default=-1)
    sliced = any(map(is_slice, [*claim.cards, *(card.uuid for card in cards)]))
    shifted = any(card.lost and card.index < last for card in cards)
    return ",".join(claim.cards if sliced or shifted else map(str, claim.gpu_indices))


def named_devices(setting: str) -> list[str]:
    """Like CUDA, stops at the first entry that is neither an index nor the start of a UUID."""
    entries = (entry.strip().strip("\"'") for entry in setting.split(","))
    return list(takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries))


def is_named(names: Sequence[str], index: int, *uuids: str) -> bool:
    return any(
        int(name) == index if name.isdecimal() else any(uuid.startswith(name) for uuid in uuids)
        for name in names
    )
