"""Measures what a queued job costs the broker when each submit carries a 50 KB environment.

Each case gets a new broker and a stream of single submits, as a shell loop makes them. The figures
are the job's whole cost: the growth of the database after a checkpoint, and of the broker's
resident memory, before and after a restart. The case "none" sends no environment.

    python perf/environments.py [--jobs 5000] [CASE ...]
"""

import argparse
import random
import sqlite3
import string
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import msgspec
import psutil
from harness.fleet import Fleet
from harness.waiting import until

Env = dict[str, str]
Submits = Iterator[tuple[int, Env]]
"""For each submit, the number of its owner and its environment."""

OWNERS = 20
WARM_UP_JOBS = 50
_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")


def text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_letters + "/:", k=length))


def many_small(rng: random.Random) -> Env:
    """Return 50 KB in 600 variables, as conda and environment modules leave them."""
    env = {f"EBROOT_{text(rng, 10)}": text(rng, rng.randint(5, 110)) for _ in range(597)}
    return env | {name: text(rng, 1500) for name in ("PATH", "LD_LIBRARY_PATH", "LOADEDMODULES")}


def few_huge(rng: random.Random) -> Env:
    """Return 50 KB that are mostly exported shell functions and a table of colours."""
    env = {f"VAR_{text(rng, 8)}": text(rng, 30) for _ in range(40)}
    for number in range(8):
        env[f"BASH_FUNC_tool{number}%%"] = '() {  eval "' + text(rng, 5000) + '"\n}'
    return env | {"LS_COLORS": text(rng, 8000)}


def none(rng: random.Random) -> Submits:
    return ((0, {}) for _ in count())


def one_value(rng: random.Random) -> Submits:
    """One variable has a new value each time."""
    env = many_small(rng)
    return ((0, env | {"SEED": str(number)}) for number in count())


def huge_values(rng: random.Random) -> Submits:
    """As `one_value`, beside a few huge variables."""
    env = few_huge(rng)
    return ((0, env | {"SEED": str(number)}) for number in count())


def any_variable(rng: random.Random) -> Submits:
    """Each submit changes, adds or removes another variable of the same environment."""
    env = many_small(rng)
    for number in count():
        own, name = dict(env), rng.choice(list(env))
        if number % 3 == 0:
            own[name] = text(rng, 60)
        elif number % 3 == 1:
            own[f"RUN_{number}"] = "1"
        else:
            del own[name]
        yield 0, own


def owners(rng: random.Random) -> Submits:
    """Twenty owners take turns, and each has two unrelated environments."""
    envs = [many_small(rng) for _ in range(2 * OWNERS)]
    for number in count():
        index = rng.randrange(len(envs))
        yield index % OWNERS, envs[index] | {"SEED": str(number)}


def drift(rng: random.Random) -> Submits:
    """Before every submit one more variable changes for good."""
    env = many_small(rng)
    while True:
        name = rng.choice(list(env))
        env = env | {name: text(rng, len(env[name]))}
        yield 0, env


CASES: dict[str, Callable[[random.Random], Submits]] = {
    case.__name__: case for case in (none, one_value, huge_values, any_variable, owners, drift)
}


class Footprint(NamedTuple):
    """What a broker takes at one moment."""

    database_bytes: int
    memory_bytes: int
    cpu_s: float


def footprint(fleet: Fleet) -> Footprint:
    broker = psutil.Process(fleet.broker.pid)
    (path,) = fleet.broker.home.state_dir.rglob("*.db")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return Footprint(path.stat().st_size, broker.memory_info().rss, sum(broker.cpu_times()[:2]))


def request_body(number: int, env: Env) -> dict[str, Any]:
    """Return what `gpudeck submit` sends. No host has the card, so the job stays queued."""
    body = {
        "cmd": ["python", "train.py", "--seed", str(number)],
        "cwd": "/home/lab/projects/vision",
        "gpus": 1,
        "force": True,
        "umask": 0o22,
        "submitted_via": "cli",
    }
    if env:
        literal = [name for name, value in env.items() if "{" in value]
        limits = dict.fromkeys(_LIMITS, -1) | {"NOFILE": 1024, "STACK": 2**23}
        body |= {"env": env, "literal_env": literal, "rlimits": limits, "nice": 0}
    return body


def measure(case: str, jobs: int) -> str:
    """Run one case, and return its line of the table."""
    submits = enumerate(CASES[case](random.Random(1)))
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        until(fleet.broker.is_ready, 60)
        tokens = [fleet.client.create_token(f"user{n}").secret for n in range(OWNERS)]

        def submit(how_many: int) -> None:
            with httpx.Client(base_url=fleet.url, trust_env=False, timeout=60) as http:
                for _, (number, (owner, env)) in zip(range(how_many), submits, strict=False):
                    headers = {
                        "Authorization": f"Bearer {tokens[owner]}",
                        "Content-Type": "application/json",
                        "Idempotency-Key": uuid.uuid4().hex,
                    }
                    body = msgspec.json.encode(request_body(number, env))
                    http.post("/submit", content=body, headers=headers).raise_for_status()

        def restart() -> Footprint:
            until(fleet.broker.restart().is_ready, 120)
            return footprint(fleet)

        submit(WARM_UP_JOBS)
        fresh = restart()
        submit(WARM_UP_JOBS)
        before = footprint(fleet)
        submit(jobs)
        after = footprint(fleet)
        began = time.monotonic()
        restarted = restart()
        restart_s = time.monotonic() - began
    return (
        f"{case:<14}"
        f"{(after.database_bytes - before.database_bytes) / jobs / 1000:>12.2f}"
        f"{(after.memory_bytes - before.memory_bytes) / jobs / 1000:>11.2f}"
        f"{(restarted.memory_bytes - fresh.memory_bytes) / jobs / 1000:>14.2f}"
        f"{(after.cpu_s - before.cpu_s) / jobs * 1000:>15.2f}"
        f"{restart_s:>11.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="The cost of a job with a large environment.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Any of {', '.join(CASES)}.")
    parser.add_argument("--jobs", type=int, default=5000)
    args = parser.parse_args()
    print("for each job:  database kB  memory kB  restarted kB  submit CPU ms  restart s")
    for case in args.cases or CASES:
        print(measure(case, args.jobs), flush=True)


if __name__ == "__main__":
    main()
