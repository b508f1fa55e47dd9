"""Guards a command against standard streams that are closed, or that fail as it writes."""

import io
import os
import sys
from contextlib import suppress


def prepare_streams() -> None:
    """Make the standard streams safe to use, even if one is closed or cannot encode a character."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller, as with >&-
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may lack a job's characters


def discard_stdout() -> None:
    """Point standard output at /dev/null after a write has failed.

    Python flushes the stream once more as it exits, and would report the failure again.
    """
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
