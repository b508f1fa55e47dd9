"""A stand-in for a user's systemd, which a test cannot start. It runs what a unit says to run.

`FakeSystemd(folder)` puts this file on a PATH as systemctl, loginctl and journalctl.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


class FakeSystemd:
    """Installs the fake commands in `bin_folder`, and tells a test what they have done."""

    def __init__(self, bin_folder, *, may_linger=True):
        self.state = bin_folder / "systemd-state"
        self.state.mkdir(parents=True)
        if may_linger:
            (self.state / "may-linger").touch()
        for name in ("systemctl", "loginctl", "journalctl"):
            command = shlex.join([sys.executable, "-I", "-S", __file__, str(self.state), name])
            (bin_folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (bin_folder / name).chmod(0o755)

    def pid(self, unit):
        return _running(self.state, unit)

    def is_enabled(self, unit):
        return (self.state / f"{unit}.enabled").exists()

    def stop(self):
        for path in self.state.glob("*.pid"):
            _stop(self.state, path.stem)


def _running(state, unit):
    with suppress(OSError):
        pid = int((state / f"{unit}.pid").read_text())
        if b"gpudeck_cli" in Path(f"/proc/{pid}/cmdline").read_bytes():
            return pid
    return None


def _stop(state, unit):
    if pid := _running(state, unit):
        os.kill(pid, signal.SIGTERM)
    while _running(state, unit):
        time.sleep(0.02)


def _start(state, unit):
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    lines = (config / "systemd/user" / unit).read_text().splitlines()
    settings = [line.partition("=")[::2] for line in lines]
    assignments = [shlex.split(value)[0] for key, value in settings if key == "Environment"]
    env = {"HOME": os.environ["HOME"], "GPUDECK_RUNTIMES": ""}
    with (state / f"{unit}.log").open("ab") as log:
        process = subprocess.Popen(
            shlex.split(dict(settings)["ExecStart"]),
            env=env | dict(each.split("=", 1) for each in assignments),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    (state / f"{unit}.pid").write_text(str(process.pid))


def _main(state, *words):
    match words:
        case ("systemctl", "--user", "show-environment" | "daemon-reload" | "reset-failed", *_):
            pass
        case ("systemctl", "--user", "enable", unit):
            (state / f"{unit}.enabled").touch()
        case ("systemctl", "--user", "stop", unit):
            _stop(state, unit)
        case ("systemctl", "--user", "start", unit):
            _start(state, unit)
        case ("systemctl", "--user", "disable", "--now", unit):
            _stop(state, unit)
            (state / f"{unit}.enabled").unlink(missing_ok=True)
        case ("systemctl", "--user", "show", unit, _):
            up = _running(state, unit)
            print(f"ActiveState={'active' if up else 'failed'}\nNRestarts={0 if up else 1}")
        case ("loginctl", "show-user", *_):
            print(f"Linger={'yes' if (state / 'lingers').exists() else 'no'}")
        case ("loginctl", _, "enable-linger") if (state / "may-linger").exists():
            (state / "lingers").touch()
        case ("journalctl", "--user-unit", unit, *_):
            print((state / f"{unit}.log").read_text(), end="")
        case _:
            sys.exit(f"Refused: {words}")


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *sys.argv[2:])
