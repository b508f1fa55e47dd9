"""The table [agent.slurm]."""

from pydantic import Field

from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Gib, Label, PathText, TimeLimit


class SlurmSettings(StrictModel):
    partition: Label | None = None
    account: Label | None = None
    qos: Label | None = None
    vram_gb: Gib | None = Field(None, description="The size of a card whose type is not listed.")
    gpu_types: dict[Label, Gib] = Field({}, description="Card sizes by Slurm's name for the type.")
    max_pending: int = Field(20, ge=1, le=100_000)
    poll_s: TimeLimit = 15
    folder: PathText | None = None
    python: PathText | None = None
    sbatch_args: list[str] = []
