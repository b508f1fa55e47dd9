"""What the form says about a field: its help, and the value that applies while it is empty."""

from collections.abc import Sequence

from gpudeck.ansi import one_line
from gpudeck.models.preflight import Preflight
from gpudeck.submitting.options import OPTIONS, Option, default_of, value_in
from gpudeck_tui.submit.fields import default_text, text_of

_NAMES_SHOWN = 30


def help_line(option: Option, names: Sequence[str]) -> str:
    known = f" → completes: {', '.join(names[:_NAMES_SHOWN])}" if names else ""
    return option.help + known


def placeholders(preflight: Preflight | None) -> dict[str, str]:
    """A value that a project or a profile gives is shown with its source."""
    if not preflight:
        return {}
    effective, sources = preflight.validation.effective, preflight.validation.sources
    texts = {}
    for option in OPTIONS:
        value, source = value_in(effective, option.field), sources.get(option.field, "request")
        if value in (None, default_of(option)) or source in ("request", "default"):
            texts[option.field] = default_text(option)
        else:
            texts[option.field] = one_line(f"{text_of(option, value)} ({source})")
    return texts
