"""The agent's tables in the config file, and its identity. See docs/configuration.md."""

import os
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypedDict, get_args

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from gpudeck.config import ConfigFile
from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.home import Home
from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Gib, Label, Name, PathText, Seconds, TimeLimit

_DAY_S = 86400.0

RuntimeName = Literal["podman", "docker", "apptainer"]


def _split_commas(value: Any) -> Any:
    """Accept "a, b" for a list, as the flags do."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _explain_name_rule(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Say in words, instead of a regular expression, what a name may consist of."""
    try:
        return check(value)
    except ValidationError:
        raise ValueError(
            "use letters, digits and . _ - @ +, and do not begin with . - @ or +"
        ) from None


_Name = Annotated[Name, WrapValidator(_explain_name_rule)]
_Tags = Annotated[list[Label], BeforeValidator(_split_commas)]
_Sizes = Annotated[list[Annotated[Gib, Field(gt=0)]], BeforeValidator(_split_commas)]


class ContainerSettings(StrictModel):
    """The table [agent.containers]."""

    runtimes: list[RuntimeName] = ["podman", "docker", "apptainer"]
    podman_args: list[str] = []
    docker_args: list[str] = []
    apptainer_args: list[str] = []

    def chosen(self) -> list[RuntimeName]:
        """Return the runtimes to try, in order. GPUDECK_RUNTIMES overrides `runtimes`."""
        text = os.environ.get("GPUDECK_RUNTIMES")
        if text is None:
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
        """Return the extra command-line arguments for a runtime."""
        return list(getattr(self, f"{runtime}_args"))


class SlurmSettings(StrictModel):
    """The table [agent.slurm]."""

    partition: Label | None = None
    account: Label | None = None
    qos: Label | None = None
    vram_gb: Gib | None = Field(None, description="The size of a GPU whose type is not listed.")
    gpu_types: dict[Label, Gib] = Field({}, description="GPU sizes by Slurm's name for the type.")
    max_pending: int = Field(20, ge=1, le=100_000)
    poll_s: TimeLimit = 15
    folder: PathText | None = None
    python: PathText | None = None
    sbatch_args: list[str] = []


class AgentSettings(StrictModel):
    """The table [agent]."""

    name: _Name | None = None
    cpus: float | None = Field(None, gt=0, le=1e6)
    ram_gb: Gib | None = None
    tags: _Tags = []
    address: Label | None = Field(None, description="Or an interface; for multi-node jobs.")
    network: Label | None = Field(None, description="A multi-node job stays within one network.")
    simulate_gpus: _Sizes | None = None
    gpu_vendor: Literal["nvidia", "amd"] | None = None
    health_check: str | None = Field(None, description="A shell command, run after each GPU job.")
    run_as_owner: bool = False
    confine_gpus: bool = False
    jobs_dir: PathText = "/var/lib/gpudeck-jobs"
    tmp_dir: PathText | None = None
    cache_gb: Gib = 20
    keep_outputs_s: Seconds = 7 * _DAY_S
    keep_checkpoints_s: Seconds = 30 * _DAY_S
    containers: ContainerSettings = Field(default_factory=ContainerSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)

    @classmethod
    def read(cls, home: Home, **flags: object) -> Self:
        """Return the settings in the config file, overridden by the flags that were given."""
        file = ConfigFile.read(home.config_file)
        values = file.values.get("agent", {}) | {key: flag for key, flag in flags.items() if flag}
        with suppress(ValidationError):
            return cls.model_validate(values)
        # Imported only to word an error, or it would stay in memory for as long as the agent runs.
        from gpudeck.models.validation import validated

        file.table(cls, "agent")
        return validated(cls, values)


class AgentIdentity(TypedDict):
    """The fields by which an agent names itself in every heartbeat and report."""

    host: str
    agent_id: str
    instance: str
