"""Puts a job's processes in a scope of the system's systemd, which limits their devices and memory.

Only root can do this. `systemd-run` will not serve, since it would run as root with the job's
variables. So systemd is asked over D-Bus to take in a process that is yet to become the job.
"""

import errno
import os
import subprocess
import time
from collections.abc import Sequence

from gpudeck_agent.supervisor.system import SYSTEMD_PATH, read_text

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
_INTERFACE = "org.freedesktop.systemd1.Manager"
_TIMEOUT_S = 30
_POLL_S = 0.002

# A unit's property as `busctl` takes it: the name, the D-Bus type, and the value in words.
Property = Sequence[str]


def device_properties(devices: Sequence[str]) -> list[Property]:
    """Return the properties that allow only the given devices and basic ones like /dev/null."""
    pairs = [word for device in devices for word in (device, "rw")]
    return [["DevicePolicy", "s", "closed"], ["DeviceAllow", "a(ss)", str(len(devices)), *pairs]]


def memory_properties(ram_bytes: int) -> list[Property]:
    """Return the properties that limit a scope's memory."""
    return [["MemoryMax", "t", str(ram_bytes)], ["MemorySwapMax", "t", "0"]]


def enter_new_scope(name: str, properties: Sequence[Property]) -> None:
    """Move this process into a new scope, which ends with its last process. Raises OSError."""
    settings = [
        ["PIDs", "au", "1", str(os.getpid())],
        ["CollectMode", "s", "inactive-or-failed"],
        ["TasksMax", "t", str(2**64 - 1)],
        # Without this, systemd lets no later process join.
        ["Delegate", "b", "true"],
        # At a shutdown, a signal from systemd would look like the job's own failure.
        ["KillMode", "s", "process"],
        *properties,
    ]
    words = [word for setting in settings for word in setting]
    _call("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", str(len(settings)), *words, "0")
    # The call only queues the start. The limits are in force before the process is moved.
    deadline = time.monotonic() + _TIMEOUT_S
    while f"/{name}\n" not in read_text("/proc/self/cgroup"):
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, f"systemd did not start {name}")
        time.sleep(_POLL_S)


def join_scope(name: str) -> None:
    """Move this process into a running job's scope. Raises OSError."""
    _call("AttachProcessesToUnit", "ssau", name, "", "1", str(os.getpid()))


def _call(method: str, *arguments: str) -> None:
    command = ["busctl", f"--timeout={_TIMEOUT_S}", "call", "--", *_MANAGER, _INTERFACE, method]
    done = subprocess.run(
        [*command, *arguments],
        env={"PATH": SYSTEMD_PATH},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        raise OSError(errno.EIO, f"systemd says: {done.stderr.strip().rstrip('.')}")
