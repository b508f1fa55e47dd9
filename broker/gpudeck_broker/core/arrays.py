"""An array's template, filled in for one member."""

import re
from collections.abc import Iterator

from gpudeck.models.request import JobRequest
from gpudeck.submitting.placeholders import Slot, fill_text, keys_in, parse_template
from gpudeck.submitting.shell import shell_line_index
from gpudeck_broker.core.model import Spec

_PLAIN_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


class Member:
    """The texts of one job: its spec's, with the job's own values in the placeholders.

    A job outside an array has no values, and keeps every text as it was written.
    """

    def __init__(self, spec: Spec, index: int | None) -> None:
        self._spec = spec
        self._values = {} if index is None else _values_and_index(spec.request, index)

    def text(self, template: str) -> str:
        """Fill in a name, a path or an argument: text that no shell reads."""
        if not self._values:
            return template
        if self._spec.plain_placeholders:
            return _PLAIN_PLACEHOLDER.sub(lambda m: self._values.get(m[1], m[0]), template)
        return fill_text(template, self._values)

    def command(self) -> list[str]:
        """Fill in the command. In a shell line, each value is quoted so that it stays data."""
        cmd = self._spec.request.cmd
        words = [self.text(word) for word in cmd]
        line_at = _quoted_line_index(self._spec) if self._values else None
        if line_at is not None:
            template = parse_template(cmd[line_at], frozenset(self._values))
            words[line_at] = template.fill(self._values)
        return words

    def env(self) -> dict[str, str]:
        """Fill in the variables that were written for this job; inherited ones stay as they are."""
        request = self._spec.request
        literal = set(request.literal_env)
        return {k: v if k in literal else self.text(v) for k, v in request.env.items()}


def member_values(request: JobRequest, index: int) -> dict[str, str]:
    """The value of each sweep key. In a product the last key changes fastest."""
    values, rest = {}, index
    for axis in reversed(request.sweep):
        rest, position = divmod(rest, len(axis.values))
        if request.sweep_mode == "zip":
            position = index % len(axis.values)
        values[axis.key] = axis.values[position]
    return dict(reversed(values.items()))


def placeholder_keys(request: JobRequest) -> frozenset[str]:
    """Return the keys that have values: none, unless the request makes an array."""
    if request.array_count is None:
        return frozenset()
    return frozenset({"i", *(axis.key for axis in request.sweep)})


def varies(request: JobRequest, text: str) -> bool:
    """Whether the text differs between members."""
    return bool(keys_in(text, placeholder_keys(request)))


def shell_slots(spec: Spec) -> list[Slot]:
    """Return the placeholders in the command's shell line, if it has one."""
    line_at, keys = _quoted_line_index(spec), placeholder_keys(spec.request)
    if line_at is None or not keys:
        return []
    return parse_template(spec.request.cmd[line_at], keys).slots


def unused_keys(spec: Spec) -> list[str]:
    """Return the sweep keys that no placeholder stands for."""
    keys = placeholder_keys(spec.request)
    used = {slot.key for slot in shell_slots(spec)}
    for text in _templates_outside_the_shell_line(spec):
        used.update(
            _PLAIN_PLACEHOLDER.findall(text) if spec.plain_placeholders else keys_in(text, keys)
        )
    return [axis.key for axis in spec.request.sweep if axis.key not in used]


def _templates_outside_the_shell_line(spec: Spec) -> Iterator[str]:
    request, line_at = spec.request, _quoted_line_index(spec)
    literal = set(request.literal_env)
    yield from (word for place, word in enumerate(request.cmd) if place != line_at)
    yield from (value for name, value in request.env.items() if name not in literal)
    paths = (request.cwd, request.stdin, request.stdout, request.stderr)
    yield from filter(None, (request.name, *paths))


def _quoted_line_index(spec: Spec) -> int | None:
    """Return the place of the argument in which values are quoted for a shell."""
    return None if spec.plain_placeholders else shell_line_index(spec.request.cmd)


def _values_and_index(request: JobRequest, index: int) -> dict[str, str]:
    return member_values(request, index) | {"i": str(index)}
