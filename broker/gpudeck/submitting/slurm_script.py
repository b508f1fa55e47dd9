"""Notices a Slurm batch script, whose `#SBATCH` lines are only comments to gpudeck."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gpudeck.submitting.shell import command_words

_DIRECTIVE = re.compile(r"^#SBATCH\s", re.MULTILINE)
_RUNS_A_SCRIPT = re.compile(r"(.*/)?((ba|da|k|z)?sh|python[\d.]*)|source|\.|&&|;")
_WORDS_SEARCHED = 32
_HEADER_CHARS = 16384


def sbatch_warnings(cmd: Sequence[str], read: Callable[[str], str | None]) -> list[str]:
    """Warn of a script with `#SBATCH` lines that the command runs. `read` gives a path's text."""
    runs_next = True
    for word in command_words(cmd)[:_WORDS_SEARCHED]:
        if runs_next and _DIRECTIVE.search((read(word) or "")[:_HEADER_CHARS]):
            return [
                f"The #SBATCH lines in {word} are ignored here; submit it with "
                f"`gpudeck sbatch {word}`, which reads them."
            ]
        runs_next = bool(_RUNS_A_SCRIPT.fullmatch(word)) or (runs_next and word.startswith("-"))
    return []


def script_warnings(fields: Mapping[str, Any]) -> list[str]:
    """Return `sbatch_warnings` for a request's fields, going by the files on this machine."""
    return sbatch_warnings(fields["cmd"], partial(_read_header, fields.get("cwd") or "."))


def _read_header(folder: str, name: str) -> str | None:
    """Return the beginning of a file on this machine, or None if it is not a readable file."""
    path = os.path.join(os.path.expanduser(folder), name)
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(_HEADER_CHARS)
    return None
