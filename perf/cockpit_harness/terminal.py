"""The real `gpudeck` command in a pseudo-terminal, timed from outside."""

import os
import re
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

_STYLE = re.compile(rb"\x1b\[[0-9;]*m")
_CUT_STYLE = re.compile(rb"\x1b(\[[0-9;]*)?\Z")
_TIMEOUT_S = 30


class PseudoTerminal:
    """Sends keys to a process's terminal, and notes when each piece of its output arrives."""

    def __init__(self, descriptor: int, pid: int, started_at: float) -> None:
        self._descriptor = descriptor
        self._process = psutil.Process(pid)
        self._output = bytearray()
        self._since = started_at
        self._arrivals: list[tuple[int, float]] = []
        """How long the output was at each moment."""
        self._output_arrived = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def press(self, keys: str) -> None:
        with self._output_arrived:
            self._output = bytearray()
            self._arrivals = []
            self._since = time.perf_counter()
        os.write(self._descriptor, keys.encode())

    def wait_for(
        self, pattern: str, timeout_s: float = _TIMEOUT_S
    ) -> tuple[float, re.Match[bytes]]:
        """Wait for `pattern`. Return the seconds since the last key or the start, and the match."""
        wanted = re.compile(pattern.encode())
        with self._output_arrived:
            found = self._output_arrived.wait_for(
                lambda: wanted.search(bytes(self._output)), timeout_s
            )
            if not found:
                last = self._output[-4000:].decode(errors="replace")
                raise SystemExit(f"The cockpit never showed {pattern!r}. It last wrote {last!r}")
            moment = next(at for length, at in self._arrivals if length >= found.end())
            return moment - self._since, found

    def cpu_seconds(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))

    def memory_mb(self) -> float:
        return self._process.memory_info().rss / 2**20

    def _read(self) -> None:
        rest = b""
        with suppress(OSError):
            while data := os.read(self._descriptor, 2**16):
                data = rest + data
                cut = found.start() if (found := _CUT_STYLE.search(data)) else len(data)
                data, rest = data[:cut], data[cut:]
                with self._output_arrived:
                    self._output += _STYLE.sub(b"", data)
                    self._arrivals.append((len(self._output), time.perf_counter()))
                    self._output_arrived.notify()


@contextmanager
def cockpit(env: Mapping[str, str], columns: int, rows: int) -> Iterator[PseudoTerminal]:
    """Run `gpudeck` in a pseudo-terminal of this size."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (rows, columns))
    terminal_env = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LANG": "C.UTF-8"}
    size = {"COLUMNS": str(columns), "LINES": str(rows)}
    started_at = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "gpudeck_cli"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, **env, **terminal_env, **size},
        start_new_session=True,
    ) as process:
        os.close(theirs)
        try:
            yield PseudoTerminal(ours, process.pid, started_at)
        finally:
            process.kill()
            os.close(ours)
