"""How long `submit`, `status` and `list` take from a new process, beside importing their libraries.

The commands take turns with the import, so that a change in the machine's speed affects all alike.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from harness.fleet import Fleet

from gpudeck import JobRequest

GPUDECK = str(Path(sys.executable).with_name("gpudeck"))
BASELINE = "import httpx, pydantic"
COMMANDS = {
    BASELINE: [sys.executable, "-c", BASELINE],
    # pydantic loads most of itself only when the first model is defined.
    "the same, with BaseModel": [sys.executable, "-c", f"{BASELINE}; pydantic.BaseModel"],
    "gpudeck submit": [GPUDECK, "submit", "--", "sleep", "600"],
    "gpudeck status": [GPUDECK, "status", "1"],
    "gpudeck list": [GPUDECK, "list"],
}


def wall_ms(command: list[str], env: dict[str, str], folder: str) -> float:
    """Run a command to its end, and return how long it took."""
    began = perf_counter()
    subprocess.run(command, env=env, cwd=folder, capture_output=True, check=True)
    return 1000 * (perf_counter() - began)


def main() -> None:
    """Print the median time of each command, and its ratio to the import."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    with (
        tempfile.TemporaryDirectory(prefix="gpudeck-cold-") as folder,
        Fleet(Path(folder)) as fleet,
    ):
        fleet.start_agent("a", "--cpus", 2)
        fleet.client.submit_array(JobRequest(cmd=["sleep", "600"], count=100, cwd=folder))
        env = os.environ | fleet.env | {"GPUDECK_HOME": f"{folder}/client"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        for command in COMMANDS.values():
            wall_ms(command, env, folder)  # compiles what an installer would have compiled
        times: dict[str, list[float]] = {name: [] for name in COMMANDS}
        for _ in range(rounds):
            for name, command in COMMANDS.items():
                times[name].append(wall_ms(command, env, folder))
    for name, each in times.items():
        print(f"{name:28}{median(each):6.0f} ms{median(each) / median(times[BASELINE]):6.2f}×")


if __name__ == "__main__":
    main()
