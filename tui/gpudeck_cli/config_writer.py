"""Changes settings in config.toml, and keeps the rest of the file as the user wrote it."""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit

from gpudeck.config import ConfigFile
from gpudeck.home import write_private


def save_settings(path: Path, settings: Mapping[str, Any]) -> None:
    """Write `settings` into the config file at `path`.

    A value of None removes a setting, and a mapping is merged into the table of its name.
    """
    document = tomlkit.parse(ConfigFile.read(path).text)
    _merge(document, settings)
    # A link into the user's dotfiles stays a link.
    write_private(path.resolve(), tomlkit.dumps(document))


def _merge(table: MutableMapping[str, Any], settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if value is None:
            table.pop(key, None)
        elif isinstance(value, Mapping) and key in table:
            _merge(table[key], value)
        elif value != {}:
            table[key] = value
