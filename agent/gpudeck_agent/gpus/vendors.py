"""What differs between GPU vendors: how cards are read, named to a job and given to a container.

Each vendor's source of readings also reports its cards' faults. Only the messages for running out
of memory are elsewhere, in supervisor/lifecycle.py, which may import nothing of this.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from gpudeck.models.agent import Claim
from gpudeck.models.worker import CardReading
from gpudeck_agent.gpus.nvidia import NvidiaCards
from gpudeck_agent.gpus.source import CardSource, is_slice, visible_devices


class Vendor(ABC):
    """The interface to one maker's cards. `cards` is always the host's latest reading."""

    shared_device_patterns: tuple[str, ...]
    """What a job needs besides its cards' `device_files`. None of these gives the use of a card."""

    @abstractmethod
    def open(self, environ: Mapping[str, str]) -> CardSource:
        """Return the source of readings for this host's cards of the vendor."""

    @abstractmethod
    def environment(
        self, claim: Claim, cards: Sequence[CardReading], *, confined: bool = False
    ) -> dict[str, str]:
        """Return the variables that show a job its cards and no others.

        A `confined` job can open only its own cards, which the driver then numbers from 0.
        """

    @abstractmethod
    def container_options(
        self, runtime: str, claim: Claim, cards: Sequence[CardReading]
    ) -> list[str]:
        """Return the options that put a job's cards in a container of the named runtime."""


class Nvidia(Vendor):
    """NVIDIA's cards, read through NVML."""

    shared_device_patterns = (
        "/dev/nvidiactl",
        "/dev/nvidia-uvm*",
        "/dev/nvidia-modeset",
        "/dev/nvidia-nvswitch*",
        "/dev/nvidia-nvlink",
        "/dev/nvidia-caps-imex-channels/*",
        "/dev/nvidia-fs*",
        "/dev/gdrdrv",
    )

    def open(self, environ: Mapping[str, str]) -> CardSource:
        return NvidiaCards(environ)

    def environment(
        self, claim: Claim, cards: Sequence[CardReading], *, confined: bool = False
    ) -> dict[str, str]:
        renumbered = confined and not any(map(is_slice, claim.cards))
        devices = _from_zero(claim) if renumbered else visible_devices(claim, cards)
        return {"CUDA_VISIBLE_DEVICES": devices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def container_options(
        self, runtime: str, claim: Claim, cards: Sequence[CardReading]
    ) -> list[str]:
        if runtime == "apptainer":
            return ["--nv"]
        if runtime == "podman":
            return [f"--device=nvidia.com/gpu={uuid}" for uuid in claim.cards]
        return [f'--gpus="device={",".join(claim.cards)}"']


class Amd(Vendor):
    """AMD's cards, read from sysfs."""

    shared_device_patterns = ("/dev/kfd",)

    def open(self, environ: Mapping[str, str]) -> CardSource:
        from gpudeck_agent.gpus.amd import AmdCards

        return AmdCards(environ)

    def environment(
        self, claim: Claim, cards: Sequence[CardReading], *, confined: bool = False
    ) -> dict[str, str]:
        """Return the variables that limit a job to its cards.

        ROCr's variable chooses the cards, and the other two index the chosen ones. All three are
        set, since a value inherited from a shell would narrow the choice further.
        """
        # ROCm does not count a card that has gone.
        numbers = [
            index - sum(card.lost is not None and card.index < index for card in cards)
            for index in claim.gpu_indices
        ]
        return {
            "ROCR_VISIBLE_DEVICES": _from_zero(claim) if confined else ",".join(map(str, numbers)),
            "HIP_VISIBLE_DEVICES": _from_zero(claim),
            "CUDA_VISIBLE_DEVICES": _from_zero(claim),
        }

    def container_options(
        self, runtime: str, claim: Claim, cards: Sequence[CardReading]
    ) -> list[str]:
        if runtime == "apptainer":
            return ["--rocm"]
        own = (file for card in cards if card.uuid in claim.cards for file in card.device_files)
        return [f"--device={file}" for file in ("/dev/kfd", *own)]


VENDORS: dict[str, Vendor] = {"nvidia": Nvidia(), "amd": Amd()}


def vendor_of(cards: Sequence[CardReading]) -> Vendor:
    """Return the vendor of a host's cards. A host without any counts as NVIDIA's."""
    return VENDORS[cards[0].vendor if cards else "nvidia"]


def _from_zero(claim: Claim) -> str:
    return ",".join(map(str, range(len(claim.cards))))
