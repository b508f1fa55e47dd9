"""What the submit form remembers: drafts while the cockpit runs; commands and folders on disk."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, write_private
from gpudeck_tui.feed import Feed
from gpudeck_tui.submit.fields import FieldTexts

_COMMANDS_KEPT = 200
_MAX_COMMAND_LENGTH = 4096
_drafts: WeakKeyDictionary[Feed, dict[str, FormDraft]] = WeakKeyDictionary()


@dataclass
class FormDraft:
    """What the user has typed into one form and not yet submitted."""

    texts: dict[str, str] = field(default_factory=dict)
    _sent: tuple[FieldTexts, str] | None = None

    def idempotency_key(self) -> str:
        """Return the key to submit with.

        The key stays the same until a field changes, so that trying again after an outage makes one
        job.
        """
        if not self._sent or self._sent[0] != self.texts:
            self._sent = dict(self.texts), os.urandom(16).hex()
        return self._sent[1]


def drafts_of(feed: Feed) -> dict[str, FormDraft]:
    """Return a cockpit's drafts by form title. None is saved: a variable may be a secret."""
    return _drafts.setdefault(feed, {})


class _SavedForm(BaseModel):
    """The format of the saved file."""

    format: Literal[1] = 1
    commands: list[str] = []
    folders: dict[str, dict[str, str]] = {}


class FormHistory:
    """Saves the earlier commands and the choice of folder.

    This is a convenience, so a file that cannot be read or written is ignored.
    """

    def __init__(self, home: Home, broker: str) -> None:
        self._path = home.state_dir / "cockpit" / "form.json"
        self._broker = broker

    def commands(self) -> list[str]:
        """Return the earlier commands, the latest first."""
        return self._load().commands

    def add_command(self, line: str) -> None:
        """Put a command first in the history, unless the command is very long."""
        if len(line) <= _MAX_COMMAND_LENGTH:
            stored = self._load()
            stored.commands = list(dict.fromkeys([line, *stored.commands]))[:_COMMANDS_KEPT]
            self._save(stored)

    def folder_choice(self) -> dict[str, str]:
        """Return the fix last chosen because this broker's workers lacked the folder."""
        return self._load().folders.get(self._broker, {})

    def choose_folder(self, texts: FieldTexts) -> None:
        stored = self._load()
        stored.folders[self._broker] = dict(texts)
        self._save(stored)

    def _load(self) -> _SavedForm:
        try:
            return _SavedForm.model_validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            return _SavedForm()

    def _save(self, stored: _SavedForm) -> None:
        with suppress(OSError, ValueError, GpudeckError):
            write_private(self._path, stored.model_dump_json())
