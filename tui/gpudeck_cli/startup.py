"""Tunes the interpreter: for a quick start of each command, and for quick keys in the cockpit."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def tuned_for_imports() -> Iterator[None]:
    """Make a command's modules load faster. Import the command inside this block.

    Modules last as long as the process, so searching them for garbage is time lost. Python would
    otherwise do so many times as they load, and again as it exits.
    """
    gc.disable()
    try:
        _import_httpx_as_a_library()
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


def _import_httpx_as_a_library() -> None:
    """Import httpx without its optional command line, which would be a sixth of a command's time.

    httpx loads that, with Rich and Pygments, whenever Click can be imported, and the broker's web
    server installs Click. `None` in `sys.modules` is Python's way to make an import fail.
    """
    if "click" in sys.modules:
        return
    sys.modules["click"] = None  # type: ignore[assignment]
    try:
        import_module("httpx")
    finally:
        del sys.modules["click"]


@contextmanager
def tuned_for_cockpit() -> Iterator[None]:
    """Shorten the pauses between a key and its effect. Import the cockpit inside this block."""
    # After a frame Textual waits up to two of its periods, and a key pressed then waits with it.
    # Textual reads this variable as it is imported.
    os.environ.setdefault("TEXTUAL_FPS", "240")
    _import_httpx_as_a_library()
    yield
    # What is loaded by now stays for good; scanning it again and again would delay keys.
    gc.freeze()
    gc.set_threshold(10_000)
    # Textual writes to the terminal from a thread, which would wait 5 ms for each of its turns.
    sys.setswitchinterval(0.001)
