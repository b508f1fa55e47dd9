"""The plan: everything that a supervisor is told about its attempt."""

import json
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from gpudeck_agent.supervisor.privileges import Account

if TYPE_CHECKING:
    from gpudeck.models.request import ExecutionSpec as _SpecFields
else:

    class _SpecFields(SimpleNamespace):
        """Stands in for `ExecutionSpec` at run time, when a supervisor cannot import pydantic."""

        def __getattr__(self, name):
            """Read an option that the plan lacks, as an older agent's plan may, as None."""
            if name.startswith("_"):
                raise AttributeError(name)
            return


# How Python is started for this package: ignoring the PYTHON* variables and site-packages, which
# a job's environment may have changed, and with UTF-8 whatever the locale.
PYTHON_FLAGS = ("-I", "-S", "-Xutf8")
# A supervisor's reply once it can take another plan. Any other line says why it refused this one.
READY = b"\n"
TOO_LATE_TO_START = "The job was not started, since it could have run into a booking by then."
# Runs the account's shell, or else the best that a host or an image has. Its arguments may follow.
SHELL_COMMAND = (
    "/bin/sh",
    "-c",
    "case $SHELL in *sh) ;; *) SHELL=bash ;; esac; "
    'SHELL=$(command -v "$SHELL" || command -v bash || echo /bin/sh); export SHELL; '
    'exec "$SHELL" "$@"',
    "sh",
)


class Plan(_SpecFields):
    """What to run and how: the job's `ExecutionSpec`, and what the agent adds for this host.

    Each field of that model is an attribute here without being declared again, and the type
    checker knows it from the model. A plan travels as one flat JSON object, over a socket or in
    plan.json. The supervisor of a later release may read that file, so its names must stay.
    """

    folder: str
    cmd: Sequence[str]
    cwd: str
    # The job's own variables. They override the supervisor's, which are the agent's or Slurm's.
    env: dict[str, str]
    log_cap_bytes: int
    grace_s: float = 30
    # The monotonic time after which the job must not start, as it could run into a booking.
    start_by: float | None = None
    # A venv or conda folder, without which the job must not start.
    python_environment: str | None = None
    # A sentence for the first line of the log, and for the job's warning.
    notice: str | None = None
    # Whether the `stdout` and `stderr` files keep what an earlier attempt wrote.
    append: bool = False
    # Whether the idle timeout is only recorded, since other ranks of the job may still be printing.
    reports_idle: bool = False
    # Where to save `script`, for `cmd` to run.
    script_path: str | None = None
    # Whether what the job writes to its `stdout` and `stderr` files goes to its log as well.
    logs_own_files: bool = False
    # For a batch job, who gets the warning signal: the "script" itself, or its "steps".
    warns: str | None = None
    # Whether tunnels' processes get the grace time of a stop, as the tasks of an `srun` must.
    waits_for_sessions: bool = False
    make_dirs: Sequence[str] = ()
    # Made before the job and removed after it.
    tmp_dir: str | None = None
    # The agent's wakeup pipe, which takes the attempt's key whenever the folder has changed.
    doorbell: str | None = None
    # The file outside `folder` that shows that the attempt was started; see journal.py.
    start_record: str | None = None
    # Whether the folder is on a network file system, and the agent on another machine.
    shared: bool = False
    # Words put before `cmd` once its program has been found.
    launcher: Sequence[str] = ()
    # A cgroup to create for the job, and its memory limit.
    cgroup: str | None = None
    ram_bytes: int | None = None
    # For a job that runs as its owner: the fields of an `Account`, and a systemd scope to create.
    account: Sequence[Any] | None = None
    scope: str | None = None
    scope_properties: Sequence[Sequence[str]] = ()
    # The cgroup of the systemd slice around a scope with a memory limit; see job_units.py.
    slice: str | None = None
    # For a job that starts in no scope, the one to move it to if it runs for long.
    late_scope: str | None = None
    # For a job in a container: the file by which its first process is found and told of a stop.
    container_stop_file: str | None = None
    # `term_cmd` takes the place of SIGTERM where the container's processes are not ours to signal,
    # `kill_cmd` comes before SIGKILL, and `cleanup_cmd` follows every end.
    term_cmd: Sequence[str] = ()
    kill_cmd: Sequence[str] = ()
    cleanup_cmd: Sequence[str] = ()
    # How a tunnel's command gets into the container: `exec_cmd`, then options, then `exec_target`.
    # A runtime that takes variables from its own environment wants them under a prefix.
    exec_cmd: Sequence[str] = ()
    exec_target: str = ""
    exec_env_prefix: str = ""

    def __init__(
        self,
        folder: str,
        cmd: Sequence[str],
        cwd: str,
        env: dict[str, str],
        log_cap_bytes: int,
        **fields: Any,
    ) -> None:
        super().__init__(
            folder=folder, cmd=cmd, cwd=cwd, env=env, log_cap_bytes=log_cap_bytes, **fields
        )

    @property
    def owner(self) -> Account | None:
        """The account that the job runs under, if that is not the supervisor's own."""
        return Account.load(self.account)

    def exec_prefix(self, names: Iterable[str], *, tty: bool, cwd: str | None = None) -> list[str]:
        """Return the words that run a further command in the job's container, if it has one.

        `names` are the variables that the command gets on top of the job's; see `exec_env`.
        """
        if not self.exec_cmd:
            return []
        if self.exec_env_prefix:
            options = [f"--pwd={cwd or self.cwd}"]
        else:
            options = [f"--workdir={cwd or self.cwd}", *(f"--env={name}" for name in names)]
            options += ["--tty"] if tty else []
        return [*self.exec_cmd, *options, self.exec_target]

    def exec_env(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return a further command's own variables, named so that they reach the command."""
        return {self.exec_env_prefix + name: value for name, value in variables.items()}

    def replace(self, **changes: Any) -> "Plan":
        """Return a copy of the plan with some fields changed."""
        return Plan(**vars(self) | changes)

    def encode(self) -> bytes:
        """Return the plan as one line of JSON, which `decode_plan` reads."""
        return json.dumps(vars(self)).encode()


def decode_plan(data: bytes) -> Plan:
    """Return the plan that `Plan.encode` wrote."""
    return Plan(**json.loads(data))
