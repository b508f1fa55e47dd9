"""Starts a job's first process, with its folders, environment, streams, limits and cgroup."""

import errno
import fcntl
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import NoReturn

from gpudeck_agent.supervisor import scopes
from gpudeck_agent.supervisor.plan import TOO_LATE_TO_START, Plan
from gpudeck_agent.supervisor.ports import reserve_port
from gpudeck_agent.supervisor.privileges import Account, OwnerProcess, WorkFailed
from gpudeck_agent.supervisor.system import own_cgroup

# An agent that was itself started from a job has these, and they are not for its own jobs.
_NOT_INHERITED = ("GPUDECK_TOKEN", "GPUDECK_ARRAY_INDEX", "MASTER_PORT", "PET_MASTER_PORT")
# The kernel, and `env` after it, take the CR for the last letter of the interpreter's name.
_WINDOWS_SHEBANG = re.compile(r"#! *(?:\S*/env +)?\S+\r\n")
WINDOWS_LINE_ENDS = "it has Windows line ends, so convert it with dos2unix"
# As a job's output these mean the job's own streams. Opened here, they would be the supervisor's.
OWN_STREAMS = {"/dev/stdout": 1, "/dev/fd/1": 1, "/dev/stderr": 2, "/dev/fd/2": 2}


class CannotStart(Exception):
    """The job could not be started. The text is a sentence for the job's owner."""

    def __init__(self, detail: str, reason: str = "start_failed", code: int | None = None) -> None:
        super().__init__(detail)
        self.reason = reason
        self.exit_code = code


@cache
def inherited_env() -> dict[str, str]:
    """Return the supervisor's own variables that every job inherits."""
    return {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}


def find_program(name: str, path: str | None, cwd: str) -> str | None:
    """Find a program as a shell in `cwd` would: the first executable match, or else the first."""
    folders = [""] if "/" in name else (os.defpath if path is None else path).split(":")
    fallback = None
    for folder in folders:
        candidate = f"{folder}/{name}" if folder else name
        candidate = candidate if candidate.startswith("/") else f"{cwd}/{candidate}"
        if os.access(candidate, os.F_OK) and not os.path.isdir(candidate):
            if os.access(candidate, os.X_OK):
                return candidate
            fallback = fallback or candidate
    return fallback


def check_cwd(plan: Plan) -> None:
    """Raise CannotStart unless a job's folder can be entered."""
    try:
        if plan.cwd not in plan.make_dirs:
            os.stat(f"{plan.cwd}/.")  # fails as chdir would, and leaves this process where it is
    except OSError as error:
        detail = f"The folder {plan.cwd!r} cannot be entered: {error.strerror}."
        raise CannotStart(detail, "folder_missing") from None


def check_python_environment(plan: Plan) -> None:
    """Raise CannotStart if a job's venv or conda environment is not on this host."""
    environment = plan.python_environment
    if environment and not os.path.isdir(environment):
        detail = f"The job's Python environment {environment!r} is not on this host."
        raise CannotStart(detail, "folder_missing")


def resolve_program(plan: Plan, path: str | None) -> str:
    """Return the file of a job's program, given the job's PATH, or raise CannotStart."""
    name = plan.cmd[0]
    program = find_program(name, path, plan.cwd)
    if program:
        return program
    where = "" if "/" in name else " on the job's PATH"
    raise CannotStart(f"The program {name!r} was not found{where}.", "program_missing", 127)


def has_windows_shebang(program: str) -> bool:
    """Return whether a script's #! line ends in CRLF, which hides its interpreter."""
    try:
        return os.path.isfile(program) and bool(_WINDOWS_SHEBANG.match(_first_line(program)))
    except OSError:
        return False


def job_env(plan: Plan) -> dict[str, str]:
    """Return a job's whole environment. A job that runs as its owner has nothing of root's."""
    owner = plan.owner
    if owner:
        return {**owner.login_env(), **plan.env, **owner.identity_env(), "PWD": plan.cwd}
    return {**inherited_env(), **plan.env, "PWD": plan.cwd}


def join_job_limits(plan: Plan) -> None:
    """Move this process into the scope or cgroup of a running job. Raises OSError."""
    if plan.scope:
        scopes.join_scope(plan.scope)
    elif plan.cgroup:
        _write_cgroup_file(plan.cgroup, "cgroup.procs", os.getpid())
    elif plan.late_scope:
        with suppress(OSError):  # the scope may be missing, and it sets no limit on the job
            scopes.join_scope(plan.late_scope)


class JobLauncher:
    """Prepares and starts one job. `close` must follow, whether or not `spawn` worked."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._undo = ExitStack()
        self.env = job_env(plan)
        # The job's own stdout and stderr files, by the descriptor that each becomes.
        self.files: dict[int, int] = {}
        # How large each of them was before the job could write to it.
        self._earlier_sizes: dict[int, int] = {}
        self._terminal: int | None = None

    @property
    def file_starts(self) -> dict[int, int]:
        """By descriptor, where this attempt's output begins in each of the job's own files."""
        return {fd: self._earlier_sizes[target] for target, fd in self.files.items()}

    def spawn(self, output: int) -> int:
        """Start the job with its output going to the descriptor `output`, and return its pid.

        For a job with `tty` that is a terminal, which is also the job's input. Raises CannotStart.
        """
        self._terminal = output if self._plan.tty else None
        try:
            self._reserve_port()
            if self._plan.owner:
                return self._spawn_as(self._plan.owner, output)
            program, streams = self._prepare(output)
            with self._in_cgroup():
                return self._execute(program, streams)
        except OSError as error:
            what = f" {error.filename!r}" if error.filename else " what it needs"
            raise CannotStart(f"The job cannot use{what}: {error.strerror}.") from None
        except (ValueError, WorkFailed) as error:
            raise CannotStart(f"The command or its environment is not valid: {error}.") from None

    def close(self) -> None:
        """Release the job's files and port, and leave its folder."""
        self._undo.close()

    def _prepare(self, output: int) -> tuple[str, dict[int, int]]:
        """Make and enter the job's folders, and return its program and its streams."""
        self._make_folders()
        self._enter_cwd()
        program = resolve_program(self._plan, self.env.get("PATH"))
        # After all that a slow file system can hold up, but before any output file is emptied.
        if self._plan.start_by is not None and time.monotonic() >= self._plan.start_by:
            raise CannotStart(TOO_LATE_TO_START, "missed_start_deadline")
        with _temporary_umask(self._plan.umask):
            return program, self._open_streams(output)

    def _spawn_as(self, owner: Account, output: int) -> int:
        """Start the job from a child that gives up root before using any of the job's paths.

        The child becomes the job. It first sends the job's output files, whose growth the
        supervisor watches.
        """

        def become_job(channel: socket.socket) -> object:
            try:
                program, streams = self._prepare(output)
                sizes = json.dumps(list(self._earlier_sizes.items())).encode()
                socket.send_fds(channel, [sizes], list(self.files.values()))
                return self._execute(program, streams)
            except CannotStart as error:
                return [str(error), error.reason, error.exit_code]

        # Or the job could not open /dev/stdout.
        os.fchown(output, owner.uid, -1)
        child = OwnerProcess(owner, become_job, keep_fds=[output], as_root=self._enter_limits)
        with ExitStack() as on_failure:
            on_failure.enter_context(child)
            outcome = child.read_outcome()
            if outcome:
                raise CannotStart(*outcome["result"])
            on_failure.pop_all()
        sizes, fds, _, _ = socket.recv_fds(child.channel, 128, 2)
        child.close()
        self._earlier_sizes = dict(json.loads(sizes or b"[]"))
        for target, fd in zip(self._earlier_sizes, fds, strict=False):
            self.files[target] = fd
            self._undo.callback(os.close, fd)
        return child.pid

    def _enter_limits(self) -> None:
        """Move this process into a new scope or cgroup for the job, if the plan has one."""
        if self._plan.scope:
            scopes.enter_new_scope(self._plan.scope, self._plan.scope_properties)
        elif self._plan.cgroup:
            _enter_new_cgroup(self._plan.cgroup, self._plan.ram_bytes)

    def _make_folders(self) -> None:
        for folder in self._plan.make_dirs:
            os.makedirs(folder, 0o700, exist_ok=True)
        if self._plan.tmp_dir:
            os.mkdir(self._plan.tmp_dir, 0o700)
        if self._plan.script_path:
            # Executable, since a script may start itself again as "$0".
            fd = os.open(self._plan.script_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700)
            with open(fd, "w", encoding="utf-8") as file:
                file.write(self._plan.script or "")

    def _enter_cwd(self) -> None:
        """Change to the job's folder, and check that its Python environment is on this host."""
        check_cwd(self._plan)
        os.chdir(self._plan.cwd)
        self._undo.callback(os.chdir, "/")
        check_python_environment(self._plan)

    def _reserve_port(self) -> None:
        """Give the job a MASTER_PORT of its own for distributed training, unless it has one."""
        reservation = None if "MASTER_PORT" in self.env else reserve_port()
        if reservation:
            self._undo.callback(reservation.close)
            self.env["MASTER_PORT"] = str(reservation.getsockname()[1])
        # torchrun reads this one instead, and fails on a value that is not a number.
        if self.env.get("MASTER_PORT", "").isdecimal():
            self.env.setdefault("PET_MASTER_PORT", self.env["MASTER_PORT"])

    def _open_streams(self, output: int) -> dict[int, int]:
        """Return the descriptors that become the job's 0, 1 and 2."""
        plan = self._plan
        reads_terminal = plan.tty and not plan.stdin
        source = output if reads_terminal else self._open(plan.stdin or os.devnull, os.O_RDONLY)
        access = os.O_RDWR if plan.logs_own_files else os.O_WRONLY
        flags = access | os.O_CREAT | os.O_APPEND | (0 if plan.append else os.O_TRUNC)
        streams = {0: source, 1: output, 2: output}
        paths = {1: plan.stdout or "", 2: plan.stderr or ""}
        for target, path in paths.items():
            if path and path not in OWN_STREAMS:
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                streams[target] = self.files[target] = self._open(path, flags)
                self._earlier_sizes[target] = os.fstat(streams[target]).st_size
        streams |= {
            to: streams[OWN_STREAMS[path]] for to, path in paths.items() if path in OWN_STREAMS
        }
        return streams

    def _open(self, path: str, flags: int) -> int:
        # Opening a named pipe would otherwise block, and a cancel would go unseen.
        fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
        self._undo.callback(os.close, fd)
        os.set_blocking(fd, True)
        return fd

    @contextmanager
    def _in_cgroup(self) -> Iterator[None]:
        """Enter the job's cgroup for a while, so that the job is limited from its first moment."""
        cgroup = self._plan.cgroup
        if not cgroup:
            yield
            return
        home = own_cgroup()
        _enter_new_cgroup(cgroup, self._plan.ram_bytes)
        try:
            yield
        finally:
            with suppress(OSError):
                _write_cgroup_file(home, "cgroup.procs", os.getpid())

    def _execute(self, program: str, streams: dict[int, int]) -> int:
        """Start the program as a shell would, which runs a script without #! under /bin/sh."""
        cmd = self._plan.cmd
        launcher = self._plan.launcher
        try:
            if launcher:
                return self._exec(launcher[0], [*launcher, program, *cmd[1:]], streams)
            return self._exec(program, cmd, streams)
        except OSError as error:
            if error.errno == errno.ENOEXEC and "\0" not in _first_line(program):
                return self._exec("/bin/sh", ["sh", program, *cmd[1:]], streams)
            if error.errno == errno.ENOENT:
                fix = WINDOWS_LINE_ENDS if has_windows_shebang(program) else "check its first line"
                detail = f"The interpreter of {program!r} was not found; {fix}."
                raise CannotStart(detail, "program_missing", 127) from None
            raise CannotStart(f"Cannot run {program!r}: {error.strerror}.", code=126) from None

    def _exec(self, path: str, cmd: Sequence[str], streams: dict[int, int]) -> int:
        start = _replace_this_process if self._plan.owner else spawn
        return start(path, cmd, self.env, streams, self._plan, self._terminal)


@contextmanager
def _temporary_umask(mask: int | None) -> Iterator[None]:
    """Create files under the job's umask for a while, as its shell would for a redirection."""
    before = None if mask is None else os.umask(mask & 0o777)
    try:
        yield
    finally:
        if before is not None:
            os.umask(before)


def _enter_new_cgroup(cgroup: str, ram_bytes: int | None) -> None:
    os.makedirs(cgroup, exist_ok=True)
    _write_cgroup_file(cgroup, "memory.max", ram_bytes)
    with suppress(OSError):
        _write_cgroup_file(cgroup, "memory.swap.max", 0)
    _write_cgroup_file(cgroup, "cgroup.procs", os.getpid())


def _write_cgroup_file(cgroup: str, name: str, value: object) -> None:
    with open(f"{cgroup}/{name}", "wb", buffering=0) as file:
        file.write(str(value).encode())


def _first_line(path: str) -> str:
    with open(path, "rb") as file:
        return file.readline(256).decode(sys.getfilesystemencoding(), "replace")


def spawn(
    path: str,
    argv: Sequence[str],
    env: Mapping[str, str],
    streams: Mapping[int, int],
    plan: Plan,
    terminal: int | None = None,
) -> int:
    """Start a process in a new session, with the settings of the submitter's shell. Return its pid.

    `streams` gives the descriptors that become 0, 1 and 2, and `terminal` controls the session.
    Raises OSError if the program cannot be run, and ValueError if `argv` or `env` is not valid.

    `os.posix_spawn` would not do: in conda-forge's builds it cannot start a session.
    """
    try:
        child = subprocess.Popen(
            argv,
            executable=path,
            env=env,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            start_new_session=True,
            umask=-1 if plan.umask is None else plan.umask & 0o777,
            # Without a function to run in the child, Python uses the much cheaper vfork.
            preexec_fn=_child_set_up(plan, terminal),
        )
    except subprocess.SubprocessError:  # the child ran out of memory under the job's own limit
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM), path) from None
    # The supervisor collects all its children itself, so Popen must never wait for this one.
    child.returncode = 0
    return child.pid


def _replace_this_process(
    path: str,
    argv: Sequence[str],
    env: Mapping[str, str],
    streams: Mapping[int, int],
    plan: Plan,
    terminal: int | None,
) -> NoReturn:
    """Do what `spawn` does, but in this process, which already leads a session of its own."""
    for target, fd in streams.items():
        os.dup2(fd, target)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if plan.umask is not None:
        os.umask(plan.umask & 0o777)
    set_up = _child_set_up(plan, terminal)
    if set_up:
        set_up()
    os.execve(path, list(argv), env)


def _child_set_up(plan: Plan, terminal: int | None) -> Callable[[], None] | None:
    """Return what the job's process must do before running the program, if anything."""
    limits = _limits_to_change(plan)
    # Even an agent that runs as root gives no job a better priority than its own.
    is_nicer = plan.nice is not None and plan.nice > os.getpriority(os.PRIO_PROCESS, 0)

    def set_up_child() -> None:
        if terminal is not None:
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        if is_nicer:
            with suppress(OSError, OverflowError):
                os.setpriority(os.PRIO_PROCESS, 0, plan.nice or 0)
        for which, values in limits.items():
            with suppress(OSError, OverflowError, ValueError):
                resource.setrlimit(which, values)

    return set_up_child if limits or is_nicer or terminal is not None else None


def _limits_to_change(plan: Plan) -> dict[int, tuple[int, int]]:
    """Return the soft and hard values of each limit that the job would not simply inherit.

    A limit is set as nearly as this host allows, and one that the host lacks is left out.
    """
    limits = {}
    for name, soft in (plan.rlimits or {}).items():
        which = getattr(resource, f"RLIMIT_{name}", None)
        if which is None:
            continue
        inherited, hard = resource.getrlimit(which)
        if soft < 0 or (hard != resource.RLIM_INFINITY and soft > hard):
            soft = hard
        if soft != inherited:
            limits[which] = (soft, hard)
    return limits
