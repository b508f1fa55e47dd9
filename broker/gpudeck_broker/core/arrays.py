"""An array's template, filled in for one member."""

import re
from collections.abc import Callable

from gpudeck.wire.request import JobRequest

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def member_values(request: JobRequest, index: int) -> dict[str, str]:
    """The value of each sweep key. In a product the last key changes fastest."""
    values, rest = {}, index
    for axis in reversed(request.sweep):
        rest, position = divmod(rest, len(axis.values))
        if request.sweep_mode == "zip":
            position = index % len(axis.values)
        values[axis.key] = axis.values[position]
    return dict(reversed(values.items()))


def filler(request: JobRequest, index: int | None) -> Callable[[str], str]:
    """Replaces known placeholders in one pass, so that braces in a value stay as they are."""
    if index is None:
        return str
    values = member_values(request, index) | {"i": str(index)}

    def fill(text: str) -> str:
        return _PLACEHOLDER.sub(lambda m: values.get(m[1], m[0]), text) if "{" in text else text

    return fill


def varies(request: JobRequest, text: str) -> bool:
    """Whether the text differs between members."""
    if request.array_count is None:
        return False
    keys = {"i", *(axis.key for axis in request.sweep)}
    return any(name in keys for name in _PLACEHOLDER.findall(text))


def unused_keys(request: JobRequest) -> list[str]:
    streams = (request.name, request.cwd, request.stdin, request.stdout, request.stderr)
    texts = [*request.cmd, *request.env.values(), *filter(None, streams)]
    used = {name for text in texts for name in _PLACEHOLDER.findall(text)}
    return [axis.key for axis in request.sweep if axis.key not in used]
