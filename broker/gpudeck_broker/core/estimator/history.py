"""The past runs that the estimator remembers, and the features by which jobs are compared."""

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from math import log

from gpudeck.command_parsing import command_kind, inner_command

MIN_RUN_S = 0.001
"""Times are divided by one another, so none may come near zero."""

_MAX_KEYS_PER_INDEX = 4000
_MAX_ARGUMENTS = 100
_DIGITS = re.compile(r"\d+")
_SEED_ARGUMENT = re.compile(r"[\w.-]{0,40}seed=")
_ITERATIONS_ARGUMENT = re.compile(
    r"-{0,2}(?:\w{1,30}\.)?(?:(?:n|num|max|total)[-_]?)?(?:train[-_])?"
    r"(?:epochs|steps|iters|iterations)=([1-9]\d{0,11})"
)


@dataclass(frozen=True, slots=True)
class Traits:
    """What is known of a job before it runs, which is all that the estimator may use."""

    owner: str
    cmd: tuple[str, ...]
    """For an array member, the template with its placeholders."""
    name: str | None = None
    project: str | None = None
    cwd: str | None = None
    gpus: int = 0
    cpus: float = 1
    limit_s: float | None = None
    array_id: int | None = None
    card_model: str | None = None


@dataclass(frozen=True, slots=True)
class JobFeatures:
    """A job's traits in the form in which jobs are compared. Hashes keep its size bounded."""

    owner: str
    kind: str
    """The program that does the work, such as `train.py`."""
    name: str | None
    name_without_digits: str
    location_hash: int
    """A hash of the project and the folder."""
    argument_hashes: frozenset[int]
    iterations: int | None
    """The number of epochs or steps that the arguments ask for."""
    log_size: float
    """The logarithm of the number of GPUs or, with none, of CPUs."""
    limit_s: float | None
    array_id: int | None
    card_model: str | None
    identity: int
    """Equal for two submits of the same job, whatever their seeds."""


@dataclass(frozen=True, slots=True)
class PastRun:
    """One attempt that has ended."""

    job: JobFeatures
    run_s: float
    completed: bool
    submitted_at: float
    ended_at: float
    peak_vram_gb: float | None
    serial: int
    """Rises in the order in which runs were learned."""
    partial: bool = False
    """The run was cancelled, or continued earlier work, so it was only a part of a whole run."""
    crashed: bool = False
    """The run failed by itself, before its time limit."""


class RunHistory:
    """The most recent runs, in several indexes from the narrow to the broad.

    A narrow index keeps a job's own past from being pushed out by a flood of other jobs. Every
    index is bounded, and so are the memory and the cost of a prediction.
    """

    def __init__(self) -> None:
        self._owner_indexes = (
            _RunIndex(24, lambda job: job.array_id),
            _RunIndex(12, lambda job: job.identity),
            _RunIndex(12, lambda job: (job.owner, job.kind, job.name)),
            _RunIndex(48, lambda job: (job.owner, job.kind)),
        )
        self._all_indexes = (
            *self._owner_indexes,
            _RunIndex(16, lambda job: (job.owner, job.kind, job.limit_s)),
            _RunIndex(16, lambda job: (job.kind, job.limit_s)),
            _RunIndex(4, lambda job: job.kind),
        )

    def add(self, run: PastRun) -> None:
        """Remember a run, forgetting older ones as need be."""
        for index in self._all_indexes:
            index.add(run)

    def owner_runs_by_similarity(self, job: JobFeatures) -> list[list[PastRun]]:
        """Return the owner's runs of this kind of command in groups, the most similar first."""
        return [index.matching(job) for index in self._owner_indexes]

    def similar_runs(self, job: JobFeatures) -> list[PastRun]:
        """Return anyone's runs of this kind of command, the last to end first."""
        runs = {run.serial: run for index in self._all_indexes for run in index.matching(job)}
        return [runs[serial] for serial in sorted(runs, reverse=True)]


class _RunIndex:
    """The last few runs under each key. The key that was added to longest ago is dropped first."""

    def __init__(self, runs_per_key: int, key_of: Callable[[JobFeatures], Hashable]) -> None:
        self._runs_per_key = runs_per_key
        self._key_of = key_of
        self._runs: OrderedDict[Hashable, list[PastRun]] = OrderedDict()

    def add(self, run: PastRun) -> None:
        key = self._key_of(run.job)
        if key is None:
            return
        runs = self._runs.setdefault(key, [])
        runs.append(run)
        del runs[: -self._runs_per_key]
        self._runs.move_to_end(key)
        if len(self._runs) > _MAX_KEYS_PER_INDEX:
            self._runs.popitem(last=False)

    def matching(self, job: JobFeatures) -> list[PastRun]:
        return self._runs.get(self._key_of(job), [])


@lru_cache(maxsize=1024)
def extract_features(traits: Traits) -> JobFeatures:
    """Turn a job's traits into its features. Seeds are ignored, as they do not affect run time."""
    kind = command_kind(traits.cmd)
    arguments = [
        argument
        for argument in _join_options_and_values(inner_command(traits.cmd)[1:])
        if not _SEED_ARGUMENT.match(argument)
    ]
    location = hash((traits.project, traits.cwd))
    size = traits.gpus or max(traits.cpus, 0.01)
    return JobFeatures(
        owner=traits.owner,
        kind=kind,
        name=traits.name,
        name_without_digits=_DIGITS.sub("", traits.name or ""),
        location_hash=location,
        argument_hashes=frozenset(map(hash, arguments[:_MAX_ARGUMENTS])),
        iterations=_iterations(arguments),
        log_size=log(size),
        limit_s=max(traits.limit_s, MIN_RUN_S) if traits.limit_s else None,
        array_id=traits.array_id,
        card_model=traits.card_model,
        identity=hash(
            (traits.owner, kind, traits.name, location, size, traits.limit_s, *arguments)
        ),
    )


def _join_options_and_values(words: tuple[str, ...]) -> list[str]:
    """Rewrite `--lr 0.1` as `--lr=0.1`, so that the two compare as equal."""
    arguments: list[str] = []
    for word in words:
        previous = arguments[-1] if arguments else ""
        if previous.startswith("-") and "=" not in previous and not word.startswith("--"):
            arguments[-1] += f"={word}"
        else:
            arguments.append(word)
    return arguments


def _iterations(arguments: list[str]) -> int | None:
    for argument in arguments:
        if match := _ITERATIONS_ARGUMENT.fullmatch(argument):
            return int(match[1])
    return None
