"""Spares a command the work that would only slow its start and its end."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def skip_unused_imports() -> None:
    # httpx tries to load its own command line, and with it Click, Rich and Pygments.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


@contextmanager
def loading() -> Iterator[None]:
    """Modules last as long as the process, so searching them for garbage is time lost.

    Python would do so many times as they load, and again as it exits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
