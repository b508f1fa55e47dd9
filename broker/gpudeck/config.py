"""Reads config.toml. Each part of gpudeck checks its own tables against its own model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.text import decode_text

if TYPE_CHECKING:
    from pydantic import BaseModel

M = TypeVar("M", bound="BaseModel")

BROKER_TABLES = ("broker", "scheduling", "projects", "profiles", "notify", "limits", "idle")
_KEYS: dict[str, type] = {
    "url": str,
    "token": str,
    "ca_file": str,
    "never_send_env": list,
    **dict.fromkeys((*BROKER_TABLES, "agent"), dict),
}
_KINDS: dict[type, str] = {str: "text in quotes", list: 'a list like ["A"]', dict: "a [table]"}


@dataclass(frozen=True)
class ConfigFile:
    """The parsed config file, with its text, so that an error can name a line."""

    path: Path
    text: str
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and check the file's top level. A missing file counts as an empty one."""
        config = cls.parse(path)
        config._check_top_level()
        return config

    @classmethod
    def parse(cls, path: Path) -> Self:
        """Read any TOML file that a user wrote, without checking its keys."""
        try:
            text = re.sub(r"\r\n?", "\n", decode_text(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return cls(path, "", {})
        except OSError as error:
            raise GpudeckError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise GpudeckError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
        import tomllib  # only now, since every command looks for the file and many find none

        try:
            return cls(path, text, tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise GpudeckError(f"{path} is not valid TOML: {error}{_hint(text, error)}.") from None

    def table(self, model: type[M], *keys: str) -> M:
        """Return the table at `keys` as a `model`, or raise an error with the line and the key."""
        from pydantic import ValidationError

        from gpudeck.models.validation import describe_fault, field_path

        values = self.values
        for key in keys:
            values = values.get(key, {})
        try:
            return model.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            text = f"in [{'.'.join(keys)}]: {describe_fault(model, fault)}"
            raise self.fault([*keys, *field_path(fault)], text) from None

    def fault(self, keys: Sequence[str], text: str) -> GpudeckError:
        """Build an error that points to the line where `keys` is set."""
        return GpudeckError(f"{self.path}, line {self._line_of(keys)}, {text}")

    def _check_top_level(self) -> None:
        for key, value in self.values.items():
            if key not in _KEYS:
                raise self.fault([key], f"has no setting {key!r}{did_you_mean(key, _KEYS)}.")
            texts = not isinstance(value, list) or all(isinstance(item, str) for item in value)
            if not isinstance(value, _KEYS[key]) or not texts:
                raise self.fault([key], f"{key} must be {_KINDS[_KEYS[key]]}.")

    def _line_of(self, keys: Sequence[str]) -> int:
        """Find the line that sets the most of `keys`, since tomllib keeps no positions."""
        table: list[str] = []
        best = (0, 0, -1)
        for number, line in enumerate(self.text.split("\n"), 1):
            if header := re.match(r"\s*\[+([^\]]+)\]", line):
                found = table = _split_key(header[1])
            elif assignment := re.match(r"\s*([^#=]+)=", line):
                found = table + _split_key(assignment[1])
            else:
                continue
            shared = min(len(found), len(keys))
            if found[:shared] == list(keys[:shared]):
                best = max(best, (shared, -len(found), -number))
        return -best[2]


def _split_key(text: str) -> list[str]:
    return [part.strip("\"'") for part in re.findall(r"\"[^\"]*\"|'[^']*'|[^.\s]+", text)]


def _hint(text: str, error: ValueError) -> str:
    """Suggest a fix for the usual mistakes in a line that was pasted from a chat or a document."""
    place = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if any(quote in line for quote in "“”‘’"):
        return '; use straight quotes (")'
    if odd := next((c for c in line if not c.isprintable() and c != "\t"), None):
        return f"; that line has an invisible character (U+{ord(odd):04X}), so type it again"
    if line.startswith("```"):
        return "; delete the ``` lines"
    key = re.match(r"\s*([\w.-]+)\s*=", line)
    return f"; check the value of {key[1]}, and put text, sizes and times in quotes" if key else ""
