"""What each column of the queue says of a job or an array."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.display import hosts_text, resources_text, sweep_text
from gpudeck.metric_text import metric_text
from gpudeck.models.job import Outlook
from gpudeck.models.state import Ending, State
from gpudeck.units import format_duration, plural
from gpudeck_tui.dashboard.queue_model import EntryId, QueueModel
from gpudeck_tui.feed import ArraySummary, CachedRow
from gpudeck_tui.feed.polling import EtaPoller
from gpudeck_tui.text import (
    Line,
    clock_time,
    eta_text,
    is_shell_line,
    join_parts,
    place_text,
    strip_interpreter,
)
from gpudeck_tui.theme import STATE_STYLES, Palette, StateStyle, state_style

_EXCEPTION_NAME = re.compile(r"(?:Rank \d+ on \S+: )?(?:\w+\.)*(\w{1,20}(?:Error|Exception))\b")
_SHORT_CAUSES: dict[str, str] = {
    Ending.CUDA_OUT_OF_MEMORY: "CUDA OOM",
    Ending.IDLE_GPUS: "idle",
    Ending.OUT_OF_MEMORY: "RAM OOM",
    Ending.NAN_LOSS: "NaN loss",
    Ending.WALL_TIMEOUT: "time limit",
    Ending.IDLE_TIMEOUT: "idle limit",
    Ending.PROGRAM_MISSING: "no program",
    Ending.FOLDER_MISSING: "no folder",
    Ending.ACCOUNT_MISSING: "no account",
    Ending.CANCELLED: "",
}


@dataclass
class RowCells:
    """The text of one row, by column name.

    The progress bar and the sparkline depend on their columns' widths, so they are drawn later,
    from `fraction`, `state_counts` and `trend`.
    """

    texts: dict[str, Line]
    is_command: bool
    """The name column holds a program and its arguments, which may be shortened."""
    fraction: float | None = None
    position: str | None = None
    """The epoch or step, which stands in for the bar of a job that states no total."""
    state_counts: Mapping[State, int] | None = None
    trend: Sequence[float | None] = ()


@dataclass(frozen=True)
class CellFormatter:
    """Words the cells of the queue's rows, for one redraw."""

    model: QueueModel
    etas: EtaPoller
    palette: Palette
    now: float
    clock_times: bool
    is_wide: bool

    def cells(self, entry: EntryId) -> RowCells:
        row = self.model.row(entry)
        if entry > 0:
            return self._job(row)
        # An array's entry is its id negated, since the array shares that id with its first member.
        return self._array(self.model.feed.arrays[-entry], row)

    def _job(self, row: CachedRow) -> RowCells:
        palette = self.palette
        outlook = self.etas.outlook(row)
        name = row.label if row.name else None
        if row.sweep_values and row.array_id is not None:
            # The array's own line has the name, and the values are what tells its members apart.
            is_shared = row.name == self.model.feed.arrays[row.array_id].name
            name = one_line(sweep_text(row.sweep_values)) if is_shared else name
        texts = self._common_cells(row, name, row.command, _job_style(row, outlook))
        texts["loss"] = self._loss(row)
        if outlook.warning and row.is_active and not outlook.unreachable:
            texts["state"].append(Segment(" !", palette.warn))
        if row.array_id is not None:
            texts["name"].insert(0, Segment(f"└ {row.array_index} ", palette.muted))
        texts |= {"id": [Segment(str(row.id), palette.muted)], "note": self._note(row, outlook)}
        if row.state is not State.QUEUED:
            texts |= self._run_cells(row)
        texts["start"] = self._time(_start_time(row), self.etas.moment(outlook.eta_start_p50_s))
        texts["finish"] = self._time(row.finished_at, self.etas.moment(outlook.eta_finish_p50_s))
        if row.state.is_final and texts["note"]:
            texts["brief"] = [Segment(_short_cause(row), texts["note"][0].style)]
        is_command = not (name or is_shell_line(row.command))
        return RowCells(
            texts, is_command, fraction=outlook.progress, position=outlook.position, trend=row.trend
        )

    def _array(self, array: ArraySummary, representative: CachedRow) -> RowCells:
        palette = self.palette
        listing = self.model.listing
        state_counts = (
            array.status.states if array.status else {representative.state: array.members}
        )
        polled = self.etas.array_status(array.id)
        if polled and polled.reruns:
            state_counts = polled.states
        live_states = [state for state in State if state_counts.get(state) and not state.is_final]
        outlook = self.etas.outlook(representative)
        if array.is_live:
            state = state_style(representative.state, held=representative.held)
        elif live_states:
            state = state_style(live_states[-1])
        else:
            state = _worst_style(state_counts)
        texts = self._common_cells(representative, array.name, array.command, state)
        texts["name"].insert(
            0, Segment("▾ " if listing.is_open(array.id) else "▸ ", palette.accent)
        )
        texts["id"] = [Segment(f"A{array.id}", palette.muted)]
        texts["note"] = self._state_counts(state_counts)
        if array.queued and not array.active:
            texts["note"] = join_parts(
                [texts["note"], self._note(representative, outlook)], Segment("  ")
            )
        texts["start"] = self._time(array.started_at, self.etas.moment(outlook.eta_start_p50_s))
        hosts = {host for id in array.active for host in self.model.feed.jobs[id].hosts}
        where = (representative.worker or "") if len(hosts) == 1 else plural(len(hosts), "host")
        texts["where"] = [Segment(where, palette.text)] if hosts else []
        ended_at = None if live_states else representative.finished_at
        texts["finish"] = self._time(ended_at, self.etas.array_ends_at(array.id))
        is_command = not (array.name or is_shell_line(array.command))
        cells = RowCells(texts, is_command, state_counts=state_counts)
        cells.fraction = polled.progress if polled and live_states else None
        if array.losses:
            best = self.model.feed.jobs[min(array.losses, key=array.losses.__getitem__)]
            texts["loss"] = self._loss(best)
            cells.trend = best.trend
        return cells

    def _loss(self, row: CachedRow) -> Line:
        if row.loss is None:
            return []
        style = self.palette.muted if row.state.is_final else self.palette.text
        return [Segment(metric_text(row.loss), self.palette.bad if math.isnan(row.loss) else style)]

    def _common_cells(
        self, row: CachedRow, name: str | None, command: str, state: StateStyle
    ) -> dict[str, Line]:
        """Return the cells that are the same for a job and for an array."""
        palette = self.palette
        style = palette.muted if row.state.is_final else palette.text
        resources = resources_text(row.gpu_count, row.whole_gpus, row.vram_gb, row.cpus, row.nodes)
        label = [Segment(name or strip_interpreter(command), style)]
        return {
            "name": label,
            "command": [Segment(command, palette.muted)],
            "owner": [Segment(row.owner, palette.muted)],
            "project": [Segment(row.project or "", palette.muted)],
            "state": [Segment(str(state), state.style(palette))],
            "priority": [Segment(f"{row.priority:+}" if row.priority else "", style)],
            "size": [Segment(resources, palette.muted)],
        }

    def _run_cells(self, row: CachedRow) -> dict[str, Line]:
        style = self.palette.muted if row.state.is_final else self.palette.text
        where = hosts_text(row.hosts) if row.places else place_text(row.worker, row.gpu_indices)
        texts = {"where": [Segment(where, style)] if where else []}
        if row.started_at is not None:
            elapsed = format_duration((row.finished_at or self.now) - row.started_at)
            texts["elapsed"] = [Segment(elapsed, style)]
        return texts

    def _note(self, row: CachedRow, outlook: Outlook) -> Line:
        """Give a job's wait reason, its warning, or the cause of its end."""
        palette = self.palette
        if row.state.is_final:
            style = palette.bad if STATE_STYLES[row.state].colour == "bad" else palette.muted
            is_plain = row.state is State.COMPLETED or not row.ending
            return [] if is_plain else [Segment((row.ending or "").rstrip("."), style)]
        parts = [
            (f"stopping: {row.stopping}" if row.stopping else None, palette.warn),
            (outlook.wait_reason if outlook.wait_reason != "held" else None, palette.muted),
            (outlook.warning, palette.warn),
            (f"attempt {row.attempt}" if row.attempt else None, palette.muted),
        ]
        notes = ([Segment(one_line(text), style)] for text, style in parts if text)
        return join_parts(notes, Segment(" · ", palette.faint))

    def _time(self, past: float | None, expected: float | None) -> Line:
        """Write a past moment as a time of day, or else an expected one as an estimate."""
        if past is not None:
            return [Segment(clock_time(past, self.now), self.palette.muted)]
        if expected is None:
            return [Segment("–", self.palette.muted)]
        text = eta_text(expected, self.now, self.clock_times, "in " if self.is_wide else "+")
        return [Segment(text, self.palette.info)]

    def _state_counts(self, state_counts: Mapping[State, int]) -> Line:
        """Count an array's members by state, the failures first."""
        counts = (
            [Segment(f"{state.glyph}{state_counts[key]:,}", state.style(self.palette))]
            for key, state in sorted(STATE_STYLES.items(), key=lambda pair: pair[1].colour != "bad")
            if state_counts.get(key)
        )
        return join_parts(counts, Segment("  " if self.is_wide else " "))


def exception_name(detail: str) -> str | None:
    """Return the name of the exception with which the broker's account of a failure begins."""
    match = _EXCEPTION_NAME.match(detail)
    return match[1] if match else None


def _short_cause(row: CachedRow) -> str:
    """Say how a job ended in a word or two, for where the sentence has no room."""
    if row.reason in (Ending.EXIT_CODE, Ending.SIGNAL, None):
        exception = exception_name(row.ending or "")
        if exception:
            return exception
        return "" if row.exit_code is None else f"exit {row.exit_code}"
    return _SHORT_CAUSES.get(row.reason or "", (row.reason or "").replace("_", " "))


def _job_style(row: CachedRow, outlook: Outlook) -> StateStyle:
    return state_style(row.state, held=row.held, stopping=row.stopping, outlook=outlook)


def _start_time(row: CachedRow) -> float | None:
    return None if row.state is State.QUEUED else row.started_at


def _worst_style(state_counts: Mapping[State, int]) -> StateStyle:
    """Return the style of an ended array: that of its worst outcome.

    Cancelling a sweep's hopeless members is its normal course, and does not make it "cancelled".
    """
    found = [
        STATE_STYLES[state] for state in STATE_STYLES if state_counts.get(state) and state.is_final
    ]
    ranked = sorted(found, key=lambda state: (state.colour != "bad", state.colour == "good"))
    if ranked and ranked[0] is STATE_STYLES[State.CANCELLED] and state_counts.get(State.COMPLETED):
        return STATE_STYLES[State.COMPLETED]._replace(word="ended")
    return ranked[0] if ranked else STATE_STYLES[State.COMPLETED]
