"""Which job starts where, and when. docs/scheduling.md has the rules."""

from gpudeck_broker.core.scheduler.budget import (
    CardBudget,
    HostBudget,
    budgets_stay,
    card_budgets,
    host_budget,
)
from gpudeck_broker.core.scheduler.forecast import Forecast
from gpudeck_broker.core.scheduler.placement import Placement
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.scheduler import Scheduler
from gpudeck_broker.core.scheduler.simulation import Planned

__all__ = [
    "CardBudget",
    "Forecast",
    "HostBudget",
    "Placement",
    "Planned",
    "Policy",
    "Scheduler",
    "budgets_stay",
    "card_budgets",
    "host_budget",
]
