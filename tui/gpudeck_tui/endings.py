"""The toast that says when one of the user's jobs has ended."""

from typing import Any

from textual.app import App
from textual.notifications import SeverityLevel

from gpudeck.models.state import State
from gpudeck.units import format_duration, plural
from gpudeck_tui.feed import Array, Change, Feed, Row
from gpudeck_tui.states import LOOKS
from gpudeck_tui.text import clip

_GATHER_S = 0.5
_BURST_PAUSE_S = 20.0
_MOST_TOASTS = 2
_LONGEST_LABEL = 80


class Endings:
    """A burst becomes one toast, and an array speaks once, when its last member has ended."""

    def __init__(self, app: App[Any], feed: Feed, expected: set[int]) -> None:
        self._app, self._feed, self._expected = app, feed, expected
        self._rows: list[Row] = []
        self._array_ids: set[int] = set()
        self._is_due = False
        feed.subscribe(self._note)

    def _note(self, change: Change) -> None:
        for row in change.ended:
            is_expected = row.id in self._expected and row.state is State.CANCELLED
            self._expected.discard(row.id)
            if is_expected or row.owner != self._feed.caller.name:
                continue
            if row.array_id:
                self._array_ids.add(row.array_id)
            else:
                self._rows.append(row)
        if self._rows or self._array_ids:
            self._tell_after(_GATHER_S)

    def _tell_after(self, seconds: float) -> None:
        if not self._is_due:
            self._is_due = True
            self._app.set_timer(seconds, self._tell)

    def _tell(self) -> None:
        rows, array_ids = self._rows, self._array_ids
        self._rows, self._array_ids, self._is_due = [], set(), False
        for array in filter(None, map(self._feed.arrays.get, array_ids)):
            if array.status and not array.is_live:
                self._tell_of_array(array, array.status.states)
        if len(rows) > _MOST_TOASTS:
            states = [row.state for row in rows]
            tally = {state: states.count(state) for state in set(states)}
            self._toast(f"{plural(len(rows), 'job')} of yours ended", _counts(tally), *tally)
            self._tell_after(_BURST_PAUSE_S)
            return
        for row in rows:
            self._tell_of_job(row)

    def _tell_of_job(self, row: Row) -> None:
        state = LOOKS[row.state]
        title = f"{state.glyph} Job {row.id} {state.word}"
        if row.started_at and row.finished_at and row.finished_at >= row.started_at + 1:
            title += f" after {format_duration(row.finished_at - row.started_at)}"
        cause = [row.ending] if row.ending and row.state is not State.COMPLETED else []
        self._toast(title, "\n".join([clip(row.label, _LONGEST_LABEL), *cause]), row.state)

    def _tell_of_array(self, array: Array, tally: dict[State, int]) -> None:
        text = f"{clip(array.name or array.command, _LONGEST_LABEL)}\n{_counts(tally)}"
        self._toast(f"Array A{array.id} ended", text, *(s for s in tally if tally[s]))

    def _toast(self, title: str, text: str, *states: State) -> None:
        is_bad = any(LOOKS[state].ink == "bad" for state in states)
        severity: SeverityLevel = "error" if is_bad else "information"
        self._app.notify(text, title=title, severity=severity, timeout=10 if is_bad else 5)


def _counts(tally: dict[State, int]) -> str:
    return ", ".join(f"{tally[s]:,} {LOOKS[s].word}" for s in LOOKS if tally.get(s))
