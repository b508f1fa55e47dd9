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
_PATIENCE_S = 30


class Terminal:
    def __init__(self, descriptor: int, pid: int, started_at: float) -> None:
        self._descriptor, self._process = descriptor, psutil.Process(pid)
        self._output, self._since = bytearray(), started_at
        self._arrivals: list[tuple[int, float]] = []
        """How long the output was at each moment."""
        self._news = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def press(self, keys: str) -> None:
        with self._news:
            self._output, self._arrivals, self._since = bytearray(), [], time.perf_counter()
        os.write(self._descriptor, keys.encode())

    def wait_for(
        self, pattern: str, patience_s: float = _PATIENCE_S
    ) -> tuple[float, re.Match[bytes]]:
        """Seconds from the last key, or the start, until the text was written to the terminal."""
        wanted = re.compile(pattern.encode())
        with self._news:
            found = self._news.wait_for(lambda: wanted.search(bytes(self._output)), patience_s)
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
                with self._news:
                    self._output += _STYLE.sub(b"", data)
                    self._arrivals.append((len(self._output), time.perf_counter()))
                    self._news.notify()


@contextmanager
def cockpit(env: Mapping[str, str], columns: int, rows: int) -> Iterator[Terminal]:
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (rows, columns))
    looks = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LANG": "C.UTF-8"}
    size = {"COLUMNS": str(columns), "LINES": str(rows)}
    started_at = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "gpudeck_cli"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, **env, **looks, **size},
        start_new_session=True,
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(ours, process.pid, started_at)
        finally:
            process.kill()
            os.close(ours)
