"""How long a job will run, and how much VRAM it will take, from the jobs that have ended."""

from gpudeck.command_parsing import command_kind
from gpudeck_broker.core.estimator.band import Estimate
from gpudeck_broker.core.estimator.estimator import Estimator
from gpudeck_broker.core.estimator.traits import Traits

__all__ = ["Estimate", "Estimator", "Traits", "command_kind"]
