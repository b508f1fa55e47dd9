"""What the scheduler remembers about bookings and preemption agrees with a plain search."""

from math import inf

import pytest

from gpudeck_broker.core.model import BookedCards, Booking
from gpudeck_broker.core.scheduler import state
from gpudeck_broker.core.scheduler.fit import fit
from gpudeck_broker.core.scheduler.lending import Lender
from tests.support.random_queue import OWNERS, PROJECTS, RandomQueue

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
