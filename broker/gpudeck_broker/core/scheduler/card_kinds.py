"""Which of a host's cards are of a kind that a job can use: by vendor, by model, and MIG or not."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from gpudeck_broker.core.model import Shape
from gpudeck_broker.core.scheduler.capacity import HostSpec

_WORD = re.compile(r"[^\W_]+")


def accepts_vendor(shape: Shape, spec: HostSpec) -> bool:
    """Whether a job may run on cards from a host's vendor.

    A program built for CUDA cannot run on AMD cards. So while the fleet has NVIDIA cards, a job
    gets others only if it names their vendor, their model or their host.
    """
    if shape.gpu_vendor:
        return shape.gpu_vendor == spec.gpu_vendor
    return bool(shape.gpu_model or shape.host) or not spec.needs_named_vendor


def suitable_cards(shape: Shape, spec: HostSpec) -> Sequence[int]:
    """Return the positions of the cards whose model suits a job.

    A job of several cards gets no MIG slices unless it names their model: older drivers show a
    process only one slice, and NCCL cannot join slices.
    """
    positions = range(len(spec.card_models))
    if shape.gpu_model:
        return [n for n in positions if is_model(spec.card_models[n], shape.gpu_model)]
    if shape.gpus * shape.nodes > 1 and spec.mig_slices:
        return [n for n in positions if n not in spec.mig_slices]
    return positions


@lru_cache(maxsize=4096)
def is_model(card_name: str, wanted: str) -> bool:
    """Whether a card is one of the models in `wanted`, which has commas between them.

    Each word of a model must be a whole word of the card's name, or neighbouring words run
    together. So `a100` and `a100-80gb` are an "NVIDIA A100-SXM4-80GB" while `a10` is not, and
    `rtx4090` is a "GeForce RTX 4090". A MIG slice has its card's name, but is no such card: it
    matches only a model that names the slice, like `3g.40gb` or `mig`.
    """
    words = _WORD.findall(card_name.casefold())
    runs = {
        "".join(words[start:end])
        for start in range(len(words))
        for end in range(start + 1, len(words) + 1)
    }
    slice_words = set(words[words.index("mig") :][:2]) if "mig" in words else set()
    for model in wanted.casefold().split(","):
        asked = set(_WORD.findall(model))
        if asked and asked <= runs and (not slice_words or asked & slice_words):
            return True
    return False


def short_model(card_name: str) -> str:
    """Return a short value for `--gpu-model` that matches a card: `a100`, `4090` or `1g.10gb`."""
    name = card_name.casefold()
    if " mig " in name:
        return name.rpartition(" ")[2]
    return next((word for word in _WORD.findall(name) if not word.isalpha()), name)


def describe_cards(spec: HostSpec) -> str:
    """Say which models a host has, in words that follow its name."""
    if spec.slurm:
        return "is a Slurm partition, whose GPU models are unknown"
    counts = Counter(spec.card_models).items()
    return "has " + (", ".join(f"{count} × {model}" for model, count in counts) or "no GPUs")


def describe_vendor_mismatch(shape: Shape, host: str, spec: HostSpec) -> str:
    """Say why a host's cards are not from a vendor that a job accepts."""
    if shape.gpu_vendor:
        return f"needs {shape.gpu_vendor.upper()} GPUs; {host} {describe_cards(spec)}"
    vendor = spec.gpu_vendor or ""
    return f"{host} has {vendor.upper()} GPUs, which a job gets only with --gpu-vendor {vendor}"
