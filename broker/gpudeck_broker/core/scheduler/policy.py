"""The `[scheduling]` table of config.toml."""

from pydantic import Field, NonNegativeInt

from gpudeck.models.base import StrictModel
from gpudeck.models.fields import Gib, Seconds, TimeLimit

_HOUR = 3600


class Policy(StrictModel):
    """The settings of the scheduler. docs/scheduling.md describes each."""

    vram_margin_gb: Gib = Field(0.5, description="Left unreserved on each GPU.")
    whole_card_outside_gb: Gib = Field(
        1, description="Outside processes may hold this much of a GPU that counts as whole."
    )
    ageing_s: TimeLimit = Field(24 * _HOUR, description="This much waiting earns a priority point.")
    fair_share_points: float = Field(
        2.5, ge=0, le=10_000, description="What an owner loses who has long had the whole fleet."
    )
    fair_share_half_life_s: TimeLimit = 12 * _HOUR
    preempt_after_s: Seconds = Field(10, description="A job waits this long before it preempts.")
    preempt_shield_s: Seconds = Field(
        300, description="A resumed job is safe for this long, times its preemptions so far."
    )
    max_gpus_per_owner: NonNegativeInt | None = None
    owner_max_gpus: dict[str, NonNegativeInt] = Field({}, description="Exceptions to that cap.")
