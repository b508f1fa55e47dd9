"""Tunes the garbage collector so that a short command starts and exits sooner."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused_for_imports() -> Iterator[None]:
    """Pause garbage collection while modules load, and exempt what they allocate from it.

    Modules last as long as the process, so searching them for garbage is time lost. Python would
    otherwise do so many times as they load, and again as it exits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
