"""Follows the epoch and the step that a job's output names, and numbers steps across epochs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudeck import limits
from gpudeck_agent.log_parsing.lines import BAR, ProgressCount

_GAP = r"['\"]?[ :=#\[('\"]{0,12}"
_COUNT = r"(\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15}(?:\.\d{1,20})?(?:e\+\d\d)?)(?![\d.]*%)"
_EPOCH = re.compile(
    rf"(?<![\w.\-])(?<!best )(?<!per )(?:epoch(?:\(\w+\))?|train(?=: \d+ \[)){_GAP}{_COUNT}"
    r"|(?<![\w./\-])(\d{1,6})(?:/\d{1,6})?epoch",
    re.IGNORECASE,
)
_STEP = re.compile(
    r"(?<![\w.\-])(?<!best )(?<!per )(?<!s/)"
    r"(global[_ ]?steps?|num_updates|total_timesteps|step|updates|iter(?:ation)?|batch|episode|it)"
    rf"{_GAP}{_COUNT}(?![a-z\d]|\.\d)"
    r"|^\[(\d{1,9})\]\t|\d-(\d{1,9})batch",
    re.IGNORECASE,
)
GLOBAL = "global"
_KINDS = {
    **dict.fromkeys(("glob", "num_", "tota"), GLOBAL),
    **dict.fromkeys(("step", "upda", "iter", "it"), "step"),
}
_PREFERENCE = (GLOBAL, "step", "batch", BAR)
_HEADING = re.compile(
    r"(?:^|[^\w\s] *|(?:start|begin|train)\w* (?:of )?)"
    r"(?:(?:epoch|step|iter|iteration)(?: \[?|: ?\[)\d+(?: ?/ ?\d+)?|\d+/\d+epoch)\W*(?:started)?$",
    re.IGNORECASE,
)


class LinePosition(NamedTuple):
    """The epoch and the step that one line names."""

    epoch: float | None = None
    step: float | None = None
    kind: str = ""
    """Which counter the step belongs to. A job may have several, such as steps and a bar."""
    steps_per_pass: float | None = None

    @property
    def is_empty(self) -> bool:
        return self.epoch is None and self.step is None


NOWHERE = LinePosition()


def parse_position(text: str, counts: Sequence[ProgressCount]) -> LinePosition:
    """Return a line's epoch, and the most telling of its steps."""
    match = _EPOCH.search(text)
    epoch = _to_float(match[1] or match[2]) if match else None
    steps = []
    for found in _STEP.finditer(text):
        word = (found[1] or "batch").lower()
        number = _to_float(found[2] or found[3] or found[4])
        if number.is_integer():
            kind = _KINDS.get(word[:4], "batch")
            steps.append((_PREFERENCE.index(kind), word != "step", kind, number))
    inner = next((count for count in counts if count.source in ("step", BAR)), None)
    if steps:
        *_, kind, number = min(steps)
        total = inner.total if inner and inner.number == number and kind != GLOBAL else None
        return LinePosition(epoch, number, kind, total)
    if inner:
        return LinePosition(epoch, inner.number, f"{BAR}{inner.depth}", inner.total)
    return LinePosition(epoch)


def is_heading(text: str) -> bool:
    """Return whether a line announces an epoch or a step, and says nothing else."""
    return bool(_HEADING.search(text[-60:].rstrip()))


@dataclass(slots=True)
class _Counter:
    """One of a job's step counters, which may start again in each epoch."""

    number: float
    total: float | None
    epoch: float | None
    earlier_passes: float = 0

    @property
    def overall(self) -> float:
        return min(self.earlier_passes + self.number, limits.LARGEST_ID)


class PositionTracker:
    """Knows where a job is, by the lines of its training loop."""

    def __init__(self) -> None:
        self.epoch: float | None = None
        self.has_fractional_epochs = False
        """Whether epochs are printed as fractions, beside steps that count the whole run."""
        self._counters: dict[str, _Counter] = {}
        self._kind = ""
        self._kind_has_results = False
        self._first_epoch = 0

    @property
    def step(self) -> float | None:
        """The current step, counted over all epochs."""
        return self._counters[self._kind].overall if self._kind else None

    @property
    def named_step(self) -> float | None:
        """The current step, if the job uses that word. A bar may count anything."""
        return self.step if self._kind in (GLOBAL, "step") else None

    def describe(self) -> str | None:
        """Word the position as the job prints it: "epoch 3" or "step 1,200"."""
        step = self.named_step
        if self.epoch is not None and not (step and self.epoch <= 1):
            return f"epoch {round(self.epoch, 2):g}"
        return None if step is None else f"step {step:,.0f}"

    def is_other_loop(self, line: LinePosition) -> bool:
        """Return whether a line is of an unnamed loop that follows an epoch's training steps."""
        counter = self._counters.get(line.kind)
        if not counter or line.epoch is not None or self.epoch is None:
            return False
        has_finished = counter.epoch == self.epoch and counter.number == counter.total
        return has_finished and self._kind_has_results and line.steps_per_pass != counter.total

    def update(self, line: LinePosition, *, has_results: bool) -> float | None:
        """Move to a line's position, and return the line's step over all epochs, if known."""
        if line.epoch is not None:
            if self.epoch is None and line.epoch == 1:
                self._first_epoch = 1
            self.has_fractional_epochs |= not line.epoch.is_integer()
            self.epoch = line.epoch
        if line.step is None:
            return None
        counter = self._advance(line, line.step)
        is_outer = line.kind == f"{BAR}0" or not line.kind.startswith(BAR)
        if has_results or (is_outer and not self._kind_has_results and self._kind != GLOBAL):
            self._kind = line.kind
            self._kind_has_results = has_results
        return counter.overall

    def _advance(self, line: LinePosition, step: float) -> _Counter:
        total = line.steps_per_pass
        counter = self._counters.get(line.kind)
        if counter is None or (self.epoch is None and total and total != counter.total):
            # A bar of another length, outside any epoch, is another loop.
            counter = self._counters[line.kind] = _Counter(step, total, self.epoch)
            if total and line.kind != "step":
                counter.earlier_passes = self._whole_epochs() * total
        elif self._has_restarted(counter, line, step):
            epochs = (self.epoch or 0) - (counter.epoch or 0) if counter.epoch is not None else 1
            counter.earlier_passes += (counter.total or counter.number + 1) * max(int(epochs), 1)
        elif step < counter.number:
            return counter  # a rank that lags
        counter.number, counter.total, counter.epoch = step, total or counter.total, self.epoch
        return counter

    def _has_restarted(self, counter: _Counter, line: LinePosition, step: float) -> bool:
        if self.epoch == counter.epoch:
            return step < counter.number and step <= counter.number / 2
        is_unlabelled_bar = line.kind.startswith(BAR) and line.epoch is None
        if is_unlabelled_bar and (self.has_fractional_epochs or step != line.steps_per_pass):
            # A bar is drawn again, unchanged, after a line that is printed above it.
            return step < counter.number
        # One line in each epoch has the same number every time. A step of the whole run may too,
        # where one epoch's last line and the next one's first both name it.
        is_per_epoch = line.kind not in (GLOBAL, "step") or step == line.steps_per_pass
        return step < counter.number or (step == counter.number > 0 and is_per_epoch)

    def _whole_epochs(self) -> int:
        """Return the epochs before this one, so that a resumed run's steps carry on."""
        if self.epoch is None or self.has_fractional_epochs:
            return 0
        return max(0, int(self.epoch) - self._first_epoch)


def _to_float(digits: str) -> float:
    return min(float(digits.replace(",", "")), limits.LARGEST_ID)
