"""Preemption: which running jobs to stop so that a job of higher priority can start."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from math import inf
from typing import NamedTuple

from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import Demand, fit
from gpudeck_broker.core.scheduler.host_groups import select_hosts
from gpudeck_broker.core.scheduler.preemption_candidates import PreemptionCandidates, shielded_until
from gpudeck_broker.core.scheduler.queue import QueueEntry, Subqueue, SubqueueKey, subqueue_key
from gpudeck_broker.core.scheduler.queue_index import IndexWhenLong
from gpudeck_broker.core.scheduler.reservations import (
    Reservation,
    choose_hosts_to_reserve,
    host_after_preemption,
    reserve,
)
from gpudeck_broker.core.scheduler.state import (
    CapScope,
    SchedulerState,
    attempts_ending_with,
    cap_scopes_of,
    gpus_freed_by,
)
from gpudeck_broker.core.scheduler.timeline import Terms, terms_after_stopping

_SEARCH_INTERVAL_S = 1
_RETRY_FAILED_SEARCH_S = 5
_MAX_SEARCHES = 8
_MAX_BLOCKED_JOBS = 40
_HOSTS_COMPARED = 16
# What a stop costs beside the work that is lost, in seconds of one card.
_RESTART_COST_S = 60
# The work of a job with no card, or a tiny share of one, counts as this much of a card's.
_MIN_GPU_WEIGHT = 0.1


class _VictimSet(NamedTuple):
    """The allocations to stop so that a job can start on its hosts. Some may be on other hosts."""

    hosts: tuple[str, ...]
    allocations: list[Allocation]


class _FailedSearch(NamedTuple):
    """A search that found no victims, for a reason that may pass with no change to a host."""

    searched_at: float
    terms: Terms | None

    def stands_for(self, terms: Terms | None) -> bool:
        """Whether bookings restrict a like job at least as much, the job's own bookings aside."""
        if not (terms and self.terms):
            return True
        if terms.party.preemptible != self.terms.party.preemptible:
            return self.terms.party.preemptible
        return self.terms.hold_s <= terms.hold_s


class Preemptor:
    """Chooses the victims of preemption after each scheduling pass.

    A job that has waited `preempt_after_s` may stop preemptible jobs of a strictly lower priority,
    and only if that lets the job start. Age and fair share give no such right. The victims are
    those of the lowest priority, and then those that lose the least work.

    The job's hosts are recorded in `SchedulerState.nominated_hosts`. Later passes keep the freed
    resources for that job, so that a victim or a third job cannot take them back.
    """

    def __init__(self, state: SchedulerState, index: IndexWhenLong) -> None:
        self.preemptible: dict[str, Attempt] = {}
        """The live attempts that may be preempted, by key."""
        self._state = state
        self._searched_at = -inf
        self._failed_searches: dict[tuple[Demand, int], _FailedSearch] = {}
        """By demand and priority, so that similar jobs do not repeat the search."""
        self._index = index
        self._candidates = PreemptionCandidates(state, index)
        # These two are worked out on demand, and hold for one call of `choose_victims`.
        self._allocations_by_cap: dict[CapScope, list[Allocation]] | None = None
        self._reservations_above: dict[int, list[Reservation]] = {}

    def reset(self) -> None:
        """Forget where preemption may help, as the settings or the subqueues have been replaced."""
        self._candidates = PreemptionCandidates(self._state, self._index)

    def choose_victims(self, now: float) -> Iterator[tuple[Attempt, Job]]:
        """Yield each attempt to stop, with the job for which it is stopped.

        The caller must mark each attempt as stopping, with its other ranks, before the next.
        """
        self._allocations_by_cap = None
        if self._state.nominated_hosts:
            self._drop_stale_nominations(now)
        if not self.preemptible or 0 <= now - self._searched_at < _SEARCH_INTERVAL_S:
            return
        self._searched_at = now
        self._candidates.refresh(now)
        subqueues = [
            each for each in self._candidates.subqueues() if self._has_waited(each.entries[0], now)
        ]
        if subqueues:
            yield from self._search(subqueues, now)

    def _search(self, subqueues: list[Subqueue], now: float) -> Iterator[tuple[Attempt, Job]]:
        """Look for victims for the best-ranked jobs of some subqueues."""
        state = self._state
        self._reservations_above = {}
        self._failed_searches = {
            key: search
            for key, search in self._failed_searches.items()
            if 0 <= now - search.searched_at < _RETRY_FAILED_SEARCH_S
        }
        jobs = self._jobs_that_may_preempt(subqueues, now, self._is_worth_a_search)
        for subqueue, job in islice(jobs, _MAX_SEARCHES):
            key = subqueue.key
            victims = self._cheapest_victims(subqueue, job, now)
            if victims is None:
                if self._candidates.hosts(subqueue) or self._needs_room_under_cap(key):
                    self._failed_searches[key.demand, key.priority] = _FailedSearch(now, key.terms)
                continue
            state.nominate(job, victims.hosts)
            for allocation in victims.allocations:
                if allocation.attempt and not allocation.stopping:
                    yield allocation.attempt, job
            self._candidates.refresh(now)

    def _drop_stale_nominations(self, now: float) -> None:
        """Release the hosts of jobs that could not start even once their victims have stopped."""
        state, nominated = self._state, self._state.nominated_hosts
        for host in sorted(set().union(*nominated.values())):
            if host in state.fleet.capacities:
                stale = host_after_preemption(state, host, now).jobs_left_out
            else:
                stale = [job for job in nominated if host in nominated[job]]
            for job in stale:
                state.drop_nomination(job)
        for job in list(nominated):
            # The job's cap may have been lowered, or taken by a job that was adopted.
            if self._victims_for_caps(subqueue_key(job), [], now) != []:
                state.drop_nomination(job)

    def _jobs_that_may_preempt(
        self, subqueues: list[Subqueue], now: float, is_wanted: Callable[[Subqueue], bool]
    ) -> Iterator[tuple[Subqueue, Job]]:
        """Yield, in order of rank, the jobs that have waited long enough and have no host yet.

        `is_wanted` is asked anew before each job, and may end the job's subqueue.
        """
        state = self._state
        waiting_for_caps: dict[CapScope, int] = {}
        for subqueue in state.ranking(now).in_order(subqueues):
            for entry in self._entries_allowed_by_caps(subqueue, now, waiting_for_caps):
                if not (self._has_waited(entry, now) and is_wanted(subqueue)):
                    break
                if entry.job not in state.nominated_hosts:
                    yield subqueue, entry.job

    def _has_waited(self, entry: QueueEntry, now: float) -> bool:
        return now - entry.ready_at >= self._state.policy.preempt_after_s

    def _is_worth_a_search(self, subqueue: Subqueue) -> bool:
        """Whether a job has a host or a cap to clear, and its search has not just failed."""
        key = subqueue.key
        if not (self._candidates.hosts(subqueue) or self._needs_room_under_cap(key)):
            return False
        failed = self._failed_searches.get((key.demand, key.priority))
        return not (failed and failed.stands_for(key.terms))

    def _needs_room_under_cap(self, key: SubqueueKey) -> bool:
        state = self._state
        if state.lowest_gpu_cap(key) is None:
            return False
        return state.blocking_cap(key, state.fleet.gpu_range(key.demand).most) is not None

    def _entries_allowed_by_caps(
        self, subqueue: Subqueue, now: float, waiting_for_caps: dict[CapScope, int]
    ) -> list[QueueEntry]:
        """Return the first jobs of a subqueue, as far as their caps let them preempt.

        Under a cap one job at a time preempts, as the next might not be allowed to start.
        `waiting_for_caps` collects the caps for which a job has to wait, each with that job's
        priority; no job of a lower priority may preempt its way past that job.
        """
        state, key = self._state, subqueue.key
        cap = state.blocking_cap(key)
        if (cap and not cap.limits_gpus) or state.cap_exceeded_alone(key):
            return []
        if not key.max_parallel and state.lowest_gpu_cap(key) is None:
            return subqueue.entries[: len(state.nominated_hosts) + _MAX_SEARCHES]
        scopes = {CapScope("owner", key.owner)}
        if key.project in state.project_caps:
            scopes.add(CapScope("project", key.project))
        if any(scopes.intersection(cap_scopes_of(job)) for job in state.nominated_hosts):
            return []
        highest_waiting = max(waiting_for_caps.get(scope, -inf) for scope in scopes)
        if key.demand.shape.gpus and highest_waiting > key.priority:
            return []
        if self._victims_for_caps(key, [], now) is None:
            if cap and state.fleet.when_empty.candidates(key.demand):
                waiting_for_caps.setdefault(cap.scope(key), key.priority)
            return []
        return subqueue.entries[:1]

    def _cheapest_victims(self, subqueue: Subqueue, job: Job, now: float) -> _VictimSet | None:
        """Compare a bounded number of hosts, and return the victims that cost least."""
        key = subqueue.key
        if key.demand.shape.nodes > 1:
            return self._victims_on_several_hosts(subqueue, job, now)
        options = []
        for host in self._hosts_to_search(subqueue, job, now):
            for_room = self._victims_for_room(host, key, [], now)
            if for_room is None:
                self._candidates.rule_out(subqueue, host)
                continue
            allocations = self._with_victims_for_caps(for_room, host, key, now)
            if allocations is not None:
                options.append(_VictimSet((host,), allocations))
                if len(options) == _HOSTS_COMPARED:
                    break
        return min(options, key=lambda option: _cost(option.allocations, now), default=None)

    def _victims_on_several_hosts(
        self, subqueue: Subqueue, job: Job, now: float
    ) -> _VictimSet | None:
        """Choose the hosts that cost least to clear for a multi-node job: all it needs, or none."""
        state, key = self._state, subqueue.key
        capacities = state.fleet.capacities
        with_room = state.candidates(key.demand, key.terms, now).keys()
        hosts = with_room | self._candidates.hosts(subqueue)
        hosts -= self._hosts_needed_by_higher_priorities(key, job, now)
        hosts -= with_room & self._hosts_reserved_ahead_of(job)
        by_host = {}
        for host in sorted(hosts):
            victims = self._victims_for_room(host, key, [], now)
            if victims is not None:
                by_host[host] = victims
        cheapest_first = sorted(by_host, key=lambda host: _cost(by_host[host], now))
        chosen = select_hosts(
            key.demand.shape, (capacities[host].inventory for host in cheapest_first)
        )
        if chosen is None:
            return None
        for_room = [allocation for host in chosen for allocation in by_host[host]]
        for_caps = self._victims_for_caps(key, for_room, now)
        if for_caps is None:
            return None
        is_kept_out = with_room >= set(chosen) and not state.blocking_cap(key)
        return None if is_kept_out else _VictimSet(chosen, for_room + for_caps)

    def _hosts_reserved_ahead_of(self, job: Job) -> set[str]:
        """Return the hosts that other waiting jobs of at least a job's priority have reserved."""
        state = self._state
        return {
            host
            for other, choice in state.reserved_hosts.items()
            if other is not job
            and other in state.queue
            and other.spec.priority >= job.spec.priority
            for host in choice.hosts
        }

    def _hosts_to_search(self, subqueue: Subqueue, job: Job, now: float) -> list[str]:
        """Return the hosts where preemption might help, those with the newest attempts first."""
        state, key = self._state, subqueue.key
        needed = self._hosts_needed_by_higher_priorities(key, job, now)
        allowed = self._candidates.hosts(subqueue) - needed
        hosts = dict.fromkeys(
            attempt.task.host
            for attempt in reversed(self.preemptible.values())
            if attempt.task.host in allowed and attempt.job.spec.priority < key.priority
        )
        candidates = state.candidates(key.demand, key.terms, now)
        if candidates and not state.blocking_cap_at(key, min(candidates.values())):
            # The job fits there and is kept out by a job ahead of it: no reason to preempt there.
            return [host for host in hosts if host not in candidates]
        # Only a cap keeps the job from these hosts, and victims elsewhere may free that cap.
        with_room = [each.host for each in sorted(candidates.values()) if each.host not in needed]
        return list(dict.fromkeys([*hosts, *with_room]))

    def _hosts_needed_by_higher_priorities(
        self, key: SubqueueKey, job: Job, now: float
    ) -> set[str]:
        """Return the hosts where a job would delay one of higher priority that has to wait."""
        if key.priority not in self._reservations_above:
            self._reservations_above[key.priority] = self._reserve_above(key.priority, now)
        return {
            each.host
            for each in self._reservations_above[key.priority]
            if not each.could_share_host_with(key.demand)
            and not each.allows_backfill(self._state.runtimes.expected_runtime(job, now))
        }

    def _reserve_above(self, priority: int, now: float) -> list[Reservation]:
        """Reserve hosts for the first blocked job of each demand and higher priority."""
        state = self._state
        if not self._candidates.has_priority_above(priority):
            return []
        higher = [each for each in state.queue.subqueues() if each.key.priority > priority]
        seen: set[tuple[Demand, int]] = set()

        def is_first_to_wait(subqueue: Subqueue) -> bool:
            is_first = (subqueue.key.demand, subqueue.key.priority) not in seen
            return is_first and not self._is_worth_a_search(subqueue)

        reservations = []
        jobs = self._jobs_that_may_preempt(higher, now, is_first_to_wait)
        for subqueue, job in islice(jobs, _MAX_BLOCKED_JOBS):
            demand = subqueue.key.demand
            choice = choose_hosts_to_reserve(state, job, demand, now, excluded=())
            if choice:
                seen.add((demand, subqueue.key.priority))
                reservations += reserve(state, job, demand, choice.hosts, now)
        return reservations

    def _with_victims_for_caps(
        self, for_room: list[Allocation], host: str, key: SubqueueKey, now: float
    ) -> list[Allocation] | None:
        """Extend the victims that make room on a host with the victims needed under the caps."""
        for_caps = self._victims_for_caps(key, for_room, now)
        if for_caps is None:
            return None
        if not for_caps:
            return for_room
        # The victims that the cap needs may make room enough, so try that order too.
        caps_first = self._victims_for_caps(key, [], now, preferred_host=host) or []
        then_room = self._victims_for_room(host, key, caps_first, now) or []
        return min(for_room + for_caps, caps_first + then_room, key=lambda each: _cost(each, now))

    def _victims_for_room(
        self, host: str, key: SubqueueKey, already_chosen: list[Allocation], now: float
    ) -> list[Allocation] | None:
        """Choose the jobs to stop on a host so that a job fits there, or None if no choice does.

        The list is empty if `already_chosen` and the jobs that are already stopping free enough.
        """
        capacity = host_after_preemption(self._state, host, now).capacity
        if capacity.inventory.spec.slurm:
            return None
        for allocation in already_chosen:
            if allocation in capacity.allocations:
                capacity.remove(allocation)
        stoppable = [each for each in capacity.allocations if self._may_stop(each, key, now)]
        for allocation in stoppable:
            capacity.remove(allocation)
        if not fit(key.demand, capacity):
            return None
        terms = terms_after_stopping(stoppable, key.terms)
        narrowed = self._state.availability.open_to(capacity, terms, now)
        if narrowed is not capacity and not fit(key.demand, narrowed):
            return None
        capacity = narrowed
        # Sparing the costliest first can stop many small jobs where one large one would have done.
        stoppable.sort(key=lambda allocation: _cost([allocation], now))
        sparing_costliest = unavoidable_victims(key.demand, capacity.copy(), stoppable[::-1])
        sparing_cheapest = unavoidable_victims(key.demand, capacity.copy(), stoppable)
        return min(sparing_costliest, sparing_cheapest, key=lambda victims: _cost(victims, now))

    def _victims_for_caps(
        self,
        key: SubqueueKey,
        already_chosen: list[Allocation],
        now: float,
        preferred_host: str | None = None,
    ) -> list[Allocation] | None:
        """Choose the jobs to stop, beside `already_chosen`, so that the caps allow one more job.

        Returns None if that cannot be done. Jobs on `preferred_host` are the last to be spared.
        """
        state = self._state
        if not key.demand.shape.gpus or state.lowest_gpu_cap(key) is None:
            return []
        gpus = state.fleet.gpu_range(key.demand).most
        leaving, stoppable = [], []
        for allocation in self._allocations_under(state.caps_exceeded_after(key, gpus, ())):
            if allocation.stopping or allocation in already_chosen:
                leaving.append(allocation)
            elif self._may_stop(allocation, key, now):
                stoppable.append(allocation)
        preferred = state.fleet.capacities[preferred_host].allocations if preferred_host else []
        stoppable.sort(key=lambda each: (each not in preferred, _cost([each], now)))

        def is_enough(victims: list[Allocation]) -> bool:
            return not state.caps_exceeded_after(key, gpus, gpus_freed_by(leaving + victims))

        # Take the shortest prefix that is enough, and then spare each job that is not needed.
        count = bisect_left(range(len(stoppable) + 1), True, key=lambda n: is_enough(stoppable[:n]))
        if count > len(stoppable):
            return None
        victims = stoppable[:count]
        for allocation in reversed(stoppable[:count]):
            others = [victim for victim in victims if victim is not allocation]
            if is_enough(others):
                victims = others
        return victims

    def _allocations_under(self, scopes: list[CapScope]) -> list[Allocation]:
        """Return the allocations that count towards any of some GPU caps, each once."""
        allocations = []
        for scope in scopes:
            if self._allocations_by_cap is None:
                self._allocations_by_cap = _group_allocations_by_cap(self._state)
            allocations += self._allocations_by_cap[scope]
        return list(dict.fromkeys(allocations))

    def _may_stop(self, allocation: Allocation, key: SubqueueKey, now: float) -> bool:
        """Whether a job with that key may preempt an allocation."""
        attempt = allocation.attempt
        if attempt is None or attempt.key not in self.preemptible or attempt.given_up:
            return False
        if key.terms and self._state.availability.protects(
            attempt.task.host, allocation, key.terms
        ):
            return False
        is_shielded = now < shielded_until(attempt, self._state.policy)
        return attempt.job.spec.priority < key.priority and not is_shielded


def _group_allocations_by_cap(state: SchedulerState) -> dict[CapScope, list[Allocation]]:
    by_cap = defaultdict(list)
    for capacity in state.fleet.capacities.values():
        for allocation in capacity.allocations:
            if allocation.attempt and allocation.attempt.task.gpu_share:
                for scope in cap_scopes_of(allocation.attempt.job):
                    by_cap[scope].append(allocation)
    return by_cap


def unavoidable_victims(
    demand: Demand, capacity: HostCapacity, removed: list[Allocation]
) -> list[Allocation]:
    """Put removed allocations back in order, and return those that would keep a job out."""
    victims = []
    for allocation in removed:
        capacity.add(allocation)
        if not fit(demand, capacity):
            capacity.remove(allocation)
            victims.append(allocation)
    return victims


def _cost(victims: list[Allocation], now: float) -> tuple[float, float]:
    """Return the cost of stopping some jobs: their highest priority, then the work that is lost."""
    attempts = attempts_ending_with(victims)
    highest_priority = max((attempt.job.spec.priority for attempt in attempts), default=-inf)
    lost_gpu_s = sum(
        (now - attempt.assigned_at) * max(attempt.task.gpu_share, _MIN_GPU_WEIGHT) + _RESTART_COST_S
        for attempt in attempts
    )
    return highest_priority, lost_gpu_s
