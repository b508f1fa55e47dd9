import pytest

from tests.support.lab import Lab


@pytest.fixture
def lab():
    return Lab()
