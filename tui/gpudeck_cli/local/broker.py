"""Starts this home's broker."""

import os
import time
from urllib.parse import urlsplit

from gpudeck.config import ConfigFile
from gpudeck.connection import local_url
from gpudeck.home import Home, write_private
from gpudeck_cli.local import places

_HAND_STARTED_PATIENCE_S = 15


def start(home: Home) -> None:
    from gpudeck_cli.local.launch import Launch

    # Only a first start takes the admin token from this shell. Later it may hold a user's.
    if (token := os.environ.get("GPUDECK_TOKEN")) and not home.admin_token_file.exists():
        write_private(home.admin_token_file, f"{token.strip()}\n")
    # After a reboot the new broker could have the old one's pid, so the time must differ too.
    stale = _address_time(home)
    with Launch(home, "broker") as launch:
        launch.begin(port=last_port(home), or_any_port=True)
        launch.wait_until(lambda: _address_time(home) != stale and _pid(home) == launch.process.pid)


def await_address(home: Home, pid: int | None) -> None:
    """A broker that someone else started may not be listening yet."""
    deadline = time.monotonic() + _HAND_STARTED_PATIENCE_S
    while not (_pid(home) == pid if pid else _lives(_pid(home))) and time.monotonic() < deadline:
        time.sleep(0.05)


def last_port(home: Home) -> int | None:
    """The last port, where agents and scripts expect it, unless the config names one."""
    configured = ConfigFile.read(home.config_file).values.get("broker", {}).get("port")
    try:
        return None if configured else urlsplit(local_url(home) or "").port
    except ValueError:
        return None


def _pid(home: Home) -> int | None:
    pid = places.read_record(home.address_file).get("pid")
    return pid if isinstance(pid, int) and pid > 0 else None


def _lives(pid: int | None) -> bool:
    try:
        return pid is not None and os.getpgid(pid) >= 0
    except OSError:
        return False


def _address_time(home: Home) -> int | None:
    return home.address_file.stat().st_mtime_ns if home.address_file.exists() else None
