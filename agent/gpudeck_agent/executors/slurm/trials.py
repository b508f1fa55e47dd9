"""Asks Slurm what it would do with a job, without submitting one."""

import re
import time
from threading import Lock
from typing import NamedTuple

from gpudeck_agent.executors.slurm.commands import Failure, SlurmError, kind_of, run

_PATIENCE_S = 10


class _Answer(NamedTuple):
    at: float
    refusal: str | None = None
    start_at: float | None = None


class Trials:
    """Answers are kept for a while, since a form asks again at every keystroke."""

    def __init__(self, keep_s: float) -> None:
        self._keep_s = keep_s
        self._answers: dict[tuple[str, ...], _Answer] = {}
        self._turn = Lock()

    def ask(self, options: list[str]) -> tuple[str | None, float | None]:
        """Why Slurm would refuse, and in how long it would start; neither if it cannot say."""
        if not self._turn.acquire(timeout=_PATIENCE_S):
            return None, None
        try:
            oldest, key = time.monotonic() - self._keep_s, tuple(options)
            self._answers = {k: answer for k, answer in self._answers.items() if answer.at > oldest}
            answer = self._answers[key] = self._answers.get(key) or _try(options)
        finally:
            self._turn.release()
        return answer.refusal, answer.start_at and max(0, answer.start_at - time.time())


def _try(options: list[str]) -> _Answer:
    try:
        _, said = run(["sbatch", *options, "--test-only", "--wrap=true"], _PATIENCE_S)
    except SlurmError as error:
        refused = kind_of(str(error)) in (Failure.REFUSED, Failure.NO_NODE)
        return _Answer(time.monotonic(), refusal=str(error) if refused else None)
    start = re.search(r"to start at (\d+) ", said)
    return _Answer(time.monotonic(), start_at=float(start[1]) if start else None)
