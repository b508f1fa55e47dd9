"""Hands the user's terminal to `gpudeck attach` or `gpudeck exec`, and takes it back afterwards."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from textual.app import App, SuspendNotSupported

from gpudeck.connection import Connection

_CTRL_C_CODE = 128 + signal.SIGINT


def run_in_terminal(app: App[Any], connection: Connection, banner: str, *words: str) -> None:
    """Suspend the cockpit while a `gpudeck` command runs in its place.

    After a failure the cockpit waits for a key, or its return would hide the message.
    """
    settings = {
        "GPUDECK_URL": ",".join(connection.urls),
        "GPUDECK_TOKEN": connection.token or "",
        "GPUDECK_CA_FILE": connection.ca_file or "",
    }
    try:
        with app.suspend():
            # Ctrl+C reaches both processes while the command waits, and is for the command alone.
            handler = signal.signal(signal.SIGINT, lambda *_: None)
            try:
                _run(banner, words, os.environ | settings)
            finally:
                signal.signal(signal.SIGINT, handler)
    except SuspendNotSupported:
        app.notify(f"The cockpit cannot hand over this terminal; run `gpudeck {' '.join(words)}`.")


def _run(banner: str, words: tuple[str, ...], env: dict[str, str]) -> None:
    with suppress(OSError):
        os.write(1, f"{banner}\n".encode())
        code = subprocess.call([sys.executable, "-P", "-m", "gpudeck_cli", *words], env=env)
        if code not in (0, _CTRL_C_CODE):
            os.write(1, f"Exit code {code}. Enter returns to the cockpit. ".encode())
            os.read(0, 4096)
