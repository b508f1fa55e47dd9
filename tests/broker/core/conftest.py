import pytest

from tests.support.simulator import CoreSimulator


@pytest.fixture
def sim():
    return CoreSimulator()
