"""Starts a job's first process, and undoes what that needed."""

import errno
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.ports import reserve_port
from gpudeck_agent.supervisor.spawn import spawn
from gpudeck_agent.supervisor.system import read_text

# An agent that was itself started from a job has these, and they are not for its own jobs.
NOT_INHERITED = ("GPUDECK_TOKEN", "GPUDECK_ARRAY_INDEX", "MASTER_PORT", "PET_MASTER_PORT")
CGROUPS = "/sys/fs/cgroup"
# The kernel, and `env` after it, take the CR for the last letter of the interpreter's name.
_WINDOWS_SHEBANG = re.compile(r"#! *(?:\S*/env +)?\S+\r\n")
WINDOWS_LINE_ENDS = "it has Windows line ends, so convert it with dos2unix"
# As a job's output these mean the job's own streams. Opened here, they would be the supervisor's.
STREAMS = {"/dev/stdout": 1, "/dev/fd/1": 1, "/dev/stderr": 2, "/dev/fd/2": 2}


class CannotStart(Exception):
    def __init__(self, detail: str, reason: str = "start_failed", code: int | None = None) -> None:
        super().__init__(detail)
        self.reason = reason
        self.exit_code = code


@cache
def inherited_env() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}


def find_program(name: str, path: str | None, cwd: str) -> str | None:
    """As a shell in `cwd` would: the first that can be run, or else the first that is there."""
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


def has_windows_shebang(program: str) -> bool:
    try:
        return os.path.isfile(program) and bool(_WINDOWS_SHEBANG.match(_first_line(program)))
    except OSError:
        return False


class Launch:
    """`close` must follow, whether or not `spawn` worked."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._undo = ExitStack()
        self.env = {**inherited_env(), **plan.env, "PWD": plan.cwd}
        # The job's own stdout and stderr files, by the descriptor that each becomes.
        self.files: dict[int, int] = {}

    def spawn(self, output: int) -> int:
        try:
            self._make_folders()
            self._enter_cwd()
            program = self._program()
            self._reserve_port()
            with _umask(self._plan.umask):
                streams = self._streams(output)
            with self._in_cgroup():
                return self._execute(program, streams)
        except OSError as error:
            what = f" {error.filename!r}" if error.filename else " what it needs"
            raise CannotStart(f"The job cannot use{what}: {error.strerror}.") from None
        except ValueError as error:
            raise CannotStart(f"The command or its environment is not valid: {error}.") from None

    def close(self) -> None:
        self._undo.close()

    def _make_folders(self) -> None:
        for folder in self._plan.make_dirs:
            try:
                os.mkdir(folder, 0o700)
            except (FileExistsError, FileNotFoundError):
                os.makedirs(folder, 0o700, exist_ok=True)
        if self._plan.tmp_dir:
            os.mkdir(self._plan.tmp_dir, 0o700)

    def _enter_cwd(self) -> None:
        try:
            os.chdir(self._plan.cwd)
        except OSError as error:
            detail = f"The folder {self._plan.cwd!r} cannot be entered: {error.strerror}."
            raise CannotStart(detail, "folder_missing") from None
        self._undo.callback(os.chdir, "/")
        environment = self._plan.python_environment
        if environment and not os.path.isdir(environment):
            detail = f"The job's Python environment {environment!r} is not on this host."
            raise CannotStart(detail, "folder_missing")

    def _program(self) -> str:
        name = self._plan.cmd[0]
        if program := find_program(name, self.env.get("PATH"), self._plan.cwd):
            return program
        where = "" if "/" in name else " on the job's PATH"
        raise CannotStart(f"The program {name!r} was not found{where}.", "program_missing", 127)

    def _reserve_port(self) -> None:
        if "MASTER_PORT" not in self.env and (token := reserve_port()):
            self._undo.callback(token.close)
            self.env["MASTER_PORT"] = str(token.getsockname()[1])
        # torchrun reads this one instead, and fails on a value that is not a number.
        if self.env.get("MASTER_PORT", "").isdecimal():
            self.env.setdefault("PET_MASTER_PORT", self.env["MASTER_PORT"])

    def _streams(self, output: int) -> dict[int, int]:
        plan = self._plan
        source = self._open(plan.stdin or os.devnull, os.O_RDONLY)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if plan.append else os.O_TRUNC)
        streams = {0: source, 1: output, 2: output}
        paths = {1: plan.stdout or "", 2: plan.stderr or ""}
        for target, path in paths.items():
            if path and path not in STREAMS:
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                streams[target] = self.files[target] = self._open(path, flags)
        streams |= {to: streams[STREAMS[path]] for to, path in paths.items() if path in STREAMS}
        return streams

    def _open(self, path: str, flags: int) -> int:
        # Opening a named pipe would otherwise wait, deaf to a cancel.
        fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
        self._undo.callback(os.close, fd)
        os.set_blocking(fd, True)
        return fd

    @contextmanager
    def _in_cgroup(self) -> Iterator[None]:
        """The job is born in its cgroup, and the supervisor steps out again."""
        cgroup = self._plan.cgroup
        if not cgroup:
            yield
            return
        home = own_cgroup()
        os.makedirs(cgroup, exist_ok=True)
        _set(cgroup, "memory.max", self._plan.ram_bytes)
        with suppress(OSError):
            _set(cgroup, "memory.swap.max", 0)
        _set(cgroup, "cgroup.procs", os.getpid())
        try:
            yield
        finally:
            with suppress(OSError):
                _set(home, "cgroup.procs", os.getpid())

    def _execute(self, program: str, streams: dict[int, int]) -> int:
        cmd, launcher = self._plan.cmd, self._plan.launcher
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
        return spawn(path, cmd, self.env, streams, self._plan)


@contextmanager
def _umask(mask: int | None) -> Iterator[None]:
    """Create files under the job's umask for a while, as its shell would for a redirection."""
    before = None if mask is None else os.umask(mask & 0o777)
    try:
        yield
    finally:
        if before is not None:
            os.umask(before)


def own_cgroup(mount: str = CGROUPS) -> str:
    place = f"\n{read_text('/proc/self/cgroup')}".partition("\n0::")[2].partition("\n")[0]
    return f"{mount}{place}".rstrip("/")


def _set(cgroup: str, name: str, value: object) -> None:
    with open(f"{cgroup}/{name}", "wb", buffering=0) as file:
        file.write(str(value).encode())


def _first_line(path: str) -> str:
    with open(path, "rb") as file:
        return file.readline(256).decode(sys.getfilesystemencoding(), "replace")
