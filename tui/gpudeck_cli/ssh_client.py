"""The settings with which OpenSSH's client reaches a job, with gpudeck as its ProxyCommand.

The tunnel has already proved who both ends are. ssh still wants a key, so gpudeck keeps one for
the purpose, and each job's sshd is told to accept it. The server's own key is new for every
connection, so there is none to remember.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder

# ssh and VS Code start the proxy with their own environment, which may lack these.
_CARRIED_VARIABLES = ("GPUDECK_HOME", "GPUDECK_URL", "GPUDECK_CA_FILE")


def find_program(name: str) -> str:
    """Return the path of one of OpenSSH's programs."""
    program = shutil.which(name)
    if not program:
        raise GpudeckError(f"This machine has no {name}; install OpenSSH's client.")
    return program


def key_file(home: Home) -> Path:
    """Return the file of the private key, which is made on first use."""
    folder = private_folder(home.state_dir) / "ssh"
    if not folder.exists():
        # Several connections may start at once, and all must end up with the same pair.
        with tempfile.TemporaryDirectory(dir=folder.parent) as made:
            keygen = [find_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", "key"]
            done = subprocess.run(keygen, cwd=made, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode:
                raise GpudeckError(f"ssh-keygen failed: {os.fsdecode(done.stderr).strip()}")
            with suppress(OSError):  # another connection was first
                os.rename(made, folder)
    return folder / "key"


def public_key(home: Home) -> str:
    """Return the public key without its comment."""
    return " ".join(key_file(home).with_suffix(".pub").read_text().split()[:2])


def host_alias(job_id: int, rank: int) -> str:
    """Return the name by which ssh knows a job."""
    return f"gpudeck-{job_id}" + (f"-{rank}" if rank else "")


def ssh_options(
    home: Home, job_id: int, rank: int, account: str, url: str | None
) -> dict[str, str]:
    """Return ssh's options for a job, with values as its config file and its -o take them."""
    variables = [f"{name}={os.environ[name]}" for name in _CARRIED_VARIABLES if name in os.environ]
    proxy = [
        *(["env", *variables] if variables else []),
        *(sys.executable, "-P", "-m", "gpudeck_cli", "ssh", "--proxy", str(job_id)),
        *(["--rank", str(rank)] if rank else []),
        *(["--url", url] if url else []),
    ]
    return {
        "User": f'"{account}"' if " " in account else account,
        "ProxyCommand": shlex.join(proxy).replace("%", "%%"),
        "IdentityFile": f'"{key_file(home)}"'.replace("%", "%%"),
        "IdentitiesOnly": "yes",
        "StrictHostKeyChecking": "no",
        "UserKnownHostsFile": "/dev/null",
        "LogLevel": "ERROR",
    }
