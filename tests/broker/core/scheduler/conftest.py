import pytest

from tests.support.scheduler_harness import SchedulerHarness


@pytest.fixture
def harness():
    return SchedulerHarness()
