"""What the scheduler remembers about bookings and preemption agrees with a plain search."""

from dataclasses import replace
from math import inf

import pytest

from gpudeck_broker.core.model import BookedCards, Booking
from gpudeck_broker.core.scheduler import plan, state
from gpudeck_broker.core.scheduler.fit import fit
from gpudeck_broker.core.scheduler.lending import Lender
from tests.support.random_queue import OWNERS, PROJECTS, RandomQueue
from tests.support.scheduler_harness import location_of, running

SEEDS = [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]


class BookedQueue(RandomQueue):
    """A random lab with many bookings, outages and preemptible jobs, which takes cards back."""

    def __init__(self, seed, is_indexed):
        super().__init__(seed)
        self.scheduler._index.min_subqueues = 0 if is_indexed else inf
        self.state = self.scheduler._state

    def request(self):
        return super().request() | {"preemptible": self.rng.random() < 0.5}

    def step(self):
        self.book()
        decided = super().step()
        decided["taken back"] = []
        for attempt, job, _ in self.scheduler.take_back_lent_cards(self.harness.now):
            for rank in attempt.ranks:
                rank.stop = "preempted"
                self.scheduler.attempt_stopping(rank)
            decided["taken back"].append((attempt.job.id, job.id))
        return decided

    def book(self):
        rng, now = self.rng, self.harness.now
        worker = self.harness.workers[rng.choice(sorted(self.harness.workers))]
        uuids = [card.uuid for card in worker.reading.cards]
        if not uuids or rng.random() < 0.6:
            return
        kind = rng.choice(["booking"] * 7 + ["maintenance"])
        is_whole_host = kind == "maintenance" and rng.random() < 0.5
        cards = () if is_whole_host else tuple(rng.sample(uuids, rng.randint(1, len(uuids))))
        earlier_ends = (
            each.end
            for each in self.bookings
            if (place := each.places[0]).host == worker.host
            and (not cards or not place.cards or set(cards) & set(place.cards))
        )
        start = max([now + rng.choice([0, 0, 700, 5000]), *earlier_ends])
        places, owner = (BookedCards(worker.host, cards, ()),), rng.choice(OWNERS)
        project = rng.choice([*PROJECTS, None]) if kind == "booking" else None
        number, end = len(self.bookings), start + rng.choice([1000, 9000])
        self.bookings.append(
            Booking(number, kind, owner, project, places, start, end, None, now, owner)
        )
        self.scheduler.booking_added(self.bookings[-1], now)


class EditedQueue(BookedQueue):
    """The same, where jobs are edited and held, hosts come and go, and bookings are cancelled."""

    def __init__(self, seed, is_indexed):
        super().__init__(seed, is_indexed)
        self.held = []

    def step(self):
        changes = [self.edit, self.edit_running, self.hold, self.replace_host, self.cancel_booking]
        self.rng.choice(changes)()
        return super().step()

    def edit(self):
        job = self.rng.choice(self.jobs)
        if job in self.state.queue:
            self.scheduler.dequeue([job])
            job.spec = self.harness.make_job(**self.request()).spec
            self.scheduler.enqueue([job])

    def edit_running(self):
        for job in running(self.jobs)[-1:]:
            job.spec = replace(job.spec, priority=self.rng.choice([-2, 2]))
            for attempt in job.live.ranks:
                self.scheduler.attempt_running(attempt)

    def hold(self):
        self.scheduler.enqueue(self.held)
        self.held = [job for job in self.rng.sample(self.jobs, 5) if job in self.state.queue]
        self.scheduler.dequeue(self.held)

    def replace_host(self):
        workers = self.harness.workers
        for host in [name for name in workers if not workers[name].attempts][:1]:
            for booking in self.bookings:
                if booking.places[0].host == host:
                    self.scheduler.booking_removed(booking)
            del workers[host]
            self.scheduler.worker_changed(host)
            self.add_host(host)
            # A rank goes by the size of the hosts at the time when the rank was first needed.
            self.scheduler.configure(self.harness.policy, self.state.project_caps)

    def cancel_booking(self):
        for booking in self.bookings[-self.rng.choice([1, 100]) :]:
            self.scheduler.booking_removed(booking)

    def forget_where_jobs_fit(self):
        self.state.stalled_at = None
        self.state.availability._rooms.clear()
        self.state.availability._held_now.clear()
        self.state.fleet.capacities._cache.clear()
        self.state.fleet.when_empty._cache.clear()


# In these seeds, jobs have their turn after another of their demand has been left to backfill.
@pytest.mark.parametrize(
    "seed", [10, *(pytest.param(n, marks=pytest.mark.slow) for n in (54, 69, 98, 118, 121))]
)
def test_no_edit_or_change_of_hosts_or_bookings_leaves_a_cache_out_of_date(seed, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_BACKFILL_SUBQUEUES", 1)
    monkeypatch.setattr(state, "_LATEST_END_TTL_FRACTION", 0)
    cached, afresh = EditedQueue(seed, True), EditedQueue(seed, False)
    for _ in range(40):
        afresh.forget_where_jobs_fit()
        assert cached.step() == afresh.step()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_index_changes_no_decision_under_many_bookings(seed, monkeypatch):
    monkeypatch.setattr(state, "_LATEST_END_TTL_FRACTION", 0)
    indexed, plain = BookedQueue(seed, True), BookedQueue(seed, False)
    for _ in range(40):
        assert indexed.step() == plain.step()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_chance_to_preempt_or_to_take_back_is_overlooked(seed):
    lab = BookedQueue(seed, is_indexed=seed % 2 == 0)
    for _ in range(40):
        lab.step()
        lab.state.availability.advance(lab.harness.now)
        assert_candidates_are_complete(lab)
        assert_nothing_is_left_to_take_back(lab)
        assert_openings_are_the_first(lab)


def test_a_preemptible_job_avoids_a_card_whose_booking_has_come_near(harness):
    harness.add_host(cards=[80] * 2)
    places, now = (BookedCards("a", ("a-0",), (0,)),), harness.now
    start = now + 13 * 3600
    booking = Booking(1, "booking", "zoe", None, places, start, start + 3600, None, now, "zoe")
    harness.scheduler.booking_added(booking, now)
    [early] = harness.scheduler.preview_placements(harness.make_job(gpus=1, preemptible=True), now)
    assert early.claim.gpu_indices == [0]
    harness.wait(12 * 3600)
    assert location_of(harness.submit(gpus=1, preemptible=True)) == ("a", [1])


def assert_candidates_are_complete(lab):
    preemptor, now = lab.scheduler._preemptor, lab.harness.now
    preemptor._candidates.refresh(now)
    for subqueue in lab.state.queue.subqueues():
        for host in lab.state.fleet.capacities:
            if preemptor._victims_for_room(host, subqueue.key, [], now):
                assert host in preemptor._candidates.hosts(subqueue)


def assert_nothing_is_left_to_take_back(lab):
    """A new lender looks at everything, and may find only what the old one will try again."""
    lender = lab.scheduler._lender
    for found in Lender(lab.state, lab.scheduler._index).take_back(lab.harness.now):
        assert lab.state.queue.subqueue_of(found.job) in lender._to_retry | lender._due


def assert_openings_are_the_first(lab):
    availability, empty = lab.state.availability, lab.state.fleet.when_empty
    now = lab.harness.now
    for subqueue in list(lab.state.queue.subqueues())[:5]:
        demand, terms = subqueue.key.demand, subqueue.key.terms
        if terms and demand.shape.nodes == 1:
            times = [
                time
                for host, capacity in empty.items()
                for time in availability.times_to_try(host, now)
                if fit(demand, availability.open_to(capacity, terms, time))
            ]
            opening = availability.first_opening(demand, terms, now, when_empty=True)
            assert opening == min(times, default=inf)
