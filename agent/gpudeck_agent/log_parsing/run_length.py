"""Finds how many epochs or steps a run will take, in its command line or its printed settings."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Unit = Literal["epoch", "step"]

_STEPS = r"(?:steps?|iters?|iterations?|updates?|timesteps)"
_SETTING = re.compile(
    rf"(?<![\w.\-/])(?P<flag>--)?(?P<name>[\w.\-]{{0,60}}?(?:epochs?|{_STEPS}))['\"]?"
    r"(?(flag)[ =]|(?: {0,40}[:=]| \.{3,80}) {0,40})['\"]?"
    r"(?P<number>\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,12}(?:\.\d{1,6})?(?:e\+?\d{1,2})?)(?![\w/.])",
    re.IGNORECASE,
)
_QUALIFIER = re.compile(r"(?:[A-Za-z]+ ){1,3}$")
_SENTENCE = re.compile(
    r"\btrain(?:ing)? (?:\w+ )?for (\d{1,9}) (epoch|step|iteration)s\b", re.IGNORECASE
)
_LIMIT = r"(?:max|total|tot|end|stop|scheduled)"
_COUNT = r"(?:num|n|nb|number_of)"
_RUN = r"(?:train|training|optimization)"
_EPOCHS_NAME = re.compile(
    rf"(?:(?:{_LIMIT}|{_COUNT})_?)(?:{_RUN}_)?epochs?|(?:{_RUN}_)?epochs",
)
_STEPS_NAME = re.compile(
    rf"{_LIMIT}_?(?:{_COUNT}_)?(?:{_RUN}_)?{_STEPS}|(?:{_COUNT}_)?{_RUN}_{_STEPS}"
)
# These names are also used for sampling steps, a rollout's length and the like.
_VAGUE_STEPS_NAME = re.compile(rf"(?:{_COUNT}_?)?(?:steps|iters|iterations)|{_COUNT}_?iter")
_OTHER_PURPOSE = re.compile(
    r"warm|sched(?!uled)|eval|val(?:id|\b|_)|test|sav|log|decay|sampl|env|prof|\bper\b|\blr\b|best"
    r"|accum|every|freeze|patience|start(?!ing)|resum",
)

_VAGUE, _PRINTED, _GIVEN = range(3)


class _Total(NamedTuple):
    certainty: int
    number: float


class RunLength:
    """The totals that a job has declared. The command line beats what the job prints."""

    def __init__(self, cmd: Sequence[str] = ()) -> None:
        self._totals: dict[Unit, _Total] = {}
        self._declarations = 0
        self.bar_covers_run = False
        """Whether the settings are a Hugging Face trainer's, whose one bar spans all epochs."""
        self._read(" ".join(cmd)[-10_000:], _GIVEN)

    def read(self, text: str) -> bool:
        """Note a line's totals over any earlier ones, and return whether there were any."""
        before = self._declarations
        self._read(text, _PRINTED)
        return self._declarations > before

    def total(self, unit: Unit) -> float | None:
        found = self._totals.get(unit)
        if found and found.certainty == _VAGUE and "epoch" in self._totals:
            return None
        return found.number if found else None

    def refute(self, unit: Unit) -> None:
        """Forget a total that the job has gone past, and which therefore meant something else."""
        del self._totals[unit]

    def _read(self, text: str, certainty: int) -> None:
        for match in _SETTING.finditer(text):
            name = match["name"].lower().replace("-", "_")
            qualifier = _QUALIFIER.search(text[max(0, match.start() - 40) : match.start()])
            is_prose = qualifier and not match["flag"] and certainty != _GIVEN and name.isalpha()
            words = qualifier[0].lower().split() if qualifier and is_prose else []
            if not _OTHER_PURPOSE.search(" ".join([*words, name])):
                number = float(re.sub("[,_]", "", match["number"]))
                self._declare([*words, name.rpartition(".")[2]], number, certainty)
        sentence = _SENTENCE.search(text)
        if sentence:
            unit: Unit = "epoch" if sentence[2].lower() == "epoch" else "step"
            self._set(unit, float(sentence[1]), certainty)

    def _declare(self, words: list[str], number: float, certainty: int) -> None:
        """Take a setting by the longest name that its last words make, as in "total steps"."""
        for start in range(len(words)):
            name = "_".join(words[start:])
            if _EPOCHS_NAME.fullmatch(name) or (name == "epoch" and certainty == _GIVEN):
                self.bar_covers_run |= name == "num_train_epochs"
                self._set("epoch", number, certainty)
                return
            if _STEPS_NAME.fullmatch(name):
                self._set("step", number, certainty)
                return
        if _VAGUE_STEPS_NAME.fullmatch(words[-1]):
            self._set("step", number, _VAGUE)

    def _set(self, unit: Unit, number: float, certainty: int) -> None:
        self._declarations += certainty != _VAGUE
        known = self._totals.get(unit)
        if 0 < number < 1e15 and (known is None or certainty >= known.certainty):
            self._totals[unit] = _Total(certainty, number)
