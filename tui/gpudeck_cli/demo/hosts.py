"""The demo's broker and its three hosts."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection
from gpudeck.home import Home, private_folder, write_private
from gpudeck_cli.local import agent, setup
from gpudeck_cli.local.launch import Launch

_HOSTS: dict[str, dict[str, Any]] = {
    "atlas": {"cpus": 64, "simulate_gpus": [80, 80, 80, 80], "tags": ["nvlink"]},
    "boreas": {"cpus": 32, "simulate_gpus": [48, 48], "tags": ["ssd"]},
    "cedar": {"cpus": 16, "simulate_gpus": [24, 24], "tags": []},
}
_OUTSIDE = {"cedar": "0:400M:gdm:Xorg:1,1:9G:guest:blender:35"}
_CONFIG = """
[broker]
port = 0

[projects.language]
priority = 5

[projects.vision]

[projects.speech]

[profiles.small]
vram_gb = "10G"
cpus = 2

[profiles.large]
gpus = 2
vram_gb = "70G"
cpus = 16
"""


def start(folder: Path) -> Connection:
    """Returns once every host has registered."""
    home = Home.at(folder)
    write_private(home.config_file, _CONFIG)
    with ExitStack() as stack:
        launches = {name: stack.enter_context(_prepare(folder, name)) for name in _HOSTS}
        setup.ensure_broker(home)
        broker = setup.connection(home)
        admin = stack.enter_context(client_of(broker))
        arrivals = {name: agent.heard_from(admin, name) for name in _HOSTS}
        for name, launch in launches.items():
            token = admin.create_token(name, "agent").secret
            launch.begin(connection=[broker.urls, token, None], name=name, **_HOSTS[name])
        for name, launch in launches.items():
            launch.wait_until(arrivals[name])
    return broker


def _prepare(folder: Path, name: str) -> Launch:
    env = {
        "TMPDIR": str(private_folder(folder / name / "tmp")),
        "GPUDECK_RUNTIMES": "",
        "GPUDECK_SIMULATE_OUTSIDE": _OUTSIDE.get(name, ""),
    }
    return Launch(Home.at(folder / name), "agent", env)
