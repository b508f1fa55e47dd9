from tests.support.scheduler_harness import SchedulerHarness, running

HOUR, DAY = 3600, 86400


def order_of(harness, jobs):
    """Run the jobs one by one, a second each, and return them in order of start."""
    while not all(job in harness.started for job in jobs):
        harness.now += 1
        harness.finish(*running(harness.started))
    return [jobs.index(job) for job in harness.started if job in jobs]


def busy(harness, cards=1):
    harness.add_host(cards=[24] * cards)
    harness.submit(gpus=cards, owner="zoe", cmd="block")


def test_priority_first_then_age_whatever_the_shape(harness):
    busy(harness)
    resources = [{"gpus": 1}, {"vram_gb": 20}, {"gpus": 1, "priority": 1}, {"gpus": 1, "cpus": 64}]
    jobs = [
        harness.submit(**each) for each in [*resources, {"gpus": 1, "priority": -1}, {"gpus": 1}]
    ]
    assert order_of(harness, jobs) == [2, 0, 1, 3, 5, 4]


def test_waiting_makes_up_for_priority(harness):
    busy(harness)
    old = harness.submit(gpus=1)
    harness.wait(2.5 * DAY)
    jobs = [old, harness.submit(gpus=1, priority=2), harness.submit(gpus=1, priority=3)]
    assert order_of(harness, jobs) == [2, 0, 1]


def test_a_newcomer_goes_ahead_of_a_sweep(harness):
    harness.add_host(cards=[24] * 4)
    sweep = harness.submit_many(100, gpus=1)
    harness.wait(5)
    newcomer = harness.submit(gpus=1, owner="ben")
    harness.finish(sweep[0])
    assert newcomer.live


def test_a_sweep_that_has_run_for_a_week_still_lets_others_in(harness):
    harness.add_host(cards=[24] * 4)
    sweep = harness.submit_many(200, gpus=4)
    for job in sweep[:170]:
        harness.now += HOUR
        harness.finish(job)
    newcomer = harness.submit(gpus=1, owner="ben")
    harness.finish(sweep[170])
    assert newcomer.live


def test_two_sweeps_share_the_cards_evenly(harness):
    busy(harness, 8)
    ana, ben = (harness.submit_many(50, gpus=1, owner=owner) for owner in ("ana", "ben"))
    harness.finish(harness.started[0])
    assert (len(running(ana)), len(running(ben))) == (4, 4)


def test_use_is_forgotten_in_time():
    def order_after(pause_s):
        harness = SchedulerHarness()
        harness.add_host(cards=[24])
        earlier = harness.submit(gpus=1)
        harness.wait(DAY)
        harness.finish(earlier)
        harness.wait(pause_s)
        harness.submit(gpus=1, owner="zoe")
        ana = harness.submit(gpus=1)
        harness.wait(HOUR)
        return order_of(harness, [ana, harness.submit(gpus=1, owner="ben")])

    assert (order_after(HOUR), order_after(7 * DAY)) == ([1, 0], [0, 1])


def test_fair_share_can_be_turned_off():
    harness = SchedulerHarness(fair_share_points=0)
    harness.add_host(cards=[24])
    jobs = [*harness.submit_many(3, gpus=1), harness.submit(gpus=1, owner="ben")]
    assert order_of(harness, jobs) == [0, 1, 2, 3]


def test_a_short_job_passes_a_long_one_but_not_a_higher_priority(harness):
    harness.add_history(10 * DAY, gpus=1, cmd="long")
    busy(harness)
    jobs = [harness.submit(gpus=1, cmd="long"), harness.submit(gpus=1, owner="ben", cmd="short")]
    jobs.append(harness.submit(gpus=1, owner="cy", cmd="long", priority=1))
    assert order_of(harness, jobs) == [2, 1, 0]


def test_an_owners_equal_jobs_keep_their_order_whatever_their_length(harness):
    harness.add_history(DAY, gpus=1, cmd="long")
    busy(harness)
    assert order_of(harness, [harness.submit(gpus=1, cmd=cmd) for cmd in ("long", "short")]) == [
        0,
        1,
    ]


def test_a_time_limit_does_not_set_a_job_back(harness):
    busy(harness)
    assert order_of(harness, [harness.submit(gpus=1, max_wall_s=DAY), harness.submit(gpus=1)]) == [
        0,
        1,
    ]


def test_a_wide_job_ages_faster(harness):
    busy(harness, 4)
    narrow = harness.submit(gpus=1)
    harness.wait(HOUR)
    wide = harness.submit(gpus=4)
    harness.wait(2 * HOUR)
    assert order_of(harness, [narrow, wide]) == [1, 0]
