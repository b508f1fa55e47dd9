"""The files in an attempt's folder by which the agent gives orders to a running supervisor.

time-limit.json  the time limit that replaces the plan's, in seconds, or null for none
ID.signal        the name of a signal to send

Files outlive the agent and reach a Slurm node. Each appears whole, by a rename. The supervisor
answers in the attempt's status file.
"""

import json
import os
from contextlib import suppress

from gpudeck_agent.supervisor.system import read_text

# The values of `AttemptReport.accepts`.
SIGNAL, TIME_LIMIT = "signal", "time_limit"

_TIME_LIMIT_FILE = "time-limit.json"
_REQUEST = ".signal"


def accepted_orders(*, in_slurm: bool) -> list[str]:
    """Return the orders that a supervisor takes. Only an administrator can extend a Slurm job."""
    return [SIGNAL] if in_slurm else [SIGNAL, TIME_LIMIT]


def write_time_limit(folder: str, max_wall_s: float | None) -> None:
    _write_whole(f"{folder}/{_TIME_LIMIT_FILE}", json.dumps(max_wall_s))


def read_time_limit(folder: str, default: float | None) -> float | None:
    """Return the time limit that was last ordered, or `default` if none was."""
    try:
        ordered: float | None = json.loads(read_text(f"{folder}/{_TIME_LIMIT_FILE}"))
    except ValueError:
        return default
    return ordered


def request_signal(folder: str, request_id: str, name: str) -> None:
    _write_whole(f"{folder}/{request_id}{_REQUEST}", name)


def withdraw_signal(folder: str, request_id: str) -> None:
    with suppress(OSError):
        os.unlink(f"{folder}/{request_id}{_REQUEST}")


def requested_signals(folder: str) -> list[tuple[str, str]]:
    """Return the id and signal name of each open request, oldest first."""
    with suppress(OSError):
        names = [name for name in os.listdir(folder) if name.endswith(_REQUEST)]
        names.sort(key=lambda name: os.stat(f"{folder}/{name}").st_mtime_ns)
        found = ((name.removesuffix(_REQUEST), read_text(f"{folder}/{name}")) for name in names)
        return [(request_id, signal) for request_id, signal in found if signal]
    return []


def _write_whole(path: str, text: str) -> None:
    with open(f"{path}.new", "wb") as file:
        file.write(text.encode())
    os.rename(f"{path}.new", path)
