"""The form's fields: the options of a request, and those that the form works out itself."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from gpudeck.ansi import strip_controls
from gpudeck.errors import BadValue
from gpudeck.models.base import Problem
from gpudeck.submitting import options
from gpudeck.submitting.options import OPTIONS, Given, Option, default_of
from gpudeck.submitting.shell import split_words

Texts = Mapping[str, str]
"""What stands in each field. A switch holds "yes", "no" or nothing."""

_GROUP = "Files and environment"
_TEXT = options.text("")

COMMAND = Option(
    "cmd", "", "Command", "As you would type it in a shell. ↑ recalls earlier ones.", _TEXT, ""
)
FOLDER = Option(
    "cwd", "--cwd", "Folder", "Where it runs on the worker; empty, a private folder.", _TEXT, _GROUP
)
SNAPSHOT = Option(
    "snapshot",
    "--snapshot",
    "Snapshot",
    "Send this git work tree as it is now, and run in a copy of it.",
    options.SWITCH,
    _GROUP,
)
FILES = Option(
    "files", "--file", "Files", "Files or folders to send with it, as SRC[:DEST].", _TEXT, _GROUP
)
ENV = Option("env", "--env", "Variables", "Environment variables, as NAME=value.", _TEXT, _GROUP)
INHERIT = Option(
    "inherit", "", "Inherit env", "Send this shell's variables and limits.", options.SWITCH, _GROUP
)
RESUME = Option(
    "resume",
    "--resume",
    "Resume",
    "Continue in the old job's checkpoint folder and private folder.",
    options.SWITCH,
    _GROUP,
)

BY_FIELD = {o.field: o for o in (COMMAND, RESUME, FOLDER, SNAPSHOT, FILES, ENV, INHERIT, *OPTIONS)}
COMMON = (
    *("resume", "gpus", "vram_gb", "cpus", "ram_gb", "name", "project", "profile", "host_pin"),
    *("priority_delta", "max_wall_s", "cwd", "snapshot"),
)
_WHILE_EMPTY = {
    "cwd": "a private one",
    "snapshot": "no",
    "inherit": "yes",
    "exclusive": "with GPUs",
}
ONLY_WHEN_NEW = ("inherit", "count", "sweep", "sweep_mode")


def field_of(path: str | None) -> str | None:
    """The field that a problem's path, such as `sweep.0.key`, lies in."""
    parts = (path or "").split(".")
    return next((f for n in (2, 1) if (f := ".".join(parts[:n])) in BY_FIELD), None)


def given(option: Option, text: str) -> Given:
    text = text.strip()
    if not text:
        return ""
    if option.is_switch:
        return text == "yes"
    if option.kind is options.SWEEP:
        return split_words(text)
    return text.split() if option.kind.repeats else text


def printable(text: str) -> str:
    """As much of it as a field can hold."""
    return strip_controls(text).replace("\t", " ").replace("\n", " ")


def text_of(option: Option, value: Any) -> str:
    if value is None:
        return ""
    words = option.kind.write(value)
    return shlex.join(words) if option.kind is options.SWEEP else " ".join(words)


def default_text(option: Option) -> str:
    """What applies while the field is empty, unless a project or profile says otherwise."""
    if option.field in _WHILE_EMPTY or option not in OPTIONS:
        return _WHILE_EMPTY.get(option.field, "")
    return text_of(option, default_of(option))


def in_own_words(problem: Problem) -> Problem:
    """A sentence that starts with a field's name in the API gets that field's label."""
    path, field = problem.field or "", field_of(problem.field)
    if not (field and re.match(rf"{re.escape(path)}[ :]", problem.message)):
        return problem
    message = BY_FIELD[field].label + problem.message.removeprefix(path)
    return problem.model_copy(update={"message": message})


def as_sentence(option: Option, error: BadValue) -> str:
    return f"{option.label}: {str(error).rstrip('.')}."
