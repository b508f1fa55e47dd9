"""Locates the folders in which this process keeps its config and its state."""

import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpudeck.errors import GpudeckError

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "afs", "9p")
_NETWORK_FUSE = ("fuse.sshfs", "fuse.glusterfs", "fuse.ceph", "fuse.juicefs", "wekafs", "panfs")


@dataclass(frozen=True)
class Home:
    """The config folder and the state folder of one user on one host."""

    config_dir: Path
    state_dir: Path

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Use one folder for both, as `GPUDECK_HOME` does."""
        folder = folder.expanduser().absolute()
        return cls(folder, folder)

    @classmethod
    def find(cls) -> Self:
        """Use `GPUDECK_HOME` if it is set, and otherwise the platform's usual folders."""
        if chosen := os.environ.get("GPUDECK_HOME"):
            return cls.at(Path(chosen))
        import platformdirs

        # Labs share home folders, so state is kept per host and off the network.
        state = platformdirs.user_state_path("gpudeck") / host_name()
        if on_network_file_system(state):
            state = _own_folder(Path(f"/var/tmp/gpudeck-{os.getuid()}"))
        return cls(platformdirs.user_config_path("gpudeck"), state)

    @property
    def config_file(self) -> Path:
        return self.config_dir / "config.toml"

    @property
    def broker_dir(self) -> Path:
        return self.state_dir / "broker"

    @property
    def admin_token_file(self) -> Path:
        return self.broker_dir / "admin.token"

    @property
    def address_file(self) -> Path:
        """JSON with the `url` and `pid` of the broker that last listened for this home."""
        return self.broker_dir / "address.json"


def host_name() -> str:
    """Return this machine's name without its domain."""
    return socket.gethostname().split(".")[0] or "localhost"


def on_network_file_system(path: Path, mounts: Path = Path("/proc/mounts")) -> bool:
    """Tell whether a path lies on a network mount, where SQLite and locks are unsafe."""
    try:
        table = [line.split() for line in mounts.read_text(errors="replace").splitlines()]
    except OSError:
        return False
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in table}
    real = path.resolve()
    kind = next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), "")
    return kind.startswith(_NETWORK_FILE_SYSTEMS + _NETWORK_FUSE)


def private_folder(path: Path) -> Path:
    """Make a folder, and any missing ones above it, for this user alone."""
    try:
        for folder in reversed([path, *path.parents]):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise GpudeckError(
            f"Cannot make the folder {path} ({error.strerror}); set GPUDECK_HOME to another."
        ) from None
    return path


def write_private(path: Path, text: str) -> None:
    """Replace a file atomically with one that only this user can read."""
    private_folder(path.parent)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(draft, flags, 0o600), "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _own_folder(path: Path) -> Path:
    """Make a folder in a place that others can write to, and check the folder's owner."""
    found = private_folder(path).lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise GpudeckError(f"{path} belongs to another user; set GPUDECK_HOME to a local folder.")
    return path
