"""The builds that are installed on a host.

Each build has a virtual environment of its own, so an upgrade changes no file that a running job's
supervisor uses.
"""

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

_IMPORT_CHECK = "import gpudeck_agent.main, gpudeck_cli.main, gpudeck_cli.service.run"
_SETTINGS_CHECK = """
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
    """The virtual environment of one build under one Python."""

    folder: Path

    @classmethod
    def for_build(cls, releases: Path, build: str) -> Self:
        """Return the release of `build` for this interpreter, in the folder `releases`."""
        python = f"{os.path.realpath(sys.executable)} {sys.version}".encode()
        return cls(releases / f"{build}-{hashlib.sha256(python).hexdigest()[:4]}")

    @property
    def python(self) -> str:
        return str(self.folder / "bin" / "python")

    @property
    def is_ready(self) -> bool:
        """Whether the release was installed to the end and passed `verify`."""
        return (self.folder / "ready").exists()

    def create(self) -> None:
        """Create the empty environment, replacing any that was left half installed."""
        # Without pip, which Debian and Ubuntu leave out of their Pythons.
        venv.create(self.folder, clear=True, symlinks=True, with_pip=False)

    def unpack(self, wheel: bytes) -> None:
        """Install a wheel by unpacking it into the environment."""
        bases = {"base": str(self.folder), "platbase": str(self.folder)}
        with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
            archive.extractall(sysconfig.get_path("purelib", "venv", bases))

    def fetch_missing(self, own_wheel: Path, pins: Sequence[str]) -> None:
        """Install the missing libraries from the host's own package index.

        The versions in `pins` are tried first, and then any that gpudeck accepts.
        """
        constraints = self.folder / "pins.txt"
        constraints.write_text("\n".join(pins))
        command = [*self._pip_command(), str(own_wheel)]
        if not _run_for_error([*command, "--constraint", "pins.txt"], self.folder):
            return
        error = _run_for_error(command, self.folder)
        if error:
            raise GpudeckError(
                "Some libraries must be installed from the host's package index, and that failed "
                f"({error}); fix the index, or use --python to choose a Python of the same "
                "version as the one here."
            )

    def verify(self) -> None:
        """Check that the build can be imported, and mark the release as ready."""
        error = _run_for_error([self.python, "-I", "-c", _IMPORT_CHECK], self.folder)
        if error:
            raise GpudeckError(
                f"This build does not run on the host ({error}); try another --python."
            )
        (self.folder / "ready").touch()

    def settings_error(self, home: Path) -> str | None:
        """Return what this release's agent would object to in the config of `home`, if anything."""
        return _run_for_error([self.python, "-I", "-c", _SETTINGS_CHECK, str(home)], self.folder)

    def _pip_command(self) -> list[str]:
        """Return a command that installs into the release: its own pip, uv, or the host's pip."""
        if not _run_for_error([self.python, "-m", "ensurepip"], self.folder):
            return [self.python, "-m", "pip", "install", "--quiet", "--retries", "1"]
        uv = shutil.which("uv") or shutil.which("uv", path=Path.home() / ".local/bin")
        if uv:
            return [uv, "pip", "install", "--quiet", "--python", self.python]
        return [sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet"]


def prune(releases: Path, keep: Collection[Release]) -> None:
    """Delete the releases that are not in `keep` and that no process runs from."""
    commands = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            commands.append(path.read_bytes())
    if not commands:  # without /proc, any release may be in use
        return
    for folder in releases.iterdir():
        in_use = any(os.fsencode(folder) in command for command in commands)
        if not in_use and Release(folder) not in keep:
            (folder / "ready").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _run_for_error(command: Sequence[str], folder: Path) -> str | None:
    """Run a command in `folder`, and return its last error line on failure, or else None."""
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode == 0:
        return None
    lines = [line for line in done.stderr.splitlines() if line.strip() and "[notice]" not in line]
    return lines[-1].rstrip(".") if lines else f"code {done.returncode}"
