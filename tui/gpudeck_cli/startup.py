"""Tunes the interpreter: for a quick start of each command, and for quick keys in the cockpit."""

import atexit
import gc
import os
import sys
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


@contextmanager
def tuned_for_cockpit() -> Iterator[None]:
    """Shorten the pauses between a key and its effect. Import the cockpit inside this block."""
    # After a frame Textual waits up to two of its periods, and a key pressed then waits with it.
    # Textual reads this variable as it is imported.
    os.environ.setdefault("TEXTUAL_FPS", "240")
    yield
    # What is loaded by now stays for good; scanning it again and again would delay keys.
    gc.freeze()
    gc.set_threshold(10_000)
    # Textual writes to the terminal from a thread, which would wait 5 ms for each of its turns.
    sys.setswitchinterval(0.001)
