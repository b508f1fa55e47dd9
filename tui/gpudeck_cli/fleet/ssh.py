"""Runs gpudeck's installer on a host through the user's own ssh, and calls its steps.

Everything goes through the session's standard input, so there is one login, and no token on any
command line. First comes a shell script that finds a Python, then the wheels that the installer
runs from, and then one JSON line for each call. Each answer is a JSON line after `ANSWER_PREFIX`.

For an agent that runs jobs as their owners, the shell first becomes root through sudo. The same
installer then also serves this machine, without ssh.
"""

import getpass
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from gpudeck.errors import GpudeckError
from gpudeck_cli.fleet.build import Wheel
from gpudeck_cli.fleet.remote import ANSWER_PREFIX

_SSH_OPTIONS = (
    "-T",
    "-o",
    "ConnectTimeout=20",
    "-o",
    "ServerAliveInterval=15",
    "-o",
    "RemoteCommand=none",
)
_SSH_FAILED_EXIT_CODE = 255
_NO_PYTHON_EXIT_CODE = 86
_MISSING_PROGRAM = {
    "ssh": "There is no ssh here; install an OpenSSH client.",
    "sudo": "There is no sudo here; run this as root.",
    "sh": "There is no sh on the PATH.",
}
_OTHER_PYTHONS = (
    "python3 python3.14 python3.13 python3.12 python3.11 ~/.local/bin/python3.1[1-9] "
    "~/miniforge3/bin/python3 ~/miniconda3/bin/python3 ~/anaconda3/bin/python3 "
    "/opt/conda/bin/python3 ~/.pyenv/versions/3.1[1-9]*/bin/python3 "
    "~/.local/share/uv/python/cpython-3.1[1-9]*/bin/python3"
)
# The host's Python runs this to receive the bootstrap wheels and import the installer from them.
_LOADER = f"""
import json, sys, tempfile
print("\\n{ANSWER_PREFIX}{{}}", flush=True)
with tempfile.TemporaryDirectory() as folder:
    for name, size in json.loads(sys.stdin.buffer.readline()):
        with open(folder + "/" + name, "wb") as wheel:
            wheel.write(sys.stdin.buffer.read(size))
        sys.path.insert(0, wheel.name)
    from gpudeck_cli.fleet.remote.installer import serve
    serve(folder, as_root="root" in sys.argv)
"""
# One compound command, so that sh has read all of it, and no more, before Python takes over.
_START_SCRIPT = """{{
for python in {pythons}; do
    if "$python" -c 'import sys, venv; sys.exit(sys.version_info < (3, 11))' 2>/dev/null </dev/null
    then exec "$python" -I -S -c {loader} {mode}
    fi
done
exit {no_python}
}}
"""
_ANSWER = f'printf \'\\n{ANSWER_PREFIX}{{"result": "%s"}}\\n\''
_ASK_FOR_SUDO = f"""
if [ "$(id -u)" = 0 ]; then {_ANSWER} root
elif ! command -v sudo >/dev/null; then {_ANSWER} missing
elif sudo -n true </dev/null 2>/dev/null; then {_ANSWER} free
else {_ANSWER} password; fi
"""
# sudo drops the variable by which the installer learns this machine's address.
_ROOT_SHELL = 'env SSH_CONNECTION="$SSH_CONNECTION" sh -c ' + shlex.quote(f"{_ANSWER} ok; exec sh")
_SUDO_WITH_PASSWORD = "sudo -H -S -k -p ''"


class InstallerSession:
    """A shell on a host, started by `command`, which ends with the `with` block."""

    def __init__(self, command: Sequence[str], *, as_root: bool) -> None:
        self.as_root = as_root
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._shell = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
            )
        except FileNotFoundError:
            raise GpudeckError(_MISSING_PROGRAM[command[0]]) from None
        assert self._shell.stdin and self._shell.stdout
        self._requests = self._shell.stdin
        self._answers = self._shell.stdout
        self._python: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._shell.wait(5)
        with suppress(PermissionError):  # sudo is root's, and ends with its input
            self._shell.kill()
        self._shell.wait()
        self._answers.close()
        self._errors.close()

    def start(self, python: str | None, wheels: Sequence[Wheel]) -> None:
        """Start the installer from `wheels`, under `python` or the first suitable Python."""
        self._python = python
        # This machine's own version comes first, since all its libraries fit that one.
        pythons = (
            _quote_path(python) if python else f"python3.{sys.version_info.minor} {_OTHER_PYTHONS}"
        )
        script = _START_SCRIPT.format(
            pythons=pythons,
            loader=shlex.quote(_LOADER),
            no_python=_NO_PYTHON_EXIT_CODE,
            mode="root" if self.as_root else "",
        )
        self._exchange(script.encode())
        sizes = [[wheel.file_name, len(wheel.data)] for wheel in wheels]
        self._exchange(_json_line(sizes), *(wheel.data for wheel in wheels))

    def call(self, step: str, payload: bytes = b"", **arguments: Any) -> Any:
        """Run the method `step` of `remote.installer.Installer`, and return its result."""
        return self._exchange(_json_line([step, arguments, len(payload)]), payload)

    def _exchange(self, *parts: bytes) -> Any:
        """Send `parts`, and return the next answer's result or raise that answer's error."""
        with suppress(BrokenPipeError):  # the output so far tells why the session ended
            self._requests.writelines(parts)
            self._requests.flush()
        for line in self._answers:
            # A login script may print anything.
            if line.startswith(ANSWER_PREFIX.encode()):
                answer = json.loads(line[len(ANSWER_PREFIX) :])
                if "error" in answer:
                    raise GpudeckError(answer["error"])
                return answer.get("result")
        raise GpudeckError(self._exit_message())

    def _exit_message(self) -> str:
        """Explain why the session ended without an answer."""
        code = self._shell.wait()
        if code == _NO_PYTHON_EXIT_CODE and self._python:
            return f"{self._python} on the host is not Python 3.11 or later; check --python."
        if code == _NO_PYTHON_EXIT_CODE and self.as_root:
            return (
                "Root has no Python 3.11 or later; install one from the system's packages, or "
                "conda in /opt/conda."
            )
        if code == _NO_PYTHON_EXIT_CODE:
            return (
                "The host has no Python 3.11 or later; install one there (`uv python install` "
                "needs no root), or name one with --python."
            )
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        cause = lines[-1].rstrip(". ") if lines else f"code {code}"
        if code == _SSH_FAILED_EXIT_CODE:
            return f"ssh failed ({cause}); check that plain `ssh` logs in there."
        needed = "sudo sh" if self.as_root else "sh"
        return f"The installer ended early ({cause}); check that the account can run `{needed}`."


class SshSession(InstallerSession):
    """One ssh login to a host."""

    def __init__(self, destination: str, ssh_flags: Sequence[str], *, as_root: bool) -> None:
        command = ["ssh", *ssh_flags, *_SSH_OPTIONS, "--", destination, "sh"]
        super().__init__(command, as_root=as_root)
        self._destination = destination

    def start(self, python: str | None, wheels: Sequence[Wheel]) -> None:
        if self.as_root:
            self._become_root()
        super().start(python, wheels)

    def _become_root(self) -> None:
        """Replace the login's shell with root's. A password goes only through standard input."""
        sudo = self._exchange(_ASK_FOR_SUDO.encode())
        if sudo == "missing":
            raise GpudeckError("The host has no sudo; log in as root, as with root@HOST.")
        if sudo == "free":
            self._exchange(f"exec sudo -H -n {_ROOT_SHELL}\n".encode())
        if sudo == "password":
            password = self._checked_password()
            # The shell answers first, or it could take the password for its next line.
            self._exchange(f"{_ANSWER} ok; exec {_SUDO_WITH_PASSWORD} {_ROOT_SHELL}\n".encode())
            self._exchange(f"{password}\n".encode())

    def _checked_password(self) -> str:
        """Ask for sudo's password and try it, since after a wrong one sudo would wait for more."""
        try:
            password = getpass.getpass(f"sudo password on {self._destination}: ")
        except EOFError:
            raise GpudeckError(
                "sudo on the host needs a password; run this command in a terminal."
            ) from None
        trial = f"printf '%s\\n' {shlex.quote(password)} | {_SUDO_WITH_PASSWORD} true"
        if self._exchange(f"{trial} && {_ANSWER} ok || {_ANSWER} no\n".encode()) != "ok":
            raise GpudeckError("sudo refused; check the password, and that the account may use it.")
        return password


class LocalRootSession(InstallerSession):
    """A root shell on this machine. sudo asks for any password itself, on the terminal."""

    def __init__(self) -> None:
        super().__init__(["sudo", "-H", "sh"] if os.geteuid() else ["sh"], as_root=True)


def _quote_path(path: str) -> str:
    """Quote a path for the host's shell, leaving a leading `~/` to be expanded there."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def _json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
