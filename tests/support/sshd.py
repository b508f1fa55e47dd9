"""A real sshd on loopback. Its account has a home and a PATH of its own, and so looks like a
freshly installed host: a Python, a shell, no systemd and no package index."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.services import free_port, unavailable
from tests.support.waiting import until


class Sshd:
    """A running sshd, with its keys, its config and its account's home in `folder`.

    With `flags`, ssh knows the host as `box`.
    """

    def __init__(self, folder, program):
        self.folder, self.home, self.bin = folder, folder / "home", folder / "bin"
        self.home.mkdir()
        self.bin.mkdir()
        for name in ("sh", "sleep"):
            (self.bin / name).symlink_to(shutil.which(name))
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        self.port = free_port()
        self.flags = _prepare_client(folder, self.port)
        self._configure()
        log = ["-E", folder / "sshd.log"]
        self._process = subprocess.Popen([program, "-D", "-f", folder / "sshd_config", *log])
        until(self._listens)

    @property
    def fleet_home(self):
        return next(self.home.glob(".local/state/gpudeck/*/fleet"))

    def processes(self):
        """Return the processes that were started through this sshd."""
        everyone = psutil.process_iter(["environ", "cmdline"])
        return [p for p in everyone if (p.info["environ"] or {}).get("HOME") == str(self.home)]

    def stop(self):
        self._process.terminate()
        self._process.wait()
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _configure(self):
        folder = self.folder
        (folder / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {folder}/host_key
            AuthorizedKeysFile {folder}/user_key.pub
            AuthenticationMethods publickey
            DisableForwarding yes
            PermitUserRC no
            PidFile none
            StrictModes no
            SetEnv HOME={self.home} PATH={self.bin}
        """)

    def _listens(self):
        assert self._process.poll() is None, (self.folder / "sshd.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def sshd(tmp_path_factory):
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (program and shutil.which("ssh")):
        unavailable("needs OpenSSH's client and server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # root's sshd does not start without it
    server = Sshd(tmp_path_factory.mktemp("sshd"), program)
    yield server
    server.stop()


def start_sshd_in(host, folder):
    """Start an sshd in a `SystemdHost`, and return the flags by which ssh knows that host as `box`.

    One key opens every account, and a login goes through PAM, and so through logind.
    """
    port = free_port()
    flags = _prepare_client(folder, port)
    host.path("/etc/ssh/test_key.pub").write_text((folder / "user_key.pub").read_text())
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\n"
        "AuthorizedKeysFile /etc/ssh/test_key.pub\nAuthenticationMethods publickey\nUsePAM yes\n"
    )
    sshd = ("/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config")
    host.start_service("sshd.service", *sshd, properties=["RuntimeDirectory=sshd"])
    until(lambda: "listening" in host.journal("sshd.service"))
    return flags


def _prepare_client(folder, port):
    """Write both ends' keys and ssh's config, and return the flags that call the host `box`."""
    for key in ("host_key", "user_key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(keygen, check=True)
    (folder / "known_hosts").write_text("box " + (folder / "host_key.pub").read_text())
    (folder / "ssh_config").write_text(f"""
        HostName 127.0.0.1
        Port {port}
        HostKeyAlias box
        UserKnownHostsFile {folder}/known_hosts
        IdentityFile {folder}/user_key
        IdentitiesOnly yes
        IdentityAgent none
        BatchMode yes
    """)
    return ["-F", folder / "ssh_config"]
