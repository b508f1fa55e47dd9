"""The table [agent]. docs/agent.md explains each key."""

from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from gpudeck.config import ConfigFile
from gpudeck.home import Home
from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Gib, Label, Name, PathText, Seconds
from gpudeck_agent.executors.containers.settings import ContainerSettings
from gpudeck_agent.executors.slurm.settings import SlurmSettings

_DAY_S = 86400.0


def _listed(value: Any) -> Any:
    """Takes "a, b" too, as the flags do."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _plainly(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    try:
        return check(value)
    except ValidationError:
        raise ValueError("use letters, digits and . _ - @ +, and begin with no sign") from None


_Name = Annotated[Name, WrapValidator(_plainly)]
_Tags = Annotated[list[Label], BeforeValidator(_listed)]
_Sizes = Annotated[list[Annotated[Gib, Field(gt=0)]], BeforeValidator(_listed)]


class AgentSettings(StrictModel):
    name: _Name | None = None
    cpus: float | None = Field(None, gt=0, le=1e6)
    ram_gb: Gib | None = None
    tags: _Tags = []
    simulate_gpus: _Sizes | None = None
    tmp_dir: PathText | None = None
    cache_gb: Gib = 20
    keep_outputs_s: Seconds = 7 * _DAY_S
    keep_checkpoints_s: Seconds = 30 * _DAY_S
    containers: ContainerSettings = Field(default_factory=ContainerSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)

    @classmethod
    def read(cls, home: Home, **flags: object) -> Self:
        file = ConfigFile.read(home.config_file)
        values = file.values.get("agent", {}) | {key: flag for key, flag in flags.items() if flag}
        with suppress(ValidationError):
            return cls.model_validate(values)
        # What words a fault would otherwise stay in memory for as long as the agent runs.
        from gpudeck.models.validation import validated

        file.table(cls, "agent")
        return validated(cls, values)
