"""One session of the user's own ssh, with gpudeck's installer at the far end.

All goes through its standard input, so there is one login, and no token on any command line.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from gpudeck.errors import GpudeckError
from gpudeck_cli.fleet.remote import MARK
from gpudeck_cli.fleet.wheels import Wheel

_SSH = ("-T", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15", "-o", "RemoteCommand=none")
_SSH_FAILED = 255
_NO_PYTHON = 86
_OTHER_PYTHONS = (
    "python3 python3.14 python3.13 python3.12 python3.11 ~/.local/bin/python3.1[1-9] "
    "~/miniforge3/bin/python3 ~/miniconda3/bin/python3 ~/anaconda3/bin/python3 "
    "/opt/conda/bin/python3 ~/.pyenv/versions/3.1[1-9]*/bin/python3 "
    "~/.local/share/uv/python/cpython-3.1[1-9]*/bin/python3"
)
_LOADER = f"""
import json, sys, tempfile
print("\\n{MARK}{{}}", flush=True)
with tempfile.TemporaryDirectory() as folder:
    for name, size in json.loads(sys.stdin.buffer.readline()):
        with open(folder + "/" + name, "wb") as wheel:
            wheel.write(sys.stdin.buffer.read(size))
        sys.path.insert(0, wheel.name)
    from gpudeck_cli.fleet.remote.steps import serve
    serve(folder)
"""
# One compound command, so that sh has read all of it, and no more, before Python takes over.
_START = """{{
for python in {pythons}; do
    if "$python" -c 'import sys, venv; sys.exit(sys.version_info < (3, 11))' 2>/dev/null </dev/null
    then exec "$python" -I -S -c {loader}
    fi
done
exit {no_python}
}}
"""


class Session:
    def __init__(self, destination: str, ssh_flags: Sequence[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._ssh = subprocess.Popen(
                ["ssh", *ssh_flags, *_SSH, "--", destination, "sh"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
            )
        except FileNotFoundError:
            raise GpudeckError("There is no ssh here; install an OpenSSH client.") from None
        assert self._ssh.stdin and self._ssh.stdout
        self._requests, self._answers = self._ssh.stdin, self._ssh.stdout
        self._python: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(5)
        self._ssh.kill()
        self._ssh.wait()
        self._answers.close()
        self._errors.close()

    def start(self, python: str | None, starters: Sequence[Wheel]) -> None:
        self._python = python
        # This machine's own version comes first, since all its libraries fit that one.
        pythons = _word(python) if python else f"python3.{sys.version_info.minor} {_OTHER_PYTHONS}"
        script = _START.format(pythons=pythons, loader=shlex.quote(_LOADER), no_python=_NO_PYTHON)
        self._exchange(script.encode())
        sizes = [[wheel.file_name, len(wheel.data)] for wheel in starters]
        self._exchange(_line(sizes), *(wheel.data for wheel in starters))

    def ask(self, step: str, payload: bytes = b"", **arguments: Any) -> Any:
        """Runs that method of `remote.steps.Steps`."""
        return self._exchange(_line([step, arguments, len(payload)]), payload)

    def _exchange(self, *parts: bytes) -> Any:
        with suppress(BrokenPipeError):  # what it said before it left tells why
            self._requests.writelines(parts)
            self._requests.flush()
        for line in self._answers:
            # A login script may print anything.
            if line.startswith(MARK.encode()):
                answer = json.loads(line[len(MARK) :])
                if "error" in answer:
                    raise GpudeckError(answer["error"])
                return answer.get("result")
        raise GpudeckError(self._why_ended())

    def _why_ended(self) -> str:
        code = self._ssh.wait()
        if code == _NO_PYTHON and self._python:
            return f"{self._python} is not a Python 3.11 or later there; check --python."
        if code == _NO_PYTHON:
            return (
                "It has no Python 3.11 or later; install one there (`uv python install` needs no "
                "root), or name one with --python."
            )
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        said = lines[-1].rstrip(". ") if lines else f"code {code}"
        if code == _SSH_FAILED:
            return f"ssh failed ({said}); check that plain `ssh` logs in there."
        return f"The installer ended early ({said}); check that the account can run `sh`."


def _word(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
