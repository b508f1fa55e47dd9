"""This build of gpudeck: its own code, and the very libraries that it runs on."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from typing import Self

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpudeck.errors import GpudeckError
from gpudeck.version import __version__
from gpudeck_cli.fleet.wheels import Wheel

# All that `remote` imports. They are pure Python, so a host runs them from the wheels.
_STARTERS = ("packaging", "platformdirs", "tomlkit")


@dataclass(frozen=True)
class Build:
    own: Wheel
    libraries: tuple[Wheel, ...]

    @classmethod
    def running(cls) -> Self:
        own = _installed("gpudeck")
        libraries = {each.name: each for each in _needed_by(own, "", set())}
        wheels = (Wheel.of(libraries[name]) for name in sorted(libraries))
        return cls(Wheel.of_gpudeck(own), tuple(wheels))

    @property
    def starters(self) -> list[Wheel]:
        wheels = [self.own, *(wheel for wheel in self.libraries if wheel.name in _STARTERS)]
        if unpackable := [wheel.name for wheel in wheels if not (wheel.tags and wheel.files)]:
            raise GpudeckError(
                f"{unpackable[0]} was not installed from a wheel, so it cannot be sent; install "
                "gpudeck in a virtual environment of its own."
            )
        return wheels

    @property
    def pins(self) -> list[str]:
        return [f"{wheel.name}=={wheel.version}" for wheel in self.libraries]

    @property
    def name(self) -> str:
        """It changes with any byte of gpudeck and any version of a library."""
        digest = hashlib.sha256(self.own.data + " ".join(self.pins).encode())
        return f"{__version__}-{digest.hexdigest()[:10]}"


def _needed_by(
    user: Distribution, extra: str, seen: set[tuple[str, str]]
) -> Iterator[Distribution]:
    for need in map(Requirement, user.requires or ()):
        if need.marker and not need.marker.evaluate({"extra": extra}):
            continue
        for wanted in ("", *need.extras):
            if (key := (canonicalize_name(need.name), wanted)) not in seen:
                seen.add(key)
                yield (library := _installed(need.name))
                yield from _needed_by(library, wanted, seen)


def _installed(name: str) -> Distribution:
    try:
        return distribution(name)
    except PackageNotFoundError:
        raise GpudeckError(f"{name} is not installed here; install gpudeck again.") from None
