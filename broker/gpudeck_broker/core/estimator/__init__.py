"""The estimator: how long a job will run, and how much VRAM it will take, from jobs that ended.

It is a weighted nearest-neighbour method. `history` finds past runs of the same command,
`distribution` weighs them by their similarity to the job, and `estimator` turns the result into an
estimate. docs/scheduling.md has the rules for users.
"""

from gpudeck.command_parsing import command_kind
from gpudeck_broker.core.estimator.estimator import Estimate, Estimator
from gpudeck_broker.core.estimator.history import Traits

__all__ = ["Estimate", "Estimator", "Traits", "command_kind"]
