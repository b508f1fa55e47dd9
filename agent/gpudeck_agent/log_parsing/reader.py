"""Reads one stream of a job's output line by line, for its progress and its metrics.

`OutputReader` sorts each line into one of a few kinds and hands it to the other parts:

    settings      before training starts: they may say how long the run is, and hold no metrics
    training      moves the position and the progress, and its values are metrics
    evaluation    its values are metrics with a prefix, and its counts are never the job's progress
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from gpudeck.metric_names import is_loss, is_result, training_loss_rank
from gpudeck_agent.log_parsing import lines, values
from gpudeck_agent.log_parsing.lines import ProgressCount
from gpudeck_agent.log_parsing.metrics import MetricsCollector, Place
from gpudeck_agent.log_parsing.phrases import in_usual_words
from gpudeck_agent.log_parsing.position import (
    GLOBAL,
    NOWHERE,
    LinePosition,
    PositionTracker,
    is_heading,
    parse_position,
)
from gpudeck_agent.log_parsing.printed_eta import PrintedEta
from gpudeck_agent.log_parsing.progress import Progress, ProgressTracker
from gpudeck_agent.log_parsing.run_length import RunLength
from gpudeck_agent.log_parsing.tables import TableReader
from gpudeck_agent.log_parsing.values import Value

_MAX_LINE_BYTES = 16 * 1024
"""Enough for a trainer's whole configuration on one line."""
_MAX_RESULT_CHARS = 2000
_LINE_END = re.compile(rb"[\r\n]+")
_MAY_MATTER = re.compile(rb"[0-9]|loss|acc|nan|inf|ppl|resum|/ |^ {20}", re.IGNORECASE)
_MAY_BE_TOTAL = re.compile(r"epoch|step|iter|update", re.IGNORECASE)
_NOISE = re.compile(r'^wandb:|^\s*#|File "|Warning:|^\s*\(\w+\): ')
_RESUMED = re.compile(r"\bresum(?:ed|ing)\b|\b(?:loaded|restored) checkpoint", re.IGNORECASE)
_LABEL_END = re.compile(r"loss|acc|%\|", re.IGNORECASE)
_PLACE = re.compile(r"(?:epoch|step|iter\w*)\W{0,4}\d", re.IGNORECASE)
_STEP_THEN_EPOCH = re.compile(r"(?:step|iter\w*)\W{1,4}\d+/\d+\W{1,3}epoch", re.IGNORECASE)
_EVALUATION_PROGRAM = re.compile(r"eval|valid|test|infer|predict", re.IGNORECASE)
_IN_BLOCK = re.compile(r"(?:\d{1,5}:|\[\w{1,12}\]:)?(?:\s\s|\t)|[\s|]")
_BLOCK_LINES = 60
_STACK_FRAME = '  File "'
_BAR_SETTLES_S = 0.5
# Lightning ends its model summary like this only when it will draw its bar with Rich.
_RICH_SUMMARY = "Total estimated model params size (MB):"


class OutputReader:
    """Follows one stream of output. The caller bounds the work by limiting the input."""

    def __init__(self, cmd: Sequence[str] = (), *, continues_job: bool = False) -> None:
        """`continues_job` says that earlier attempts did the work that this one resumes from."""
        self.metrics = MetricsCollector()
        self.position = PositionTracker()
        self._run_length = RunLength(cmd)
        self._progress = ProgressTracker(self._run_length)
        self._eta = PrintedEta()
        self._tables = TableReader()
        self._continues_job = continues_job
        programs = (word.rpartition("/")[2] for word in cmd[:8] if not word.startswith("-"))
        self._is_evaluation_job = any(
            len(p) < 40 and _EVALUATION_PROGRAM.search(p) for p in programs
        )
        self._has_trained = False
        self._has_rich_summary = False
        self._training_has_positions = False
        self._phase = ""
        self._lines_since_position = _BLOCK_LINES
        self._open_line = b""
        self._open_line_at = 0.0
        self._open_line_is_read = False
        self._in_cut_line = False

    @property
    def has_started(self) -> bool:
        """Whether the output has shown any result or progress, and so is past its set-up."""
        return bool(self.metrics) or self._progress.has_loops

    @property
    def expects_terminal(self) -> bool:
        """Whether the job has set up a bar that needs a terminal, and has drawn nothing since."""
        return self._has_rich_summary and self.position.epoch is None and not self._has_trained

    def feed(self, data: bytes, at: float) -> None:
        """Parse output that arrived at a monotonic time."""
        rest, *later = _LINE_END.split(data)
        if rest and not self._in_cut_line:
            self._open_line = (self._open_line + rest)[-_MAX_LINE_BYTES:]
            self._open_line_at = at
            self._open_line_is_read = False
        for line in later:
            self.flush()
            self._in_cut_line = False
            self._open_line = line[-_MAX_LINE_BYTES:]
            self._open_line_at = at
            self._open_line_is_read = False

    def skip(self) -> None:
        """Note that output is left out here, so that the two cut lines are not read."""
        self._open_line = b""
        self._in_cut_line = True
        self._progress.note_gap()

    def flush(self) -> None:
        """Read a last line that has no newline yet, as when the job has ended."""
        if not self._open_line_is_read and _MAY_MATTER.search(self._open_line):
            self._read_line(self._open_line.decode(errors="replace"), self._open_line_at)
        self._open_line_is_read = True

    def reading(self, now: float) -> Progress | None:
        """Return the job's progress, or None if its output shows none."""
        # A bar's line stays open until its next update, and is whole once it has its bracket.
        has_settled = now - self._open_line_at >= _BAR_SETTLES_S
        if has_settled and self._open_line.rstrip().endswith((b"]", b"\x1b[A")):
            self.flush()
        open_counts = []
        if not self._open_line_is_read:
            # A number at the very end may be cut.
            raw = (
                self._open_line[-_MAX_RESULT_CHARS:]
                .rstrip(b"0123456789.,/ ")
                .decode(errors="replace")
            )
            text = lines.plain_text(raw)
            counts = lines.parse_counts(text, lines.bar_depth(raw))
            line = parse_position(text, counts)
            is_next_epoch = line.epoch not in (None, self.position.epoch)
            if not (is_next_epoch or self._is_evaluation(text, line)):
                open_counts = counts
        progress = self._progress.estimate(now, open_counts, self._open_line_at)
        left_s = self._eta.left_s
        if left_s is None or (progress and progress.source == lines.EXPLICIT):
            return progress
        return replace(progress, remaining_s=left_s) if progress else Progress(None, left_s, "eta")

    def _read_line(self, raw: str, at: float) -> None:
        depth = lines.cleared_bar_depth(raw)
        if depth is not None:
            self._progress.clear_bar(depth)
            return
        text = lines.plain_text(raw)
        if values.EXPLICIT_METRIC in text:
            self._read_explicit(text, at)
            return
        if lines.EXPLICIT in text:
            self._progress.add(lines.parse_counts(text[-_MAX_RESULT_CHARS:]), at)
            return
        whole_text = text
        text = in_usual_words(self._tables.rewrite(text[-_MAX_RESULT_CHARS:]))
        if _STACK_FRAME in text:
            # What is indented after a traceback, such as torchrun's report, holds no results.
            self._lines_since_position = _BLOCK_LINES
        counts = lines.parse_counts(text, lines.bar_depth(raw))
        is_settings = len(whole_text) > _MAX_RESULT_CHARS or values.looks_like_settings(text)
        is_settings = is_settings or (not counts and self._declares_total(text))
        is_result = False
        if counts or not (is_settings or _NOISE.search(text)):
            is_result = self._read_results(text, counts, at)
        if not (self._has_trained or is_result or counts):
            self._read_settings(whole_text)

    def _declares_total(self, text: str) -> bool:
        """Return whether a line before training gives the run's length, and so holds settings."""
        if self._has_trained or not _MAY_BE_TOTAL.search(text) or _NOISE.search(text):
            return False
        line = parse_position(text, ())
        is_in_loop = line.epoch is not None or line.kind in (GLOBAL, "step") or "loss" in text
        return not is_in_loop and self._run_length.read(text)

    def _read_settings(self, text: str) -> None:
        if _MAY_BE_TOTAL.search(text) and not _NOISE.search(text):
            self._run_length.read(text)
        self._has_rich_summary |= text.startswith(_RICH_SUMMARY)
        if _RESUMED.search(text) and not self._continues_job:
            self._progress.starts_midway = True

    def _read_explicit(self, text: str, at: float) -> None:
        found, step = values.parse_explicit(text)
        place = self._current_place() if step is None else Place(step, is_exact=True)
        self.metrics.add_explicit(found, place, at)
        if step is not None and self.position.step is None:
            self._progress.add_step(step, at)

    def _read_results(self, text: str, counts: list[ProgressCount], at: float) -> bool:
        """Read a line that is not plainly a setting, and return whether it held results."""
        line = parse_position(text, counts)
        is_evaluation = self._is_evaluation(text, line)
        found = values.parse_values(text, self._phase_of(text, line, is_evaluation))
        has_results = any(is_result(name) for name, _ in found)
        is_table_row = line.kind == GLOBAL and text.startswith("|")
        if not (counts or found or is_table_row or is_heading(text)):
            line = NOWHERE  # prose, such as "saved the model of epoch 3"
        place = self._current_place()
        if line.is_empty:
            self._lines_since_position += 1
        else:
            self._lines_since_position = 0
        if not is_evaluation:
            has_loss = any(training_loss_rank(name) is not None for name, _ in found)
            place = self._follow_training(text, line, counts, at, has_results)
            if has_loss:
                self._progress.note_loss(counts)
                self._training_has_positions |= not line.is_empty
                self._has_trained |= not line.is_empty or place.step is not None
        elif line.step is not None and not line.steps_per_pass and place.step is None:
            place = Place(line.step, is_exact=True)
        elif line.steps_per_pass:
            place = place._replace(is_exact=place.step is not None)
        return self._collect(text, found, place, at, is_sure=not line.is_empty)

    def _follow_training(
        self,
        text: str,
        line: LinePosition,
        counts: list[ProgressCount],
        at: float,
        has_results: bool,
    ) -> Place:
        """Move the position and the progress to a line, and return where its values belong."""
        position = self.position
        step = position.update(line, has_results=has_results)
        if position.has_fractional_epochs and position.epoch is not None:
            self._progress.add_fractional_epoch(position.epoch, at)
        elif line.epoch is not None:
            has_ended = has_results and line.step is None
            self._progress.add_epoch(line.epoch, counts, at, has_ended=has_ended)
        self._progress.add(counts, at, is_overall=_step_comes_first(text))
        if step is not None and position.named_step is not None:
            self._progress.add_step(position.named_step, at)
        self._eta.read(text, line)
        if step is None:
            return self._current_place()
        is_bar = line.steps_per_pass is not None and lines.is_redrawn(text, counts)
        return Place(step, is_exact=True, is_bar=is_bar)

    def _collect(
        self, text: str, found: list[Value], place: Place, at: float, *, is_sure: bool
    ) -> bool:
        """Keep a line's values if the values are metrics, and return whether any were kept."""
        is_indented = bool(_IN_BLOCK.match(text))
        if is_sure or (is_indented and self._lines_since_position < _BLOCK_LINES):
            self.metrics.add(found, place, at)
            return bool(found)
        results = [name for name, _ in found if is_result(name)]
        # Before training, `precision: 32` and an indented `loss: 1.0` are settings.
        is_setting = (
            not self._has_trained
            and len(found) == 1
            and ((is_indented and text[0] != "|") or _is_whole_setting(found[0]))
        )
        if results and not is_setting:
            self.metrics.add(found, place, at)
            return True
        if not is_indented or text[0] == "|" or results:
            self.metrics.add_unknown(found, place, at)
        return False

    def _current_place(self) -> Place:
        position = self.position
        if position.step is not None:
            return Place(position.step)
        return Place(position.epoch, is_exact=position.has_fractional_epochs)

    def _is_evaluation(self, text: str, line: LinePosition) -> bool:
        """Return whether a line belongs to an evaluation pass within a longer job."""
        if self._is_evaluation_job and not self._has_trained:
            return False
        if self.position.is_other_loop(line):
            return True
        label = _LABEL_END.split(text, maxsplit=1)[0]
        phase = values.leading_phase(label)
        # In "Epoch 3 val loss 0.5", the word qualifies a name and not the line.
        return bool(phase) and (line.steps_per_pass is not None or not _starts_with_place(label))

    def _phase_of(self, text: str, line: LinePosition, is_evaluation: bool) -> str:
        """Return the prefix for a line's first names.

        Where training lines name their step, a summary without one belongs to the pass before it.
        """
        if is_evaluation:
            self._phase = values.leading_phase(text) or "val_"
            return self._phase if values.leading_phase(text) is None else ""
        if not line.is_empty:
            self._phase = ""
        return self._phase if self._training_has_positions else ""


def _starts_with_place(label: str) -> bool:
    """Return whether a line names its epoch or step ahead of any phase."""
    match = _PLACE.search(label)
    return match is not None and values.leading_phase(label[: match.start()]) is None


def _step_comes_first(text: str) -> bool:
    """Return whether a line reads like `step=12/900, epoch=1`, where the steps span all epochs."""
    return bool(_STEP_THEN_EPOCH.search(text))


def _is_whole_setting(found: Value) -> bool:
    return found.value is not None and found.value.is_integer() and not is_loss(found.name)
