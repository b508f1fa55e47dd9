"""How long a job will run, and how much VRAM it will take, from the jobs that have ended."""

from gpudeck.commands import command_kind
from gpudeck_broker.core.estimate.band import Estimate
from gpudeck_broker.core.estimate.estimator import Estimator
from gpudeck_broker.core.estimate.traits import Traits

__all__ = ["Estimate", "Estimator", "Traits", "command_kind"]
