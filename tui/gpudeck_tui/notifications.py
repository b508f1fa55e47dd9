"""The toasts that say when the user's jobs have ended."""

from collections import Counter
from typing import Any

from textual.app import App
from textual.notifications import SeverityLevel

from gpudeck.models.state import State
from gpudeck.units import format_duration, plural
from gpudeck_tui.feed import ArraySummary, CachedRow, Feed, FeedChange
from gpudeck_tui.text import clip
from gpudeck_tui.theme import STATE_STYLES

_BATCH_S = 0.5
_BURST_PAUSE_S = 20.0
_MAX_SEPARATE_TOASTS = 2
_MAX_LABEL_WIDTH = 80


class JobEndNotifier:
    """Shows a toast when one of the user's jobs ends.

    A burst of jobs becomes one toast, and an array gets one when its last member has ended.
    """

    def __init__(self, app: App[Any], feed: Feed, expected: set[int]) -> None:
        """`expected` holds the ids of jobs that the user cancelled here, whose end is no news."""
        self._app = app
        self._feed = feed
        self._expected = expected
        self._rows: list[CachedRow] = []
        self._array_ids: set[int] = set()
        self._is_scheduled = False

    def collect(self, change: FeedChange) -> None:
        """Note the user's jobs that ended in `change`, and schedule their toast."""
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
            self._schedule_toasts(_BATCH_S)

    def _schedule_toasts(self, seconds: float) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._app.set_timer(seconds, self._show_toasts)

    def _show_toasts(self) -> None:
        rows = self._rows
        array_ids = self._array_ids
        self._rows = []
        self._array_ids = set()
        self._is_scheduled = False
        for array in filter(None, map(self._feed.arrays.get, array_ids)):
            if array.status and not array.is_live:
                self._toast_array(array, array.status.states)
        if len(rows) > _MAX_SEPARATE_TOASTS:
            state_counts = Counter(row.state for row in rows)
            self._toast(
                f"{plural(len(rows), 'job')} of yours ended",
                _counts_text(state_counts),
                *state_counts,
            )
            self._schedule_toasts(_BURST_PAUSE_S)
            return
        for row in rows:
            self._toast_job(row)

    def _toast_job(self, row: CachedRow) -> None:
        state = STATE_STYLES[row.state]
        title = f"{state.glyph} Job {row.id} {state.word}"
        if row.started_at and row.finished_at and row.finished_at >= row.started_at + 1:
            title += f" after {format_duration(row.finished_at - row.started_at)}"
        lines = [clip(row.label, _MAX_LABEL_WIDTH)]
        if row.ending and row.state is not State.COMPLETED:
            lines.append(row.ending)
        self._toast(title, "\n".join(lines), row.state)

    def _toast_array(self, array: ArraySummary, state_counts: dict[State, int]) -> None:
        label = clip(array.name or array.command, _MAX_LABEL_WIDTH)
        states = [state for state, count in state_counts.items() if count]
        self._toast(f"Array A{array.id} ended", f"{label}\n{_counts_text(state_counts)}", *states)

    def _toast(self, title: str, text: str, *states: State) -> None:
        is_bad = any(STATE_STYLES[state].colour == "bad" for state in states)
        severity: SeverityLevel = "error" if is_bad else "information"
        self._app.notify(text, title=title, severity=severity, timeout=10 if is_bad else 5)


def _counts_text(state_counts: dict[State, int]) -> str:
    return ", ".join(
        f"{state_counts[state]:,} {STATE_STYLES[state].word}"
        for state in STATE_STYLES
        if state_counts.get(state)
    )
