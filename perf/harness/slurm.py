"""Starts a throwaway one-node Slurm for a benchmark or a test, in its own network namespace."""

import ctypes
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Self, TextIO

from .waiting import until

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "setpriv")
_CLONE_NEWNET = 0x40000000

_COMMON_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 {node}
"""


class SlurmUnavailable(Exception):
    """This machine cannot run a Slurm. The text says what is missing."""


class PrivateSlurm:
    """A context manager that runs munged, slurmctld and one slurmd.

    Their ports exist only in their namespace, so call Slurm's commands inside `network()`.
    Entering raises SlurmUnavailable.
    """

    def __init__(
        self, node: str, conf: str, *, munge_threads: int = 2, more_programs: Iterable[str] = ()
    ) -> None:
        """Take the resources in `node`, and other settings in `conf`, which may use {folder}."""
        self._node = node
        self._conf = conf
        self._munge_threads = munge_threads
        self._programs = (*_PROGRAMS, *more_programs)
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        if missing := [name for name in self._programs if not shutil.which(name)]:
            raise SlurmUnavailable(f"Slurm needs {', '.join(missing)} on the PATH")
        if os.getuid() != 0:
            raise SlurmUnavailable("only root can start a Slurm")
        with ExitStack() as undo:
            # Directly under /tmp, since a socket's path must be short.
            self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
            # With today's PATH, since a test may put its own sbatch or squeue in front.
            self.env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": os.environ["PATH"]}
            self._write_files()
            undo.callback(self.stop)
            with _in_network(None):
                self._namespace = undo.enter_context(open("/proc/thread-self/ns/net"))
                subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
                # Slurm resolves names with AI_ADDRCONFIG, which wants an address besides 127.0.0.1.
                subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
                self._start_munge()
                self._start_slurm()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def network(self) -> AbstractContextManager[None]:
        """Move this thread, and so its child processes, into Slurm's namespace for a while."""
        return _in_network(self._namespace)

    def run(self, *command: str, check: bool = False) -> str:
        """Run one of Slurm's commands, and return its output."""
        env = os.environ | self.env
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        assert not (check and done.returncode), f"{command}: {done.stderr}"
        return done.stdout.strip()

    def start_controller(self) -> None:
        self._launch("slurmctld", "-D")
        self._until_ready("slurmctld", lambda: "is UP" in self.run("scontrol", "ping"))

    def stop(self, *names: str) -> None:
        """Stop the named daemons, or else all."""
        for name in names or reversed(list(self.daemons)):
            daemon = self.daemons.pop(name)
            daemon.terminate()
            daemon.wait()

    def _write_files(self) -> None:
        (self.folder / "spool").mkdir()
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)
        host = socket.gethostname().split(".")[0]
        conf = (_COMMON_CONF + self._conf).format(host=host, folder=self.folder, node=self._node)
        (self.folder / "slurm.conf").write_text(conf)

    def _start_munge(self) -> None:
        options = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        options += [f"--socket={self.folder}/munge.socket", f"--num-threads={self._munge_threads}"]
        self._launch("munged", "-F", "--force", *options)
        self._until_ready("munged", (self.folder / "munge.socket").exists)

    def _start_slurm(self) -> None:
        self.start_controller()
        self._launch("slurmd", "-D", "-N", "node")
        self._until_ready("slurmd", lambda: self.run("sinfo", "-h", "--format=%T") == "idle")

    def _until_ready(self, name: str, is_ready: Callable[[], bool]) -> None:
        daemon = self.daemons[name]
        until(lambda: daemon.poll() is not None or is_ready())
        assert daemon.poll() is None, (self.folder / f"{name}.log").read_text()

    def _launch(self, name: str, *options: str) -> None:
        with open(self.folder / f"{name}.log", "ab") as log:
            self.daemons[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", name, *options],
                env=os.environ | self.env,
                stdout=log,
                stderr=log,
            )


@contextmanager
def _in_network(namespace: TextIO | None) -> Iterator[None]:
    """Move this thread into a network namespace, or with None into a new one, and back."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.setns(namespace.fileno(), 0) if namespace else libc.unshare(_CLONE_NEWNET):
            cause = os.strerror(ctypes.get_errno())
            raise SlurmUnavailable(f"Slurm needs a network namespace: {cause}")
        try:
            yield
        finally:
            libc.setns(outside.fileno(), 0)
