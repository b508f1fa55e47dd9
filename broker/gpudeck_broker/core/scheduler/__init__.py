"""The scheduler: which job starts where, and when. docs/scheduling.md has the rules for users.

To follow a decision, begin at `SchedulingPass.starts` in `plan`. The modules share these terms:

    demand       all that decides where a job fits: its GPUs, memory, CPUs and kind of host
    candidate    a host and cards where a demand fits now, with a cost by which to compare them
    subqueue     ready jobs that are treated alike, oldest first. A pass looks only at the head
    rank         a job's place in the order, from priority, age and fair share; the lowest is first.
                 In a multi-node job, as in PyTorch, a rank is also the number of a task
    turn         the point in a pass at which a subqueue's head is considered
    reservation  a blocked job's claim on a host, for one pass; later jobs must not delay that job
    nomination   a job's claim on a host where others were stopped for it, until the job starts
    terms        all that decides whether a job may use booked cards; None if there are no bookings
    holder       a job of a booking's owner or project. Any other preemptible job is a borrower
    row          a subqueue's number in the index of a long queue

Caches follow two counters: `CapacityIndex.version` for the hosts, and `ReadyQueue.additions` for
the jobs. So whatever may open a host to a job, such as a booking's end or a dropped nomination,
must count as a change to that host: see `CapacityIndex.mark_changed`.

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
