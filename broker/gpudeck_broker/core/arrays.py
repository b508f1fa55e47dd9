"""Fills in an array's placeholders for each of its members.

The members share one spec, whose command, name, paths and variables are templates. In them `{i}`
stands for the member's index, and `{key}` for its value of a sweep key. Nothing is stored for each
member but its index: the texts are filled in when they are shown or sent to an agent.
"""

import re
from collections.abc import Iterator

from gpudeck.models.request import JobRequest
from gpudeck.submitting.placeholders import Slot, fill_text, keys_in, parse_template
from gpudeck.submitting.shell import shell_line_index
from gpudeck_broker.core.model import Spec

_PLAIN_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


class ArrayMember:
    """The command, paths and variables of one job, with its own values in the placeholders.

    A job outside an array has no values, and keeps every text as it was written. So does a
    batch job, whose script reads its index from a variable.
    """

    def __init__(self, spec: Spec, index: int | None) -> None:
        self._spec = spec
        self._values: dict[str, str] = {}
        if index is not None and not spec.request.slurm:
            self._values = member_values(spec.request, index) | {"i": str(index)}

    def text(self, template: str) -> str:
        """Fill in a name, a path or an argument: text that no shell reads."""
        if not self._values:
            return template
        if self._spec.plain_placeholders:
            return _PLAIN_PLACEHOLDER.sub(lambda m: self._values.get(m[1], m[0]), template)
        return fill_text(template, self._values)

    def command(self) -> list[str]:
        """Fill in the command. In a shell line, each value is quoted against being run as code."""
        cmd = self._spec.request.cmd
        words = [self.text(word) for word in cmd]
        line_index = _quoted_line_index(self._spec) if self._values else None
        if line_index is not None:
            template = parse_template(cmd[line_index], frozenset(self._values))
            words[line_index] = template.fill(self._values)
        return words

    def env(self) -> dict[str, str]:
        """Fill in the variables that were written for this job, and leave inherited ones alone."""
        request = self._spec.request
        if not self._values:
            return request.env.copy()
        literal = set(request.literal_env)
        return {
            name: self.text(value) if "{" in value and name not in literal else value
            for name, value in request.env.items()
        }


def member_values(request: JobRequest, index: int) -> dict[str, str]:
    """Return one member's value of each sweep key. In a product the last key changes fastest."""
    values = {}
    rest = index
    for axis in reversed(request.sweep):
        rest, position = divmod(rest, len(axis.values))
        if request.sweep_mode == "zip":
            position = index % len(axis.values)
        values[axis.key] = axis.values[position]
    return dict(reversed(values.items()))


def placeholder_keys(request: JobRequest) -> frozenset[str]:
    """Return the keys that have values: none, unless the request makes an array."""
    if request.array_count is None or request.slurm:
        return frozenset()
    return frozenset({"i", *(axis.key for axis in request.sweep)})


def varies_by_member(request: JobRequest, text: str) -> bool:
    """Whether a text has a placeholder, and so differs between the members of an array."""
    return bool(keys_in(text, placeholder_keys(request)))


def shell_slots(spec: Spec) -> list[Slot]:
    """Return the placeholders in the command's shell line, if any."""
    line_index, keys = _quoted_line_index(spec), placeholder_keys(spec.request)
    if line_index is None or not keys:
        return []
    return parse_template(spec.request.cmd[line_index], keys).slots


def unused_sweep_keys(spec: Spec) -> list[str]:
    """Return the sweep keys that no placeholder stands for."""
    if not spec.request.sweep:
        return []
    keys = placeholder_keys(spec.request)
    used = {slot.key for slot in shell_slots(spec)}
    for text in _templates_outside_the_shell_line(spec):
        if spec.plain_placeholders:
            used.update(_PLAIN_PLACEHOLDER.findall(text))
        else:
            used.update(keys_in(text, keys))
    return [axis.key for axis in spec.request.sweep if axis.key not in used]


def _templates_outside_the_shell_line(spec: Spec) -> Iterator[str]:
    request, line_index = spec.request, _quoted_line_index(spec)
    literal = set(request.literal_env)
    yield from (word for index, word in enumerate(request.cmd) if index != line_index)
    yield from (value for name, value in request.env.items() if name not in literal)
    paths = (request.cwd, request.stdin, request.stdout, request.stderr)
    yield from filter(None, (request.name, *paths))


def _quoted_line_index(spec: Spec) -> int | None:
    """Return the index of the argument in which values are quoted for a shell."""
    return None if spec.plain_placeholders else shell_line_index(spec.request.cmd)
