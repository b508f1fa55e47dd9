import pytest

from tests.support.deck import Deck


@pytest.fixture
def deck():
    return Deck()
