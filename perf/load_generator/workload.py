"""What the people of a large, busy lab ask for: jobs of many kinds, and bookings."""

import random
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

OWNERS = [f"user{number}" for number in range(40)]
PROJECTS = [f"project{number}" for number in range(12)]

_HOUR_S = 3600
_FOLDERS_PER_OWNER = 3
_MULTI_NODE_SHARE = 0.05
_PREEMPTIBLE_SHARE = 0.25

# Each choice stands with its weight.
_GPU_NEEDS: list[tuple[Json, int]] = [
    ({"gpus": 1}, 35),
    ({"gpus": 1, "vram_gb": 40}, 5),
    ({"gpus": 2}, 10),
    ({"gpus": 4}, 5),
    ({"gpus": 8}, 2),
    *(({"vram_gb": size}, 5) for size in (4, 7, 10, 12, 16, 20, 30)),
    ({"gpus": 1, "requires": {"needs": ["fast"]}}, 5),
    ({}, 3),
]
_CPUS = [(1, 3), (2, 3), (4, 3), (6, 1), (8, 2)]
_RAM_GB = [(None, 4), (8, 1), (16, 2), (24, 1), (32, 2), (64, 1)]
_LIMIT_HOURS = [(None, 3), (0.5, 1), (1, 2), (4, 2), (12, 1), (24, 2), (72, 1)]
_ARRAY_SIZES = [(None, 70), (10, 15), (100, 13), (1000, 2)]


def random_request(rng: random.Random, owner: str) -> Json:
    """Draw a job for one host, as `gpudeck submit` sends it from its owner's shell."""
    script, hours = f"train{rng.randrange(30)}.py", _draw(rng, _LIMIT_HOURS)
    # Each person works in three of the projects.
    project = (OWNERS.index(owner) + rng.randrange(3)) % len(PROJECTS)
    return {
        "cmd": ["python", script, f"--lr=0.{rng.randrange(100)}", "--seed", "{i}"],
        "cwd": f"/home/{owner}/work{rng.randrange(_FOLDERS_PER_OWNER)}",
        "env": _login_environment(owner) | _session_variables(rng),
        "project": PROJECTS[project],
        "priority_delta": rng.choice([0, 0, 0, 5]),
        "preemptible": rng.random() < _PREEMPTIBLE_SHARE,
        "max_wall_s": hours and hours * _HOUR_S,
        "cpus": _draw(rng, _CPUS),
        "ram_gb": _draw(rng, _RAM_GB),
    } | _draw(rng, _GPU_NEEDS)


def random_single_job(rng: random.Random, owner: str) -> Json:
    """Draw a job that is not an array. Some jobs take several hosts, and get a higher priority."""
    request = random_request(rng, owner)
    if rng.random() < _MULTI_NODE_SHARE:
        request |= {"nodes": rng.choice([2, 2, 4]), "gpus": rng.choice([4, 8])}
        request |= {"vram_gb": None, "priority_delta": 10}
    return request


def random_submit(rng: random.Random, owner: str, most_jobs: int) -> Json:
    """Draw a submit. Most submits are single jobs, and most jobs come in arrays."""
    count = _draw(rng, _ARRAY_SIZES)
    if count is None:
        return random_single_job(rng, owner)
    return random_request(rng, owner) | {"count": min(count, most_jobs)}


def booking_requests(rng: random.Random, hosts: int) -> list[Json]:
    """Draw a booking on every fifth host. Half begin within a minute, and the rest in a week."""
    requests = []
    for index, number in enumerate(range(0, hosts, 5)):
        ahead_s = rng.uniform(0, 7 * 24 * _HOUR_S if index % 2 else 60)
        requests.append(
            {
                "host": host_name(number),
                "owner": rng.choice(OWNERS),
                "gpus": rng.choice([2, 4, 8]),
                "start": (datetime.now(UTC) + timedelta(seconds=ahead_s)).isoformat(),
                "duration_s": rng.choice([1, 4, 12, 24]) * _HOUR_S,
            }
        )
    return requests


def random_run_s(rng: random.Random) -> float:
    """Draw a run time. Runs are short, so the fleet turns over far faster than a real one."""
    return rng.uniform(20, 400)


def host_name(number: int) -> str:
    return f"gpu{number:03}"


def _draw(rng: random.Random, weighted: list[tuple[T, int]]) -> T:
    return rng.choices(weighted, [weight for _, weight in weighted])[0][0]


@cache
def _login_environment(owner: str) -> dict[str, str]:
    """Return 50 KB of variables: 30 KB from the site's modules, and 20 KB from conda."""
    conda = f"/home/{owner}/miniforge3/envs/torch"
    site = _path_variables("MODULE", "/opt/software", 60)
    own = _path_variables("CONDA", conda, 35)
    return site | own | {"CONDA_PREFIX": conda, "PATH": f"{conda}/bin:/usr/local/bin:/usr/bin:/bin"}


def _path_variables(prefix: str, root: str, count: int) -> dict[str, str]:
    """Make up variables that hold lists of folders: most are short, and every tenth is long."""
    rng = random.Random(root)

    def folders(length: int) -> str:
        text = root
        while len(text) < length:
            text += f":{root}/{rng.getrandbits(48):x}/{rng.choice(['bin', 'lib', 'share'])}"
        return text

    return {f"{prefix}_{n}": folders(90 if n % 10 else 3800) for n in range(count)}


def _session_variables(rng: random.Random) -> dict[str, str]:
    """Return the few variables in which one submit differs from its owner's last."""
    return {"RUN_ID": f"{rng.getrandbits(64):x}", "OMP_NUM_THREADS": rng.choice("1248")}
