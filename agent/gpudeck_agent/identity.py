"""Who this agent is, and its sole right to its state folder."""

import fcntl
import os
from pathlib import Path
from typing import TypedDict

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder, write_private


class Identity(TypedDict):
    host: str
    agent_id: str
    instance: str


def state_folder(home: Home, name: str) -> Path:
    return home.state_dir / "agents" / name


def claim_identity(folder: Path, name: str) -> Identity:
    """The lock lasts as long as this process."""
    record = private_folder(folder) / "id"
    try:
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (record.exists() and record.read_bytes().strip().isalnum()):
            write_private(record, _random())
        return Identity(host=name, agent_id=record.read_text().strip(), instance=_random())
    except BlockingIOError:
        raise GpudeckError(
            f"An agent named {name!r} already runs from {folder}; stop it first, or give this one "
            "another name with --name."
        ) from None
    except OSError as error:
        raise GpudeckError(
            f"Cannot write to {folder} ({error.strerror}); make room, or set GPUDECK_HOME."
        ) from None


def _random() -> str:
    return os.urandom(12).hex()
