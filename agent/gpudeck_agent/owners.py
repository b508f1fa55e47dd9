"""The one way in which the agent touches a job's files or starts a process for a job.

`owner_of(assignment.account)` returns an `Owner`. Every path, program and variable that came from
a user goes through one of its methods. An ordinary agent does the work itself. One with
`--run-as-owner` has it done by a child process under the owner's account, as
supervisor/privileges.py describes. So that it works both ways, work that is handed to an owner:

- returns only what JSON can carry (a tuple comes back as a list), and changes nothing in memory;
- raises OSError, or else an error that may come back as a plain GpudeckError with the same text;
- takes no lock, and uses neither the broker's client, the blob cache nor an attempt's folder;
- imports nothing, since the owner may not be able to read the agent's installation;
- is not started from the reconcile loop.
"""

import errno
import os
import select
import socket
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from gpudeck.chunks import as_file
from gpudeck.errors import GpudeckError
from gpudeck_agent.supervisor import privileges
from gpudeck_agent.supervisor.launch import inherited_env
from gpudeck_agent.supervisor.privileges import Account, AccountRefused, OwnerProcess, WorkFailed

T = TypeVar("T")

_CHUNK_BYTES = 2**20
# Opening a named pipe must not block, and a terminal must not become the agent's own.
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


class NoAccount(GpudeckError):
    """This host runs jobs as their owners, and has no usable account for this job's owner."""

    def __init__(self, clause: str) -> None:
        super().__init__(f"On this host {clause}.")
        self.clause = clause


class Owner:
    """Acts for a job with the agent's own rights, as an agent without `--run-as-owner` does."""

    account: Account | None = None

    def call(self, work: Callable[[], T]) -> T:
        """Return `work()`."""
        return work()

    def stream(self, work: Callable[[], Iterable[bytes]]) -> Iterator[bytes]:
        """Return the bytes of `work()`, as of an archive. If that call raises, so does this one."""
        return iter(work())

    def feed(self, chunks: Iterable[bytes], work: Callable[[BinaryIO], T]) -> T:
        """Return `work(file)`, where the file reads `chunks`. The agent produces the chunks."""
        return work(as_file(chunks))

    def open(self, path: str) -> BinaryIO:
        """Open a file for reading, unbuffered. Callers should keep the file open between reads."""
        return open(os.open(path, _READ_FLAGS), "rb", buffering=0)

    def popen(self, argv: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start a program in a new session, with the owner's own variables. Raises OSError.

        `options` are those of `subprocess.Popen`, and should name all three streams.
        """
        return subprocess.Popen(argv, cwd="/", start_new_session=True, **options)

    def base_env(self) -> dict[str, str]:
        """Return the variables that the owner's jobs have beneath their own."""
        return dict(inherited_env())

    def expanduser(self, path: str) -> str:
        """Replace a leading ~ with the owner's home folder."""
        return os.path.expanduser(path)


class AccountOwner(Owner):
    """Acts for a job under its owner's Unix account; see `Owner` for the methods."""

    account: Account

    def __init__(self, account: Account) -> None:
        self.account = account

    def call(self, work: Callable[[], T]) -> T:
        with _plain_errors():
            return privileges.call_as(self.account, work)

    def stream(self, work: Callable[[], Iterable[bytes]]) -> Iterator[bytes]:
        def send(channel: socket.socket) -> None:
            chunks = work()
            channel.sendall(b"+")
            for chunk in chunks:
                channel.sendall(chunk)

        def receive() -> Iterator[bytes]:
            with _plain_errors(), OwnerProcess(self.account, send) as child:
                size = 1  # the sign that `work` has returned
                while True:
                    child.wait_for(child.channel)
                    chunk = child.channel.recv(size)
                    if not chunk:
                        child.result()
                        return
                    yield chunk
                    size = _CHUNK_BYTES

        chunks = receive()
        next(chunks)
        return chunks

    def feed(self, chunks: Iterable[bytes], work: Callable[[BinaryIO], T]) -> T:
        def read(channel: socket.socket) -> T:
            with channel.makefile("rb") as file:
                return work(cast(BinaryIO, file))

        with _plain_errors(), OwnerProcess(self.account, read) as child:
            for chunk in chunks:
                if not _send(child, chunk):
                    break
            child.channel.close()
            return cast(T, child.result())

    def open(self, path: str) -> BinaryIO:
        def send(channel: socket.socket) -> None:
            socket.send_fds(channel, [b"+"], [os.open(path, _READ_FLAGS)])

        with _plain_errors(), OwnerProcess(self.account, send) as child:
            child.result()
            [fd] = socket.recv_fds(child.channel, 1, 1)[1]
        os.set_inheritable(fd, False)
        try:
            return open(fd, "rb", buffering=0)
        except OSError:  # a folder
            os.close(fd)
            raise

    def popen(self, argv: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        become_owner = partial(privileges.become, self.account)
        try:
            return super().popen(argv, env=self.base_env(), preexec_fn=become_owner, **options)
        except subprocess.SubprocessError:
            cause = f"a process of {self.account.login} cannot be set up"
            raise OSError(errno.EPERM, cause) from None

    def base_env(self) -> dict[str, str]:
        return self.account.login_env()

    def expanduser(self, path: str) -> str:
        if path.split("/")[0] == "~":
            return self.account.home.rstrip("/") + path[1:] or "/"
        return os.path.expanduser(path)


AGENT_ITSELF = Owner()
_runs_as_owner = False


def run_jobs_as_their_owners() -> None:
    """Turn on `--run-as-owner` for the rest of this process's life."""
    global _runs_as_owner
    _runs_as_owner = True


def runs_as_owner() -> bool:
    """Return whether this agent runs jobs as their owners."""
    return _runs_as_owner


def owner_of(account: str | None) -> Owner:
    """Return the owner for the `account` of an order from the broker. Raises NoAccount.

    The mode belongs to the process, so no part of a root agent can be built without it and so act
    as root. The look-up may ask a directory server, which is slow at times.
    """
    if not _runs_as_owner:
        return AGENT_ITSELF
    if not account:
        raise NoAccount("jobs run as their owners, but the broker is too old to name an account")
    try:
        return AccountOwner(privileges.find_account(account))
    except AccountRefused as refusal:
        raise NoAccount(str(refusal)) from None


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except WorkFailed as error:
        raise GpudeckError(str(error)) from None


def _send(child: OwnerProcess, chunk: bytes) -> bool:
    """Send bytes to a child, and return False if it has stopped reading."""
    rest = memoryview(chunk)
    while rest:
        child.wait_for(child.channel, select.POLLOUT)
        try:
            with suppress(BlockingIOError):
                rest = rest[child.channel.send(rest, socket.MSG_DONTWAIT) :]
        except ConnectionError:
            return False
    return True
