"""The checks and preparations at the start of an agent with `--run-as-owner`."""

import os
import stat
import sys
from pathlib import Path

from gpudeck.config import ConfigFile
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.root_owned import find_not_root_owned, python_paths
from gpudeck_agent.settings import AgentSettings
from gpudeck_agent.supervisor.privileges import NOBODY, try_as


def check_root_agent(home: Home, settings: AgentSettings, *, uses_slurm: bool) -> None:
    """Raise an error unless this process can run jobs as their owners, and safely so."""
    if sys.platform != "linux":
        raise GpudeckError("Jobs can run as their owners only on Linux; leave out --run-as-owner.")
    if os.getuid() != 0 or os.geteuid() != 0:
        raise GpudeckError(
            "Only root can run jobs as their owners; set that up with `gpudeck service install "
            "agent --run-as-owner`, which uses sudo."
        )
    if uses_slurm:
        raise GpudeckError(
            "A Slurm worker submits as one account; leave out --run-as-owner or --slurm."
        )
    own = [home.config_file, home.state_dir, Path(settings.jobs_dir).expanduser()]
    unsafe = find_not_root_owned([*python_paths(), *own])
    if unsafe:
        raise GpudeckError(
            f"Someone other than root can change {unsafe}, and could use that to become root "
            "through this agent; make it writable only by root, or use `gpudeck service install "
            "agent --run-as-owner`."
        )
    config = home.config_file
    has_token = "token" in ConfigFile.read(config).values
    if has_token and try_as(NOBODY, lambda: os.access(config, os.R_OK)):
        raise GpudeckError(f"Jobs could read the agent's token in {config}; `chmod 600` that file.")


def make_jobs_root(settings: AgentSettings, name: str) -> Path:
    """Return the parent of each account's folder, which users may enter but not list."""
    root = Path(settings.jobs_dir).expanduser().absolute() / name
    _make_reachable(root, 0o711, "jobs_dir")
    return root


def make_tmp_root(settings: AgentSettings) -> str:
    """Return the folder in which every account can make its jobs' temporary folders."""
    root = Path(settings.tmp_dir or "/tmp").expanduser().absolute()
    _make_reachable(root, 0o1777, "tmp_dir")
    if stat.S_IMODE(root.stat().st_mode) & 0o1003 != 0o1003:
        raise GpudeckError(f"Every user must be able to write to tmp_dir; `chmod 1777 {root}`.")
    return str(root)


def _make_reachable(path: Path, mode: int, setting: str) -> None:
    """Make a folder if necessary, and check that every user can reach the folder."""
    for folder in reversed([path, *path.parents]):
        try:
            if not folder.is_dir():
                folder.mkdir()
                folder.chmod(mode if folder == path else 0o711)
        except OSError as error:
            raise GpudeckError(
                f"Cannot make the folder {folder} ({error.strerror}); set another {setting} in "
                "[agent]."
            ) from None
        if not folder.stat().st_mode & stat.S_IXOTH:
            raise GpudeckError(
                f"Users cannot enter {folder}, so their jobs could not reach {path}; set another "
                f"{setting} in [agent]."
            )
