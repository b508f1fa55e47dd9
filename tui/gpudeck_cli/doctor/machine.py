"""This machine as a place to run jobs."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from gpudeck.client.transport import login_name
from gpudeck.config import ConfigFile
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, on_network_file_system
from gpudeck.units import GIB, format_size
from gpudeck_agent.executors.containers.runtimes import RUNTIMES, Failed
from gpudeck_agent.readings import open_cards
from gpudeck_agent.settings import AgentSettings
from gpudeck_cli.doctor.finding import Finding
from gpudeck_cli.service import systemd
from gpudeck_cli.service.units import Unit

_FULL_GB = 0.25
_LOW_GB = 5
_RUNTIME_FIXES = {
    "docker": "start its daemon and join the group docker",
    "podman": "see `podman info`, and your lines in /etc/subuid and /etc/subgid",
    "apptainer": "see `apptainer --debug version`",
}


def check_cards() -> Iterator[Finding]:
    with closing(open_cards(None, os.environ)) as source:
        cards, fault = source.read()
    models = Counter(f"{c.model} ({format_size(c.total_gb)})" for c in cards if not c.lost)
    limit = os.environ.get("CUDA_VISIBLE_DEVICES")
    if fault:
        yield Finding("nvml", "fault", fault)
    elif models:
        found = ", ".join(f"{count}× {model}" for model, count in models.items())
        within = "" if limit is None else f", within CUDA_VISIBLE_DEVICES={limit}"
        yield Finding("nvml", "ok", f"{found}{within}.")
    elif limit is not None and not cards:
        detail = f"No card is within CUDA_VISIBLE_DEVICES={limit!r}; unset it to use any."
        yield Finding("nvml", "warning", detail)
    elif not cards:
        yield Finding("nvml", "skipped", "This machine has no NVIDIA card; it can run CPU jobs.")
    for card in cards:
        if card.lost and not fault:
            fix = "see `nvidia-smi` and `dmesg`; it may take a reboot"
            detail = f"GPU {card.index} does not answer ({card.lost.rstrip('.')}); {fix}."
            yield Finding("nvml", "fault", detail)


def check_containers(settings: AgentSettings) -> Iterator[Finding]:
    try:
        found = {
            name: path for name in settings.containers.chosen() if (path := shutil.which(name))
        }
    except GpudeckError as error:
        yield Finding("containers", "fault", str(error))
        return
    if not found:
        detail = "No Podman, Docker or Apptainer is in use; only jobs with --image need one."
        yield Finding("containers", "skipped", detail)
    for name, path in found.items():
        try:
            RUNTIMES[name](name, path, settings.containers.args(name)).check()
        except (Failed, OSError) as error:
            detail = f"{name} is installed but does not work ({error}); {_RUNTIME_FIXES[name]}."
            yield Finding("containers", "warning", detail)
        else:
            yield Finding("containers", "ok", f"{name} works.")


def check_disks(home: Home, settings: AgentSettings) -> Iterator[Finding]:
    yield check_folder(home.state_dir, "set GPUDECK_HOME to another folder")
    if settings.tmp_dir:
        yield check_folder(Path(settings.tmp_dir).expanduser(), "change tmp_dir under [agent]")
    if data_dir := _data_dir(home):
        yield check_folder(data_dir, "change data_dir under [broker]")
    if on_network_file_system(home.state_dir):
        detail = f"{home.state_dir} is on a network file system; set GPUDECK_HOME to a local disk."
        yield Finding("disk", "warning", detail)


def check_folder(folder: Path, way_out: str, low_gb: float = _LOW_GB) -> Finding:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("disk", "fault", f"Cannot write in {nearest}; mend that, or {way_out}.")
    free_gb = shutil.disk_usage(nearest).free / GIB
    room = f"{format_size(free_gb)} free for {folder}"
    if free_gb >= low_gb:
        return Finding("disk", "ok", f"{room}.")
    detail = f"Only {room}; make room, or {way_out}."
    return Finding("disk", "fault" if free_gb < _FULL_GB else "warning", detail)


def check_services(home: Home) -> Iterator[Finding]:
    units = [Unit.find("broker", home), Unit.find("agent", home)]
    if not (units := [unit for unit in units if unit.is_installed]):
        return
    if fault := systemd.fault():
        detail = f"{fault} Run this from an ssh or console login, or `gpudeck service uninstall`."
        yield Finding("services", "warning", detail)
        return
    for unit in units:
        if (state := systemd.state(unit).get("ActiveState")) == "active":
            yield Finding("services", "ok", f"{unit.name} is running.")
        else:
            fix = f"see `{systemd.log_command(unit)}`, then `systemctl --user restart {unit.name}`"
            yield Finding("services", "fault", f"{unit.name} is {state}; {fix}.")
    if not systemd.lingers():
        fix = f"run `loginctl enable-linger {login_name()}`"
        yield Finding("services", "warning", f"They and their jobs will end at logout; {fix}.")


def _data_dir(home: Home) -> Path | None:
    try:
        chosen = ConfigFile.read(home.config_file).values.get("broker", {}).get("data_dir")
    except GpudeckError:
        return None
    return Path(chosen).expanduser() if isinstance(chosen, str) else None
