"""Tunes the interpreter: for a quick start of each command, and for quick keys in the cockpit."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module


@contextmanager
def tuned_for_imports() -> Iterator[None]:
    """Make a command's modules load faster. Import the command inside this block.

    Modules last as long as the process, so searching them for garbage is time lost. Python would
    otherwise do so many times as they load, and again as it exits.
    """
    gc.disable()
    try:
        _import_httpx_without_extras()
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


def _import_httpx_without_extras() -> None:
    """Import httpx and its transport, httpcore, without the optional parts that no command uses.

    They load each such part whenever its package is installed. With Click, which the broker's web
    server installs, that is httpx's own command line: a sixth of a command's time. The others are
    support for Trio and for SOCKS proxies.
    """
    from urllib.request import getproxies

    unused = {"click", "trio"}
    if not any("socks" in url.lower() for url in getproxies().values()):
        unused.add("socksio")
    with _hidden_modules(unused):
        import_module("httpx")
        with suppress(ModuleNotFoundError):  # a later httpx may have another transport
            import_module("httpcore")


@contextmanager
def _hidden_modules(names: set[str]) -> Iterator[None]:
    """Make the import of these modules fail inside the block, unless they are loaded already."""
    hidden = names - sys.modules.keys()
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]  # Python's way to block an import
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def tuned_for_cockpit() -> Iterator[None]:
    """Shorten the pauses between a key and its effect. Import the cockpit inside this block."""
    # After a frame Textual waits up to two of its periods, and a key pressed then waits with it.
    # Textual reads this variable as it is imported.
    os.environ.setdefault("TEXTUAL_FPS", "240")
    _import_httpx_without_extras()
    yield
    # What is loaded by now stays for good; scanning it again and again would delay keys.
    gc.freeze()
    gc.set_threshold(10_000)
    # Textual writes to the terminal from a thread, which would wait 5 ms for each of its turns.
    sys.setswitchinterval(0.001)
