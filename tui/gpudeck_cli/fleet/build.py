"""Packs the running gpudeck and its libraries as wheels again, for a host to install.

Sending what is installed here gives every host exactly the same code, and needs no package index on
either side.
"""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email import message_from_string
from functools import cached_property
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name

from gpudeck.errors import GpudeckError
from gpudeck.version import __version__

PACKAGES = (
    "gpudeck",
    "gpudeck_agent",
    "gpudeck_broker",
    "gpudeck_cli",
    "gpudeck_mcp",
    "gpudeck_slurm",
    "gpudeck_tui",
)

# Files of a .dist-info folder that an installer wrote, and that the original wheel did not have.
_INSTALLER_FILES = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")
# All that `remote` imports. They are pure Python, so a host runs them from the wheels.
_BOOTSTRAP_LIBRARIES = ("packaging", "platformdirs", "tomlkit", "webencodings")


@dataclass(frozen=True)
class Wheel:
    """An installed distribution, which can be packed as a wheel."""

    name: str
    version: str
    tags: tuple[str, ...]
    pythons: str
    """The Python versions that it supports, as in Requires-Python."""
    files: Mapping[str, Path]
    """Each file on this machine, by its name in the wheel."""

    @classmethod
    def from_installed(cls, installed: Distribution) -> Self:
        """Describe a distribution from the metadata that its installer left."""
        tags = message_from_string(installed.read_text("WHEEL") or "").get_all("Tag", [])
        files = {
            file.as_posix(): Path(file.locate())
            for file in installed.files or ()
            if file.parts[0] != ".." and _belongs_in_wheel(Path(file))
        }
        name = canonicalize_name(installed.name).replace("-", "_")
        pythons = (installed.metadata.get_all("Requires-Python") or [""])[0]
        return cls(name, installed.version, tuple(tags), pythons, files)

    @classmethod
    def of_gpudeck(cls, installed: Distribution) -> Self:
        """Describe the running gpudeck, whether in a checkout or in site-packages."""
        listed = cls.from_installed(installed)
        files = {name: path for name, path in listed.files.items() if ".dist-info/" in name}
        return cls(
            listed.name, listed.version, listed.tags, listed.pythons, files | dict(_own_files())
        )

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{self.tags[0]}.whl"

    def fits(self, tags: frozenset[str], python: str) -> bool:
        """Return whether the wheel runs on a host with these wheel tags and this Python version.

        A wheel with a plain `linux_` tag never does: it was compiled on this machine, and may need
        libraries that only this machine has.
        """
        own = [tag for text in self.tags for tag in parse_tag(text)]
        portable = {str(tag) for tag in own if not tag.platform.startswith("linux_")}
        return (
            bool(portable & tags and self.files)
            and SpecifierSet(self.pythons).contains(python, prereleases=True)
            and all(path.is_file() for path in self.files.values())
        )

    @cached_property
    def data(self) -> bytes:
        """The wheel's bytes. The same files always give the same bytes."""
        packed = io.BytesIO()
        record = io.StringIO()
        rows = csv.writer(record, lineterminator="\n")
        metadata = min(
            (name for name in self.files if name.endswith(".dist-info/METADATA")), key=len
        )
        record_name = metadata.removesuffix("METADATA") + "RECORD"
        with zipfile.ZipFile(packed, "w") as archive:
            for name, path in sorted(self.files.items()):
                content = path.read_bytes()
                _add_to_archive(archive, name, content)
                digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
                rows.writerow([name, f"sha256={digest.decode()}", len(content)])
            rows.writerow([record_name, "", ""])
            _add_to_archive(archive, record_name, record.getvalue().encode())
        return packed.getvalue()


@dataclass(frozen=True)
class Build:
    """One build of gpudeck: its own code, and the exact versions of its libraries."""

    own: Wheel
    libraries: tuple[Wheel, ...]

    @classmethod
    def running(cls) -> Self:
        """Return the build that this process runs."""
        own = _installed("gpudeck")
        libraries = {library.name: library for library in _dependencies(own, "", set())}
        wheels = (Wheel.from_installed(libraries[name]) for name in sorted(libraries))
        return cls(Wheel.of_gpudeck(own), tuple(wheels))

    @property
    def bootstrap_wheels(self) -> list[Wheel]:
        """The wheels that the remote installer runs from, before anything is installed."""
        wheels = [
            self.own,
            *(wheel for wheel in self.libraries if wheel.name in _BOOTSTRAP_LIBRARIES),
        ]
        unpackable = [wheel.name for wheel in wheels if not (wheel.tags and wheel.files)]
        if unpackable:
            raise GpudeckError(
                f"{unpackable[0]} was not installed from a wheel, so it cannot be sent; install "
                "gpudeck in a virtual environment of its own."
            )
        return wheels

    @property
    def pins(self) -> list[str]:
        """The libraries' exact versions, as constraints for pip."""
        return [f"{wheel.name}=={wheel.version}" for wheel in self.libraries]

    @property
    def name(self) -> str:
        """The version, with a hash of gpudeck's code and of its libraries' versions."""
        digest = hashlib.sha256(self.own.data + " ".join(self.pins).encode())
        return f"{__version__}-{digest.hexdigest()[:10]}"


def _dependencies(
    dependent: Distribution, extra: str, seen: set[tuple[str, str]]
) -> Iterator[Distribution]:
    """Yield what `dependent` needs with the given extra, directly or not.

    `seen` collects the pairs of a name and an extra that have been visited.
    """
    for requirement in map(Requirement, dependent.requires or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        for wanted in ("", *requirement.extras):
            key = (canonicalize_name(requirement.name), wanted)
            if key not in seen:
                seen.add(key)
                library = _installed(requirement.name)
                yield library
                yield from _dependencies(library, wanted, seen)


def _installed(name: str) -> Distribution:
    try:
        return distribution(name)
    except PackageNotFoundError:
        raise GpudeckError(f"{name} is not installed here; install gpudeck again.") from None


def _own_files() -> Iterator[tuple[str, Path]]:
    """Yield each file of gpudeck's packages, with its name in the wheel."""
    for package in PACKAGES:
        spec = find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for path in folder.rglob("*"):
            name = path.relative_to(folder.parent)
            if path.is_file() and _belongs_in_wheel(name) and not path.name.startswith("."):
                yield name.as_posix(), path


def _belongs_in_wheel(name: Path) -> bool:
    if name.parent.suffix == ".dist-info":
        return name.name not in _INSTALLER_FILES and not name.name.startswith("uv_")
    return "__pycache__" not in name.parts


def _add_to_archive(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    """Add a file with a fixed date and mode, so that the archive is reproducible."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o100644 << 16
    archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
