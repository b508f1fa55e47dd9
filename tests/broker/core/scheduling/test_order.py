from tests.support.lab import Lab, running

HOUR, DAY = 3600, 86400


def order_of(lab, jobs):
    """Runs them one by one, a second each."""
    while not all(job in lab.started for job in jobs):
        lab.now += 1
        lab.finish(*running(lab.started))
    return [jobs.index(job) for job in lab.started if job in jobs]


def busy(lab, cards=1):
    lab.host(cards=[24] * cards)
    lab.submit(gpus=cards, owner="zoe", cmd="block")


def test_priority_first_then_age_whatever_the_shape(lab):
    busy(lab)
    asks = [{"gpus": 1}, {"vram_gb": 20}, {"gpus": 1, "priority": 1}, {"gpus": 1, "cpus": 64}]
    jobs = [lab.submit(**each) for each in [*asks, {"gpus": 1, "priority": -1}, {"gpus": 1}]]
    assert order_of(lab, jobs) == [2, 0, 1, 3, 5, 4]


def test_waiting_makes_up_for_priority(lab):
    busy(lab)
    old = lab.submit(gpus=1)
    lab.wait(2.5 * DAY)
    jobs = [old, lab.submit(gpus=1, priority=2), lab.submit(gpus=1, priority=3)]
    assert order_of(lab, jobs) == [2, 0, 1]


def test_a_newcomer_goes_ahead_of_a_sweep(lab):
    lab.host(cards=[24] * 4)
    sweep = lab.submit_many(100, gpus=1)
    lab.wait(5)
    newcomer = lab.submit(gpus=1, owner="ben")
    lab.finish(sweep[0])
    assert newcomer.live


def test_a_sweep_that_has_run_for_a_week_still_lets_others_in(lab):
    lab.host(cards=[24] * 4)
    sweep = lab.submit_many(200, gpus=4)
    for job in sweep[:170]:
        lab.now += HOUR
        lab.finish(job)
    newcomer = lab.submit(gpus=1, owner="ben")
    lab.finish(sweep[170])
    assert newcomer.live


def test_two_sweeps_share_the_cards_evenly(lab):
    busy(lab, 8)
    ana, ben = (lab.submit_many(50, gpus=1, owner=owner) for owner in ("ana", "ben"))
    lab.finish(lab.started[0])
    assert (len(running(ana)), len(running(ben))) == (4, 4)


def test_use_is_forgotten_in_time():
    def order_after(pause_s):
        lab = Lab()
        lab.host(cards=[24])
        earlier = lab.submit(gpus=1)
        lab.wait(DAY)
        lab.finish(earlier)
        lab.wait(pause_s)
        lab.submit(gpus=1, owner="zoe")
        ana = lab.submit(gpus=1)
        lab.wait(HOUR)
        return order_of(lab, [ana, lab.submit(gpus=1, owner="ben")])

    assert (order_after(HOUR), order_after(7 * DAY)) == ([1, 0], [0, 1])


def test_fair_share_can_be_turned_off():
    lab = Lab(fair_share_points=0)
    lab.host(cards=[24])
    jobs = [*lab.submit_many(3, gpus=1), lab.submit(gpus=1, owner="ben")]
    assert order_of(lab, jobs) == [0, 1, 2, 3]


def test_a_short_job_passes_a_long_one_but_not_a_higher_priority(lab):
    lab.teach(10 * DAY, gpus=1, cmd="long")
    busy(lab)
    jobs = [lab.submit(gpus=1, cmd="long"), lab.submit(gpus=1, owner="ben", cmd="short")]
    jobs.append(lab.submit(gpus=1, owner="cy", cmd="long", priority=1))
    assert order_of(lab, jobs) == [2, 1, 0]


def test_an_owners_equal_jobs_keep_their_order_whatever_their_length(lab):
    lab.teach(DAY, gpus=1, cmd="long")
    busy(lab)
    assert order_of(lab, [lab.submit(gpus=1, cmd=cmd) for cmd in ("long", "short")]) == [0, 1]


def test_a_time_limit_does_not_set_a_job_back(lab):
    busy(lab)
    assert order_of(lab, [lab.submit(gpus=1, max_wall_s=DAY), lab.submit(gpus=1)]) == [0, 1]


def test_a_wide_job_ages_faster(lab):
    busy(lab, 4)
    narrow = lab.submit(gpus=1)
    lab.wait(HOUR)
    wide = lab.submit(gpus=4)
    lab.wait(2 * HOUR)
    assert order_of(lab, [narrow, wide]) == [1, 0]
