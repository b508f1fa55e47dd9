"""The submit form's fields, and converting between their texts and a request's values.

Most fields come from the option table that the command line uses. Those defined here are the ones
that the form works out itself.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpudeck.ansi import one_line, strip_controls
from gpudeck.errors import BadValue, GpudeckError, Refused
from gpudeck.models.base import Problem
from gpudeck.models.job import Job
from gpudeck.models.preflight import Preflight
from gpudeck.submitting import options
from gpudeck.submitting.environment import full_path, read_assignments
from gpudeck.submitting.job_file import JobFile, read_job_file
from gpudeck.submitting.options import (
    OPTIONS,
    Given,
    Option,
    chosen_values,
    default_of,
    flag_with_value,
    read_options,
    value_in,
)
from gpudeck.submitting.placeholders import keys_in
from gpudeck.submitting.shell import parse_command, split_words, typed_command

FieldTexts = Mapping[str, str]
"""The text in each field, by the field's name. A switch holds "yes", "no" or nothing."""

_TEXT = options.text("")
_FILES_GROUP = "Files and environment"

COMMAND = Option(
    "cmd",
    "",
    "Command",
    "The command, as you would type it in a shell. ↑ recalls earlier commands.",
    _TEXT,
    "",
)
FOLDER = Option(
    "cwd",
    "--cwd",
    "Folder",
    "The folder to run in, on the job's host. If empty, gpudeck creates a private folder for the "
    "job.",
    _TEXT,
    _FILES_GROUP,
)
SNAPSHOT = Option(
    "snapshot",
    "--snapshot",
    "Snapshot",
    "Copy this git work tree, including uncommitted changes, and run in that copy.",
    options.SWITCH,
    _FILES_GROUP,
)
FILES = Option(
    "files",
    "--file",
    "Files",
    "Files or folders to copy into the job's private folder, as SRC[:DEST].",
    _TEXT,
    _FILES_GROUP,
)
ENV = Option(
    "env", "--env", "Variables", "Environment variables, as NAME=value.", _TEXT, _FILES_GROUP
)
INHERIT = Option(
    "inherit",
    "",
    "Inherit env",
    "Pass this shell's environment variables and resource limits to the job.",
    options.SWITCH,
    _FILES_GROUP,
)
RESUME = Option(
    "resume",
    "--resume",
    "Resume",
    "Start from the old job's checkpoint folder and private folder.",
    options.SWITCH,
    _FILES_GROUP,
)
CONFIG = Option(
    "config",
    "--config",
    "Job file",
    "Read the job's options from this TOML file; the fields of this form override it.",
    _TEXT,
    _FILES_GROUP,
)
FORM_OPTIONS = {
    o.field: o for o in (COMMAND, RESUME, FOLDER, SNAPSHOT, FILES, ENV, INHERIT, CONFIG, *OPTIONS)
}
# The fields that show before "More options" is opened.
COMMON_FIELDS = (
    *("resume", "gpus", "vram_gb", "cpus", "ram_gb", "name", "project", "profile", "host_pin"),
    *("priority_delta", "max_wall_s", "cwd", "snapshot"),
)
# Fields that a rerun and an edit do not offer.
ONLY_WHEN_NEW = ("inherit", "config", "count", "sweep", "sweep_mode")
_EMPTY_MEANS = {
    "cwd": "a private folder",
    "snapshot": "no",
    "inherit": "yes",
    "exclusive": "with whole GPUs",
}
_NAMES_SHOWN = 30


def field_of(path: str | None) -> str | None:
    """Return the field that a problem's path, such as `sweep.0.key`, lies in."""
    parts = (path or "").split(".")
    for name in (".".join(parts[:2]), parts[0]):
        if name in FORM_OPTIONS:
            return name
    return None


def parse_field(option: Option, text: str) -> Given:
    """Convert a field's text to what the command line would have given for its option."""
    text = text.strip()
    if not text:
        return ""
    if option.is_switch:
        return text == "yes"
    if option.kind is options.SWEEP:
        return split_words(text)
    return text.split() if option.kind.repeats else text


def printable(text: str) -> str:
    """Remove from `text` what a one-line field cannot hold."""
    return strip_controls(text).replace("\t", " ").replace("\n", " ")


def field_text(option: Option, value: Any) -> str:
    """Write an option's value as the text of its field."""
    if value is None:
        return ""
    words = option.kind.write(value)
    return shlex.join(words) if option.kind is options.SWEEP else " ".join(words)


def default_text(option: Option) -> str:
    """Return what applies while a field is empty, unless a project or profile says otherwise."""
    if option.field in _EMPTY_MEANS or option not in OPTIONS:
        return _EMPTY_MEANS.get(option.field, "")
    return field_text(option, default_of(option))


def with_field_label(problem: Problem) -> Problem:
    """Replace the API's name of a field, at the start of a message, with the field's label."""
    path = problem.field or ""
    field = field_of(problem.field)
    if not (field and re.match(rf"{re.escape(path)}[ :]", problem.message)):
        return problem
    message = FORM_OPTIONS[field].label + problem.message.removeprefix(path)
    return problem.model_copy(update={"message": message})


def error_message(option: Option, error: BadValue) -> str:
    return f"{option.label}: {str(error).rstrip('.')}."


@dataclass
class ParsedForm:
    """The form's texts, parsed into the fields of a request and what goes with them."""

    fields: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    snapshot: bool = False
    inherit: bool = True
    job_file: JobFile = field(default_factory=JobFile)
    """What lies under `fields`."""
    flags: list[str] = field(default_factory=list)
    """What the equivalent `gpudeck` command needs besides `fields`."""
    problems: list[Problem] = field(default_factory=list)

    @property
    def is_staged(self) -> bool:
        """Whether files are uploaded with the job."""
        return self.snapshot or bool(self.files)


def texts_from_job(job: Job) -> dict[str, str]:
    """Fill in the form's fields from an existing job."""
    texts = {
        option.field: field_text(option, value) for option, value in chosen_values(job).items()
    }
    texts |= {"cmd": typed_command(job.cmd), "cwd": job.cwd or ""}
    return {field: printable(text) for field, text in texts.items()}


def parse_form(texts: FieldTexts, initial_texts: FieldTexts) -> ParsedForm:
    """Parse the form's texts, and collect a problem for each field that cannot be read.

    Only a field whose text differs from `initial_texts` is read, so that no value of an existing
    job is rounded by being written as text and read back.
    """
    parsed = ParsedForm(
        snapshot=texts.get("snapshot") == "yes", inherit=texts.get("inherit") != "no"
    )

    def changed(option: Option) -> bool:
        return texts.get(option.field, "").strip() != initial_texts.get(option.field, "").strip()

    _parse_options(parsed, texts, changed)
    if changed(COMMAND):
        with _collecting_problems(parsed, COMMAND):
            in_container = bool(texts.get("image", "").strip())
            parsed.fields["cmd"] = parse_command(texts["cmd"], in_container)
    _parse_env_and_files(parsed, texts)
    _parse_job_file(parsed, texts.get("config", "").strip())
    if texts.get("resume") == "yes":
        parsed.fields["resume"] = True
        parsed.flags.append("--resume")
    if parsed.is_staged:
        parsed.fields["cwd"] = None
    elif changed(FOLDER):
        folder = texts.get("cwd", "").strip()
        parsed.fields["cwd"] = full_path(folder) if folder else None
        parsed.flags += ["--cwd", parsed.fields["cwd"]] if folder else ["--no-cwd"]
    return parsed


def refilled_value_problems(member: Job, cmd: Sequence[str]) -> list[Problem]:
    """Refuse an array member's changed command if the broker would fill in its values again.

    The form shows the command with the values in it, and the broker takes a changed command for
    a template. That goes wrong only if a value itself holds something like `{i}`.
    """
    keys = {"i", *(axis.key for axis in member.sweep)}
    in_values = {key for axis in member.sweep for key in keys_in(axis.values[0], keys)}
    refilled = {key for word in cmd for key in keys_in(word, in_values)}
    if not refilled:
        return []
    message = (
        f"Command: the {{{min(refilled)}}} comes from a sweep value, and would be replaced if the "
        "command changed. Leave the command as it was, or submit a new job."
    )
    return [Problem(field="cmd", message=message)]


def _parse_options(
    parsed: ParsedForm, texts: FieldTexts, changed: Callable[[Option], bool]
) -> None:
    typed: dict[str, Given] = {}
    for option in filter(changed, OPTIONS):
        with _collecting_problems(parsed, option):
            typed[option.field] = parse_field(option, texts.get(option.field, ""))
    try:
        parsed.fields |= read_options(typed)
    except Refused as refusal:
        parsed.problems += refusal.problems


def _parse_env_and_files(parsed: ParsedForm, texts: FieldTexts) -> None:
    with _collecting_problems(parsed, ENV):
        assignments = split_words(texts.get("env", ""))
        if assignments:
            parsed.fields["env"] = read_assignments(assignments)
            for assignment in assignments:
                parsed.flags += flag_with_value("--env", assignment)
    with _collecting_problems(parsed, FILES):
        parsed.files = split_words(texts.get("files", ""))
        for path in parsed.files:
            parsed.flags += flag_with_value("--file", path)
    if parsed.snapshot:
        parsed.flags.append("--snapshot")
    if not parsed.inherit:
        parsed.flags.append("--no-env")


def _parse_job_file(parsed: ParsedForm, path: str) -> None:
    if not path:
        return
    try:
        parsed.job_file = read_job_file(path)
    except GpudeckError as error:
        parsed.problems.append(Problem(field="config", message=str(error)))
    parsed.files = parsed.job_file.files + parsed.files
    parsed.snapshot |= parsed.job_file.snapshot
    parsed.flags += flag_with_value("--config", path)


@contextmanager
def _collecting_problems(parsed: ParsedForm, option: Option) -> Iterator[None]:
    """Record a `BadValue` from the block as a problem of `option`."""
    try:
        yield
    except BadValue as error:
        parsed.problems.append(Problem(field=option.field, message=error_message(option, error)))


def help_line(option: Option, names: Sequence[str]) -> str:
    """Return an option's help, with the names that its field can complete."""
    known = f" → completes: {', '.join(names[:_NAMES_SHOWN])}" if names else ""
    return option.help + known


def placeholders(preflight: Preflight | None) -> dict[str, str]:
    """Return what each empty field stands for; a project's or profile's value with its source."""
    if not preflight:
        return {}
    effective = preflight.validation.effective
    sources = preflight.validation.sources
    texts = {}
    for option in OPTIONS:
        value = value_in(effective, option.field)
        source = sources.get(option.field, "request")
        if value in (None, default_of(option)) or source in ("request", "default"):
            texts[option.field] = default_text(option)
        else:
            texts[option.field] = one_line(f"{field_text(option, value)} ({source})")
    return texts
