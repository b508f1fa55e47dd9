"""Reads a batch script: its text, and the options in its `#SBATCH` lines."""

import re
import shlex
from typing import BinaryIO, NamedTuple

from gpudeck import limits
from gpudeck.errors import GpudeckError
from gpudeck.text import decode_text
from gpudeck_slurm.job_options import Options, parse_arguments

_MARK = "#SBATCH"
_OTHER_SCHEDULERS = re.compile(r"^#(PBS|BSUB)\s", re.MULTILINE)


class Directives(NamedTuple):
    """What a script's `#SBATCH` lines ask for, and warnings of lines that do not count."""

    options: Options
    warnings: list[str]


def read_script(file: BinaryIO) -> str:
    """Return a script's text with Unix line ends, however its editor saved it."""
    data = file.read(limits.JOB_FILE_BYTES + 1)
    if len(data) > limits.JOB_FILE_BYTES:
        raise GpudeckError("The batch script is over 1 MiB; keep its data in another file.")
    try:
        text = decode_text(data)
    except UnicodeError:
        raise GpudeckError("The batch script is not UTF-8 text; save it as UTF-8.") from None
    if not text.strip():
        raise GpudeckError("Batch script is empty!")
    if "\0" in text:
        raise GpudeckError("The batch script has a NUL byte; save it as UTF-8 text.")
    text = text.lstrip()
    if not re.match(r"#![ \t]*\S", text):
        raise GpudeckError(
            "This does not look like a batch script. Its first line must be #! and the path of an "
            "interpreter, like #!/bin/bash."
        )
    # A carriage return in a script whose first line ends in a plain newline may be meant.
    first_end = re.search(r"\r*\n|\r", text)
    return text.replace(first_end[0], "\n") if first_end else text


def read_directives(script: str) -> Directives:
    """Read the `#SBATCH` lines, which as in Slurm are unindented and precede the first command."""
    options = Options()
    ignored = []
    is_in_header = True
    for number, line in enumerate(script.split("\n"), 1):
        if is_in_header and line.startswith(_MARK):
            options |= _read_line(line.removeprefix(_MARK), number)
        elif line.lstrip().startswith(_MARK):
            ignored.append(number)
        elif line.strip() and not line.lstrip().startswith("#"):
            is_in_header = False
            if "<<" in line:  # what follows may be another script, in a here-document
                break
    warnings = []
    if ignored:
        warnings.append(
            f"the #SBATCH in line {ignored[0]} is ignored, as in Slurm: a directive must begin "
            "its line, and come before the first command"
        )
    other = _OTHER_SCHEDULERS.search(script)
    if other:
        warnings.append(f"#{other[1]} lines are ignored; write them as #SBATCH lines")
    return Directives(options, warnings)


def _read_line(text: str, number: int) -> Options:
    try:
        if len(text) > limits.ARGUMENT_BYTES:
            raise GpudeckError("the directive is over 128 KiB long")
        words = shlex.shlex(text, posix=True)
        words.whitespace_split = True
        words.whitespace += "\N{NO-BREAK SPACE}"  # as in text that is copied from a web page
        options, rest = parse_arguments("sbatch", list(words))
    except (GpudeckError, ValueError) as error:
        raise GpudeckError(f"line {number}: {error}") from None
    if rest[:1] in (["hetjob"], ["packjob"]):
        return Options(hetjob="")
    if rest:
        hint = "; an option begins with plain hyphens" if rest[0][:1] in ("–", "—") else ""
        raise GpudeckError(
            f"line {number}: Invalid directive found in batch script: {rest[0][:80]!r}{hint}"
        )
    return options
