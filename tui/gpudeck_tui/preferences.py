"""The cockpit's saved preferences. A file that cannot be read or written is ignored."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, write_private


class Preferences(msgspec.Struct):
    """The display choices that last from one run to the next."""

    format: Literal[1] = 1
    theme: Literal["dark", "light"] | None = None
    clock_times: bool = False
    wrap: bool = False


def load_preferences(home: Home) -> Preferences:
    try:
        return msgspec.json.decode(_path(home).read_bytes(), type=Preferences)
    except (OSError, ValueError):
        return Preferences()


def save_preferences(home: Home, preferences: Preferences) -> None:
    with suppress(OSError, GpudeckError):
        write_private(_path(home), msgspec.json.encode(preferences).decode())


def _path(home: Home) -> Path:
    return home.state_dir / "cockpit" / "view.json"
