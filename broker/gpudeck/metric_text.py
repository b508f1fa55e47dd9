"""Writes metrics as text, in the same way for the cockpit, the command line and the report."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

from gpudeck.metric_names import is_validation_loss

NAN_MARK = "×"
# Without the full block, so that the sparklines of neighbouring rows do not touch.
_TREND_LEVELS = "▁▂▃▄▅▆▇"


def ordered_metrics(names: Iterable[str], main: str | None) -> list[str]:
    """Order metrics for showing: the training loss, validation losses, then the rest as printed."""
    return sorted(
        dict.fromkeys(names), key=lambda name: (name != main, not is_validation_loss(name))
    )


def metric_text(value: float | None) -> str:
    """Write a metric's value with four significant digits. None stands for NaN."""
    if value is None or math.isnan(value):
        return "NaN"
    size = abs(value)
    if size == 0 or 1000 <= size < 1e7:
        return f"{value + 0.0:.0f}"
    if 0.01 <= size < 1000:
        return f"{value:#.4g}".rstrip(".")
    mantissa, exponent = f"{value:.3e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def trend_text(values: Sequence[float | None], width: int) -> str:
    """Draw a metric's whole history in at most `width` characters, between its own extremes."""
    cells = min(width, len(values))
    edges = [round(n * len(values) / cells) for n in range(cells + 1)] if cells else []
    spans = ([v for v in values[start:end] if v is not None] for start, end in pairwise(edges))
    # Halved, so that the difference of two extreme values does not overflow.
    means = [sum(value / 2 / len(span) for value in span) if span else None for span in spans]
    low = min((mean for mean in means if mean is not None), default=0)
    high = max((mean for mean in means if mean is not None), default=0)

    def glyph(mean: float) -> str:
        share = 0 if math.isclose(low, high) else (mean - low) / (high - low)
        return _TREND_LEVELS[round(share * (len(_TREND_LEVELS) - 1))]

    return "".join(NAN_MARK if mean is None else glyph(mean) for mean in means)
