"""Drives the whole core with random users, agents, outages and restarts."""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from itertools import combinations, product
from math import inf

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from gpudeck.models.access import Caller
from gpudeck.models.agent import End
from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck_broker.core import (
    actions,
    bookings,
    lifecycle,
    submission,
    timers,
    workers,
)
from gpudeck_broker.core.errors import Conflict
from gpudeck_broker.core.eta import eta_fields
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.core.scheduler.capacity import build_capacity
from tests.support.simulator import CoreSimulator, parents_of, stored_fields

HOSTS = {"a": [24, 24], "b": [48], "c": []}
SIZES = [{}, {"cpus": 3}, {"gpus": 1}, {"gpus": 2}, {"vram_gb": 10}, {"vram_gb": 30}]
SIZES += [{"nodes": 2, "gpus": 1}, {"nodes": 3, "cpus": 2}, {"nodes": 2, "first_node_only": True}]
OPTIONS = [
    {"count": 3},
    {"count": 4, "max_parallel": 2, "max_failures": 1},
    {"priority_delta": 3},
    {"preemptible": True, "priority_delta": -1},
    {"preemptible": True, "requeue": False},
    {"hold": True},
    {"max_retries": 1, "retry_delay_s": 20},
    {"retry_on_oom": True},
    {"requires": {"idempotent": True}},
    {"scheduling_timeout_s": 50},
    {"max_wall_s": 100},
    {"max_wall_s": 100, "max_timeout_retries": 1},
    {"count": 4, "max_failures": 1, "max_retries": 2},
    {"depends_on_any_exit": True},
    {"owner": "ben"},
    {"owner": "ben", "max_wall_s": 30},
    {"project": "deadline"},
]
ENDS = [
    {"exit_code": 0},
    {"exit_code": 1},
    {"exit_code": 1, "checkpointed": True},
    {"exit_code": 1, "reason": "cuda_out_of_memory"},
    {"reason": "host_rebooted"},
    {"exit_code": 1, "wrote_files": True},
    {"exit_code": 0, "reason": "wall_timeout", "checkpointed": True},
]
PICK = st.integers(0, 60)
HOST = st.sampled_from(sorted(HOSTS))


def nth(items, pick):
    items = list(items)
    return items[pick % len(items)] if items else None


def run_and_rank(start):
    return start.job_id, start.attempt, start.group.rank if start.group else 0


class CoreStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim, self.finals = CoreSimulator(), {}
        self.earlier_attempts = {}
        """By booking, the keys of the attempts that had begun when it was made."""
        for name, cards in HOSTS.items():
            self.sim.add_host(name, cards, address=name, features=["start_deadline"])

    @property
    def cluster(self):
        return self.sim.cluster

    @initialize(sizes=st.lists(st.sampled_from(SIZES), min_size=3, max_size=6))
    def fill(self, sizes):
        for at, size in enumerate(sizes):
            self.sim.submit(preemptible=at % 2 == 0, **size)

    @rule(
        size=st.sampled_from(SIZES),
        options=st.lists(st.sampled_from(OPTIONS), max_size=3),
        parents=st.lists(PICK, max_size=2),
        delayed=st.sampled_from([False, False, True]),
    )
    def submit(self, size, options, parents, delayed):
        request = size | {name: value for option in options for name, value in option.items()}
        known = [*self.cluster.jobs, *self.cluster.recent, *(f"A{n}" for n in self.cluster.arrays)]
        request["depends_on"] = [nth(known, pick) for pick in parents]
        request["not_before"] = datetime.fromtimestamp(self.sim.now + 30, UTC) if delayed else None
        assert self.sim.dry_run(force=True, **request).ok
        self.sim.queue(force=True, **request)

    @rule(action=st.sampled_from(["cancel", "hold", "release", "preempt"]), pick=PICK, many=PICK)
    def act(self, action, pick, many):
        jobs = [
            job for job in self.cluster.jobs.values() if not actions.why_not_allowed(action, job)
        ]
        actions.apply_action(
            self.cluster,
            action,
            jobs[pick % (len(jobs) or 1) :][: 1 + many % 3],
            Caller(name="admin", role="admin"),
            None,
        )

    @rule(pick=PICK, change=st.sampled_from([*SIZES[1:], {"hold": False}, {"depends_on": [1]}]))
    def edit(self, pick, change):
        if job := nth((job for job in self.cluster.jobs.values() if not job.live), pick):
            given = job.spec.request.model_dump(include=job.spec.given - {"hold"})
            draft = self.sim.draft(job.spec.owner, edit_of=job, **given | change)
            if draft.ok:
                submission.edit_queued(self.cluster, [job], draft, list(change))

    @rule(pick=PICK, end=st.sampled_from(ENDS), heard=st.booleans())
    def a_process_ends(self, pick, end, heard):
        if item := nth(self.processes(), pick):
            item.end = End(stopped=item.stopping, **end)
            item.ready_port = None
        if heard:
            self.sim.settle()

    @rule(host=HOST, hears=st.booleans())
    def an_agent_reports(self, host, hears):
        self.sim.heartbeat(host)
        self.sim.report(host, hears=hears)

    @rule(seconds=st.sampled_from([1, 15, 60, 400]), heard=st.booleans())
    def time_passes(self, seconds, heard):
        self.cluster.now += seconds
        self.enforce_time_limits()
        bookings.review(self.cluster, None)
        timers.fire_due_timers(self.cluster)
        if heard:
            self.sim.settle()

    @rule(host=HOST, then=st.sampled_from(["wait", "give up", "delete"]))
    def a_host_falls_silent(self, host, then):
        if worker := self.cluster.workers.get(host):
            self.sim.fall_silent(host)
            if then == "give up":
                workers.give_up_after_silence(self.cluster, worker, 100)
            elif then == "delete":
                bookings.delete_worker(self.cluster, host, "x")

    @rule(host=HOST, drain=st.booleans())
    def drain(self, host, drain):
        if host in self.cluster.workers and drain:
            workers.drain(self.cluster, host, 0 if HOSTS[host] else None, "x")
        elif host in self.cluster.workers:
            workers.undrain(self.cluster, host, None)

    @rule(
        owner=st.sampled_from(["ana", "ben", "chen"]),
        size=st.sampled_from(
            [{}, {"gpus": 2}, {"nodes": 2}, {"host": "b"}, {"project": "deadline"}]
        ),
        starts_in_s=st.sampled_from([0, 10, 70, 150, 400, None]),
        duration_s=st.sampled_from([20, 100, 500]),
    )
    def book(self, owner, size, starts_in_s, duration_s):
        draft = self.sim.draft_booking(owner, starts_in_s, duration_s, **size)
        if draft.ok:
            list(self.cluster.scheduler.find_delays(draft.booking, self.sim.now))
            self.note_earlier_attempts(bookings.add(self.cluster, draft.booking))

    @rule(
        starts_in_s=st.sampled_from([70, 150]),
        limit_s=st.sampled_from([30, 100, 130, None]),
        staging_s=st.sampled_from([0, 4, 20, 60]),
    )
    def book_cards_that_others_want(self, starts_in_s, limit_s, staging_s):
        """Bring a booking and free cards together, which the other rules seldom do."""
        self.book("chen", {"gpus": 2}, starts_in_s, 100)
        self.sim.queue(force=True, owner="ben", gpus=1, max_wall_s=limit_s, priority_delta=5)
        for item in self.sim.agent_attempts["a"].values():
            if not item.end:
                item.end, item.ready_port = End(exit_code=0, stopped=item.stopping), None
        self.sim.is_slow_to_stage = True
        self.sim.settle()
        self.time_passes(staging_s, heard=False)
        self.sim.finish_staging()

    @rule(is_slow=st.booleans())
    def staging_slows_or_ends(self, is_slow):
        self.sim.finish_staging()
        self.sim.is_slow_to_stage = is_slow

    @rule(host=HOST, whole=st.booleans(), starts_in_s=st.sampled_from([0, 70, 150]))
    def plan_maintenance(self, host, whole, starts_in_s):
        gpu = None if whole or not HOSTS[host] else 0
        if host in self.cluster.workers:
            with suppress(Conflict):
                self.note_earlier_attempts(self.sim.plan_maintenance(host, starts_in_s, 80, gpu))

    @rule(pick=PICK)
    def cancel_a_booking(self, pick):
        if booking := nth(self.cluster.bookings.values(), pick):
            bookings.close(self.cluster, booking, "cancelled")

    @rule(pick=PICK, limit_s=st.sampled_from([150, 600, None]))
    def extend_a_time_limit(self, pick, limit_s):
        if job := nth((job for job in self.cluster.jobs.values() if job.live), pick):
            asked = JobRequest(cmd=["true"], max_wall_s=limit_s)
            draft = actions.draft_running_edit(self.sim.presets, [job], asked, ["max_wall_s"])
            if not bookings.why_limit_cannot_grow(self.cluster, job, limit_s):
                submission.edit_running(self.cluster, [job], draft, ["max_wall_s"])
                self.answer_waiting_agents()

    @rule()
    def the_broker_restarts(self):
        self.sim.restart()

    @invariant()
    def all_holds(self):
        while not lifecycle.schedule(self.cluster, should_stop=lambda: len(self.cluster.jobs) % 2):
            self.no_host_is_overbooked()
        self.sim.store.commit(self.cluster)
        self.no_host_is_overbooked()
        self.a_job_has_one_live_attempt()
        self.no_job_starts_in_part()
        self.no_two_bookings_overlap()
        self.booked_cards_are_kept()
        self.a_final_state_stays()
        self.every_dependant_resolves()
        self.the_scheduler_is_up_to_date()
        recovered = recover(self.sim.store.load(), [], self.sim.now, str)
        assert summary(recovered) == summary(self.cluster)

    def no_host_is_overbooked(self):
        """Judged by what runs on the hosts, and not by the broker's books."""
        for host, cards in HOSTS.items():
            claims = [item.claim for item in self.sim.agent_attempts[host].values() if not item.end]
            assert sum(claim.cpus for claim in claims) <= 4
            for index, size in enumerate(cards):
                on_card = [claim for claim in claims if index in claim.gpu_indices]
                assert sum(size if c.exclusive else c.vram_gb for c in on_card) <= size

    def a_job_has_one_live_attempt(self):
        live = [attempt for attempt in self.cluster.attempts.values() if not attempt.given_up]
        busy = [job for job in self.cluster.jobs.values() if job.state is not State.QUEUED]
        assert all(job.live.is_live for job in busy)
        assert Counter(live) == Counter(r for job in busy for r in job.live.ranks if r.is_live)
        assert len({start.key for start in self.sim.assignments}) == len(self.sim.assignments)
        begun = (
            each for each in self.sim.assignments if each.group or each.key in self.sim.started_at
        )
        assert max(Counter(map(run_and_rank, begun)).values(), default=1) == 1

    def no_job_starts_in_part(self):
        """A job holds all its hosts or none, and no rank starts before every agent has its own."""
        for job in self.cluster.jobs.values():
            hosts = {task.host for task in job.live.tasks} if job.live else set()
            assert len(hosts) in (0, job.spec.request.nodes)
        received = set(map(run_and_rank, self.sim.assignments))
        for start in self.sim.assignments:
            if start.key in self.sim.launched:
                ranks = range(len(start.group.hosts))
                assert {(start.job_id, start.attempt, rank) for rank in ranks} <= received

    def no_two_bookings_overlap(self):
        for one, other in combinations(self.cluster.bookings.values(), 2):
            if one.start < other.end and other.start < one.end:
                for mine, theirs in product(one.places, other.places):
                    apart = mine.cards and theirs.cards and not {*mine.cards} & {*theirs.cards}
                    assert mine.host != theirs.host or apart

    def booked_cards_are_kept(self):
        """A booked card is never held at its start by a job that began after the booking was made.

        Preemptible jobs and the holder's are the exceptions, and only the first are ever stopped.
        Judged by what runs on the hosts, and by when each process that has begun will be killed.
        """
        for booking in self.cluster.bookings.values():
            for attempt in bookings.attempts_on(self.cluster, booking):
                spec = attempt.job.spec
                is_holders = not booking.is_maintenance and (
                    spec.owner == booking.owner or spec.request.project == (booking.project or "")
                )
                is_earlier = attempt.key in self.earlier_attempts[booking.id]
                if is_holders or is_earlier or spec.request.preemptible or not attempt.is_live:
                    continue
                began_at = self.sim.started_at.get(attempt.key, inf)
                assert self.killed_at(attempt) <= booking.start or began_at >= booking.end
                process = self.sim.agent_attempts[attempt.task.host].get(attempt.key)
                is_running = process and not process.end and began_at < inf
                assert not (is_running and booking.start <= self.sim.now < booking.end)
        for event in self.sim.store.events:
            if event.event == "job_stopping" and "booking" in event.payload:
                assert self.sim.store.jobs[event.job_id].spec.request.preemptible

    def note_earlier_attempts(self, booking):
        # An agent that is out of reach cannot learn of the booking, and may start what it has.
        out_of_reach = [key for host in self.sim.silent for key in self.sim.agent_attempts[host]]
        self.earlier_attempts[booking.id] = {*self.sim.started_at, *out_of_reach}
        self.answer_waiting_agents()

    def answer_waiting_agents(self):
        """Send orders to the agents that stage jobs, as the service does after a commit."""
        for host in self.cluster.workers.keys() - self.sim.silent:
            held = self.sim.agent_attempts[host].values()
            if any(item.started_ago_s is None and not item.end for item in held):
                self.sim.report(host)

    def killed_at(self, attempt):
        request, began_at = attempt.job.spec.request, self.sim.started_at.get(attempt.key, inf)
        return began_at + (request.max_wall_s or inf) + request.checkpoint_grace_s

    def enforce_time_limits(self):
        """End the processes that are past their limit and grace time, as a supervisor would."""
        for held in self.sim.agent_attempts.values():
            for key, item in held.items():
                attempt = self.cluster.attempts.get(key)
                if attempt and not item.end and self.killed_at(attempt) <= self.sim.now:
                    item.end, item.ready_port = End(reason="wall_timeout"), None

    def a_final_state_stays(self):
        finals = {n: job.state for n, job in self.sim.store.jobs.items() if job.state.is_final}
        assert finals.items() >= self.finals.items()
        self.finals = finals

    def every_dependant_resolves(self):
        everyone = self.sim.store.jobs.values()
        for job in self.cluster.jobs.values():
            ids, arrays = parents_of(job.spec.request)
            states = {p.state for p in everyone if p.id in ids or p.array_id in arrays}
            ended = {state for state in states if state.is_final}
            assert job.spec.request.depends_on_any_exit or ended <= {State.COMPLETED}
            blocked = self.cluster.waiting.blocked.get(job.id)
            waits = bool(blocked and (blocked.parents or blocked.arrays))
            assert job.held or waits == (ended != states)

    def the_scheduler_is_up_to_date(self):
        capacities, forecast = self.cluster.scheduler._state.fleet.capacities, self.sim.forecast()
        self.cached_candidates_are_true()
        assert capacities.keys() == self.cluster.workers.keys()
        for host, worker in self.cluster.workers.items():
            assert capacities[host].is_equivalent_to(build_capacity(worker, self.cluster.policy))
        shared = {}
        for job in self.cluster.jobs.values():
            fields = eta_fields(self.cluster, job, forecast)
            assert fields.get("wait_reason") != "about to start"
            assert eta_fields(self.cluster, job, forecast, shared) == fields

    def cached_candidates_are_true(self):
        state, now = self.cluster.scheduler._state, self.sim.now
        for subqueue in state.queue.subqueues():
            demand, terms = subqueue.key.demand, subqueue.key.terms
            fits = {
                host
                for host, capacity in state.fleet.capacities.items()
                if state.availability.fit(demand, capacity, terms, now)
            }
            assert state.candidates(demand, terms, now).keys() == fits
            assert state.has_room(demand, terms, now) == (len(fits) >= demand.shape.nodes)

    def processes(self):
        return [
            item
            for held in self.sim.agent_attempts.values()
            for item in held.values()
            if not item.end
        ]

    def teardown(self):
        """With every host back and every hold released, whatever can run comes to an end."""
        self.sim.finish_staging()
        self.sim.wait(
            max((b.end - self.sim.now for b in self.cluster.bookings.values()), default=0)
        )
        for host in HOSTS:
            self.sim.heartbeat(host)
            workers.undrain(self.cluster, host, None)
        for _ in range(len(self.cluster.jobs) + 3):
            self.sim.act("release", *(job for job in self.cluster.jobs.values() if job.held))
            for item in self.processes():
                item.end = End(exit_code=0, stopped=item.stopping)
            self.sim.wait(100)
        reasons = [self.sim.wait_reason(job) for job in self.cluster.jobs.values()]
        stuck = ("no worker can ever", "waits for job", "waits for A")
        assert all(why.startswith(stuck) for why in reasons), reasons
        assert not self.processes()


def summary(cluster):
    queue, waiting = cluster.scheduler._state.queue, cluster.waiting
    return {
        "ids": (cluster.next_job_id, cluster.next_spec_id, cluster.next_event_id),
        "jobs": {
            n: stored_fields(job) | {"spec": stored_fields(job.spec), "live": bool(job.live)}
            for n, job in (cluster.jobs | cluster.recent).items()
        },
        "attempts": {
            k: stored_fields(a) | {"job": a.job.id, "task": stored_fields(a.task)}
            for k, a in cluster.attempts.items()
        },
        "workers": {
            host: (worker.drain_reason, worker.drained_cards, set(worker.attempts))
            for host, worker in cluster.workers.items()
        },
        "bookings": {n: (b.places, b.start, b.end, b.state) for n, b in cluster.bookings.items()},
        "counts": (+cluster.state_counts, {n: +a.states for n, a in cluster.arrays.items()}),
        "ready": {
            subqueue.key: [entry[:2] for entry in subqueue.entries]
            for subqueue in queue.subqueues()
        },
        "blocked": {n: (b.parents, b.arrays, b.until) for n, b in waiting.blocked.items()},
    }


@pytest.mark.parametrize("runs", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_the_invariants_hold(runs):
    budget = settings(
        max_examples=runs,
        stateful_step_count=50,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Shrinking takes minutes.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(runs)(CoreStateMachine), settings=budget)
