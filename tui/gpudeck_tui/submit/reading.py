"""Reads the form into the fields to send: all of them, or those that differ from an old job's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpudeck.errors import BadValue, Refused
from gpudeck.models.base import Problem
from gpudeck.models.job import Job
from gpudeck.submitting.environment import full_path, read_assignments
from gpudeck.submitting.options import OPTIONS, Given, Option, chosen_values, flagged, read_options
from gpudeck.submitting.placeholders import keys_in
from gpudeck.submitting.shell import parse_command, split_words, typed_command
from gpudeck_tui.submit.fields import (
    COMMAND,
    ENV,
    FILES,
    FOLDER,
    Texts,
    as_sentence,
    given,
    printable,
    text_of,
)


@dataclass
class Reading:
    fields: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    snapshot: bool = False
    inherit: bool = True
    flags: list[str] = field(default_factory=list)
    """What the equal command needs besides `fields`."""
    problems: list[Problem] = field(default_factory=list)

    @property
    def is_staged(self) -> bool:
        return self.snapshot or bool(self.files)


def texts_of(job: Job) -> dict[str, str]:
    texts = {option.field: text_of(option, value) for option, value in chosen_values(job).items()}
    texts |= {"cmd": typed_command(job.cmd), "cwd": job.cwd or ""}
    return {field: printable(text) for field, text in texts.items()}


def read_form(texts: Texts, before: Texts) -> Reading:
    """Only a field whose text differs from `before` is read, so nothing is rounded on the way."""
    reading = Reading(snapshot=texts.get("snapshot") == "yes", inherit=texts.get("inherit") != "no")

    def changed(option: Option) -> bool:
        return texts.get(option.field, "").strip() != before.get(option.field, "").strip()

    _read_options(reading, texts, changed)
    if changed(COMMAND):
        with _noting(reading, COMMAND):
            in_container = bool(texts.get("image", "").strip())
            reading.fields["cmd"] = parse_command(texts["cmd"], in_container)
    _read_surroundings(reading, texts)
    if texts.get("resume") == "yes":
        reading.fields["resume"] = True
        reading.flags.append("--resume")
    if reading.is_staged:
        reading.fields["cwd"] = None
    elif changed(FOLDER):
        folder = texts.get("cwd", "").strip()
        reading.fields["cwd"] = full_path(folder) if folder else None
        reading.flags += ["--cwd", reading.fields["cwd"]] if folder else ["--no-cwd"]
    return reading


def refilled_values(member: Job, cmd: Sequence[str]) -> list[Problem]:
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
        f"Command: the {{{min(refilled)}}} comes from a sweep value, and in a changed command it "
        "would be replaced. Leave the command as it was, or submit a new job."
    )
    return [Problem(field="cmd", message=message)]


def _read_options(reading: Reading, texts: Texts, changed: Callable[[Option], bool]) -> None:
    typed: dict[str, Given] = {}
    for option in filter(changed, OPTIONS):
        with _noting(reading, option):
            typed[option.field] = given(option, texts.get(option.field, ""))
    try:
        reading.fields |= read_options(typed)
    except Refused as refusal:
        reading.problems += refusal.problems


def _read_surroundings(reading: Reading, texts: Texts) -> None:
    with _noting(reading, ENV):
        if assignments := split_words(texts.get("env", "")):
            reading.fields["env"] = read_assignments(assignments)
            reading.flags += [word for each in assignments for word in flagged("--env", each)]
    with _noting(reading, FILES):
        reading.files = split_words(texts.get("files", ""))
        reading.flags += [word for each in reading.files for word in flagged("--file", each)]
    reading.flags += ["--snapshot"] * reading.snapshot + ["--no-env"] * (not reading.inherit)


@contextmanager
def _noting(reading: Reading, option: Option) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        reading.problems.append(Problem(field=option.field, message=as_sentence(option, error)))
