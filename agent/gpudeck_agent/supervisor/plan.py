"""What a supervisor is told to do."""

import json
from collections.abc import Sequence
from typing import NamedTuple

# Its answer once it can take another plan. Any other line says why it could not take this one.
READY = b"\n"


class Plan(NamedTuple):
    folder: str
    cmd: Sequence[str]
    cwd: str
    # The job's own variables. They lie over the supervisor's, which are the agent's or Slurm's.
    env: dict[str, str]
    log_cap_bytes: int
    grace_s: float = 30
    max_wall_s: float | None = None
    warn_signal: str | None = None
    warn_before_s: float = 0
    idle_timeout_s: float | None = None
    # The settings of the submitter's shell; None leaves the supervisor's.
    python_environment: str | None = None
    umask: int | None = None
    rlimits: dict[str, int] | None = None
    nice: int | None = None
    # A sentence for the first line of the log, and for the job's warning.
    notice: str | None = None
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    append: bool = False
    make_dirs: Sequence[str] = ()
    # Made before the job and removed after it.
    tmp_dir: str | None = None
    # A named pipe that takes the attempt's key whenever there is news.
    doorbell: str | None = None
    # Whether the folder is on a network file system, and the agent on another machine.
    shared: bool = False
    # Words put before `cmd` once its program has been found.
    launcher: Sequence[str] = ()
    cgroup: str | None = None
    ram_bytes: int | None = None
    # For a job in a container: the file by which its first process is found and told of a stop.
    container_stop_file: str | None = None
    # `term_cmd` takes the place of SIGTERM where the container's processes are not ours to signal,
    # `kill_cmd` comes before SIGKILL, and `cleanup_cmd` follows every end.
    term_cmd: Sequence[str] = ()
    kill_cmd: Sequence[str] = ()
    cleanup_cmd: Sequence[str] = ()

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def decode_plan(data: bytes) -> Plan:
    return Plan(**{name: value for name, value in json.loads(data).items() if name in Plan._fields})
