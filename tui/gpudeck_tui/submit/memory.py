"""What the form remembers: drafts while the cockpit runs, commands and folders for good."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, write_private
from gpudeck_tui.feed import Feed
from gpudeck_tui.submit.fields import Texts

_COMMANDS_KEPT = 200
_LONGEST_KEPT = 4096


@dataclass
class Draft:
    texts: dict[str, str] = field(default_factory=dict)
    _sent: tuple[Texts, str] | None = None

    def key(self) -> str:
        """The same until a field changes, so that trying again after an outage makes one job."""
        if not self._sent or self._sent[0] != self.texts:
            self._sent = dict(self.texts), os.urandom(16).hex()
        return self._sent[1]


_drafts: WeakKeyDictionary[Feed, dict[str, Draft]] = WeakKeyDictionary()


def drafts(feed: Feed) -> dict[str, Draft]:
    """By the form's title. Never on disk, since a variable may be a secret."""
    return _drafts.setdefault(feed, {})


class _Stored(BaseModel):
    format: Literal[1] = 1
    commands: list[str] = []
    folders: dict[str, dict[str, str]] = {}


class Memory:
    """A convenience: a file that cannot be read or written is done without."""

    def __init__(self, home: Home, broker: str) -> None:
        self._path = home.state_dir / "cockpit" / "form.json"
        self._broker = broker

    def commands(self) -> list[str]:
        """The latest first."""
        return self._load().commands

    def add_command(self, line: str) -> None:
        if len(line) <= _LONGEST_KEPT:
            stored = self._load()
            stored.commands = list(dict.fromkeys([line, *stored.commands]))[:_COMMANDS_KEPT]
            self._save(stored)

    def folder_choice(self) -> dict[str, str]:
        """The texts of the offer last taken because this broker's workers lacked the folder."""
        return self._load().folders.get(self._broker, {})

    def choose_folder(self, texts: Texts) -> None:
        stored = self._load()
        stored.folders[self._broker] = dict(texts)
        self._save(stored)

    def _load(self) -> _Stored:
        try:
            return _Stored.model_validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            return _Stored()

    def _save(self, stored: _Stored) -> None:
        with suppress(OSError, ValueError, GpudeckError):
            write_private(self._path, stored.model_dump_json())
