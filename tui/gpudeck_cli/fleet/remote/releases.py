"""Each build has a virtual environment of its own, so an upgrade changes no file that a running
job's supervisor uses."""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpudeck.errors import GpudeckError

_TRIAL = "import gpudeck_agent.main, gpudeck_cli.main, gpudeck_cli.service.running"
_CHECK = """
import pathlib, sys
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_agent.settings import AgentSettings
try:
    AgentSettings.read(Home.at(pathlib.Path(sys.argv[1])))
except GpudeckError as error:
    sys.exit(str(error))
"""


@dataclass(frozen=True)
class Release:
    folder: Path

    @classmethod
    def of(cls, releases: Path, build: str) -> Self:
        python = f"{os.path.realpath(sys.executable)} {sys.version}".encode()
        return cls(releases / f"{build}-{hashlib.sha256(python).hexdigest()[:4]}")

    @property
    def python(self) -> str:
        return str(self.folder / "bin" / "python")

    @property
    def is_ready(self) -> bool:
        return (self.folder / "ready").exists()

    def begin(self) -> None:
        # Without pip, which Debian and Ubuntu leave out of their Pythons.
        venv.create(self.folder, clear=True, symlinks=True, with_pip=False)

    def unpack(self, wheel: bytes) -> None:
        bases = {"base": str(self.folder), "platbase": str(self.folder)}
        with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
            archive.extractall(sysconfig.get_path("purelib", "venv", bases))

    def fetch_missing(self, own_wheel: Path, pins: Sequence[str]) -> None:
        """From the host's own package index: the same versions, or else ones that fit."""
        constraints = self.folder / "pins.txt"
        constraints.write_text("\n".join(pins))
        command = [*self._installer(), str(own_wheel)]
        if _fault([*command, "--constraint", "pins.txt"], self.folder) and (
            fault := _fault(command, self.folder)
        ):
            raise GpudeckError(
                f"Some libraries must come from its package index, which failed ({fault}); mend "
                "that, or name with --python a Python of the same version as this one."
            )

    def finish(self) -> None:
        if fault := _fault([self.python, "-I", "-c", _TRIAL], self.folder):
            raise GpudeckError(f"This build does not run there ({fault}); try another --python.")
        (self.folder / "ready").touch()

    def fault_in_settings(self, home: Path) -> str | None:
        return _fault([self.python, "-I", "-c", _CHECK, str(home)], self.folder)

    def _installer(self) -> list[str]:
        if not _fault([self.python, "-m", "ensurepip"], self.folder):
            return [self.python, "-m", "pip", "install", "--quiet", "--retries", "1"]
        if uv := shutil.which("uv") or shutil.which("uv", path=Path.home() / ".local/bin"):
            return [uv, "pip", "install", "--quiet", "--python", self.python]
        return [sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet"]


def prune(releases: Path, keep: Collection[Release]) -> None:
    """Leaves also those that a process runs from."""
    commands = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            commands.append(path.read_bytes())
    for folder in releases.iterdir() if commands else ():
        in_use = any(os.fsencode(folder) in command for command in commands)
        if not in_use and Release(folder) not in keep:
            (folder / "ready").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _fault(command: Sequence[str], folder: Path) -> str | None:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    lines = [line for line in done.stderr.splitlines() if line.strip() and "[notice]" not in line]
    return (lines or [f"code {done.returncode}"])[-1].rstrip(".") if done.returncode else None
