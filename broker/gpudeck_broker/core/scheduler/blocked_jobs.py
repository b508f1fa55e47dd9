"""The jobs that one pass finds blocked, and the reservations that the pass makes for them."""

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.queue import Subqueue, SubqueueKey
from gpudeck_broker.core.scheduler.reservations import (
    Reservation,
    choose_hosts_to_reserve,
    reserve,
)
from gpudeck_broker.core.scheduler.state import ReservedHosts, SchedulerState, gpus_freed_by

# This bound keeps the cost of a pass independent of the size of the queue and of the fleet.
_MAX_RESERVATIONS = 4


class BlockedJobs:
    """Reserves hosts for the first few jobs that fit nowhere, so that backfill cannot delay them.

    A reservation has no effect until a lower-ranked job has room. So it is provisional until
    `confirm_reservations`, and a pass that finds no such job need not make it at all.
    """

    def __init__(self, state: SchedulerState, now: float) -> None:
        self.reservations: dict[str, Reservation] = {}
        """By host; a host has at most one."""
        self.reserved_hosts: dict[Job, ReservedHosts] = {}
        self.provisional: list[Job] = []
        """The jobs whose reservations have not been confirmed."""
        self.found_no_host = 0
        """How many jobs fit none of the hosts that were left to reserve."""
        self._state = state
        self._now = now
        self._waiting: list[Subqueue] = []
        """The subqueues whose first job has yet to reserve a host."""
        self._reservations_left = _MAX_RESERVATIONS
        self._capped_tries_left = _MAX_RESERVATIONS

    @property
    def can_reserve_more(self) -> bool:
        """Whether another blocked job could still get a reservation."""
        hosts_left = len(self._state.fleet.capacities) - len(self.reservations)
        return self._reservations_left > 0 and hosts_left > 0

    def add(self, subqueue: Subqueue) -> None:
        """Note that a subqueue's first job is blocked. Call this in order of rank."""
        self._waiting.append(subqueue)

    def reserve_provisionally(self) -> None:
        """Reserve hosts for the jobs that have been added since the last call."""
        for subqueue in self._waiting:
            if not self.can_reserve_more:
                break
            if subqueue.head not in self._state.nominated_hosts:
                self._reserve(subqueue.head, subqueue.key)
        self._waiting.clear()

    def confirm_reservations(self) -> None:
        """Reserve hosts for all the jobs so far, because a lower-ranked job has room."""
        if self._waiting:
            self.reserve_provisionally()
        self.provisional.clear()

    def release_provisional(self) -> None:
        """Drop the reservations that kept no job out."""
        while self.provisional:
            self.release(self.provisional.pop())

    def release(self, job: Job) -> None:
        """Drop a job's reservations, if it has any."""
        choice = self.reserved_hosts.pop(job, None)
        for host in choice.hosts if choice else ():
            del self.reservations[host]

    def _reserve(self, job: Job, key: SubqueueKey) -> None:
        state, now = self._state, self._now
        capped = state.blocking_cap(key) is not None
        if capped:
            if not self._capped_tries_left:
                return
            self._capped_tries_left -= 1
        choice = choose_hosts_to_reserve(state, job, key.demand, now, self.reservations)
        if choice is None:
            self.found_no_host += 1
            return
        reservations = reserve(state, job, key.demand, choice.hosts, now)
        if not capped or self._cap_frees_with_hosts(key, reservations):
            self._reservations_left -= 1
            self.reserved_hosts[job] = choice
            self.reservations.update(zip(choice.hosts, reservations, strict=True))
            self.provisional.append(job)

    def _cap_frees_with_hosts(self, key: SubqueueKey, reservations: list[Reservation]) -> bool:
        """Whether the ends that free the hosts also free the cap. If not, cards would idle."""
        gpus = self._state.fleet.gpu_range(key.demand).least
        freed = gpus_freed_by(
            each for reservation in reservations for each in reservation.blocking_allocations
        )
        return not self._state.caps_exceeded_after(key, gpus, freed)
