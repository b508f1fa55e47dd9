"""Answers to "would this job start?" and "why does it wait?".

`Explainer` gets its facts from the fit function and the scheduling pass that dispatch uses, so an
answer cannot disagree with what then happens. `reasons` puts those facts into words.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpudeck.models.preflight import HostVerdict, Reason
from gpudeck.units import plural
from gpudeck_broker.core.model import Job, Shape, Worker
from gpudeck_broker.core.scheduler.booking_reasons import (
    note_bookings,
    obstacle_in_fleet,
    obstacle_on,
)
from gpudeck_broker.core.scheduler.budgets import card_budgets
from gpudeck_broker.core.scheduler.capacity import (
    HostCapacity,
)
from gpudeck_broker.core.scheduler.fit import (
    Candidate,
    Demand,
    Placement,
)
from gpudeck_broker.core.scheduler.plan import SchedulingPass
from gpudeck_broker.core.scheduler.queue import SubqueueKey, subqueue_key
from gpudeck_broker.core.scheduler.queue_index import IndexWhenLong
from gpudeck_broker.core.scheduler.reasons import (
    cap_holder,
    card_verdicts,
    closest_to_room,
    describe_full_cap,
    describe_host_shortage,
    describe_no_eligible_host,
    describe_shortage,
    describe_too_few_hosts,
    describe_wait_for_files,
    describe_wait_for_reservation,
    join_reasons,
    never_verdict,
    now_verdict,
    permanent_reasons,
    reservation_reason,
    saved_files_reason,
    temporary_reasons,
)
from gpudeck_broker.core.scheduler.reservations import Reservation
from gpudeck_broker.core.scheduler.simulation import Simulation
from gpudeck_broker.core.scheduler.state import SchedulerState

# In a fleet this small, every shortage is worked out afresh after a change.
_SMALL_FLEET = 16
_SHORTAGE_TTL_S_PER_HOST = 0.02
_MAX_CACHED_SHORTAGES = 5000


class _DryRun(NamedTuple):
    """What a pass would do about one job."""

    candidates: tuple[Candidate, ...]
    """Where each rank of the job would start; empty if the job would wait."""
    reservations: dict[str, Reservation]
    """By host, what would be reserved for other jobs."""


class _CachedShortage(NamedTuple):
    """A wait reason, good until the fleet has changed and `expires_at` has passed."""

    text: str
    fleet_version: int
    expires_at: float


class _ClosestHost(NamedTuple):
    """The eligible host that is closest to having room, cached for as long as a shortage is."""

    host: str
    eligible: list[str]
    """Held so that its `id`, which is part of the cache's key, is not given to another list."""
    fleet_version: int
    expires_at: float


class Explainer:
    """Explains the scheduler's decisions about any job, queued or not, without changing them."""

    def __init__(
        self, state: SchedulerState, index: IndexWhenLong, workers: dict[str, Worker]
    ) -> None:
        self.last_pass = SchedulingPass(state, 0)
        """The latest real pass, whose reservations explain why queued jobs wait."""
        self._state = state
        self._index = index
        self._workers = workers
        self._shortages: dict[Demand, _CachedShortage] = {}
        self._closest_hosts: dict[tuple[Shape, int], _ClosestHost] = {}

    def preview_placements(self, job: Job, now: float) -> list[Placement]:
        """Return where a pass would start each rank of a job, if the job were queued now."""
        demand = subqueue_key(job).demand
        candidates = self._dry_run(job, demand, now).candidates
        return self._state.fleet.placements_at(candidates, demand.shape)

    def host_verdicts(self, job: Job, now: float, *, with_cards: bool) -> list[HostVerdict]:
        """Say for each host whether a job runs there now, must wait, or never can, and why."""
        key = self._state.queue.key_of(job)
        dry_run = self._dry_run(job, key.demand, now)
        verdicts = []
        for host, capacity in sorted(self._state.fleet.capacities.items()):
            if job.adjustments.required_host in (None, host):
                verdict = self._host_verdict(job, key, capacity, dry_run, now)
            else:
                verdict = never_verdict(host, [saved_files_reason(job.adjustments)])
            worker = self._workers[host]
            verdict.simulated = worker.facts.simulated
            if with_cards:
                budgets = card_budgets(worker, self._state.policy)
                verdict.cards = card_verdicts(key.demand.shape, capacity, budgets, worker)
                note_bookings(self._state, key, capacity, verdict.cards, now)
            verdicts.append(verdict)
        return verdicts

    def wait_reason(self, job: Job, now: float) -> str:
        """Say in one line why a job has not started: a cap, a shortage or a reservation."""
        state = self._state
        subqueue = state.queue.subqueue_of(job)
        key = subqueue.key if subqueue else state.queue.key_of(job)
        if job in state.nominated_hosts:
            return f"waits for preempted jobs to stop on {', '.join(state.nominated_hosts[job])}"
        has_room = state.has_room(key.demand, key.terms, now)
        has_candidates = has_room or key.demand.shape.nodes > 1
        candidates = state.candidates(key.demand, key.terms, now) if has_candidates else {}
        if state.fleet.eligible_hosts(key.demand):
            reason = self._cap_reason(job, key, min(candidates.values(), default=None))
            if reason:
                return reason.text
        if not has_room:
            return self._why_no_room(job, key, now)
        if subqueue:
            reservations = self.last_pass.reservations
        else:
            # No pass has seen a job that is not queued, and so none has had to keep it out.
            chosen, reservations = self._dry_run(job, key.demand, now)
            if chosen:
                return "about to start"
        for host, reservation in reservations.items():
            if host in candidates and reservation.job is not job:
                return describe_wait_for_reservation(job, key.demand.shape, reservation)
        return "about to start" if subqueue and subqueue.head is job else "waits for its turn"

    def exceeds_cap_reason(self, key: SubqueueKey) -> Reason | None:
        """Say why such a job can never start, if it asks for more than a GPU cap allows."""
        cap = self._state.cap_exceeded_alone(key)
        if cap is None:
            return None
        gpus = plural(round(self._state.fleet.gpu_range(key.demand).least, 2), "GPU")
        text = f"needs {gpus}, and {cap_holder(cap, key)} has a cap of {cap.limit}"
        return Reason(code="cap", text=text)

    def _dry_run(self, job: Job, demand: Demand, now: float) -> _DryRun:
        """Run a pass with the job in the queue, and leave the live state as it was."""
        if not self._state.has_room(demand, self._state.terms_of(job), now):
            return _DryRun((), {})
        with self._temporarily_queued(job):
            scheduling_pass = SchedulingPass(self._state, now, self._index.get())
            first = next(scheduling_pass.starts(), None)
            reservations = {
                host: reservation
                for host, reservation in scheduling_pass.reservations.items()
                if reservation.job is not job
            }
            if first is None:
                return _DryRun((), reservations)
            if first.job is job:
                return _DryRun(first.candidates, reservations)
            # To get past the first start, that start must be applied, which takes a copy.
            return _DryRun(Simulation(self._state, now).candidates_in_first_pass(job), reservations)

    @contextmanager
    def _temporarily_queued(self, job: Job) -> Iterator[None]:
        added = [] if job in self._state.queue else [job]
        self._state.queue.add(added)
        try:
            yield
        finally:
            self._state.queue.remove(added)

    def _host_verdict(
        self, job: Job, key: SubqueueKey, capacity: HostCapacity, dry_run: _DryRun, now: float
    ) -> HostVerdict:
        host, demand = capacity.inventory.host, key.demand
        reasons = self._reasons_never(key, capacity)
        if reasons:
            return never_verdict(host, reasons)

        state = self._state
        candidate = state.candidates(demand, key.terms, now).get(host)
        if candidate is None:
            reasons = temporary_reasons(demand.shape, capacity, self._workers[host])
            seen = state.fleet.when_empty[host] if reasons else capacity
            obstacle = obstacle_on(state, job, key, seen, now)
            reasons += [obstacle.reason(now)] if obstacle else []
        reservation = dry_run.reservations.get(host)
        chosen_hosts = [chosen.host for chosen in dry_run.candidates]
        if host in chosen_hosts:
            candidate = dry_run.candidates[chosen_hosts.index(host)]
        elif candidate and reservation:
            candidate = state.availability.fit(demand, reservation.spare_capacity, key.terms, now)
            if candidate is None:
                reasons.append(reservation_reason(demand.shape, reservation))
        cap_reason = self._cap_reason(job, key, candidate)
        if cap_reason:
            reasons.append(cap_reason)
        if not reasons and not chosen_hosts:
            reasons.append(self._reason_beyond_host(key, now))
        if reasons or candidate is None:
            return HostVerdict(
                host=host, verdict="wait", summary=join_reasons(reasons), reasons=reasons
            )
        verdict = now_verdict(candidate, capacity)
        if len(chosen_hosts) > 1:
            ranks = {name: f"rank {n} {verdict.summary}" for n, name in enumerate(chosen_hosts)}
            verdict.summary = ranks.get(host, "has room too")
        return verdict

    def _reasons_never(self, key: SubqueueKey, capacity: HostCapacity) -> list[Reason]:
        """Say why a job could not run on a host even if the fleet were idle."""
        demand, fleet, inventory = key.demand, self._state.fleet, capacity.inventory
        reasons = permanent_reasons(demand, capacity)
        if reasons:
            return reasons
        if demand.shape.nodes > 1 and inventory.host not in fleet.eligible_hosts(demand):
            return [Reason(code="nodes", text=describe_too_few_hosts(demand, fleet, inventory))]
        exceeds_cap = self.exceeds_cap_reason(key)
        return [exceeds_cap] if exceeds_cap else []

    def _reason_beyond_host(self, key: SubqueueKey, now: float) -> Reason:
        """Say why a job does not start on a host that has room for it."""
        demand = key.demand
        if self._state.has_room(demand, key.terms, now):
            return Reason(code="queue", text="jobs ahead of it take the free capacity")
        text = f"has room, but the job needs {demand.shape.nodes} hosts at once"
        return Reason(code="nodes", text=text)

    def _cap_reason(self, job: Job, key: SubqueueKey, candidate: Candidate | None) -> Reason | None:
        """Say how a cap holds a job back, at a candidate if there is one."""
        state = self._state
        exceeds_cap = self.exceeds_cap_reason(key)
        if exceeds_cap:
            return exceeds_cap
        cap = state.blocking_cap_at(key, candidate) if candidate else state.blocking_cap(key)
        if cap:
            return Reason(code="cap", text=describe_full_cap(cap, key))
        ahead = self.last_pass.job_ahead_under_cap(key)
        if candidate and not ahead:
            ahead = self.last_pass.job_reserving_cap(job, key, candidate)
        subqueue = state.queue.subqueue_of(ahead) if ahead else None
        if ahead and subqueue and subqueue.key != key:
            return Reason(code="cap", text=f"job {ahead.id} is first in line under the GPU cap")
        return None

    def _why_no_room(self, job: Job, key: SubqueueKey, now: float) -> str:
        fleet, demand = self._state.fleet, key.demand
        obstacle = obstacle_in_fleet(self._state, job, key, now)
        if obstacle:
            return obstacle.reason(now).text
        if key.terms and fleet.capacities.has_room_for(demand):
            return f"bookings leave fewer than the {demand.shape.nodes} hosts that the job needs"
        if demand.shape.nodes > 1:
            return describe_host_shortage(job, demand, fleet, self._workers)
        required_host = job.adjustments.required_host
        if required_host:
            worker = self._workers.get(required_host)
            return describe_wait_for_files(job.adjustments, demand, fleet, worker)
        return self._shortage(demand, now)

    def _shortage(self, demand: Demand, now: float) -> str:
        """Say why a job fits nowhere.

        That looks at every host, so a large fleet caches the answer.
        """
        fleet = self._state.fleet
        version = fleet.capacities.version
        cached = self._shortages.get(demand)
        if cached and (cached.fleet_version == version or now < cached.expires_at):
            return cached.text
        eligible = fleet.eligible_hosts(demand)
        if eligible:
            closest = self._closest_host(demand.shape, eligible, now)
            capacity = fleet.capacities[closest.host]
            text = describe_shortage(demand.shape, capacity, self._workers)
            if not capacity.inventory.schedulable or capacity.inventory.spec.gpu_fault:
                return text  # it quotes the worker, which may change while the fleet does not
            expires_at = closest.expires_at
        else:
            text, expires_at = describe_no_eligible_host(demand, fleet), now
        if len(self._shortages) + len(self._closest_hosts) >= _MAX_CACHED_SHORTAGES:
            self._shortages.clear()
            self._closest_hosts.clear()
        self._shortages[demand] = _CachedShortage(text, version, expires_at)
        return text

    def _closest_host(self, shape: Shape, eligible: list[str], now: float) -> _ClosestHost:
        """Find the host to name in a shortage, once for all jobs that ask for the same cards."""
        capacities = self._state.fleet.capacities
        version = capacities.version
        if len(eligible) <= _SMALL_FLEET:
            closest = closest_to_room(shape, map(capacities.__getitem__, eligible))
            return _ClosestHost(closest.inventory.host, eligible, version, now)
        cards = shape._replace(cpus=0, ram_gb=0)
        cached = self._closest_hosts.get((cards, id(eligible)))
        if cached and (cached.fleet_version == version or now < cached.expires_at):
            return cached
        closest = closest_to_room(cards, map(capacities.__getitem__, eligible))
        # Entries expire at different times, or one page of jobs would have to redo them all.
        jitter = 1 + (version + len(self._closest_hosts)) % 7 / 7
        ttl_s = (len(eligible) - _SMALL_FLEET) * _SHORTAGE_TTL_S_PER_HOST * jitter
        cached = _ClosestHost(closest.inventory.host, eligible, version, now + ttl_s)
        self._closest_hosts[cards, id(eligible)] = cached
        return cached
