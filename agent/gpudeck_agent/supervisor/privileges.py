"""All the code that passes from root to a job's owner, for an agent with `--run-as-owner`.

The agent and its supervisors stay root, so that no job can signal them or touch their files. They
never use a path, a program or a variable that came from a user. Whatever needs one runs in a child
process that has given up root for good, where the kernel checks the owner's rights as it would in
the owner's shell. No check is made here and then relied on later, so there is no race to win.

A child keeps none of its parent's open files or kernel keys, and its memory is closed to the owner.
What it sends back is only ever parsed as JSON or passed on as bytes.
"""

import ctypes
import errno
import gc
import json
import os
import pwd
import re
import select
import signal
import socket
import stat
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, NoReturn, Self, TypeVar, cast

T = TypeVar("T")

_LOGIN_DEFS = "/etc/login.defs"
_USUAL_FIRST_UID = 1000
_NOBODY_UID = 65534
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_PR_GET_DUMPABLE = 3
_PR_SET_DUMPABLE = 4
# The C library has no function for keyctl(2), whose number depends on the processor.
_KEYCTL_NUMBERS = {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271}
_KEYCTL_JOIN_SESSION_KEYRING = 1
_LIBC = ctypes.CDLL(None, use_errno=True)
_CONTINUE_EVERY_MS = 250
_MAX_OUTCOME_BYTES = 64 * 2**20


class AccountRefused(Exception):
    """No job may run under this account here. The text is a clause that names the account."""


class WorkFailed(Exception):
    """Work in an owner's process raised something other than OSError. The text is the error's."""


class Account(NamedTuple):
    """A person's Unix account, stored as a JSON list in a plan and in a status file."""

    login: str
    uid: int
    gid: int
    groups: Sequence[int]
    home: str
    shell: str

    @classmethod
    def load(cls, fields: Sequence[Any] | None) -> "Account | None":
        """Return the account in a plan or a status, or None for a job that runs as the agent."""
        return cls(*fields) if fields else None

    def identity_env(self) -> dict[str, str]:
        """Return the variables that name the account, which a job's own cannot override."""
        return {"HOME": self.home, "USER": self.login, "LOGNAME": self.login}

    def login_env(self) -> dict[str, str]:
        """Return the variables that the account's processes start from, in place of root's."""
        env = {"PATH": _DEFAULT_PATH, "SHELL": self.shell, "LANG": "C.UTF-8"}
        if os.path.isdir(f"/run/user/{self.uid}"):
            env["XDG_RUNTIME_DIR"] = f"/run/user/{self.uid}"
        return env | self.identity_env()


NOBODY = Account("nobody", _NOBODY_UID, _NOBODY_UID, [], "/", "/bin/sh")


def find_account(login: str) -> Account:
    """Look up a person's account. Raises AccountRefused for root and for system accounts."""
    try:
        entry = pwd.getpwnam(login)
    except (KeyError, ValueError):
        raise AccountRefused(f"the account {login!r} does not exist") from None
    if entry.pw_uid < _first_personal_uid() or entry.pw_uid == _NOBODY_UID:
        raise AccountRefused(f"{login!r} is a system account, under which no job may run")
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    shell = entry.pw_shell or "/bin/sh"
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, shell)


def describe_own_account() -> str:
    """Name this process's account for a message. In a container there may be only a number."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"user {os.getuid()}"


def _first_personal_uid() -> int:
    """Return the lowest uid that `useradd` gives to a person here, which is never root's."""
    with suppress(OSError), open(_LOGIN_DEFS, "rb") as file:
        found = re.search(rb"^\s*UID_MIN\s+(\d+)", file.read(), re.MULTILINE)
        if found:
            return max(1, int(found[1]))
    return _USUAL_FIRST_UID


def make_folder_for(account: Account, parent: str) -> str:
    """Give an account a private folder in `parent`, which only root may write. Return its path.

    Root never looks inside that folder again.
    """
    if "/" in account.login or account.login.startswith("."):
        raise AccountRefused(f"the account name {account.login!r} cannot name a folder")
    path = f"{parent}/{account.login}"
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid not in (0, account.uid):
        raise AccountRefused(f"{path} belongs to an earlier account of that name")
    if found.st_uid == 0:
        os.chown(path, account.uid, account.gid, follow_symlinks=False)
    return path


def become(account: Account) -> None:
    """Switch this process to the account for good. Only a newly forked child may call this."""
    _leave_roots_keyring()
    os.setgroups(account.groups)
    os.setresgid(account.gid, account.gid, account.gid)
    # Until it runs another program, the process has a copy of the agent's memory and token. A new
    # effective uid opens that memory where fs.suid_dumpable is 1, so it is closed again while the
    # real uid is still root's, which keeps the owner out.
    os.seteuid(account.uid)
    _LIBC.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    os.setresuid(account.uid, account.uid, account.uid)
    if _LIBC.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) != 0:
        raise OSError(errno.EPERM, "the process cannot close its memory to its owner")
    try:
        os.setuid(0)
    except PermissionError:
        return
    raise OSError(errno.EPERM, "the process could become root again")


def _leave_roots_keyring() -> None:
    """Take a new session keyring, since an inherited keyring is shared with all its heirs.

    Every job would share the agent's, with any Kerberos ticket or disk key that one of them adds.
    Root makes the new one, as a user may own only 200 keys.
    """
    keyctl = _KEYCTL_NUMBERS.get(os.uname().machine)
    if keyctl and _LIBC.syscall(keyctl, _KEYCTL_JOIN_SESSION_KEYRING, None) < 0:
        number = ctypes.get_errno()
        if number not in (errno.ENOSYS, errno.EPERM):  # then jobs cannot use keyrings either
            raise OSError(number, f"no keyring can be made ({os.strerror(number)})")


class OwnerProcess:
    """A child process that does one piece of work as an account.

    `work` is called in the child with one end of a socket, and `channel` is the other. The child
    has only the thread that forked it, so `work` must take no lock and use no open file or
    connection, except for the descriptors in `keep_fds`. `as_root` runs in the child beforehand.
    """

    def __init__(
        self,
        account: Account,
        work: Callable[[socket.socket], object],
        *,
        keep_fds: Collection[int] = (),
        as_root: Callable[[], object] | None = None,
        timeout_s: float = inf,
    ) -> None:
        self._deadline = time.monotonic() + timeout_s
        self.channel, childs_channel = socket.socketpair()
        self._outcome, childs_outcome = socket.socketpair()
        with childs_channel, childs_outcome:
            self.pid = os.fork()
            if self.pid == 0:
                _run_child(account, work, childs_channel, childs_outcome, keep_fds, as_root)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """End the child, whether or not it has finished."""
        self.close()
        with suppress(OSError):
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def close(self) -> None:
        """Hang up and leave the child alive, as for a child that has become a job."""
        self.channel.close()
        self._outcome.close()

    def wait_for(self, source: socket.socket, event: int = select.POLLIN) -> None:
        """Wait until a socket to the child is ready. Raises TimeoutError past the deadline.

        The owner can stop the child, and so hold on to a job's cards. It is continued.
        """
        poll = select.poll()
        poll.register(source, event)
        while not poll.poll(_CONTINUE_EVERY_MS):
            if time.monotonic() > self._deadline:
                raise TimeoutError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
            os.kill(self.pid, signal.SIGCONT)

    def read_outcome(self) -> dict[str, Any] | None:
        """Wait for the work to end. Return None if the child ran another program or was killed."""
        data = bytearray()
        while len(data) < _MAX_OUTCOME_BYTES:
            self.wait_for(self._outcome)
            more = self._outcome.recv(2**16)
            if not more:
                break
            data += more
        try:
            outcome: dict[str, Any] = json.loads(data)
        except ValueError:
            return None
        if "os_error" in outcome:
            raise OSError(*outcome["os_error"])
        if "error" in outcome:
            raise WorkFailed(outcome["error"])
        return outcome

    def result(self) -> Any:
        """Return the work's result after its trip through JSON, or raise OSError or WorkFailed."""
        outcome = self.read_outcome()
        if outcome is None:
            raise OSError(errno.ESRCH, "the process that acted for the job's owner was killed")
        return outcome["result"]


def call_as(account: Account | None, work: Callable[[], T], timeout_s: float = inf) -> T:
    """Return `work()`, run as an account, or in this process if there is none."""
    if account is None:
        return work()
    with OwnerProcess(account, lambda _: work(), timeout_s=timeout_s) as child:
        return cast(T, child.result())


def try_as(account: Account | None, work: Callable[[], T], timeout_s: float = inf) -> T | None:
    """Like `call_as`, but return None on a failure, for work that may be left undone."""
    with suppress(OSError, WorkFailed):
        return call_as(account, work, timeout_s)
    return None


def _run_child(
    account: Account,
    work: Callable[[socket.socket], object],
    channel: socket.socket,
    outcome: socket.socket,
    keep_fds: Collection[int],
    as_root: Callable[[], object] | None,
) -> NoReturn:
    """Be the child of an `OwnerProcess`: give up root, do the work, and report how that went."""
    try:
        try:
            detach_from_parent({channel.fileno(), outcome.fileno(), *keep_fds})
            if as_root:
                as_root()
            become(account)
            os.environ.clear()
            os.environ.update(account.login_env())
            report = json.dumps({"result": work(channel)})
        except OSError as error:
            filename = error.filename and str(error.filename)
            report = json.dumps({"os_error": [error.errno, error.strerror or str(error), filename]})
        except Exception as error:
            report = json.dumps({"error": str(error) or repr(error)})
        channel.close()
        outcome.sendall(report.encode())
    finally:
        os._exit(0)


def detach_from_parent(keep_fds: Collection[int]) -> None:
    """Drop what a child has from root: signal handlers, terminal, folder and open files."""
    # A collected object of the parent's would close a descriptor whose number is in use again.
    gc.disable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.setsid()
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd not in keep_fds:
            with suppress(OSError):  # one descriptor was the listing's own
                os.close(fd)
