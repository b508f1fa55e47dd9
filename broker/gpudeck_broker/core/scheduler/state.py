"""The state that a scheduling pass reads, and the caps that follow from that state."""

from __future__ import annotations

from collections.abc import Iterable, KeysView, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gpudeck_broker.core.model import Attempt, Job, Shape
from gpudeck_broker.core.scheduler.availability import Availability
from gpudeck_broker.core.scheduler.capacity import Allocation
from gpudeck_broker.core.scheduler.fair_share import Ranking, UsageTracker
from gpudeck_broker.core.scheduler.fit import EPSILON, Candidate, Demand, gpu_share_at
from gpudeck_broker.core.scheduler.fleet_capacity import FleetCapacity
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.queue import ReadyQueue, SubqueueKey, project_of
from gpudeck_broker.core.scheduler.runtime_estimates import ExpectedRuntime, RuntimeEstimates
from gpudeck_broker.core.scheduler.timeline import Terms, terms_of

# An allocation's latest end is cached for this fraction of the time until then.
_LATEST_END_TTL_FRACTION = 0.05


@dataclass(eq=False)
class SchedulerState:
    """Everything that a scheduling pass reads. Each simulation works on a copy of the live one."""

    policy: Policy
    runtimes: RuntimeEstimates
    usage: UsageTracker
    fleet: FleetCapacity = field(default_factory=FleetCapacity)
    queue: ReadyQueue = field(default_factory=ReadyQueue)
    project_caps: dict[str | None, int] = field(default_factory=dict)
    paused_arrays: dict[int, int] = field(default_factory=dict)
    """The arrays that start only retries for now, each with its number of failed members."""
    reserved_hosts: dict[Job, ReservedHosts] = field(default_factory=dict)
    """The hosts that blocked jobs chose in earlier passes, and will try to keep."""
    nominated_hosts: dict[Job, tuple[str, ...]] = field(default_factory=dict)
    """For each job that has preempted others, the hosts that are being cleared for it."""
    simulated_ends: dict[Allocation, float | None] = field(default_factory=dict)
    """In a simulation, when each allocation ends."""
    simulated_from: float | None = None
    """In a simulation, the real time at which it began."""
    availability: Availability = field(init=False)
    stalled_at: tuple[int, int] | None = None
    """The versions of the fleet and the queue at which no job had room."""

    def __post_init__(self) -> None:
        self.availability = Availability(self.fleet)

    def copy_without_queue(self) -> SchedulerState:
        """Return a copy for a simulation, which then copies the queue in small steps."""
        state = replace(
            self,
            usage=self.usage.copy(),
            fleet=self.fleet.copy(),
            queue=ReadyQueue(with_terms=self.queue.with_terms),
            reserved_hosts=self.reserved_hosts.copy(),
            nominated_hosts={},
            simulated_ends={},
            stalled_at=None,
        )
        state.availability = self.availability.copy(state.fleet)
        return state

    # Where a job fits. With no bookings a job has no terms, and the fleet alone decides.

    def terms_of(self, job: Job) -> Terms | None:
        """Return what bookings go by in a job, or None if there are no bookings."""
        return terms_of(job) if self.queue.with_terms else None

    def usable_hosts(self, demand: Demand, terms: Terms | None, now: float) -> KeysView[str]:
        """Return the hosts where a job could start if all our jobs there had ended."""
        if terms is None:
            return self.fleet.when_empty.candidates(demand).keys()
        self.availability.advance(now)
        return self.availability.room(demand, when_empty=True).hosts(terms)

    def candidates(self, demand: Demand, terms: Terms | None, now: float) -> dict[str, Candidate]:
        """Return the best candidate on each host where a job may start. Do not change them."""
        if terms is None:
            return self.fleet.capacities.candidates(demand)
        self.availability.advance(now)
        return self.availability.room(demand).candidates(terms)

    def has_room(
        self, demand: Demand, terms: Terms | None, now: float, *, when_empty: bool = False
    ) -> bool:
        """Whether a job may start as a whole: on one host, or on as many as it needs."""
        if terms is None:
            index = self.fleet.when_empty if when_empty else self.fleet.capacities
            return index.has_room_for(demand)
        self.availability.advance(now)
        return self.availability.room(demand, when_empty=when_empty).admits(terms)

    # Nominations. Each changes what its hosts have room for, once their stopping jobs have gone.

    def nominate(self, job: Job, hosts: tuple[str, ...]) -> None:
        """Reserve for a queued job the resources that are being cleared on some hosts."""
        self.nominated_hosts[job] = hosts
        for host in hosts:
            self.fleet.capacities.mark_changed(host)

    def drop_nomination(self, job: Job) -> None:
        """Give up the hosts that were being cleared for a job."""
        for host in self.nominated_hosts.pop(job):
            self.fleet.capacities.mark_changed(host)

    # Ranks and ends

    def ranking(self, now: float) -> Ranking:
        """Return the order of jobs at a given time."""
        estimated_at = self.real_time(now)
        return Ranking(self.policy, self.fleet, self.usage, self.runtimes, now, estimated_at)

    def real_time(self, now: float) -> float:
        """Return the time by which estimates age. Nothing is learned as simulated time passes."""
        return now if self.simulated_from is None else self.simulated_from

    def expected_runtime(self, job: Job, now: float) -> ExpectedRuntime:
        """Return the run times by which a queued job is backfilled."""
        return self.runtimes.expected_runtime(job, self.real_time(now))

    def expected_end(
        self, allocation: Allocation, now: float, *, latest: bool = False
    ) -> float | None:
        """Return an allocation's expected end or, with `latest`, its latest likely end."""
        if allocation in self.simulated_ends:
            return self.simulated_ends[allocation]
        attempt = allocation.attempt
        if attempt is None:
            return None
        if not latest or allocation.stopping:
            return self.runtimes.expected_end(attempt, now)
        usage = attempt.progress_rank.usage
        if usage and usage.remaining_s is not None:
            # Not cached, because any reading may move the job's own progress.
            return self.runtimes.expected_end(attempt, now, latest=True)
        if allocation.latest_end_expires_at <= now:
            end = allocation.latest_end = self.runtimes.expected_end(attempt, now, latest=True)
            time_left_s = end - now if end else 0
            allocation.latest_end_expires_at = now + _LATEST_END_TTL_FRACTION * time_left_s
        return allocation.latest_end

    # Caps. Each method answers for one more job with the given key.

    def owner_gpu_cap(self, owner: str) -> int | None:
        """Return the most GPUs that an owner may hold, or None if there is no cap."""
        return self.policy.owner_max_gpus.get(owner, self.policy.max_gpus_per_owner)

    def lowest_gpu_cap(self, key: SubqueueKey) -> int | None:
        """Return the lower of the owner's and the project's GPU caps, if either has one."""
        owners, projects = self.owner_gpu_cap(key.owner), self.project_caps.get(key.project)
        if owners is None or projects is None:
            return projects if owners is None else owners
        return min(owners, projects)

    def gpus_left_under(self, scope: CapScope) -> float | None:
        """Return how many more GPUs an owner or a project may take, or None if there is no cap."""
        if scope.kind == "owner" and scope.name is not None:
            limit, held = self.owner_gpu_cap(scope.name), self.usage.owner_gpus(scope.name)
        else:
            limit, held = self.project_caps.get(scope.name), self.usage.project_gpus(scope.name)
        return None if limit is None else limit - held

    def blocking_cap(self, key: SubqueueKey, gpus: float | None = None) -> Cap | None:
        """Return a cap that the job would exceed if it started now.

        The job counts as `gpus`, or by default as the fewest that it could count as on any host.
        """
        usage = self.usage
        if key.max_parallel and usage.live_array_members.get(key.array_id, 0) >= key.max_parallel:
            return Cap("array", key.max_parallel)
        if key.pausable_array_id in self.paused_arrays:
            return Cap("failures", self.paused_arrays[key.pausable_array_id])
        if not key.demand.shape.gpus or self.lowest_gpu_cap(key) is None:
            return None
        if gpus is None:
            gpus = self.fleet.gpu_range(key.demand).least
        limit = self.owner_gpu_cap(key.owner)
        if limit is not None and usage.owner_gpus(key.owner) + gpus > limit + EPSILON:
            return Cap("owner", limit)
        limit = self.project_caps.get(key.project)
        if limit is not None and usage.project_gpus(key.project) + gpus > limit + EPSILON:
            return Cap("project", limit)
        return None

    def blocking_cap_at(self, key: SubqueueKey, *candidates: Candidate) -> Cap | None:
        """Return a cap that the job would exceed if it started at those candidates."""
        return self.blocking_cap(key, self.gpus_at(key.demand.shape, candidates))

    def gpus_at(self, shape: Shape, candidates: Sequence[Candidate]) -> float:
        """Return how many GPUs a whole job counts as. One candidate may stand for all its ranks."""
        gpus = 0.0
        for candidate in candidates:
            gpus += gpu_share_at(candidate, self.fleet.capacities[candidate.host].inventory, shape)
        return gpus * shape.nodes / len(candidates)

    def cap_exceeded_alone(self, key: SubqueueKey) -> Cap | None:
        """Return a GPU cap that the job would exceed even if nothing else ran."""
        if not key.demand.shape.gpus or self.lowest_gpu_cap(key) is None:
            return None
        gpus = self.fleet.gpu_range(key.demand).least
        limit = self.owner_gpu_cap(key.owner)
        if limit is not None and gpus > limit + EPSILON:
            return Cap("owner", limit)
        limit = self.project_caps.get(key.project)
        if limit is not None and gpus > limit + EPSILON:
            return Cap("project", limit)
        return None

    def fits_once_cap_is_free(self, key: SubqueueKey, cap: Cap) -> bool:
        """Whether waiting for the other jobs under a full GPU cap would let the job start."""
        if cap.kind == "owner":
            held = self.usage.owner_gpus(key.owner)
        else:
            held = self.usage.project_gpus(key.project)
        empty = self.fleet.when_empty
        limit = (self.lowest_gpu_cap(key) or 0) + EPSILON
        if held <= EPSILON or not empty.has_room_for(key.demand):
            return False
        candidates = empty.candidates(key.demand).values()
        return any(self.gpus_at(key.demand.shape, [each]) <= limit for each in candidates)

    def caps_exceeded_after(
        self, key: SubqueueKey, gpus: float, changes: Iterable[GpuChange]
    ) -> list[CapScope]:
        """Return the GPU caps that the job, counting as `gpus`, would exceed after some changes."""
        excess: dict[CapScope, float] = {}
        limit = self.owner_gpu_cap(key.owner)
        if limit is not None:
            excess[CapScope("owner", key.owner)] = self.usage.owner_gpus(key.owner) + gpus - limit
        limit = self.project_caps.get(key.project)
        if limit is not None:
            held = self.usage.project_gpus(key.project)
            excess[CapScope("project", key.project)] = held + gpus - limit
        for change in changes:
            for scope in excess.keys() & cap_scopes_of(change.job):
                excess[scope] += change.gpus
        return [scope for scope, amount in excess.items() if amount > EPSILON]


class ReservedHosts(NamedTuple):
    """The hosts that a blocked job has reserved, as remembered from one pass to the next."""

    hosts: tuple[str, ...]
    chosen_at: float
    first_reserved_at: float
    """When the job first reserved any host."""


class Cap(NamedTuple):
    """A limit that keeps a job from starting even where the job fits.

    "owner" and "project" limit GPUs, "array" is an array's `max_parallel`, and "failures" is an
    array that is paused by its `max_failures`.
    """

    kind: Literal["array", "failures", "owner", "project"]
    limit: int

    @property
    def limits_gpus(self) -> bool:
        """Whether this is an owner's or a project's cap, and not an array's."""
        return self.kind in ("owner", "project")

    def scope(self, key: SubqueueKey) -> CapScope:
        """Return the owner or project whose GPU cap this is, given a key that the cap blocks."""
        return CapScope(self.kind, key.owner if self.kind == "owner" else key.project)


class CapScope(NamedTuple):
    """Whose GPU cap is meant: ("owner", "ana") or ("project", "vision")."""

    kind: str
    name: str | None


class GpuChange(NamedTuple):
    """GPUs that a job is about to take or, if negative, to give back."""

    job: Job
    gpus: float


def cap_scopes_of(job: Job) -> tuple[CapScope, CapScope]:
    """Return the owner and the project towards whose caps a job counts."""
    return CapScope("owner", job.spec.owner), CapScope("project", project_of(job))


def gpus_freed_by(allocations: Iterable[Allocation]) -> list[GpuChange]:
    """Return the changes that the end of some allocations would make."""
    attempts = attempts_ending_with(allocations)
    return [GpuChange(attempt.job, -attempt.task.gpu_share) for attempt in attempts]


def attempts_ending_with(allocations: Iterable[Allocation]) -> list[Attempt]:
    """Return the attempts of some allocations, and the other ranks that would end with them."""
    attempts: dict[Attempt, None] = {}
    for allocation in allocations:
        if allocation.attempt:
            attempts[allocation.attempt] = None
            attempts |= dict.fromkeys(peer for peer in allocation.attempt.peers if peer.is_live)
    return list(attempts)
