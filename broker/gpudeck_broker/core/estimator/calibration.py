"""Moves an edge of the band until one job in ten falls beyond it."""

from math import exp

_TARGET = 0.1
_STEP = 0.05
_LEAST, _MOST = 0.005, 0.2


class Tail:
    def __init__(self) -> None:
        self.share = _TARGET
        """How much of a sample's weight to leave beyond the edge."""

    def record(self, missed: bool) -> None:
        self.share = min(max(self.share * exp(_STEP * (_TARGET - missed)), _LEAST), _MOST)
