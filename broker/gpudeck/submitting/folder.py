"""The working folder as the user's shell names it."""

import os
from contextlib import suppress

from gpudeck.errors import GpudeckError


def current_folder() -> str:
    """With its links kept: /home/ana is the same on every host, the mount behind it may not be."""
    named = os.environ.get("PWD", "")
    with suppress(OSError):
        if os.path.isabs(named) and os.path.samefile(named, "."):
            return named
    try:
        return os.getcwd()
    except OSError:
        raise GpudeckError("The current folder no longer exists; change to another.") from None


def full_path(typed: str) -> str:
    """A leading `~` is left for the worker to expand."""
    if typed.startswith(("/", "~")):
        return typed
    return os.path.normpath(os.path.join(current_folder(), typed))
