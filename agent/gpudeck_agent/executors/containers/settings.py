"""The table [agent.containers]."""

import os
from typing import Literal, get_args

from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.models.base import StrictModel

RuntimeName = Literal["podman", "docker", "apptainer"]


class ContainerSettings(StrictModel):
    runtimes: list[RuntimeName] = ["podman", "docker", "apptainer"]
    podman_args: list[str] = []
    docker_args: list[str] = []
    apptainer_args: list[str] = []

    def chosen(self) -> list[RuntimeName]:
        """GPUDECK_RUNTIMES beats `runtimes`."""
        if (text := os.environ.get("GPUDECK_RUNTIMES")) is None:
            return self.runtimes
        known: dict[str, RuntimeName] = {name: name for name in get_args(RuntimeName)}
        try:
            return [known[name] for name in text.lower().replace(",", " ").split()]
        except KeyError as error:
            name = error.args[0]
            raise GpudeckError(
                f"GPUDECK_RUNTIMES has {name!r}{did_you_mean(name, known)}; "
                "list some of podman, docker and apptainer, or leave it empty."
            ) from None

    def args(self, runtime: RuntimeName) -> list[str]:
        return list(getattr(self, f"{runtime}_args"))
