"""Runs the `gpudeck` command: in this process, which is cheap, or as a process of its own."""

import io
import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple
from unittest import mock

import psutil

from gpudeck_cli.main import main

COMMAND = [sys.executable, "-m", "gpudeck_cli"]


class CommandResult(NamedTuple):
    """A command's exit code, the bytes of its standard output, and its standard error."""

    code: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        return json.loads(self.data)


class Cli:
    """Runs commands with `env` added to this process's variables, less any that affect gpudeck."""

    def __init__(self, env):
        excluded = ("GPUDECK_", "CUDA_", "SLURM_", "NO_COLOR", "PYTEST_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(excluded)}
        self.env |= {"TERM": "xterm", "GPUDECK_RUNTIMES": "", **{k: str(v) for k, v in env.items()}}

    def __call__(self, *words, stdin=b"", columns=None, env=None):
        """Run a command in this process. With `columns`, it writes to a terminal of that width."""
        out, err = _Stream(columns), _Stream(columns)
        env = self.env | {"COLUMNS": str(columns or 200)} | (env or {})
        with (
            mock.patch.dict(os.environ, env, clear=True),
            mock.patch.multiple(sys, stdin=_Stream(None, stdin), stdout=out, stderr=err),
        ):
            try:
                code = main([str(word) for word in words])
            except SystemExit as ending:
                code = ending.code
        return CommandResult(code, out.written(), err.written().decode())

    def ok(self, *words, **options):
        ran = self(*words, **options)
        assert ran.code == 0, ran
        return ran

    def fails(self, *words, **options):
        """Run a command that must fail without a traceback, and return its standard error."""
        ran = self(*words, **options)
        assert ran.code != 0 and ran.err and "Traceback" not in ran.err, ran
        return ran.err

    def spawn(self, *words, env=None, **options):
        """Start a command as a process of its own."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        words = [word if isinstance(word, bytes) else str(word) for word in words]
        return subprocess.Popen([*COMMAND, *words], env=self.env | (env or {}), **pipes | options)

    def run_in_subprocess(self, *words, **options):
        """Run a command to its end as a process of its own."""
        return finish(self.spawn(*words, **options))


def finish(process):
    try:
        data, err = process.communicate(timeout=120)
    finally:
        process.kill()
    return CommandResult(process.returncode, data or b"", (err or b"").decode())


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class _Stream(io.TextIOWrapper):
    def __init__(self, is_terminal, data=b""):
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._is_terminal = bool(is_terminal)

    def isatty(self):
        return self._is_terminal

    def written(self):
        self.flush()
        return self.buffer.getvalue()
