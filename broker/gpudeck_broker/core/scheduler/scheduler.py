"""The scheduler's interface to the rest of the broker."""

from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from math import inf

from gpudeck.models.preflight import HostVerdict
from gpudeck_broker.core.estimator import Estimate, Estimator
from gpudeck_broker.core.model import Attempt, BlockedJob, Booking, Job, Shape, Worker
from gpudeck_broker.core.scheduler.booking_reasons import BookingObstacle, obstacle_in_fleet
from gpudeck_broker.core.scheduler.capacity import (
    HostCapacity,
    build_capacity,
    capacity_after_assignment,
    capacity_after_end,
    capacity_after_start,
    gpu_vendor_of,
)
from gpudeck_broker.core.scheduler.explain import Explainer
from gpudeck_broker.core.scheduler.fair_share import ResourceUse, UsageTracker
from gpudeck_broker.core.scheduler.fit import Placement, demand_of
from gpudeck_broker.core.scheduler.forecast import Forecast
from gpudeck_broker.core.scheduler.lending import Lender, has_waiting_holder
from gpudeck_broker.core.scheduler.plan import SchedulingPass
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.preemption import Preemptor
from gpudeck_broker.core.scheduler.queue import ReadyQueue, subqueue_key
from gpudeck_broker.core.scheduler.queue_index import IndexWhenLong
from gpudeck_broker.core.scheduler.reclaim import Reclaim, find_reclaim
from gpudeck_broker.core.scheduler.reservations import choose_hosts_to_reserve
from gpudeck_broker.core.scheduler.runtime_estimates import (
    DISPLAY_MAX_AGE_S,
    RemainingTime,
    RuntimeEstimates,
)
from gpudeck_broker.core.scheduler.slots import Delay, SlotFinder, find_delays
from gpudeck_broker.core.scheduler.state import SchedulerState
from gpudeck_broker.core.scheduler.timeline import EXIT_MARGIN_S, MARGIN_S, terms_of


class Scheduler:
    """Decides which job starts where, and answers questions about jobs that wait.

    The caller owns the workers, jobs and attempts, and must report each change to them. The
    scheduler keeps its own view of them up to date from those reports. It does no I/O, reads no
    clock, and stores nothing: after a restart the caller reports everything again.
    """

    def __init__(self, workers: dict[str, Worker], estimator: Estimator, policy: Policy) -> None:
        self._workers = workers
        usage = UsageTracker(policy.fair_share_half_life_s)
        self._state = SchedulerState(policy, RuntimeEstimates(estimator), usage)
        self._index = IndexWhenLong(self._state)
        self._preemptor = Preemptor(self._state, self._index)
        self._lender = Lender(self._state, self._index)
        self._explainer = Explainer(self._state, self._index, workers)
        self._use_by_attempt: dict[str, ResourceUse] = {}
        self._nvidia_hosts: set[str] = set()
        self.configure(policy, {})

    def plan(
        self,
        now: float,
        start: Callable[[Job, *tuple[Placement, ...]], None],
        preempt: Callable[[Attempt, Job], None],
        should_stop: Callable[[], bool] | None = None,
    ) -> bool:
        """Run one scheduling pass, choose the attempts to preempt, and return True when done.

        `start` gets a job and a placement for each of its ranks. It must dequeue the job, and
        report the new attempts if it makes any. `preempt` gets the victim and the job that preempts
        it, and must mark the victim as stopping, with all its ranks.

        `should_stop` is asked after each start. If it says so, the pass ends there with False, and
        the caller must soon run another, since more jobs may be able to start.
        """
        state = self._state
        scheduling_pass = SchedulingPass(state, now, self._index.get())
        for job, subqueue, candidates in scheduling_pass.starts():
            start(job, *state.fleet.placements_at(candidates, subqueue.key.demand.shape))
            subqueue.record_start(now)
            if job in state.queue:
                raise RuntimeError(f"job {job.id} was started and is still queued")
            if should_stop and should_stop():
                # The blocked jobs that have had no turn yet keep their earlier choices.
                state.reserved_hosts |= scheduling_pass.reserved_hosts
                return False
        # A pass in which nothing could start reserves nothing, and the earlier choices stand.
        if scheduling_pass.reserved_hosts:
            state.reserved_hosts = scheduling_pass.reserved_hosts
        self._explainer.last_pass = scheduling_pass
        for victim, job in self._preemptor.choose_victims(now):
            preempt(victim, job)
        return True

    def take_back_lent_cards(self, now: float) -> Iterator[tuple[Attempt, Job, Booking]]:
        """Yield, after a pass, each borrower to stop, with the holder's job and its booking.

        The caller must mark each attempt as stopping, with its other ranks, before the next.
        """
        for found in self._lender.take_back(now):
            self.keep_hosts_for(found.job, found.hosts)
            for allocation in found.victims:
                if allocation.attempt and not allocation.stopping:
                    yield allocation.attempt, found.job, found.booking

    # Changes that the caller reports

    def booking_added(self, booking: Booking, now: float) -> None:
        """Put a booking or maintenance on the timeline."""
        self._state.availability.advance(now)
        self._state.availability.add(booking)
        self._regroup_queue()

    def booking_removed(self, booking: Booking) -> None:
        """Take a booking or maintenance off the timeline."""
        self._state.availability.remove(booking)
        self._regroup_queue()

    def configure(self, policy: Policy, project_max_gpus: Mapping[str, int]) -> None:
        """Apply new settings, and recompute everything that was derived from the old ones."""
        state = self._state
        state.policy = policy
        state.usage.half_life_s = policy.fair_share_half_life_s
        state.project_caps = {name.casefold(): cap for name, cap in project_max_gpus.items()}
        for subqueue in state.queue.subqueues():
            subqueue.head_rank = None
        self._index.discard()
        self._preemptor.reset()
        for host in self._workers:
            self.worker_changed(host)

    def worker_changed(self, host: str) -> bool:
        """Rebuild or remove a host's capacity, and return whether that affects where jobs fit."""
        had_nvidia = bool(self._nvidia_hosts)
        worker = self._workers.get(host)
        if worker and gpu_vendor_of(worker) == "nvidia":
            self._nvidia_hosts.add(host)
        else:
            self._nvidia_hosts.discard(host)
        if had_nvidia != bool(self._nvidia_hosts):
            # That decides whether other vendors' cards go to jobs that name no vendor.
            for other in self._state.fleet.capacities.keys() - {host}:
                self._rebuild_capacity(other)
        return self._rebuild_capacity(host)

    def enqueue(self, jobs: Sequence[Job]) -> None:
        """Add jobs that are ready to start. Dequeue a job before changing what it asks for."""
        self._state.queue.add(jobs)

    def dequeue(self, jobs: Sequence[Job]) -> None:
        """Remove jobs from the queue, and release any host that was being cleared for them."""
        state = self._state
        state.queue.remove(jobs)
        if state.nominated_hosts:
            for job in [each for each in state.nominated_hosts if each not in state.queue]:
                state.drop_nomination(job)

    def keep_hosts_for(self, job: Job, hosts: tuple[str, ...]) -> None:
        """Reserve for a queued job the resources of the attempts that were stopped to make room."""
        self._state.nominate(job, hosts)

    def pause_arrays(self, failures: Mapping[int, int]) -> None:
        """Start only the retries of these arrays, given with their numbers of failed members."""
        self._state.paused_arrays = dict(failures)

    def attempt_assigned(self, attempt: Attempt, now: float) -> None:
        """Note that an attempt has been assigned to a host, and holds resources there."""
        if attempt.key not in self._use_by_attempt:
            use = self._use_by_attempt[attempt.key] = _resource_use(attempt)
            self._state.usage.acquire(use, attempt.assigned_at, now)
        self._track_if_preemptible(attempt)
        self._update_capacity(attempt, capacity_after_assignment)

    def attempt_running(self, attempt: Attempt) -> None:
        """Note that an attempt's process has begun, or that its job has a new spec."""
        self._track_if_preemptible(attempt)
        capacity = self._state.fleet.capacities.get(attempt.task.host)
        if capacity:
            for allocation in capacity.allocations:
                if allocation.attempt is attempt:
                    allocation.latest_end_expires_at = -inf
        self._update_capacity(attempt, capacity_after_start)
        if attempt.key in self._preemptor.preemptible:
            self._state.fleet.capacities.mark_changed(attempt.task.host)  # for a new priority

    def attempt_stopping(self, attempt: Attempt) -> None:
        """Note that an attempt has been told to stop, so that fewer others need be preempted."""
        if self._preemptor.preemptible:
            self._state.fleet.capacities.mark_changed(attempt.task.host)

    def attempt_ended(self, attempt: Attempt, now: float) -> None:
        """Note that an attempt has ended, and free its resources."""
        use = self._use_by_attempt.pop(attempt.key, None)
        if use:
            self._state.usage.release(use, now)
        self._preemptor.preemptible.pop(attempt.key, None)
        self._update_capacity(attempt, capacity_after_end)

    def count_past_attempt(self, attempt: Attempt) -> None:
        """Count an attempt that ended before the broker started towards its owner's fair share."""
        if attempt.finished_at is not None:
            use = _resource_use(attempt)
            self._state.usage.add_past_use(use, attempt.assigned_at, attempt.finished_at)

    # Questions

    def eligible_hosts(self, shape: Shape, limit_s: float | None) -> list[str]:
        """Return the hosts that could ever run such a job, whatever their state."""
        return list(self._state.fleet.eligible_hosts(demand_of(shape, limit_s)))

    def exceeds_cap_reason(self, job: Job) -> str | None:
        """Say why a job can never start, if it asks for more than a GPU cap allows."""
        reason = self._explainer.exceeds_cap_reason(subqueue_key(job))
        return reason.text if reason else None

    def host_verdicts(self, job: Job, now: float, *, cards: bool) -> list[HostVerdict]:
        """Say for each host, and optionally each card, whether a job could start there."""
        return self._explainer.host_verdicts(job, now, with_cards=cards)

    def preview_placements(self, job: Job, now: float) -> list[Placement]:
        """Return where a pass would start each rank of a job, if the job were queued now."""
        return self._explainer.preview_placements(job, now)

    def likely_hosts(self, job: Job, now: float) -> tuple[str, ...]:
        """Return the hosts where a job would start now, or else those that it would wait for."""
        placements = self.preview_placements(job, now)
        if placements:
            return tuple(placement.host for placement in placements)
        choice = choose_hosts_to_reserve(self._state, job, subqueue_key(job).demand, now, ())
        return choice.hosts if choice else ()

    def find_reclaim(self, idle_s: Mapping[Attempt, float], now: float) -> Reclaim | None:
        """Return a waiting job that could start if some of these idle attempts were stopped."""
        return find_reclaim(self._state, idle_s, now)

    def slot_finder(self, shape: Shape, booking: Booking, now: float) -> SlotFinder:
        """Begin a search for cards of a given shape, for the holder of a booking."""
        return SlotFinder(self._state, shape, booking, now)

    def find_delays(self, booking: Booking, now: float) -> Generator[float, None, list[Delay]]:
        """Work out, in steps, which queued jobs a new booking would delay."""
        self._state.availability.advance(now)
        return find_delays(self._state, booking, now)

    def booking_obstacle(self, job: Job, now: float) -> BookingObstacle | None:
        """Return the booking or maintenance that keeps a job waiting, if one does."""
        return obstacle_in_fleet(self._state, job, self._state.queue.key_of(job), now)

    def next_booking_closed_to(self, attempt: Attempt, now: float) -> Booking | None:
        """Return the first booking or maintenance for which an attempt should have left."""
        timeline = self._state.availability.timelines.get(attempt.task.host)
        if timeline is None:
            return None
        party = terms_of(attempt.job).party
        first = timeline.first_closed_of(attempt.task.claim.cards, party, now)
        return first.booking if first else None

    def latest_start(self, attempt: Attempt, now: float) -> float:
        """Return by when an attempt's process must start, to be gone before a booking or outage."""
        booking = self.next_booking_closed_to(attempt, now)
        if booking is None:
            return inf
        return booking.start - terms_of(attempt.job).hold_s + MARGIN_S - EXIT_MARGIN_S

    def has_waiting_holder(self, booking: Booking, now: float) -> bool:
        """Whether a queued job could run in a booking once the cards were clear."""
        return has_waiting_holder(self._state, self._index, booking, now)

    def is_clearing_hosts_for(self, job: Job) -> bool:
        """Whether other jobs have been told to stop so that a queued job can start."""
        return job in self._state.nominated_hosts

    def wait_reason(self, job: Job, now: float) -> str:
        """Say in one line why a ready job has not started."""
        return self._explainer.wait_reason(job, now)

    def wait_group(self, job: Job) -> Hashable | None:
        """Return a key that ready jobs share if they have the same wait reason and estimate.

        A job that is first in its subqueue, or has preempted others, is like no other: None.
        """
        subqueue = self._state.queue.subqueue_of(job)
        if subqueue is None or subqueue.head is job or job in self._state.nominated_hosts:
            return None
        return subqueue, job.spec, id(job.adjustments)

    def estimate(self, job: Job, now: float) -> Estimate | None:
        """Return the estimate of a job's whole run time, or None if there is no basis."""
        card_model = job.live.task.card_model if job.live else None
        return self._state.runtimes.estimate(job, now, card_model, DISPLAY_MAX_AGE_S)

    def remaining(self, attempt: Attempt, now: float) -> RemainingTime | None:
        """Return the time that an attempt has left, or None if there is no basis."""
        return self._state.runtimes.remaining(attempt, now, DISPLAY_MAX_AGE_S)

    def forecast(self, now: float, blocked: Mapping[int, BlockedJob]) -> Forecast:
        """Begin a forecast of start and finish times, which the caller then advances."""
        return Forecast(self._state, now, blocked)

    def _regroup_queue(self) -> None:
        """Sort the queue into subqueues again when the first booking comes or the last goes."""
        state = self._state
        with_terms = bool(state.availability.timelines)
        if with_terms != state.queue.with_terms:
            jobs = [entry.job for each in state.queue.subqueues() for entry in each.entries]
            state.queue = ReadyQueue(with_terms=with_terms)
            state.queue.add(jobs)
            state.stalled_at = None
            self._lender = Lender(state, self._index)
            self._preemptor.reset()

    def _rebuild_capacity(self, host: str) -> bool:
        state = self._state
        worker = self._workers.get(host)
        if worker is None:
            return state.fleet.remove(host)
        return state.fleet.put(build_capacity(worker, state.policy, bool(self._nvidia_hosts)))

    def _track_if_preemptible(self, attempt: Attempt) -> None:
        if attempt.job.spec.request.preemptible:
            self._preemptor.preemptible[attempt.key] = attempt
        else:
            self._preemptor.preemptible.pop(attempt.key, None)

    def _update_capacity(
        self, attempt: Attempt, short_cut: Callable[[HostCapacity, Attempt], HostCapacity | None]
    ) -> None:
        """Update an attempt's host through a short cut, or else rebuild the host's capacity."""
        fleet = self._state.fleet
        capacity = fleet.capacities.get(attempt.task.host)
        if capacity is None:
            return
        updated = short_cut(capacity, attempt)
        if updated:
            fleet.put(updated)
        else:
            self.worker_changed(attempt.task.host)


def _resource_use(attempt: Attempt) -> ResourceUse:
    return ResourceUse.of_job(attempt.job, attempt.task.gpu_share, attempt.task.claim.cpus)
