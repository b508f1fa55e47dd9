"""Runs Slurm's commands and reads their answers."""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from gpudeck.errors import GpudeckError

_PATIENCE_S = 60
# A user's defaults for these commands would change what they print or do. The SLURM_* variables
# of an allocation that the agent was started in would pass into its jobs, as would a token.
_NOT_PASSED = re.compile(
    r"(SQUEUE|SINFO|SCANCEL)_.*|SBATCH_(WAIT|ARRAY_INX|CLUSTERS|ERROR|INPUT)|CUDA_VISIBLE_DEVICES"
    r"|SLURM_(?!CONF$|CONF_SERVER$|JWT$).*|GPUDECK_TOKEN"
)
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
_BUSY = re.compile(r"connect failure|MaxSubmit|inactive or drain|temporarily|standby mode", re.I)
_UNHEARD = re.compile(r"timed out|(send|receive|shutdown) failure|Zero Bytes|missing socket", re.I)


class SlurmError(GpudeckError):
    """Its text is Slurm's own, as a clause."""


class Failure(Enum):
    BUSY = auto()  # Slurm has no such job, and may take it later.
    UNHEARD = auto()  # Slurm may have the job.
    # A controller that has just restarted says this too, until its nodes report their GPUs.
    NO_NODE = auto()
    REFUSED = auto()


class Listed(NamedTuple):
    id: str
    state: str
    start_at: float | None
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _NOT_PASSED.fullmatch(name)}


def run(command: Sequence[str], patience_s: float = _PATIENCE_S) -> tuple[str, str]:
    """What it printed to each stream, with times as seconds since the epoch."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=environment() | {"SLURM_TIME_FORMAT": "%s"},
            timeout=patience_s,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode:
        raise SlurmError(complaint(done.stderr))
    return done.stdout, done.stderr


def complaint(output: str) -> str:
    noise = r"^(\w+:? )?error: (Batch job submission failed: )?|^allocation failure: "
    lines = (re.sub(noise, "", line).strip(" .") for line in output.splitlines())
    return "; ".join(filter(None, lines))[-500:] or "no reason was given"


def kind_of(failure: str) -> Failure:
    if _UNHEARD.search(failure):
        return Failure.UNHEARD
    if "node configuration is not available" in failure:
        return Failure.NO_NODE
    return Failure.BUSY if _BUSY.search(failure) else Failure.REFUSED


def list_jobs() -> dict[str, Listed]:
    """All of this user's jobs by name, ended ones too while Slurm remembers them."""
    options = ["--all", "--states=all", "--noheader", f"--user={os.getuid()}"]
    output, _ = run(["squeue", *options, "--format=%j|%i|%T|%S|%r"])
    rows = (line.split("|", 4) for line in output.splitlines() if line.count("|") >= 4)
    jobs = [
        (name, Listed(number, state, float(start) if start.isdecimal() else None, reason))
        for name, number, state, start, reason in rows
    ]
    # Slurm lists a submit that it turned away as failed, beside the later one that it took.
    return dict(sorted(jobs, key=lambda job: (not job[1].has_ended, job[1].id.zfill(12))))


def cancel(ids: Iterable[str]) -> None:
    run(["scancel", "--quiet", *ids])
