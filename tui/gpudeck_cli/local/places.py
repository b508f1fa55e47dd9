"""The files of the local set-up, and what they say is running."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from gpudeck.home import Home, private_folder
from gpudeck_cli.local.claim import Claim

Role = Literal["broker", "agent"]


def folder(home: Home) -> Path:
    return home.state_dir / "local"


def claim(home: Home, role: Role) -> Claim:
    return Claim(folder(home) / f"{role}.lock")


def log_file(home: Home, role: Role) -> Path:
    return folder(home) / f"{role}.log"


@contextmanager
def alone(home: Home) -> Iterator[None]:
    """One command at a time starts or stops things; the others wait, and then find it done."""
    with (private_folder(folder(home)) / "setup.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def broker_runs(home: Home) -> bool:
    """Whether any broker has this home, be it ours or one started by hand."""
    return _is_locked(home.broker_dir / "lock")


def agent_runs(home: Home, name: str) -> bool:
    """Whether any agent of this name has this home."""
    return _is_locked(home.state_dir / "agents" / name / "lock")


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged, since all that it holds can be made again."""
    try:
        record = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
