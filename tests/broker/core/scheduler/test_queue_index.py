"""The index of a long queue: it changes no decision, and each part agrees with a plain search."""

import random
from itertools import islice
from math import inf

import pytest

from gpudeck_broker.core.model import BookedCards, Booking
from gpudeck_broker.core.scheduler import blocked_jobs, plan, queue_index, state
from gpudeck_broker.core.scheduler.bitmaps import RangeIndex, ValueIndex, bitmap_of, rows_of
from gpudeck_broker.core.scheduler.reservations import BackfillDeadlines
from tests.support.random_queue import RandomQueue
from tests.support.scheduler_harness import SchedulerHarness, hosts_of

HOUR = 3600


def indexed_lab(seed):
    lab = RandomQueue(seed)
    lab.scheduler._index.min_subqueues = 0
    return lab


def updated_index(lab):
    index = lab.scheduler._index.get()
    index.update()
    return index


@pytest.mark.parametrize(
    "seed", [1, 2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 36))]
)
def test_a_pass_decides_the_same_with_the_index_as_without(seed, monkeypatch):
    # A low limit brings small queues to the rules for a full backfill list.
    monkeypatch.setattr(plan, "_MAX_BACKFILL_SUBQUEUES", [1, 3, 48][seed % 3])
    # A cached end depends on when it was first asked for.
    monkeypatch.setattr(state, "_LATEST_END_TTL_FRACTION", 0)
    indexed, plain = indexed_lab(seed), RandomQueue(seed)
    plain.scheduler._index.min_subqueues = inf
    for _ in range(50):
        assert indexed.step() == plain.step()
    assert any(job.attempt for job in plain.jobs)


def test_under_bookings_a_job_whose_turn_was_skipped_claims_no_cap_later(monkeypatch):
    monkeypatch.setattr(plan, "_MAX_BACKFILL_SUBQUEUES", 1)
    monkeypatch.setattr(state, "_LATEST_END_TTL_FRACTION", 0)
    indexed, plain = indexed_lab(273), RandomQueue(273)
    plain.scheduler._index.min_subqueues = inf
    for lab in (indexed, plain):
        lab.book()
        lab.book()
    for _ in range(22):
        assert indexed.step() == plain.step()


def booked_harness(min_subqueues, cards_of_b=4, booked_in_s=0):
    """Host a is half full and reserved for a job of six cards, and the empty host b is booked."""
    harness = SchedulerHarness()
    harness.scheduler._index.min_subqueues = min_subqueues
    harness.add_host("a", cards=[80] * 8)
    harness.submit(gpus=4, max_wall_s=HOUR)
    harness.add_host("b", cards=[80] * cards_of_b)
    indices, now = tuple(range(cards_of_b)), harness.now
    places, start = (
        (BookedCards("b", tuple(f"b-{n}" for n in indices), indices),),
        now + booked_in_s,
    )
    booking = Booking(1, "booking", "zoe", None, places, start, now + 1e6, None, now, "zoe")
    harness.scheduler.booking_added(booking, now)
    harness.submit(gpus=6, priority=9)
    return harness


@pytest.mark.parametrize("min_subqueues", [0, inf], ids=["indexed", "plain"])
@pytest.mark.parametrize("ahead", [1, 2, 3])
@pytest.mark.parametrize("way_in", [{"preemptible": True}, {"max_wall_s": 2 * HOUR}])
def test_a_full_backfill_list_keeps_no_job_off_cards_that_are_open_to_it(
    min_subqueues, ahead, way_in, monkeypatch
):
    monkeypatch.setattr(plan, "_MAX_BACKFILL_SUBQUEUES", 1)
    monkeypatch.setattr(blocked_jobs, "_MAX_RESERVATIONS", 1)
    harness = booked_harness(min_subqueues, booked_in_s=3 * HOUR)
    jobs = [harness.make_job(gpus=4, priority=-n) for n in range(ahead)]
    jobs.append(harness.make_job(gpus=4, priority=-9, **way_in))
    harness.scheduler.enqueue(jobs)
    harness.plan()
    assert [hosts_of(job) for job in jobs] == [None] * ahead + [["b"]]


@pytest.mark.parametrize("first_gpus", [4, 5])
def test_a_skipped_turn_goes_by_the_room_that_there_was_then(first_gpus, monkeypatch):
    def started(min_subqueues):
        harness = booked_harness(min_subqueues, cards_of_b=8)
        harness.submit(gpus=4, preemptible=True, host_pin="b", max_wall_s=HOUR, priority=9)
        harness.submit(gpus=8, preemptible=True, host_pin="b", priority=9)
        requests = [
            {"gpus": 3},  # fills the list for backfill
            {"gpus": first_gpus},
            {"gpus": 1},  # starts, and leaves no room on a for four cards
            {"gpus": 4, "preemptible": True, "max_wall_s": 60},  # could be backfilled on b
        ]
        jobs = [harness.make_job(**each, priority=-n) for n, each in enumerate(requests)]
        harness.scheduler.enqueue(jobs)
        harness.plan()
        return [bool(job.live) for job in jobs]

    monkeypatch.setattr(plan, "_MAX_BACKFILL_SUBQUEUES", 1)
    monkeypatch.setattr(blocked_jobs, "_MAX_RESERVATIONS", 2)
    assert started(0) == started(inf) == [False, False, True, first_gpus == 5]


def test_under_bookings_a_pass_takes_no_more_turns_beside_more_kinds_of_job(monkeypatch):
    def turns_taken(kinds):
        harness = booked_harness(0)
        requests = [{"gpus": 3, "ram_gb": 1 + n / 100} for n in range(kinds)]
        harness.scheduler.enqueue(
            [harness.make_job(owner=owner, **each) for each in requests for owner in ("bo", "cy")]
        )
        harness.plan()
        return harness.scheduler._explainer.last_pass.turns_taken

    monkeypatch.setattr(blocked_jobs, "_MAX_RESERVATIONS", 1)
    assert turns_taken(120) == turns_taken(60) > 0


def test_backfill_by_time_limits_needs_no_estimates():
    lab = indexed_lab(0)
    runtimes = lab.scheduler._state.runtimes
    for _ in range(10):
        lab.step()
        lab.submit()
        index, now, predictions = updated_index(lab), lab.harness.now, runtimes.prediction_count
        found = index.runtimes.ending_by(BackfillDeadlines(by_limit=now + 700), index.all_rows, now)
        assert runtimes.prediction_count == predictions
        assert set(index.subqueues_in(found)) == {
            each
            for each in index.subqueues.values()
            if runtimes.expected_runtime(each.head, now).limit_s <= 700
        }


@pytest.mark.parametrize("seed", [2, 3, pytest.param(0, marks=pytest.mark.slow)])
def test_the_index_finds_what_fits_and_keeps_the_order_of_rank(seed):
    lab = indexed_lab(seed)
    live = lab.scheduler._state
    for _ in range(20):
        lab.step()
        index, now = updated_index(lab), lab.harness.now
        assert set(index.subqueues.values()) == set(live.queue.subqueues())
        for capacity in (*live.fleet.capacities.values(), *live.fleet.when_empty.values()):
            fitting = {
                each
                for each in live.queue.subqueues()
                if live.availability.fit(each.key.demand, capacity, each.key.terms, now)
            }
            assert fitting <= set(index.subqueues_in(index.fitting(capacity)))

        ranking = live.ranking(now)
        index.ranks.refresh(ranking, now)
        penalties_s = {owner: ranking.owner_penalty_s(owner) for owner in index.ranks.owners()}
        in_order = index.ranks.in_order(index.all_rows, penalties_s)
        ranks = sorted((ranking.head_rank(each), each.head.id) for each in live.queue.subqueues())
        assert [turn[:2] for turn in in_order] == ranks


def test_the_index_of_run_times_follows_what_the_estimator_learns():
    lab, rng = indexed_lab(0), random.Random(0)
    harness, runtimes = lab.harness, lab.scheduler._state.runtimes
    answers = set()
    for _ in range(25):
        lab.step()
        harness.add_history(rng.choice([5, 5000]), runs=3, cmd=lab.request()["cmd"])
        for job in rng.sample(lab.jobs, 10):
            lab.scheduler.estimate(job, harness.now)  # a reader renews an estimate early
        index, now = updated_index(lab), harness.now
        found = index.runtimes.ending_by(BackfillDeadlines(now + 1000.5), index.all_rows, now)
        assert set(index.subqueues_in(found)) == {
            each
            for each in index.subqueues.values()
            if runtimes.expected_runtime(each.head, now).mean_s <= 1000.5
        }
        answers.add(found)
    assert len(answers) > 10


def test_a_run_time_that_expires_after_the_estimator_has_learned_is_indexed_again(harness):
    harness.scheduler._index.min_subqueues = 0
    harness.add_history(5000, runs=1)
    harness.submit()

    def is_found_short():
        index, now = updated_index(harness), harness.now
        return bool(index.runtimes.ending_by(BackfillDeadlines(now + 1000), index.all_rows, now))

    assert not is_found_short()
    harness.add_history(5, runs=50)
    assert not is_found_short()
    harness.now += HOUR
    assert is_found_short()
    harness.now += 10 * HOUR  # and the other way round: the estimate expires first
    assert is_found_short()
    harness.add_history(5000, runs=50)
    assert not is_found_short()


def test_an_estimate_with_no_history_is_renewed_by_a_run_of_its_own_program(harness):
    job, runtimes = harness.make_job(cmd="train"), harness.scheduler._state.runtimes
    assert harness.scheduler.estimate(job, harness.now) is None
    harness.add_history(60, cmd="plot")
    assert harness.scheduler.estimate(job, harness.now) is None
    assert runtimes.prediction_count == 1
    harness.add_history(60, cmd="train")
    assert harness.scheduler.estimate(job, harness.now).p50_s == pytest.approx(60)


@pytest.mark.parametrize("short_job", [{}, {"gpus": 1, "max_wall_s": 60}], ids=["cpu", "backfill"])
@pytest.mark.parametrize("is_booked", [False, True], ids=["no-bookings", "booked"])
def test_a_short_job_is_fitted_no_more_often_beside_more_kinds_of_job(short_job, is_booked):
    def fits_for_a_short_job(queued):
        harness = SchedulerHarness()
        harness.add_host(cards=[80] * 8)
        if is_booked:
            places, now = (BookedCards("a", ("a-0",), (0,)),), harness.now
            booking = Booking(1, "booking", "bo", None, places, now + 9e5, now + 1e6, None, 0, "bo")
            harness.scheduler.booking_added(booking, now)
        harness.submit(gpus=7, max_wall_s=HOUR)
        harness.submit(gpus=8, priority=1, max_wall_s=HOUR)
        unlike = [{"vram_gb": 1 + n / 10, "project": f"p{n}"} for n in range(queued)]
        harness.scheduler.enqueue([harness.make_job(**each) for each in unlike])
        harness.plan()
        capacities = harness.scheduler._state.fleet.capacities
        before = capacities.fit_count
        harness.finish(harness.submit(cmd="short", **short_job))
        return capacities.fit_count - before

    assert fits_for_a_short_job(300) == fits_for_a_short_job(100)


def test_the_bitmap_indexes_agree_with_a_plain_search():
    rng, numbers = random.Random(0), {}
    by_range, by_value = RangeIndex(), ValueIndex()
    for _ in range(100):
        rows = rng.sample(range(200), rng.choice([1, 30]))
        changed = {row: rng.choice([0, 7, rng.randrange(5000)]) for row in rows}
        numbers |= changed
        by_range.update(changed)
        for row, number in changed.items():
            by_value.discard(row)
            by_value.add(row, number)
        among = set(islice(numbers, 0, None, 2))
        for limit in (-1, 0, 7, rng.randrange(5000), 10**6):
            found = by_range.at_most(limit, bitmap_of(among))
            assert set(rows_of(found)) == {row for row in among if numbers[row] <= limit}
            equal = {row for row in numbers if numbers[row] == limit}
            assert set(rows_of(by_value.equal_to(limit))) == equal


@pytest.mark.parametrize("seed", [3, pytest.param(0, marks=pytest.mark.slow)])
def test_a_forecast_plans_the_same_with_the_index_as_without(seed, monkeypatch):
    def planned(min_subqueues):
        monkeypatch.setattr(queue_index, "_MIN_SUBQUEUES", min_subqueues)
        lab = RandomQueue(seed)
        lab.step()
        return [(plan.job.id, *plan[1:5]) for plan in lab.harness.forecast().planned]

    monkeypatch.setattr(state, "_LATEST_END_TTL_FRACTION", 0)
    assert planned(0) == planned(inf) != []
