"""The scheduler: which job starts where, and when. docs/scheduling.md has the rules for users.

Each module imports only from those below it:

    scheduler          the interface that the rest of the broker calls
    explain            why a job waits, and where it would start
    slots              the cards for a new booking, and the jobs that it would delay
    reasons            the wording of those answers; `booking_reasons` for booked cards
    forecast           when each job should start and finish
    backlog            start times beyond the horizon of a simulation
    simulation         the scheduler played forward
    lending            which borrowers to stop for the holder of a booking
    reclaim            which idle jobs to stop for a job that waits
    preemption         which running jobs to stop for a job of higher priority
    preemption_candidates
                       the hosts where that may help each waiting job
    plan               one scheduling pass: rank order, reservations and backfill
    turns              whose turn it is in a pass, and which turns can be skipped
    blocked_jobs       the reservations that one pass makes
    queue_index        which subqueues may fit a host or exceed a cap, in a long queue
    head_indexes       the first jobs of the subqueues, by rank and by run time
    reservations       the hosts that a blocked job waits for, and what may be backfilled there
    state              what a pass reads, and the caps
    fair_share         the rank of a job, and each owner's recent use
    runtime_estimates  how long jobs should run
    queue              the jobs that are ready to start
    availability       where a job fits in the fleet, given bookings and maintenance
    timeline           one host's bookings and maintenance, and who may use those cards
    fleet_capacity     all hosts, with a cache of where each demand fits
    fit                whether and where a job fits
    host_groups        which hosts may run one multi-node job together
    card_kinds         which vendors and models of card a job accepts
    capacity           what a host has, and what is free
    budgets            how much of each card and host is used, reserved and free
    policy             the settings
    bitmaps            sets of rows as integers, and indexes made of them
"""

from gpudeck_broker.core.scheduler.budgets import (
    CardBudget,
    HostBudget,
    budgets_unchanged,
    card_budgets,
    host_budget,
)
from gpudeck_broker.core.scheduler.fit import Placement
from gpudeck_broker.core.scheduler.forecast import Forecast
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.reclaim import Reclaim
from gpudeck_broker.core.scheduler.scheduler import Scheduler
from gpudeck_broker.core.scheduler.simulation import PlannedJob

__all__ = [
    "CardBudget",
    "Forecast",
    "HostBudget",
    "Placement",
    "PlannedJob",
    "Policy",
    "Reclaim",
    "Scheduler",
    "budgets_unchanged",
    "card_budgets",
    "host_budget",
]
