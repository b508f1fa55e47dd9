import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck_broker.core.estimator import Estimate

SECONDS = st.floats(0, 1e8)


def test_a_job_that_has_just_begun_has_its_whole_time_left():
    assert Estimate(10, 100, 1000, "").remaining(0) == (100, 1000)


def test_a_steady_job_counts_down():
    assert Estimate(99, 100, 101, "").remaining(60) == pytest.approx((40, 41))


def test_a_job_past_its_median_is_expected_among_the_longer_runs():
    p50, p90 = Estimate(10, 100, 1000, "").remaining(200)
    assert 200 < p50 < 500 < p90


def test_time_left_grows_for_a_job_that_has_outlived_its_history():
    estimate = Estimate(4, 4, 4, "")
    assert 0 < estimate.remaining(4.1)[0] < 1 < estimate.remaining(60)[0]
    assert estimate.remaining(60) < estimate.remaining(600)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(SECONDS, min_size=3, max_size=3), SECONDS, SECONDS)
def test_time_left_is_ordered_and_within_the_limit(quantiles, limit_s, elapsed_s):
    p50, p90 = Estimate(*sorted(quantiles), "", limit_s).remaining(elapsed_s)
    assert 0 <= p50 <= p90 <= max(limit_s - elapsed_s, 0)
