"""The jobs that the demo's people submit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Part:
    """Comes again a while after it has ended, with the next of its `commands`."""

    owner: str
    commands: Sequence[str]
    fields: dict[str, Any]
    seconds: float
    vram_used_gb: float = 0
    gpu_percent: int = 90
    rest_s: float = 20
    follows: bool = False
    """It depends on the part before it, and comes whenever that does."""


def _sweep(**axes: list[str]) -> list[dict[str, Any]]:
    return [{"key": key, "values": values} for key, values in axes.items()]


PARTS = (
    Part(
        "ana",
        ["finetune.py --model llama-8b --data chat-v3", "finetune.py --model qwen-7b --data code"],
        {"project": "language", "profile": "large"},
        seconds=420,
        vram_used_gb=67,
        gpu_percent=96,
        rest_s=5,
    ),
    Part(
        "ben",
        ["train.py --model vit-l --epochs 30", "train.py --model convnext-b --epochs 24"],
        {"project": "vision", "gpus": 1, "vram_gb": 40, "cpus": 8, "host_pin": "boreas"},
        seconds=240,
        vram_used_gb=38,
        gpu_percent=88,
        rest_s=5,
    ),
    Part(
        "dara",
        ["serve.py --model whisper-large"],
        {"project": "speech", "vram_gb": 12, "name": "whisper-server", "max_wall_s": "1h"},
        seconds=1800,
        vram_used_gb=6.5,
        gpu_percent=12,
    ),
    Part(
        "ben",
        ["train.py --model vit-h --batch-size 512", "train.py --model swin-l --batch-size 1024"],
        {"project": "vision", "vram_gb": 22, "cpus": 4},
        seconds=5,
        vram_used_gb=21.6,
        rest_s=100,
    ),
    Part(
        "dara",
        ["preprocess.py --data librispeech", "preprocess.py --data common-voice"],
        {"project": "speech", "cpus": 12},
        seconds=14,
        rest_s=70,
    ),
    Part(
        "dara",
        ["evaluate.py --model whisper-large", "evaluate.py --model conformer-m"],
        {"project": "speech", "vram_gb": 16, "cpus": 2},
        seconds=35,
        vram_used_gb=11,
        gpu_percent=55,
        follows=True,
    ),
    Part(
        "chen",
        ["train.py --model resnet50 --lr {lr} --seed {seed} --epochs 4"],
        {
            "project": "vision",
            "profile": "small",
            "sweep": _sweep(seed=["0", "1", "2"], lr=["3e-4", "1e-3", "3e-3", "1e-2"]),
            "max_parallel": 4,
        },
        seconds=28,
        vram_used_gb=7.5,
        gpu_percent=30,
        rest_s=15,
    ),
    Part(
        "eli",
        ["evaluate.py --model llama-8b --data mmlu", "evaluate.py --model qwen-7b --data gsm8k"],
        {"project": "language", "gpus": 1, "vram_gb": 70, "cpus": 4, "preemptible": True},
        seconds=75,
        vram_used_gb=52,
        gpu_percent=71,
        rest_s=10,
    ),
    Part(
        "eli",
        ["finetune.py --model mixtral-8x7b --data legal"],
        {
            "project": "language",
            "gpus": 4,
            "cpus": 32,
            "max_wall_s": "10m",
            "requires": {"needs": ["nvlink"]},
        },
        seconds=120,
        vram_used_gb=74,
        gpu_percent=98,
        rest_s=30,
    ),
)
