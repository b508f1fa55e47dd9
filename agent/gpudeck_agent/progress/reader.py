"""Cuts a job's output into lines, within a fixed budget of work, and follows its loops."""

import re
from dataclasses import replace

from gpudeck_agent.progress.lines import BAR, EXPLICIT, Count, counts_in, wiped_depth
from gpudeck_agent.progress.loop import Loop, Moment
from gpudeck_agent.progress.nesting import Progress, progress_of

_Loops = dict[tuple[str, int, float], Loop]

_WINDOW_BYTES = 16 * 1024
_BYTES_A_SECOND = 32 * 1024
_EXPLICIT_REACH_BYTES = 1024 * 1024
_LONGEST_LINE = 1500
_MOST_LOOPS = 16
_LINE_END = re.compile(rb"[\r\n]+")


class ProgressReader:
    """Of a flood it reads only the newest bytes, and the newest explicit line."""

    def __init__(self) -> None:
        self._loops: _Loops = {}
        self._unread = bytearray()
        self._explicit_line = b""
        self._open_line = b""
        self._open_line_at = 0.0
        self._arrived_at = 0.0
        self._busy_until = float("-inf")
        self._lines = 0

    def feed(self, data: bytes, at: float) -> None:
        if not data:
            return
        self._arrived_at = at
        self._unread += data[-_EXPLICIT_REACH_BYTES:]
        if len(self._unread) > 2 * _WINDOW_BYTES:
            self._skip_to_newest()
        if at >= self._busy_until - 1:
            self._busy_until = max(self._busy_until, at) + len(self._unread) / _BYTES_A_SECOND
            self._read()

    def reading(self, now: float) -> Progress | None:
        self._read()
        loops = dict(self._loops)
        # A bar's line stays open until its next update. A number at the very end may be cut.
        self._follow(loops, self._open_line.rstrip(b"0123456789.,/ "), self._open_line_at)
        return progress_of(loops.values(), now)

    def _skip_to_newest(self) -> None:
        data = self._unread
        start = data.rfind(EXPLICIT.encode())
        if start >= 0 and (end := _LINE_END.search(data, start, start + 100)):
            self._explicit_line = bytes(data[start : end.start()])
        newest = data[-_WINDOW_BYTES:]
        self._open_line, self._unread = b"", newest[newest.find(b"\n", 0, _LONGEST_LINE) + 1 :]

    def _read(self) -> None:
        if not self._unread:
            return
        at = self._arrived_at
        rest, *lines = _LINE_END.split(bytes(self._unread))
        if rest:
            self._open_line = (self._open_line + rest)[-_LONGEST_LINE:]
            self._open_line_at = at
        self._follow(self._loops, self._explicit_line, at)
        for line in lines:
            self._follow(self._loops, self._open_line, self._open_line_at)
            self._open_line, self._open_line_at = line[-_LONGEST_LINE:], at
        self._unread, self._explicit_line = bytearray(), b""

    def _follow(self, loops: _Loops, line: bytes, at: float) -> None:
        text = line.decode(errors="replace")
        if (depth := wiped_depth(text)) is not None:
            _wipe(loops, depth)
        for count in counts_in(text):
            if _closes_an_inner_bar(loops, count):
                continue
            self._lines += 1
            key, moment = (count.source, count.depth, count.total), Moment(self._lines, at)
            known = loops.pop(key, None)
            loops[key] = known.after(count, moment) if known else Loop.begin(count, moment)
            if len(loops) > _MOST_LOOPS:
                del loops[_least_useful(loops, at)]


def _closes_an_inner_bar(loops: _Loops, count: Count) -> bool:
    """tqdm prints an inner bar's last state in the outer bar's place."""
    if count.source != BAR or count.depth or count.number < count.total:
        return False
    outer, inner = (loops.get((BAR, depth, count.total)) for depth in (0, 1))
    return bool(outer and inner and not inner.wiped and outer.done < count.total - 1)


def _wipe(loops: _Loops, depth: int) -> None:
    if key := next((key for key in reversed(loops) if key[:2] == (BAR, depth)), None):
        loops[key] = replace(loops[key], wiped=True)


def _least_useful(loops: _Loops, now: float) -> tuple[str, int, float]:
    """Inner bars of ever new lengths must not push out the loop around them."""

    def worth(key: tuple[str, int, float]) -> tuple[bool, bool]:
        return key[0] == EXPLICIT, not loops[key].is_over(now)

    return min(loops, key=worth)
