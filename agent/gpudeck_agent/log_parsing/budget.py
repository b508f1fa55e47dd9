"""Bounds the work spent on a job's output, by choosing which parts of a flood to read.

Ordinary output is read whole. Of a flood the agent reads the start, evenly spaced samples and the
end, so a curve keeps its shape and its latest value. It also picks the newest lines that mention a
loss or are meant for gpudeck out of what it skips.
"""

from collections.abc import Callable, Iterator

from gpudeck.limits import KIB, MIB

ReadAt = Callable[[int, int], bytes]
"""Returns the bytes of a file at an offset, up to a length."""

# Costs are in bytes, and a line costs as much again as this many.
_LINE_COST = 64
_BURST_COST = 1 * MIB
_COST_PER_S = 64 * KIB
_FLOOD_COST = 256 * KIB
_MIN_COST = 32 * KIB
_DENSITY_SAMPLE_BYTES = 8 * KIB
_SAMPLES = 32
_MIN_SAMPLE_BYTES = 512

_MARKERS = (b"GPUDECK_PROGRESS", b"GPUDECK_METRIC", b"loss")
_SEARCHED_BYTES = 1 * MIB
_LINES_PER_MARKER = 30
_MAX_MARKED_LINE_BYTES = 1000


class ReadBudget:
    """A token bucket for one file. The bucket starts full, so a job's set-up is read whole."""

    def __init__(self, now: float) -> None:
        self._tokens = float(_BURST_COST)
        self._filled_at = now

    def refill(self, now: float, share: float = 1) -> None:
        """Add the tokens for the time that has passed. `share` is under 1 on a crowded host."""
        earned = (now - self._filled_at) * _COST_PER_S * share
        self._tokens = min(self._tokens + earned, _BURST_COST)
        self._filled_at = now

    def take(
        self, read: ReadAt, start: int, end: int, *, is_last: bool = False
    ) -> list[bytes] | None:
        """Return the parts to parse of a range, with gaps between them, or None to wait.

        The first part begins at `start`, and the last ends at `end`.
        """
        tokens = max(self._tokens, _FLOOD_COST if is_last else 0)
        sample = read(
            max(start, end - _DENSITY_SAMPLE_BYTES), min(end - start, _DENSITY_SAMPLE_BYTES)
        )
        cost_per_byte = _cost(sample) / len(sample) if sample else 1
        if (end - start) * cost_per_byte <= tokens:
            parts = [read(start, end - start)]
        elif tokens < _MIN_COST:
            return None
        else:
            parts = list(_sample(read, start, end, int(min(tokens, _FLOOD_COST) / cost_per_byte)))
        self._tokens = max(self._tokens - sum(map(_cost, parts)), -_BURST_COST)
        return parts


def _cost(data: bytes) -> int:
    return len(data) + _LINE_COST * (data.count(b"\n") + data.count(b"\r"))


def _sample(read: ReadAt, start: int, end: int, size: int) -> Iterator[bytes]:
    """Yield about `size` bytes of a longer range, and the marked lines near its end."""
    head_end = start + size // 2
    tail_start = end - size // 4
    count = min(_SAMPLES, size // 4 // _MIN_SAMPLE_BYTES)
    stride = (tail_start - head_end) // (count + 1)
    ranges = [(head_end + stride * (n + 1), min(stride, size // 4 // count)) for n in range(count)]
    ranges += _marked_lines(read, max(head_end, tail_start - _SEARCHED_BYTES), tail_start)
    yield read(start, head_end - start)
    position = head_end - 1
    for offset, length in sorted(ranges):
        # Neighbouring lines share a line end, and otherwise no byte is read twice.
        offset, stop = max(offset, position - 1), min(offset + length, tail_start)
        if stop > offset:
            yield read(offset, stop - offset)
            position = stop
    # The tail begins with a whole line, or else the line that it cuts would be lost.
    reach = max(position - 1, tail_start - _MAX_MARKED_LINE_BYTES)
    tail = read(reach, end - reach)
    yield tail[max(0, tail.rfind(b"\n", 0, tail_start - reach)) :]


def _marked_lines(read: ReadAt, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of the last lines with a marker, and both their line ends."""
    data = read(start, end - start).replace(b"\r", b"\n")
    for marker in _MARKERS:
        found = len(data)
        for _ in range(_LINES_PER_MARKER):
            found = data.rfind(marker, 0, found)
            if found < 0:
                break
            first = data.rfind(b"\n", max(0, found - _MAX_MARKED_LINE_BYTES), found)
            last = data.find(b"\n", found, found + _MAX_MARKED_LINE_BYTES)
            if first >= 0 and last >= 0:
                yield start + first, last + 1 - first
                found = first
