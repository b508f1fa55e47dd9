"""Bookings and maintenance in the core: who may use the cards, taking back, release and ETAs."""

from datetime import UTC, datetime

import pytest

from gpudeck.models.request import JobRequest
from gpudeck.models.worker import CardFault
from gpudeck_broker.core import actions, bookings
from gpudeck_broker.core.errors import Conflict
from gpudeck_broker.core.scheduler import Policy
from gpudeck_broker.core.scheduler.simulation import Simulation

HOUR = 3600


@pytest.fixture
def lab(sim):
    sim.add_host("a", [24, 24])
    return sim


def ben(sim, **request):
    return sim.submit(**{"owner": "ben", "gpus": 1} | request)


def ana(sim, **request):
    return sim.submit(**{"owner": "ana", "gpus": 1} | request)


def starts_in(sim, job):
    return sim.eta_fields(job).get("eta_start_p50_s")


def delays(sim, draft):
    steps = sim.cluster.scheduler.find_delays(draft.booking, sim.now)
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return {job.id: delay_s for job, delay_s in done.value}


# Making bookings


def test_a_taken_period_is_refused_with_the_earliest_free_slot(lab):
    lab.book("ana", HOUR, HOUR, gpus=2)
    lab.book("chen", 2.5 * HOUR, HOUR, gpus=2)
    draft = lab.draft_booking("ben", 1.5 * HOUR, HOUR)
    assert not draft.ok and "booking 1 (ana, in 1h for 1h)" in draft.problems[0].message
    assert draft.booking.start == lab.now + 3.5 * HOUR
    assert lab.book("ben", 2 * HOUR, HOUR / 2, gpus=2).start == lab.now + 2 * HOUR
    assert lab.book("ben", None, 2 * HOUR).start == lab.now + 3.5 * HOUR


def test_a_booking_takes_cards_that_will_be_clear_and_names_the_job_on_any_other(lab):
    short, endless = ben(lab, max_wall_s=600), ben(lab)
    assert lab.book("ana", HOUR).places[0].gpu_indices == short.gpu_indices
    draft = lab.draft_booking("chen", HOUR)
    assert draft.ok and f"Job {endless.id} (ben) may still be on a" in draft.problems[0].message


def test_a_booking_gets_sound_cards_of_the_size_that_it_asks_for(lab):
    lab.add_host("b", [80, 80])
    lab.cluster.workers["b"].drained_cards = frozenset({"b-1"})
    lab.cluster.mark_worker_changed(lab.cluster.workers["b"])
    assert lab.book(vram_gb=40).places == (("b", ("b-0",), (0,)),)
    assert "working order" in lab.draft_booking(gpus=2, vram_gb=40).problems[0].message
    assert "give the number of nodes too" in lab.draft_booking(gpus=4).problems[0].message


def test_a_dry_run_names_the_queued_jobs_that_would_start_later(lab):
    ben(lab, gpus=2, max_wall_s=HOUR)
    soon, late = ben(lab, max_wall_s=60), ben(lab, max_wall_s=5 * HOUR)
    found = delays(lab, lab.draft_booking("ana", 2 * HOUR, HOUR, gpus=2))
    assert soon.id not in found and found[late.id] >= 2 * HOUR
    assert not lab.cluster.bookings and delays(lab, lab.draft_booking("ana", 20 * HOUR)) == {}


def test_a_dry_run_sees_a_delay_behind_a_job_of_unknown_length(lab):
    ben(lab, gpus=2)
    waiting = ben(lab, cmd=["other"])
    assert delays(lab, lab.draft_booking("ana", HOUR, HOUR, gpus=2)) == {waiting.id: None}


# Who may use booked cards


def test_only_a_time_limit_that_ends_first_or_being_preemptible_lets_another_job_on(lab):
    for _ in range(6):
        lab.run_once(10, owner="ben", gpus=1)
    lab.book("ana", HOUR, HOUR, gpus=2)
    estimated, into_grace = ben(lab), ben(lab, max_wall_s=HOUR - 10)
    limited, preemptible = ben(lab, max_wall_s=HOUR - 60), ben(lab, preemptible=True)
    assert lab.eta_fields(estimated)["eta_p90_s"] < 60
    assert [job.state for job in (estimated, into_grace)] == ["queued"] * 2
    assert [job.state for job in (limited, preemptible)] == ["running"] * 2


def test_the_wait_reason_and_the_preflight_offer_both_ways_in_and_each_works(lab):
    lab.book("ana", 2 * HOUR, HOUR, gpus=2)
    assert lab.wait_reason(ben(lab)) == (
        "GPUs on a are booked by ana in 2h; the job could run there with --max-wall 1h50m or "
        "--preemptible"
    )
    answer = lab.dry_run(owner="ben", gpus=1)
    assert answer.hosts[0].reasons[0].code == "booking"
    [problem] = answer.validation.problems
    assert [ben(lab, **offer.changes).state for offer in problem.offers] == ["running"] * 2


def test_a_job_takes_the_unbooked_card_and_a_holders_job_the_booked_one(lab):
    lab.add_host("b", [24])
    booked = lab.book("ana", host="a").places[0].gpu_indices
    assert ben(lab, preemptible=True, host_pin="a").gpu_indices != booked
    job = ana(lab)
    assert (job.worker, job.gpu_indices) == ("a", booked)
    assert ben(lab).worker == "b"


def test_a_projects_jobs_hold_its_booking_and_cpu_jobs_are_not_affected(lab):
    lab.book("ana", gpus=2, project="Deadline")
    jobs = ben(lab), ben(lab, project="deadline"), ben(lab, gpus=0)
    assert [job.state for job in jobs] == ["queued", "running", "running"]


def test_a_holder_passes_a_blocked_job_of_higher_priority(lab):
    lab.book("ana")
    ben(lab)
    wide = ben(lab, gpus=2, preemptible=True, priority_delta=9)
    job = ana(lab)
    lab.wait(400)
    assert (wide.state, job.state) == ("queued", "running")


def test_a_wide_job_that_a_booking_keeps_out_does_not_keep_the_other_cards_idle(lab):
    lab.book("ana", 100 * HOUR)
    first = ben(lab)
    wide, small = ben(lab, gpus=2, priority_delta=5), ben(lab)
    lab.end(first)
    assert (wide.state, small.state) == ("queued", "running")


def test_a_time_limit_cannot_be_extended_into_another_persons_booking(lab):
    lab.book("ana", 3 * HOUR, gpus=2)
    theirs, own = ben(lab, max_wall_s=HOUR), ana(lab, max_wall_s=HOUR)

    def errors(job, limit_s):
        job.live.accepts = frozenset({"time_limit"})
        asked = JobRequest(cmd=["x"], max_wall_s=limit_s)
        draft = actions.draft_running_edit(lab.presets, [job], asked, ["max_wall_s"])
        actions.check_running_edit(lab.cluster, draft, [job])
        return " ".join(draft.messages("error"))

    assert "would overlap booking 1" in errors(theirs, None)
    assert "the longest limit that fits is 2h59m" in errors(theirs, 3 * HOUR)
    assert errors(theirs, 179 * 60) == errors(own, None) == ""


# Taking back


def test_a_borrower_stays_until_the_holder_has_a_job_and_then_yields_at_once(lab):
    lab.book("ana", 60, gpus=2)
    older = ben(lab, preemptible=True, priority_delta=9)
    lab.wait(30)
    newer, job = ben(lab, preemptible=True, priority_delta=9), ana(lab)
    assert not newer.live.stop
    assert starts_in(lab, job) == 30
    lab.wait(30)
    assert (older.live.stop, newer.live.stop) == (None, "preempted")
    lab.end(newer, 1)
    assert (job.state, newer.state) == ("running", "queued")
    [stopped] = [each for each in lab.store.attempts.values() if each.state == "preempted"]
    assert stopped.detail == f"Preempted by job {job.id} (ana), for booking 1."


def test_a_holders_jobs_do_not_count_on_stopping_a_borrower_that_has_not_started(lab):
    lab.book("ana", gpus=2)
    low, other = ben(lab, preemptible=True), ben(lab, preemptible=True)
    high = ben(lab, preemptible=True, priority_delta=9)
    lab.wait(600)
    jobs = [ana(lab) for _ in range(5)]
    waiting = [job for job in jobs if "preempted jobs to stop" in lab.wait_reason(job)]
    assert waiting == jobs[:1]
    lab.end(low, 1)
    lab.end(other, 1)
    if high.live:
        lab.end(high, 1)
    assert [job.state for job in jobs[:3]] == ["running", "running", "queued"]


def test_a_borrower_of_higher_priority_does_not_preempt_the_holder(lab):
    lab.book("ana", gpus=2)
    job = ana(lab, gpus=2, preemptible=True)
    ben(lab, preemptible=True, priority_delta=9)
    lab.wait(600)
    assert not job.live.stop


def test_a_job_that_is_not_preemptible_is_never_stopped_and_nor_is_a_borrower_in_vain(lab):
    early, borrower = ben(lab), ben(lab, preemptible=True)
    lab.book("ana", gpus=2)
    job = ana(lab, gpus=2)
    lab.wait(600)
    assert (early.live.stop, borrower.live.stop) == (None, None)
    lab.end(early)
    lab.end(borrower, 1)
    assert job.state == "running"


@pytest.mark.parametrize("is_holder", [False, True], ids=["preemption", "taking back"])
@pytest.mark.parametrize(("grace_s", "is_stopped"), [(100, True), (900, False)])
def test_nobody_is_stopped_if_the_grace_time_would_use_up_the_gap_before_a_booking(
    sim, is_holder, grace_s, is_stopped
):
    sim.add_host("a", [24])
    victim = ben(sim, preemptible=True, checkpoint_grace_s=grace_s)
    sim.book("chen", HOUR)
    if is_holder:
        sim.book("ana", 0, HOUR)
    ana(sim, max_wall_s=3000, priority_delta=0 if is_holder else 5)
    sim.wait(10)
    assert bool(victim.live.stop) == is_stopped


def test_a_multi_node_job_takes_back_all_the_hosts_of_its_booking(sim):
    for name in "abc":
        sim.add_host(name, [24], address=name)
    hosts = {place.host for place in sim.book("ana", nodes=2).places}
    assert "booked by ana" in sim.wait_reason(ben(sim, nodes=2))
    borrowers = [ben(sim, preemptible=True) for _ in range(3)]
    job = ana(sim, nodes=2)
    stopping = [each for each in borrowers if each.live.stop]
    assert {each.worker for each in stopping} == hosts
    for each in stopping:
        sim.end(each, 1)
    assert {task.host for task in job.live.tasks} == hosts


def test_an_idle_job_is_not_stopped_for_a_job_that_bookings_keep_out_or_for_a_borrower(lab):
    lab.book("ana", gpus=2)
    idle = {ana(lab, gpus=2).live: HOUR}
    ben(lab)
    ben(lab, preemptible=True)
    assert lab.cluster.scheduler.find_reclaim(idle, lab.now) is None
    own = ana(lab)
    assert lab.cluster.scheduler.find_reclaim(idle, lab.now).job is own


@pytest.mark.parametrize(("grace_s", "is_stopped"), [(10, True), (600, False)])
def test_an_idle_job_is_not_stopped_if_its_grace_time_would_use_up_the_gap_before_a_booking(
    lab, grace_s, is_stopped
):
    idle = {ben(lab, gpus=2, checkpoint_grace_s=grace_s).live: HOUR}
    lab.book("ana", HOUR, gpus=2)
    ben(lab, max_wall_s=HOUR - 300, checkpoint_grace_s=10)
    assert bool(lab.cluster.scheduler.find_reclaim(idle, lab.now)) == is_stopped


# Start times


def test_start_times_wait_for_the_end_of_a_booking(lab):
    lab.book("ana", HOUR, 2 * HOUR, gpus=2)
    assert lab.dry_run(owner="ben", gpus=1).eta_start_p50_s == 3 * HOUR
    job = ben(lab)
    assert starts_in(lab, job) == 3 * HOUR
    lab.wait(3 * HOUR)
    assert job.state == "running" and not lab.cluster.bookings


def test_a_holders_start_time_counts_on_stopping_a_borrower_that_is_still_queued(sim):
    sim.add_host("a", [24])
    ben(sim, max_wall_s=600)
    sim.book("ana", HOUR)
    ben(sim, preemptible=True)
    job = ana(sim, not_before=datetime.fromtimestamp(sim.now + HOUR, UTC))
    assert starts_in(sim, job) == pytest.approx(HOUR, abs=60)


def test_a_holders_dry_run_counts_on_taking_the_cards_back(lab):
    ben(lab, gpus=2, preemptible=True)
    lab.book("ana", HOUR, gpus=2)
    assert lab.dry_run(gpus=1).eta_start_p50_s == HOUR


# As time passes


def test_an_unused_booking_is_released_after_a_warning_and_use_starts_the_count_again(lab):
    lab.release_booking_after_s = 600
    booking = lab.book("ana", 0, 10 * HOUR, gpus=2)
    borrower, waiting = ben(lab, preemptible=True), ben(lab)
    lab.wait(300)
    assert lab.events().count("booking_unused") == 1
    lab.run_once(900, gpus=1)
    lab.wait(HOUR)
    assert (lab.events().count("booking_unused"), booking.state) == (2, "active")
    lab.wait(300)
    assert (booking.state, booking.end) == ("released", lab.now)
    assert (borrower.state, waiting.state) == ("running", "running")


def test_a_booking_that_its_holder_waits_for_is_not_released(lab):
    lab.release_booking_after_s = 600
    ben(lab, gpus=2)
    booking = lab.book("ana", 0, 10 * HOUR)
    ana(lab)
    lab.wait(HOUR)
    lab.wait(HOUR)
    assert booking.state == "active"


def test_a_faulty_card_is_swapped_for_a_clear_one_or_else_warned_of(lab):
    booking = lab.book("ana", HOUR)

    def break_card(index):
        beat = lab.heartbeats["a"] = lab.heartbeats["a"].model_copy(deep=True)
        beat.reading.cards[index].fault = CardFault(reason="Xid 79", remedy="Reboot.")
        lab.heartbeat("a")
        lab.settle()

    break_card(1)
    assert booking.places[0].gpu_indices == (0,) and ben(lab).state == "queued"
    break_card(0)
    assert bookings.warnings(lab.cluster, booking) == ["GPU 0 of a is faulty, drained or gone."]


def test_a_cap_holds_in_a_booking_and_the_dry_run_says_so(lab):
    lab.cluster.policy = Policy(max_gpus_per_owner=1)
    lab.cluster.scheduler.configure(lab.cluster.policy, {})
    assert "cap of 1 GPU" in lab.draft_booking(gpus=2).problems[0].message
    lab.book(gpus=2)
    assert [ana(lab).state for _ in range(2)] == ["running", "queued"]


# Maintenance


def test_a_host_is_empty_for_its_maintenance_and_returns_afterwards(lab):
    lab.plan_maintenance("a", HOUR, HOUR)
    endless, short = ben(lab, gpus=0), ben(lab, max_wall_s=600)
    preemptible = ben(lab, preemptible=True, checkpoint_grace_s=120)
    assert [job.state for job in (endless, short, preemptible)] == ["queued", "running", "running"]
    assert lab.wait_reason(endless).startswith("a has maintenance in 1h")
    assert starts_in(lab, endless) == 2 * HOUR
    lab.end(short)
    lab.wait(HOUR - 130)
    assert not preemptible.live.stop
    lab.wait(10)
    lab.end(preemptible, 1)
    lab.wait(600)
    assert not lab.cluster.attempts and lab.cluster.workers["a"].is_in_maintenance()
    lab.wait(HOUR)
    assert (endless.state, preemptible.state) == ("running", "running")


def test_maintenance_of_a_card_leaves_the_rest_and_without_an_end_lasts_until_an_undrain(lab):
    lab.plan_maintenance("a", 0, gpu=0)
    first, second = ben(lab), ben(lab, preemptible=True)
    lab.wait(1000 * HOUR)
    assert (first.gpu_indices, second.state) == ((1,), "queued")
    assert "No later period" in lab.draft_booking(gpus=2).problems[0].message
    bookings.end_maintenance(lab.cluster, "a", None, "root")
    lab.settle()
    assert second.state == "running"


def test_maintenance_does_not_override_a_booking(lab):
    lab.book("ana", HOUR)
    with pytest.raises(Conflict, match="gpudeck book cancel 1"):
        lab.plan_maintenance("a", 0, 2 * HOUR)


# The cost of forecasts


def test_a_forecast_looks_only_once_at_an_array_that_waits_for_a_borrower_to_stop(lab):
    borrower = ben(lab, gpus=2, preemptible=True)
    lab.book("ana", 0, HOUR, gpus=2)
    lab.silent.add("a")
    ana(lab, count=200)
    assert borrower.live.stop
    simulation = Simulation(lab.cluster.scheduler._state, lab.now)
    list(simulation.load())
    assert len(list(simulation._lender.take_back(lab.now))) == 1


def test_a_forecast_is_obsolete_after_the_first_booking_but_not_after_others(lab):
    before = lab.forecast()
    assert not before.is_obsolete
    lab.book("ana", HOUR)
    after = lab.forecast()
    lab.book("ben", HOUR)
    assert before.is_obsolete and not after.is_obsolete
