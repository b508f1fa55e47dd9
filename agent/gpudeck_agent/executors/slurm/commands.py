"""Slurm's command line: runs its commands, parses their output, and builds sbatch's options."""

import errno
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import ceil, inf
from typing import NamedTuple, Self

from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.models.agent import Claim
from gpudeck.models.worker import HostFacts, Partition
from gpudeck.slurm_commands import find_real_command
from gpudeck_agent.settings import SlurmSettings

_COMMAND_TIMEOUT_S = 60
# A user's defaults for these commands would change what they print or do. The SLURM_* variables
# of an allocation that the agent was started in would pass into its jobs, as would a token.
_DROPPED_VARIABLES = re.compile(
    r"(SQUEUE|SINFO|SCANCEL)_.*|SBATCH_(WAIT|ARRAY_INX|CLUSTERS|ERROR|INPUT)|CUDA_VISIBLE_DEVICES"
    r"|SLURM_(?!CONF$|CONF_SERVER$|JWT$).*|GPUDECK_TOKEN"
)
_ENDED_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
_NODE_STATES_IN_SERVICE = {"idle", "mixed", "allocated", "completing"}
# Every limit on submitted jobs has "SubmitJob" in its name, as AssocGrpSubmitJobsLimit has.
_BUSY = re.compile(
    r"connect failure|SubmitJob|inactive or drain|temporarily|standby mode|job queue full"
    r"|nodes are busy|down, drained or reserved",
    re.I,
)
# What Slurm says of a --time over the limit of a QOS, an association or a partition.
_TIME_TOO_LONG = re.compile(r"MaxWallDurationPerJob|PartitionTimeLimit|time limit is invalid")
_UNACKNOWLEDGED = re.compile(
    r"timed out|(send|receive|shutdown) failure|Zero Bytes|missing socket", re.I
)


# Slurm's limit lies beyond the job's own, so that the supervisor ends it, with its grace time.
_TIME_MARGIN_S = 60


class SlurmError(GpudeckError):
    """A Slurm command failed. The text is Slurm's own, as a clause."""


class SubmitFailure(Enum):
    """The kinds of sbatch failure, which decide whether a job may be submitted again."""

    BUSY = auto()  # Slurm has no such job, and may take it later.
    UNACKNOWLEDGED = auto()  # Slurm may have the job.
    # A controller that has just restarted says this too, until its nodes report their GPUs.
    NO_NODE = auto()
    REFUSED = auto()


class SqueueRow(NamedTuple):
    """One job as squeue lists it."""

    id: str
    state: str
    start_at: float | None
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES


def command_environment() -> dict[str, str]:
    """Return the agent's variables, without any that would disturb a Slurm command or job."""
    return {
        name: value for name, value in os.environ.items() if not _DROPPED_VARIABLES.fullmatch(name)
    }


def real_program(name: str) -> str:
    """Return the path of Slurm's own command, skipping the ones from `gpudeck slurm-commands`."""
    program = find_real_command(name)
    if program is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return program


def run_command(command: Sequence[str], timeout_s: float = _COMMAND_TIMEOUT_S) -> tuple[str, str]:
    """Return a command's stdout and stderr, with times in epoch seconds. Raises SlurmError."""
    try:
        done = subprocess.run(
            command,
            executable=real_program(command[0]),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=command_environment() | {"SLURM_TIME_FORMAT": "%s"},
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode:
        raise SlurmError(error_text(done.stderr))
    return done.stdout, done.stderr


def error_text(output: str) -> str:
    """Reduce Slurm's error output to one clause."""
    noise = r"^(\w+:? )?error: (Batch job submission failed: )?|^allocation failure: "
    lines = (re.sub(noise, "", line).strip(" .") for line in output.splitlines())
    return "; ".join(filter(None, lines))[-500:] or "no reason was given"


def classify_failure(failure: str) -> SubmitFailure:
    """Return the kind of failure that an error of sbatch describes."""
    if _UNACKNOWLEDGED.search(failure):
        return SubmitFailure.UNACKNOWLEDGED
    if "node configuration is not available" in failure:
        return SubmitFailure.NO_NODE
    return SubmitFailure.BUSY if _BUSY.search(failure) else SubmitFailure.REFUSED


def is_time_too_long(message: str) -> bool:
    """Return whether an error of sbatch, or a reason in squeue, objects to a job's time limit."""
    return _TIME_TOO_LONG.search(message) is not None


def exact_minutes(max_wall_s: float) -> int:
    """Return a time limit for Slurm with no room for the grace time."""
    return ceil(max_wall_s / 60)


def shorten_time_limit(job_id: str, minutes: int) -> None:
    run_command(["scontrol", "update", f"JobId={job_id}", f"TimeLimit={minutes}"])


def list_jobs() -> dict[str, SqueueRow]:
    """Return this user's jobs by name, including the ended jobs that Slurm still remembers."""
    options = ["--all", "--states=all", "--noheader", f"--user={os.getuid()}"]
    output, _ = run_command(["squeue", *options, "--format=%j|%i|%T|%S|%r"])
    rows = (line.split("|", 4) for line in output.splitlines() if line.count("|") >= 4)
    jobs = [
        (name, SqueueRow(number, state, float(start) if start.isdecimal() else None, reason))
        for name, number, state, start, reason in rows
    ]
    # Slurm lists a submit that it turned away as failed, beside the later one that it took.
    return dict(sorted(jobs, key=lambda job: (not job[1].has_ended, job[1].id.zfill(12))))


def cancel_jobs(ids: Iterable[str]) -> None:
    run_command(["scancel", "--quiet", *ids])


@dataclass(frozen=True)
class SlurmPartition:
    """What the largest nodes of a partition have, and how a job asks for its share."""

    name: str
    settings: SlurmSettings
    cpus: int
    ram_gb: float
    max_wall_s: float | None
    gpus_per_node: int
    # The most on one node, by type. The type is "" where Slurm has none.
    gpus_by_type: dict[str, int]

    @classmethod
    def query(cls, name: str, settings: SlurmSettings) -> Self:
        """Ask sinfo about a partition."""
        try:
            output, _ = run_command(
                ["sinfo", "--all", "--exact", "--noheader", "--format=%R|%c|%m|%l|%G"]
            )
        except SlurmError as error:
            raise GpudeckError(f"Cannot ask Slurm for its partitions: {error}.") from None
        return cls.read(name, settings, output)

    @classmethod
    def read(cls, name: str, settings: SlurmSettings, sinfo: str) -> Self:
        """Build a partition from the output of sinfo."""
        rows = [line.split("|") for line in sinfo.splitlines() if line.count("|") == 4]
        nodes = [row[1:] for row in rows if row[0] == name]
        if not nodes:
            known = sorted({row[0] for row in rows})
            hint = did_you_mean(name, known)
            raise GpudeckError(f"Slurm has no partition {name!r}{hint}; it has {', '.join(known)}.")
        cpus, ram_mb, limits, gres = zip(*nodes, strict=True)
        gpus = [_parse_gres(text) for text in gres]
        most_by_type: Counter[str] = Counter()
        for node in gpus:
            for kind, count in node.items():
                most_by_type[kind] = max(most_by_type[kind], count)
        return cls(
            name,
            settings,
            cpus=max(map(_parse_number, cpus)),
            ram_gb=max(map(_parse_number, ram_mb)) / 1024,
            max_wall_s=_parse_time_limit(limits[0]),
            gpus_per_node=max(node.total() for node in gpus),
            gpus_by_type=dict(most_by_type),
        )

    def describe(self, facts: HostFacts) -> HostFacts:
        """Return the login node's facts, with the partition's capacity in place of its own."""
        largest = max(map(self._vram_gb, self.gpus_by_type), default=0)
        partition = Partition(
            name=self.name,
            gpus_per_node=self.gpus_per_node,
            vram_gb=largest or None,
            max_wall_s=self.max_wall_s,
            max_pending=self.settings.max_pending,
        )
        notes = []
        if self.gpus_per_node and not largest:
            notes.append(
                "The size of the partition's GPUs is unknown; set vram_gb in [agent.slurm]."
            )
        changes = {"cpus": self.cpus, "ram_gb": self.ram_gb, "runtimes": [], "notes": notes}
        return facts.model_copy(update=changes | {"partition": partition})

    def options(
        self, claim: Claim, max_wall_s: float | None, grace_s: float = 0, default_cpus: bool = False
    ) -> list[str]:
        """Return sbatch's options for a claim. What the job leaves open is left to Slurm.

        That includes the CPUs, since any --cpus-per-task turns a site's DefCpuPerGPU off.
        """
        chosen = {
            "partition": self.name,
            "account": self.settings.account,
            "qos": self.settings.qos,
            "nodes": 1,
            "ntasks": 1,
            "cpus-per-task": None if default_cpus else max(1, ceil(claim.cpus)),
            "mem": f"{ceil(claim.ram_gb * 1024)}M" if claim.ram_gb else None,
            "gres": self._gres(claim),
            "time": self._time_limit_minutes(max_wall_s, grace_s) if max_wall_s else None,
        }
        flags = [f"--{flag}={value}" for flag, value in chosen.items() if value]
        return [*self.settings.sbatch_args, *flags]

    def has_node_out_for(self, claim: Claim) -> bool:
        """Ask sinfo whether a node that would fit a claim is drained, down or reserved.

        `sbatch --test-only` then answers as if there were no such node, though Slurm takes the job.
        """
        options = ["--exact", "--noheader", f"--partition={self.name}"]
        output, _ = run_command(["sinfo", *options, "--format=%T|%c|%m|%G"])
        wanted = _parse_gres(self._gres(claim) or "")
        for state, cpus, ram_mb, gres in (line.split("|", 3) for line in output.splitlines()):
            gpus = _parse_gres(gres)
            gpus[""] = gpus.total()
            has_room = (
                _parse_number(cpus) >= claim.cpus and _parse_number(ram_mb) >= claim.ram_gb * 1024
            )
            if state not in _NODE_STATES_IN_SERVICE and has_room and gpus >= wanted:
                return True
        return False

    def _time_limit_minutes(self, max_wall_s: float, grace_s: float) -> int:
        longest_s = max(max_wall_s, self.max_wall_s or inf)
        return ceil(min(max_wall_s + grace_s + _TIME_MARGIN_S, longest_s) / 60)

    def _gres(self, claim: Claim) -> str | None:
        """Return the --gres value.

        It names a GPU type only if some types are too small, and then the smallest that will do.
        """
        count = claim.gpus or int(claim.vram_gb > 0)
        if not count:
            return None
        fitting = [kind for kind in self.gpus_by_type if self._vram_gb(kind) >= claim.vram_gb]
        if len(fitting) in (0, len(self.gpus_by_type)):
            return f"gpu:{count}"
        kind = min(fitting, key=lambda kind: (self.gpus_by_type[kind] < count, self._vram_gb(kind)))
        return f"gpu:{kind}:{count}" if kind else f"gpu:{count}"

    def _vram_gb(self, kind: str) -> float:
        return self.settings.gpu_types.get(kind) or self.settings.vram_gb or 0


def _parse_gres(gres: str) -> Counter[str]:
    """Count a node's GPUs by type, from text like `gpu:a100:4(S:0-1),shard:8`."""
    counts: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):
        found = re.fullmatch(r"gpu:(?:([^:]+):)?(\d+)", entry)
        if found:
            counts[found[1] or ""] += int(found[2])
    return counts


def _parse_number(text: str) -> int:
    return int("".join(filter(str.isdecimal, text)) or 0)


def _parse_time_limit(limit: str) -> float | None:
    """Return the seconds in [[DAYS-]HOURS:]MINUTES:SECONDS, or None for `infinite`."""
    found = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", limit)
    if found:
        days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None
