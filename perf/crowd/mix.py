"""The jobs of a large, busy lab."""

import random
from typing import Any

OWNERS = [f"user{number}" for number in range(40)]
PROJECTS = [f"project{number}" for number in range(12)]

_SHAPES: list[tuple[dict[str, Any], int]] = [
    ({"gpus": 1}, 40),
    ({"gpus": 2}, 10),
    ({"gpus": 4}, 5),
    ({"gpus": 8}, 2),
    ({"vram_gb": 7}, 10),
    ({"vram_gb": 16}, 15),
    ({"vram_gb": 30}, 10),
    ({"gpus": 1, "requires": {"needs": ["fast"]}}, 5),
    ({"cpus": 8, "ram_gb": 32}, 3),
]


def request(dice: random.Random) -> dict[str, Any]:
    [shape] = dice.choices([shape for shape, _ in _SHAPES], [weight for _, weight in _SHAPES])
    return {
        "cmd": ["python", f"train{dice.randrange(30)}.py", "--seed", "{i}"],
        "cwd": "/data",
        "env": {f"VARIABLE_{number}": "x" * 40 for number in range(30)},
        "project": dice.choice(PROJECTS),
        "priority_delta": dice.choice([0, 0, 0, 5]),
        "cpus": dice.choice([1, 2, 4]),
    } | shape


def run_s(dice: random.Random) -> float:
    """Short, so that the fleet turns over far faster than a real one."""
    return dice.uniform(20, 400)


def host(number: int) -> str:
    return f"gpu{number:03}"
