"""Bitmap indexes: sets of numbered rows as Python integers, with one bit for each row.

The union or intersection of two such sets takes about a microsecond for 30,000 rows. So a question
such as "which rows need at most 12 GB and at most 4 CPUs?" is answered without a loop over rows.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, KeysView, Mapping
from typing import Generic, TypeAlias, TypeVar

Bitmap: TypeAlias = int
"""A set of rows. `a & b` is an intersection, `a | b` a union, and `a & ~b` a difference."""

_Value = TypeVar("_Value", bound=Hashable)

# For a set up to this size, going through its rows is cheaper than building or storing a bitmap.
FEW_ROWS = 8


def bitmap_of(rows: Collection[int]) -> Bitmap:
    """Return the bitmap of some rows."""
    if len(rows) <= FEW_ROWS:
        bitmap = 0
        for row in rows:
            bitmap |= 1 << row
        return bitmap
    flags = bytearray(max(rows) // 8 + 1)
    for row in rows:
        flags[row // 8] |= 1 << row % 8
    return int.from_bytes(flags, "little")


def rows_of(bitmap: Bitmap) -> Iterator[int]:
    """Yield the rows of a bitmap, the highest first."""
    while bitmap:
        row = bitmap.bit_length() - 1
        yield row
        bitmap ^= 1 << row


class ValueIndex(Generic[_Value]):
    """Finds the rows that have a given value. A row has at most one value."""

    def __init__(self) -> None:
        self._value_by_row: dict[int, _Value] = {}
        self._rows_by_value: dict[_Value, set[int]] = {}
        self._bitmaps: dict[_Value, Bitmap] = {}
        """Kept only for common values, since even a bitmap of one row may take kilobytes."""

    def values(self) -> KeysView[_Value]:
        """Return the values that some row has."""
        return self._rows_by_value.keys()

    def equal_to(self, value: _Value) -> Bitmap:
        """Return the rows that have a value."""
        bitmap = self._bitmaps.get(value)
        if bitmap is None:
            rows = self._rows_by_value.get(value, ())
            bitmap = bitmap_of(rows)
            if len(rows) > FEW_ROWS:
                self._bitmaps[value] = bitmap
        return bitmap

    def add(self, row: int, value: _Value) -> None:
        """Give a value to a row that has none."""
        self._value_by_row[row] = value
        self._rows_by_value.setdefault(value, set()).add(row)
        if value in self._bitmaps:
            self._bitmaps[value] |= 1 << row

    def discard(self, row: int) -> None:
        """Take a row's value away, if it has one."""
        if row not in self._value_by_row:
            return
        value = self._value_by_row.pop(row)
        rows = self._rows_by_value[value]
        rows.remove(row)
        if not rows:
            del self._rows_by_value[value]
            self._bitmaps.pop(value, None)
        elif value in self._bitmaps:
            self._bitmaps[value] ^= 1 << row


class RangeIndex:
    """Finds the rows whose whole number is at most a limit. A row's number is 0 until it is set.

    This is a bit-sliced index: bitmap `n` holds the rows whose number has binary digit `n` set. A
    comparison goes through the digits, for all rows at once.
    """

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._slices: list[Bitmap] = []

    def update(self, numbers: Mapping[int, int]) -> None:
        """Set the numbers of some rows. None may be negative."""
        flipped: dict[int, list[int]] = defaultdict(list)
        for row, number in numbers.items():
            for digit in rows_of(number ^ self._numbers.get(row, 0)):
                flipped[digit].append(row)
        self._numbers.update(numbers)
        for digit, rows in flipped.items():
            self._slices += [0] * (digit + 1 - len(self._slices))
            self._slices[digit] ^= bitmap_of(rows)

    def at_most(self, limit: int, among: Bitmap) -> Bitmap:
        """Return the given rows whose number does not exceed a limit."""
        if limit < 0:
            return 0
        if limit.bit_length() > len(self._slices):
            return among
        below, equal_so_far = 0, among
        for digit in reversed(range(len(self._slices))):
            if not equal_so_far:
                break
            ones = equal_so_far & self._slices[digit]
            zeros = equal_so_far ^ ones
            if limit >> digit & 1:
                below |= zeros
                equal_so_far = ones
            else:
                equal_so_far = zeros
        return below | equal_so_far


# Amounts (GB, CPUs, GPUs and seconds) are indexed as whole numbers of these steps.
_STEPS_PER_UNIT = 256
_LARGEST_AMOUNT = 2**26


def to_steps(amount: float) -> int:
    """Round an amount down to a number for a `RangeIndex`. Infinite amounts are cut off.

    Of two amounts, the larger never gets the smaller number. So `at_most` finds every row that is
    within a limit, and at worst a few that are just over it.
    """
    return int(min(max(amount, -1), _LARGEST_AMOUNT) * _STEPS_PER_UNIT)
