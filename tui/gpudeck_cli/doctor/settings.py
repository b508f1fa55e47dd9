"""config.toml, as each part of gpudeck would read it."""

import stat
from collections.abc import Iterator

from gpudeck.config import ConfigFile
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_agent.settings import AgentSettings
from gpudeck_cli.doctor.finding import Finding

_OF_THE_BROKER = {"broker", "scheduling", "projects", "profiles", "notify"}


def check_config(home: Home) -> Iterator[Finding]:
    path = home.config_file
    try:
        config = ConfigFile.read(path)
    except GpudeckError as error:
        yield Finding("config", "fault", str(error))
        return
    faults = []
    for check in (_check_agent, _check_broker):
        try:
            check(config)
        except GpudeckError as error:
            faults.append(Finding("config", "fault", str(error)))
    if "token" in config.values and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        detail = f"Other users can read the token in {path}; run `chmod 600` on it."
        faults.append(Finding("config", "warning", detail))
    fine = f"{path} is valid." if path.exists() else f"There is no {path}, and none is needed."
    yield from faults or [Finding("config", "ok", fine)]


def agent_settings(home: Home) -> AgentSettings:
    """The defaults, where `check_config` has a fault to report."""
    try:
        return AgentSettings.read(home)
    except GpudeckError:
        return AgentSettings()


def _check_agent(config: ConfigFile) -> None:
    config.table(AgentSettings, "agent")


def _check_broker(config: ConfigFile) -> None:
    if _OF_THE_BROKER & config.values.keys():
        from gpudeck_broker.service.settings import Settings

        Settings.read(config.path)
