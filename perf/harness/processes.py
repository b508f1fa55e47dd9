"""A `gpudeck broker` or `gpudeck agent` process."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx

from gpudeck.home import Home, private_folder

from .waiting import until


class GpudeckProcess:
    """A gpudeck process that can be killed, frozen and started again with the same home."""

    process: subprocess.Popen[bytes]

    def __init__(
        self,
        folder: Path,
        words: Iterable[object],
        env: Mapping[str, str],
        config: str,
        python: str = sys.executable,
    ) -> None:
        self.python = python
        """The interpreter, and so the installed version of gpudeck, for the next start."""
        self.home = Home.at(private_folder(folder))
        self.home.config_file.write_text(config)
        self.words, self.env = list(words), {"GPUDECK_HOME": str(folder), **env}
        self.log_file = folder / "output.log"

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def output(self) -> str:
        return self.log_file.read_text(errors="replace")

    def start(self) -> Self:
        return self.launch()

    def launch(self) -> Self:
        """Start the process without waiting for anything."""
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [self.python, "-m", "gpudeck_cli", *map(str, self.words)],
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def stop(self) -> int:
        self.thaw()
        self.process.terminate()
        return self.process.wait(60)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait(60)

    def restart(self) -> Self:
        self.kill()
        return self.start()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)


class BrokerProcess(GpudeckProcess):
    """A broker process, which keeps its port across restarts."""

    url = ""

    def start(self) -> Self:
        """Start the broker, and wait until it listens as leader or standby."""
        self.launch()
        until(self._is_listening, 120)
        self.url = self._address()["url"]
        self.words[self.words.index("--port") + 1] = self.url.rpartition(":")[2]
        return self

    def is_ready(self) -> bool:
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/readyz", verify=False, timeout=1).is_success
        return False

    def _is_listening(self) -> bool:
        assert self.process.poll() is None, self.output
        return self._address().get("pid") == self.pid

    def _address(self) -> dict[str, Any]:
        file = self.home.address_file
        return dict(json.loads(file.read_text())) if file.exists() else {}
