"""Keeps out of a process what it would load and never use."""

import sys


def skip_unused_imports() -> None:
    # httpx tries to load its own command line, and with it Click, Rich and Pygments.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
