"""The `gpudeck` command that asks for the same as a filled-in form."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpudeck.submitting.options import OPTIONS, Option, value_in
from gpudeck.submitting.shell import show_command

_NOT_GIVEN = object()


def equivalent_command(
    fields: Mapping[str, Any], verb: Sequence[str] = ("submit",), extra: Sequence[str] = ()
) -> str:
    """`extra` has the flags for what the fields do not tell: folder, environment and files."""
    words = ["gpudeck", *verb]
    for option in OPTIONS:
        if (value := value_in(fields, option.field, _NOT_GIVEN)) is not _NOT_GIVEN:
            words += _words(option, value)
    words += extra
    return show_command([*words, "--", *fields["cmd"]] if fields.get("cmd") else words)


def _words(option: Option, value: Any) -> list[str]:
    if option.is_switch:
        flag = option.flag if value else option.off_flag
        return [flag] if flag and value is not None else []
    texts = [""] if value is None else option.kind.write(value)
    return [word for text in texts for word in flagged(option.flag, text)]


def flagged(flag: str, value: str) -> list[str]:
    """On its own, a value like `-x` would be read as a flag."""
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]
