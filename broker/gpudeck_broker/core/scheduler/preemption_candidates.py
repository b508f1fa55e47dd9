"""The hosts on which preemption may make room for each waiting job.

Most waiting jobs have no such host, and that seldom changes. So the answer is kept, and a job is
tried again only on the hosts that have changed. Time alone opens no host to a job, except when a
booking begins or ends, which counts as a change, and when a running job loses its shield.
"""

from collections.abc import Iterable
from heapq import heappop, heappush

from gpudeck_broker.core.model import Attempt
from gpudeck_broker.core.scheduler.availability import OpenRoom
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import Demand, fit
from gpudeck_broker.core.scheduler.fleet_capacity import CapacityIndex
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.queue import Subqueue, SubqueueKey
from gpudeck_broker.core.scheduler.queue_index import IndexWhenLong
from gpudeck_broker.core.scheduler.reservations import host_after_preemption
from gpudeck_broker.core.scheduler.state import SchedulerState
from gpudeck_broker.core.scheduler.timeline import BORROWER, Terms

_MAX_CACHED_ROOMS = 5000


class PreemptionCandidates:
    """Keeps, for each subqueue, the hosts that are worth a search for victims.

    After `refresh`, a subqueue's hosts include every host where stopping preemptible jobs of a
    lower priority makes room for one of its jobs. They may include others, until a search has
    tried those and calls `rule_out`.
    """

    def __init__(self, state: SchedulerState, index: IndexWhenLong) -> None:
        self._state = state
        self._index = index
        self._by_priority: dict[int, _CandidatesOfPriority] = {}
        self._queue_additions = 0

    def refresh(self, now: float) -> None:
        """Take in the changes to hosts and to the queue since the last call."""
        queue = self._state.queue
        added: dict[int, list[Subqueue]] = {}
        for subqueue in queue.added_since(self._queue_additions):
            added.setdefault(subqueue.key.priority, []).append(subqueue)
        self._queue_additions = queue.additions
        known = self._by_priority
        self._by_priority = {
            priority: known.get(priority)
            or _CandidatesOfPriority(self._state, self._index, priority)
            for priority in self._index.priorities()
        }
        for priority, candidates in self._by_priority.items():
            candidates.refresh(added.get(priority, []), now)

    def subqueues(self) -> list[Subqueue]:
        """Return the subqueues that have hosts to search, or may need victims for a GPU cap."""
        return [each for level in self._by_priority.values() for each in level.subqueues()]

    def has_priority_above(self, priority: int) -> bool:
        """Whether some job of a higher priority is queued."""
        return max(self._by_priority) > priority

    def hosts(self, subqueue: Subqueue) -> set[str]:
        """Return the hosts to search for a subqueue's jobs."""
        by_host = self._by_priority[subqueue.key.priority].by_host
        return {host for host, subqueues in by_host.items() if subqueue in subqueues}

    def rule_out(self, subqueue: Subqueue, host: str) -> None:
        """Note that no choice of victims makes room on a host, until that host changes."""
        self._by_priority[subqueue.key.priority].by_host.get(host, set()).discard(subqueue)


class _CandidatesOfPriority:
    """The hosts to search for the jobs of one priority, which all have the same victims."""

    def __init__(self, state: SchedulerState, index: IndexWhenLong, priority: int) -> None:
        self.by_host: dict[str, set[Subqueue]] = {}
        self._state = state
        self._index = index
        self._priority = priority
        self._cleared = CapacityIndex()
        """The hosts that have possible victims, each as it would be without them."""
        self._cleared_for_holders: dict[str, HostCapacity] = {}
        """Those hosts without a holder's own jobs too, which only that holder may stop."""
        self._rooms: dict[Demand, OpenRoom] = {}
        self._capped: set[Subqueue] = set()
        self._fleet_version = 0
        self._shield_ends: list[tuple[float, str]] = []
        """A heap of the times at which a job on a host can be preempted again."""

    def refresh(self, added: list[Subqueue], now: float) -> None:
        """Match the changed hosts with all subqueues, and the added subqueues with all hosts."""
        changed = self._refresh_hosts(now)
        if len(added) > len(self._cleared):
            changed = set(self._cleared)  # that is less work than going by subqueue
        else:
            for subqueue in added:
                for host in (*self._hosts_admitting(subqueue.key), *self._held_hosts(subqueue.key)):
                    self.by_host.setdefault(host, set()).add(subqueue)
        for host in changed:
            self.by_host[host] = set(self._index.may_fit(self._cleared[host], self._priority))
            if host in self._cleared_for_holders:
                capacity = self._cleared_for_holders[host]
                bookings = [each.booking for each in self._state.availability.booked_now[host]]
                self.by_host[host].update(self._index.may_fit(capacity, self._priority, bookings))
        lowest_gpu_cap = self._state.lowest_gpu_cap
        self._capped.update(each for each in added if lowest_gpu_cap(each.key) is not None)

    def subqueues(self) -> set[Subqueue]:
        """Return the subqueues to search for, and forget those that have become empty."""
        self._capped = _with_jobs(self._capped)
        by_host = ((host, _with_jobs(subqueues)) for host, subqueues in self.by_host.items())
        self.by_host = {host: subqueues for host, subqueues in by_host if subqueues}
        return self._capped.union(*self.by_host.values()) if self._cleared else set()

    def _refresh_hosts(self, now: float) -> set[str]:
        """Clear the changed hosts again, and return those that have possible victims."""
        fleet = self._state.fleet.capacities
        changed = set(fleet.changed_since(self._fleet_version))
        self._fleet_version = fleet.version
        while self._shield_ends and self._shield_ends[0][0] <= now:
            changed.add(heappop(self._shield_ends)[1])
        for host in changed:
            self._cleared_for_holders.pop(host, None)
            victims = self._possible_victims(host, now) if host in fleet else None
            if victims is not None:
                self._clear(host, victims, now)
            elif host in self._cleared:
                self._cleared.remove(host)
                self.by_host.pop(host, None)
        return changed & self._cleared.keys()

    def _possible_victims(self, host: str, now: float) -> list[Allocation] | None:
        """Return the jobs that may be stopped now, or None if the host has none even for later."""
        state = self._state
        preemptible = [
            (allocation, attempt)
            for allocation in state.fleet.capacities[host].allocations
            if (attempt := allocation.attempt)
            and attempt.job.spec.request.preemptible
            and attempt.job.spec.priority < self._priority
        ]
        victims = []
        for allocation, attempt in preemptible:
            shield_end = shielded_until(attempt, state.policy)
            if shield_end > now:
                heappush(self._shield_ends, (shield_end, host))
            elif not attempt.stop:
                victims.append(allocation)
        return victims if preemptible else None

    def _clear(self, host: str, victims: list[Allocation], now: float) -> None:
        """Store a host's capacity without some jobs, and without the jobs that are stopping."""
        capacity = host_after_preemption(self._state, host, now).capacity
        protects = self._state.availability.protects
        in_own_booking = [each for each in victims if protects(host, each, Terms(BORROWER, 0))]
        for allocation in victims:
            if allocation not in in_own_booking:
                capacity.remove(allocation)
        self._cleared.put(capacity)
        self._cleared.mark_changed(host)  # its timeline may be new
        if in_own_booking:
            capacity = self._cleared_for_holders[host] = capacity.copy()
            for allocation in in_own_booking:
                capacity.remove(allocation)

    def _hosts_admitting(self, key: SubqueueKey) -> Iterable[str]:
        fitting = self._cleared.candidates(key.demand)
        if not (fitting and key.terms):
            return fitting
        room = self._rooms.get(key.demand)
        if room is None:
            if len(self._rooms) >= _MAX_CACHED_ROOMS:
                self._rooms.clear()
            room = OpenRoom(self._state.availability, self._cleared, key.demand)
            self._rooms[key.demand] = room
        room.refresh()
        return room.hosts(key.terms)

    def _held_hosts(self, key: SubqueueKey) -> list[str]:
        """Return the hosts where a job fits once others in its holder's booking have stopped."""
        cleared = self._cleared_for_holders
        if not (cleared and key.terms):
            return []
        held = self._state.availability.hosts_held_now(key.terms.party)
        return [host for host in held if host in cleared and fit(key.demand, cleared[host])]


def shielded_until(attempt: Attempt, policy: Policy) -> float:
    """Return when an attempt may be preempted: later each time, so that its job makes progress."""
    return attempt.assigned_at + policy.preempt_shield_s * attempt.job.preemptions


def _with_jobs(subqueues: set[Subqueue]) -> set[Subqueue]:
    return {each for each in subqueues if each.entries}
