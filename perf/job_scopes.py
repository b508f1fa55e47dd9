"""Measures what a systemd scope costs a job, against a job that runs in none.

Run it under a user's systemd: systemd-run --user --wait --pipe --same-dir python perf/job_scopes.py
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from gpudeck_agent.supervisor import job_units
from gpudeck_agent.supervisor.system import own_cgroup


def plain_job_s() -> float:
    began = time.perf_counter()
    subprocess.run(["true"], check=True)
    return time.perf_counter() - began


def job_in_scope_s(key: str) -> float:
    """Time a job that starts in a scope and a slice, as one with a memory limit does."""
    folder = job_units.slice_folder(key, is_system=False)
    options = [*job_units.SCOPE_OPTIONS, f"--slice={os.path.basename(folder)}"]
    began = time.perf_counter()
    subprocess.run(["systemd-run", "--user", *options, "true"], check=True)
    job_units.release_slice(folder, is_system=False)
    return time.perf_counter() - began


def late_move_s(key: str) -> float:
    """Time the move of a running job, which its supervisor spends and the job does not."""
    name = f"gpudeck-{key}.scope"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        began = time.perf_counter()
        job_units.move_to_scope(name, lambda: [job.pid], is_system=False)
        taken_s = time.perf_counter() - began
        if not own_cgroup(pid=job.pid).endswith(name):
            sys.exit(__doc__)
    return taken_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    keys = (f"bench.{os.getpid()}.{n}" for n in range(parser.parse_args().rounds))
    rounds = [(plain_job_s(), late_move_s(key), job_in_scope_s(key)) for key in keys]
    plain, move, scoped = map(median, zip(*rounds, strict=True))
    print(f"`true` in no scope           {plain * 1000:6.1f} ms")
    print(f"`true` in a scope and slice  {scoped * 1000:6.1f} ms  {scoped / plain:.0f}x")
    print(f"moving a running job         {move * 1000:6.1f} ms  {move / plain:.0f}x")


if __name__ == "__main__":
    main()
