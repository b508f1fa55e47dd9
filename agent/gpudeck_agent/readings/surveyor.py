"""The agent's end of the process that asks NVML."""

import json
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

Survey = dict[str, Any]


class Surveyor:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("nvml.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environ,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._questions, self._answers = self._process.stdin, self._process.stdout
        self._received = b""
        self._asked = False

    def ask(self, wait_s: float) -> Survey | None:
        """None if the answer takes longer; the next call then looks for it without waiting."""
        deadline = time.monotonic() + (0 if self._asked else wait_s)
        if not self._asked:
            self._asked = True
            with suppress(BrokenPipeError):  # It may have said why it left.
                self._questions.write(b"\n")
        while not self._received.endswith(b"\n"):
            if not self._readable(deadline - time.monotonic()):
                return None
            if not (more := os.read(self._answers.fileno(), 2**16)):
                return {"failure": "crash"}
            self._received += more
        survey: Survey = json.loads(self._received)
        self._received, self._asked = b"", False
        return survey

    def end(self) -> bool:
        """False while it is stuck in the kernel, where not even SIGKILL reaches it."""
        self._process.kill()
        self._questions.close()
        self._answers.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        return self._process.returncode is not None

    def _readable(self, wait_s: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            return bool(selector.select(wait_s))
