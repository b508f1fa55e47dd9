import gc
import random
import shlex

import pytest

from gpudeck_broker.core.estimator import Estimator, Traits
from gpudeck_broker.core.estimator.history import PastRun


def job(line="python train.py", owner="ada", **traits):
    return Traits(owner, tuple(shlex.split(line)), **traits)


class EstimatorHarness:
    """An estimator with a virtual clock, which learns from jobs that run one after another."""

    def __init__(self):
        self.estimator, self.now = Estimator(), 0.0

    def ran(self, traits, *times_s, completed=True, vram=None):
        for run_s in times_s:
            self.estimator.learn(traits, run_s, completed, self.now, self.now + run_s, vram)
            self.now += run_s + 1

    def predict(self, traits, **options):
        return self.estimator.predict(traits, self.now, **options)


@pytest.fixture
def harness():
    return EstimatorHarness()


def test_another_command_is_no_basis(harness):
    harness.ran(job("python other.py"), 100)
    assert harness.predict(job()) is None


def test_a_limit_is_a_basis(harness):
    estimate = harness.predict(job(limit_s=600))
    assert (estimate.basis, estimate.p90_s) == ("time limit", 600)


@pytest.mark.parametrize("limit_s", [None, 3600])
def test_two_runs_of_four_seconds_predict_four_seconds(harness, limit_s):
    harness.ran(job(limit_s=limit_s), 4, 4)
    estimate = harness.predict(job("uv run train.py", limit_s=limit_s))
    assert 3 < estimate.p10_s < estimate.p50_s == 4 < estimate.p90_s < 5
    assert estimate.basis == "2 runs of train.py"


def test_the_same_arguments_outweigh_a_flood_of_others(harness):
    harness.ran(job("python train.py --model big --lr 0.1 --seed 1"), 900)
    for number in range(200):
        harness.ran(job(f"python train.py --model tiny{number} --lr 0.1"), 30)
    assert harness.predict(job("python train.py --model=big --lr 0.1 --seed 2")).p50_s == 900


def test_similar_arguments_weigh_more(harness):
    harness.ran(job("python train.py --model big --data web --lr 1"), 900)
    harness.ran(job("python train.py --model tiny --data toy --lr 2"), 30)
    assert harness.predict(job("python train.py --model big --data web --lr 3")).p50_s == 900


def test_dissimilar_runs_give_a_wide_interval(harness):
    harness.ran(job("python train.py --a", owner="bo"), 100)
    estimate = harness.predict(job("python train.py --b"))
    assert estimate.p90_s / estimate.p10_s > 10


def test_more_epochs_take_longer(harness):
    harness.ran(job("python train.py --epochs 2"), 100)
    assert harness.predict(job("python train.py --epochs 20")).p50_s == 1000


def test_the_same_card_model_weighs_more(harness):
    harness.ran(job(card_model="H100"), 100, 100)
    harness.ran(job(card_model="T4"), 700, 700, 700)
    assert harness.predict(job(card_model="H100")).p50_s == 100
    assert harness.predict(job(card_model="T4")).p50_s == 700


def test_finished_members_inform_their_array(harness):
    harness.ran(job(array_id=50), 20, 20)
    harness.ran(job(array_id=1), *[500] * 30)
    estimate = harness.predict(job(array_id=50))
    assert (estimate.p50_s, estimate.basis) == (20, "2 array members")


def test_a_lasting_change_is_followed(harness):
    harness.ran(job(), *[100] * 30, *[1000] * 4)
    assert harness.predict(job()).p50_s == 1000


def test_one_crash_does_not_set_the_estimate(harness):
    harness.ran(job(), 600, 600)
    harness.ran(job(), 2, completed=False)
    assert harness.predict(job()).p50_s == 600


def test_crashes_alone_are_no_basis(harness):
    harness.ran(job(), 0, 5, 5, completed=False)
    assert harness.predict(job()) is None


def test_a_crash_shows_that_the_job_takes_at_least_that_long(harness):
    harness.ran(job(limit_s=1000), 800, completed=False)
    estimate = harness.predict(job(limit_s=1000))
    assert (estimate.p10_s, estimate.p50_s, estimate.basis) == (800, 900, "time limit")


def test_the_basis_says_when_all_runs_failed(harness):
    harness.ran(job(limit_s=60), 60, completed=False)
    assert harness.predict(job(limit_s=60)).basis == "1 failed run of train.py"


def test_a_job_that_outlasts_the_crashes_is_expected_to_run_as_the_successes_did(harness):
    harness.ran(job(), 3600, 3600)
    harness.ran(job(), 3, 3, 3, 3, completed=False)
    estimate = harness.predict(job())
    assert estimate.p50_s == 3
    assert estimate.remaining(60) == (3540, 3540)


def test_the_limit_caps_the_estimate(harness):
    harness.ran(job(), 5000, 5000)
    assert harness.predict(job(limit_s=60)).p90_s == 60


def test_a_job_that_met_its_limit_is_expected_to_meet_a_longer_one(harness):
    harness.ran(job(limit_s=100), 100, 100, completed=False)
    assert harness.predict(job(limit_s=900)).p50_s == 900


def test_the_hint_serves_until_the_command_has_history(harness):
    tests = job("ctest -j4", cwd="/a")
    harness.ran(job("ctest -j4", cwd="/b"), 5)
    estimate = harness.predict(tests, hint_s=80)
    assert (estimate.p50_s, estimate.basis) == (80, "CTest's cost file")
    harness.ran(tests, 95)
    assert harness.predict(tests, hint_s=80).p50_s == 95


@pytest.mark.parametrize("spread", [0.3, 2])
def test_the_interval_covers_about_four_jobs_in_five(harness, spread):
    chance, inside = random.Random(1), []
    for _ in range(2000):
        size = chance.randrange(1, 6)
        traits, run_s = job(f"python m{size}.py"), size * 100 * chance.lognormvariate(0, spread)
        if estimate := harness.predict(traits):
            inside.append(estimate.p10_s <= run_s <= estimate.p90_s)
        harness.ran(traits, run_s)
    assert 0.75 < sum(inside[500:]) / len(inside[500:]) < 0.85


def test_vram_is_the_highest_peak_of_the_most_similar_runs(harness):
    big, small = job("python train.py --big"), job("python train.py --small")
    harness.ran(big, 1, completed=False, vram=0.4)
    assert harness.estimator.peak_vram_gb(big) is None
    for traits, vram in ((big, 21), (big, 20), (small, 3)):
        harness.ran(traits, 10, vram=vram)
    assert harness.estimator.peak_vram_gb(big) == 21
    assert harness.estimator.peak_vram_gb(small) == 3
    assert harness.estimator.peak_vram_gb(job("python other.py")) is None


def test_the_version_rises_with_each_run(harness):
    harness.ran(job(), 1, 2, 3)
    assert harness.estimator.version == 3


def test_memory_is_bounded(harness):
    def runs_held_after(numbers):
        for number in numbers:
            harness.ran(job(f"tool{number}", owner=str(number), array_id=number), 1)
        gc.collect()
        return sum(type(thing) is PastRun for thing in gc.get_objects())

    assert runs_held_after(range(4500)) == runs_held_after(range(4500, 5500))


def test_an_array_that_is_submitted_again_starts_from_the_last_one(harness):
    harness.ran(job(array_id=1), *[4] * 8)
    estimate = harness.predict(job(array_id=9))
    assert estimate.p50_s == 4
    assert estimate.p90_s < 4.5


def test_many_runs_that_agree_give_a_narrow_interval_to_new_arguments(harness):
    for number in range(30):
        harness.ran(job(f"python train.py --lr {number}"), 100)
    assert harness.predict(job("python train.py --lr 99")).p90_s < 115
