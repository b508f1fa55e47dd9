"""Makes a wheel again from what is installed."""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email import message_from_string
from functools import cached_property
from importlib.metadata import Distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name

PACKAGES = (
    "gpudeck",
    "gpudeck_agent",
    "gpudeck_broker",
    "gpudeck_cli",
    "gpudeck_mcp",
    "gpudeck_tui",
)

_OF_THE_INSTALLER = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    tags: tuple[str, ...]
    pythons: str
    files: Mapping[str, Path]

    @classmethod
    def of(cls, installed: Distribution) -> Self:
        tags = message_from_string(installed.read_text("WHEEL") or "").get_all("Tag", [])
        files = {
            file.as_posix(): Path(file.locate())
            for file in installed.files or ()
            if file.parts[0] != ".." and _belongs(Path(file))
        }
        name = canonicalize_name(installed.name).replace("-", "_")
        pythons = (installed.metadata.get_all("Requires-Python") or [""])[0]
        return cls(name, installed.version, tuple(tags), pythons, files)

    @classmethod
    def of_gpudeck(cls, installed: Distribution) -> Self:
        """The code that is running, be it in a checkout or in site-packages."""
        listed = cls.of(installed)
        files = {name: path for name, path in listed.files.items() if ".dist-info/" in name}
        return cls(listed.name, listed.version, listed.tags, listed.pythons, files | dict(_code()))

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{self.tags[0]}.whl"

    def fits(self, tags: frozenset[str], python: str) -> bool:
        """What was compiled on this machine may need libraries that only it has."""
        own = (tag for text in self.tags for tag in parse_tag(text))
        portable = {str(tag) for tag in own if not tag.platform.startswith("linux_")}
        return (
            bool(portable & tags and self.files)
            and SpecifierSet(self.pythons).contains(python, prereleases=True)
            and all(path.is_file() for path in self.files.values())
        )

    @cached_property
    def data(self) -> bytes:
        """The same files always give the same bytes."""
        packed, record = io.BytesIO(), io.StringIO()
        rows = csv.writer(record, lineterminator="\n")
        metadata = min((n for n in self.files if n.endswith(".dist-info/METADATA")), key=len)
        record_name = metadata.removesuffix("METADATA") + "RECORD"
        with zipfile.ZipFile(packed, "w") as archive:
            for name, path in sorted(self.files.items()):
                content = path.read_bytes()
                _add(archive, name, content)
                digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
                rows.writerow([name, f"sha256={digest.decode()}", len(content)])
            rows.writerow([record_name, "", ""])
            _add(archive, record_name, record.getvalue().encode())
        return packed.getvalue()


def _code() -> Iterator[tuple[str, Path]]:
    for package in PACKAGES:
        spec = find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for path in folder.rglob("*"):
            name = path.relative_to(folder.parent)
            if path.is_file() and _belongs(name) and not path.name.startswith("."):
                yield name.as_posix(), path


def _belongs(name: Path) -> bool:
    if name.parent.suffix == ".dist-info":
        return name.name not in _OF_THE_INSTALLER and not name.name.startswith("uv_")
    return "__pycache__" not in name.parts


def _add(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o100644 << 16
    archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
