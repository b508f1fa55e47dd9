"""What each column says of a job or an array."""

from collections.abc import Mapping
from dataclasses import dataclass

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.job import Outlook
from gpudeck.models.state import Ending, State
from gpudeck.units import format_duration, format_size, plural
from gpudeck_tui.feed import Array, Row
from gpudeck_tui.feed.outlooks import OutlookPoll
from gpudeck_tui.queue.listing import Entry
from gpudeck_tui.queue.model import QueueModel
from gpudeck_tui.states import LOOKS, Look, look
from gpudeck_tui.text import Line, clock_time, eta, joined, place, shortened
from gpudeck_tui.theme import Palette

_CAUSES: dict[str, str] = {
    Ending.CUDA_OUT_OF_MEMORY: "CUDA OOM",
    Ending.OUT_OF_MEMORY: "no RAM",
    Ending.WALL_TIMEOUT: "time limit",
    Ending.IDLE_TIMEOUT: "idle limit",
    Ending.PROGRAM_MISSING: "no program",
    Ending.FOLDER_MISSING: "no folder",
    Ending.CANCELLED: "",
}


@dataclass
class Cells:
    """All but the progress bar, which depends on its column's width."""

    texts: dict[str, Line]
    is_command: bool
    """It has no name, and goes by its command."""
    fraction: float | None = None
    tally: Mapping[State, int] | None = None


@dataclass(frozen=True)
class Painter:
    model: QueueModel
    outlooks: OutlookPoll
    ink: Palette
    now: float
    clock_times: bool
    roomy: bool

    def cells(self, entry: Entry) -> Cells:
        row = self.model.row(entry)
        return self._job(row) if entry > 0 else self._array(self.model.feed.arrays[-entry], row)

    def _job(self, row: Row) -> Cells:
        ink, outlook = self.ink, self.outlooks.of(row)
        texts = self._shared(row, row.name, row.command, _look(row, outlook))
        flag = Segment(" !", ink.warn) if outlook.warning and row.is_active else None
        if flag and not outlook.unreachable:
            texts["state"].append(flag)
        if row.array_id is not None:
            texts["name"].insert(0, Segment(f"└ {row.array_index} ", ink.muted))
        texts |= {"id": [Segment(str(row.id), ink.muted)], "note": self._note(row, outlook)}
        if row.state is not State.QUEUED:
            texts |= self._run(row)
        texts["start"] = self._time(_start(row), self.outlooks.moment(outlook.eta_start_p50_s))
        texts["finish"] = self._time(
            row.finished_at, self.outlooks.moment(outlook.eta_finish_p50_s)
        )
        if row.state.is_final and texts["note"]:
            texts["brief"] = [Segment(_cause(row), texts["note"][0].style)]
        return Cells(texts, is_command=not row.name, fraction=outlook.progress)

    def _array(self, array: Array, face: Row) -> Cells:
        ink, listing = self.ink, self.model.listing
        tally = array.status.states if array.status else {face.state: array.members}
        outlook = self.outlooks.of(face)
        state = look(face.state, held=face.held) if array.is_live else _worst(tally)
        texts = self._shared(face, array.name, array.command, state)
        texts["name"].insert(0, Segment("▾ " if listing.is_open(array.id) else "▸ ", ink.accent))
        texts["id"] = [Segment(f"A{array.id}", ink.muted)]
        texts["note"] = self._tally(tally)
        if array.queued and not array.active:
            texts["note"] = joined([texts["note"], self._note(face, outlook)], Segment("  "))
        texts["start"] = self._time(array.started_at, self.outlooks.moment(outlook.eta_start_p50_s))
        hosts = {self.model.feed.jobs[id].worker for id in array.active}
        where = (face.worker or "") if len(hosts) == 1 else plural(len(hosts), "host")
        texts["where"] = [Segment(where, ink.text)] if hosts else []
        ended_at = None if array.is_live else face.finished_at
        texts["finish"] = self._time(ended_at, self.outlooks.array_ends_at(array.id))
        return Cells(texts, is_command=not array.name, tally=tally)

    def _shared(self, row: Row, name: str | None, command: str, state: Look) -> dict[str, Line]:
        ink = self.ink
        style = ink.muted if row.state.is_final else ink.text
        label = [Segment(name or shortened(command), style)]
        return {
            "name": label,
            "command": [Segment(command, ink.muted)],
            "owner": [Segment(row.owner, ink.muted)],
            "project": [Segment(row.project or "", ink.muted)],
            "state": [Segment(str(state), state.style(ink))],
            "priority": [Segment(f"{row.priority:+}" if row.priority else "", style)],
            "asks": [Segment(asks(row), ink.muted)],
        }

    def _run(self, row: Row) -> dict[str, Line]:
        style = self.ink.muted if row.state.is_final else self.ink.text
        texts = {
            "where": [Segment(place(row.worker, row.gpu_indices), style)] if row.worker else []
        }
        if row.started_at is not None:
            elapsed = format_duration((row.finished_at or self.now) - row.started_at)
            texts["elapsed"] = [Segment(elapsed, style)]
        return texts

    def _note(self, row: Row, outlook: Outlook) -> Line:
        ink = self.ink
        if row.state.is_final:
            style = ink.bad if LOOKS[row.state].ink == "bad" else ink.muted
            is_plain = row.state is State.COMPLETED or not row.ending
            return [] if is_plain else [Segment((row.ending or "").rstrip("."), style)]
        parts = [
            (row.stopping and f"stopping: {row.stopping}", ink.warn),
            (outlook.wait_reason != "held" and outlook.wait_reason, ink.muted),
            (outlook.warning, ink.warn),
            (f"attempt {row.attempt}" if row.attempt else None, ink.muted),
        ]
        notes = ([Segment(one_line(text), style)] for text, style in parts if text)
        return joined(notes, Segment(" · ", ink.faint))

    def _time(self, past: float | None, expected: float | None) -> Line:
        """What has happened is always a time of day; what is expected is marked as a guess."""
        if past is not None:
            return [Segment(clock_time(past, self.now), self.ink.muted)]
        if expected is None:
            return [Segment("–", self.ink.muted)]
        return [
            Segment(
                eta(expected, self.now, self.clock_times, "in " if self.roomy else "+"),
                self.ink.info,
            )
        ]

    def _tally(self, tally: Mapping[State, int]) -> Line:
        counts = (
            [Segment(f"{state.glyph}{tally[key]:,}", state.style(self.ink))]
            for key, state in sorted(LOOKS.items(), key=lambda pair: pair[1].ink != "bad")
            if tally.get(key)
        )
        return joined(counts, Segment(" " * (1 + self.roomy)))


def asks(row: Row) -> str:
    size = format_size(row.vram_gb) if row.vram_gb else None
    if row.gpus:
        return f"{row.gpus}×{size or 'GPU'}"
    return size or f"{row.cpus:g} CPU"


def _cause(row: Row) -> str:
    """In a word or two, for where the sentence has no room."""
    if row.reason in (Ending.EXIT_CODE, Ending.SIGNAL, None):
        return "" if row.exit_code is None else f"exit {row.exit_code}"
    return _CAUSES.get(row.reason or "", (row.reason or "").replace("_", " "))


def _look(row: Row, outlook: Outlook) -> Look:
    return look(row.state, held=row.held, stopping=row.stopping, unreachable=outlook.unreachable)


def _start(row: Row) -> float | None:
    return None if row.state is State.QUEUED else row.started_at


def _worst(tally: Mapping[State, int]) -> Look:
    found = [LOOKS[state] for state in LOOKS if tally.get(state) and state.is_final]
    ranked = sorted(found, key=lambda state: (state.ink != "bad", state.ink == "good"))
    return ranked[0] if ranked else LOOKS[State.COMPLETED]
