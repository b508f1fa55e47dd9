"""Under the lanes: the attempt at the cursor, when its lane comes free, and the legend."""

from collections.abc import Sequence

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.timeline_layout import LaneKey, Span, Track
from gpudeck.units import format_duration
from gpudeck_tui.job.verdicts import ahead
from gpudeck_tui.states import look
from gpudeck_tui.text import Line, clock_time, fit_line, joined, place, width_of
from gpudeck_tui.theme import Palette
from gpudeck_tui.timeline.chart import Lanes
from gpudeck_tui.timeline.window import Window
from gpudeck_tui.widgets.canvas import Canvas

_GAP = Segment("  ")


class Caption(Canvas):
    def __init__(self, lanes: Lanes) -> None:
        super().__init__()
        self._lanes = lanes

    def draw(self, width: int, height: int) -> list[Line]:
        lanes, ink = self._lanes, self.palette
        if not lanes.track:
            return []
        lines = [[Segment("Nothing ran here in this period.", ink.muted)], []]
        if span := lanes.selected:
            lines = [_who(span, ink), [Segment(_when(span, lanes.now), ink.muted)]]
        if lanes.window.end >= lanes.now:
            outlook = lane_outlook(lanes.tracks, lanes.track.lane, lanes.now)
            lines.append([Segment(outlook, ink.info)])
        return [fit_line(line, width) for line in lines]


class Legend(Canvas):
    def __init__(self, lanes: Lanes) -> None:
        super().__init__()
        self._lanes = lanes
        self._seen: tuple[Window, Sequence[Track], list[str]] = lanes.window, (), []

    def draw(self, width: int, height: int) -> list[Line]:
        lanes, ink = self._lanes, self.palette
        line: Line = []
        for kind in self._kinds() if len(ink.series) > 1 else ():
            entry = [Segment("■ ", lanes.colours.of(kind, ink)), Segment(one_line(kind), ink.muted)]
            if width_of(line + entry) <= width - len("  ··· forecast"):
                line += [*entry, _GAP]
        return [[*line, Segment("··· forecast", ink.muted)]]

    def _kinds(self) -> list[str]:
        """Those in sight, by name, so that the legend holds still."""
        window, tracks = self._lanes.window, self._lanes.tracks
        if self._seen[0] != window or self._seen[1] is not tracks:
            spans = (span for track in tracks for span in track.spans)
            kinds = {s.bar.kind for s in spans if s.end >= window.start and s.start <= window.end}
            self._seen = window, tracks, sorted(kinds)
        return self._seen[2]


def lane_outlook(tracks: Sequence[Track], lane: LaneKey, now: float) -> str:
    spans = [span for track in tracks if track.lane == lane for span in track.spans]
    live = [span for span in spans if span.is_live]
    name = place(lane[0], None if lane[1] is None else [lane[1]])
    if not live:
        text = f"{name} runs no job"
    elif any(span.is_open for span in live):
        text = f"{name} is busy, with no estimate of how long"
    else:
        text = f"{name} is done {ahead(max(span.end for span in live) - now, now)}"
    if coming := min((s for s in spans if s.bar.forecast), key=lambda s: s.start, default=None):
        bar = coming.bar
        text += f"; next is {bar.job_id} of {one_line(bar.owner)}: {one_line(bar.label)}"
    return text


def _who(span: Span, ink: Palette) -> Line:
    bar, state = span.bar, look(span.bar.state)
    parts = [
        Segment(str(bar.job_id), ink.strong),
        Segment(str(state), state.style(ink)),
        Segment(one_line(bar.owner), ink.muted),
        Segment(one_line(bar.label), ink.text),
    ]
    return joined(([part] for part in parts), _GAP)


def _when(span: Span, now: float) -> str:
    bar, start, length = (
        span.bar,
        clock_time(span.start, now),
        format_duration(span.end - span.start),
    )
    where = place(bar.worker, bar.gpu_indices) + f", attempt {bar.attempt}" * bool(bar.attempt)
    if bar.forecast:
        takes = "" if span.is_open else f", for about {length}"
        return f"{where}: should start {ahead(span.start - now, now)}{takes}"
    if span.is_live:
        ends = "" if span.is_open else f"; should end {ahead(span.end - now, now)}"
        return f"{where}: since {start}, for {format_duration(now - span.start)}{ends}"
    return f"{where}: {start} to {clock_time(span.end, now)}, for {length}"
