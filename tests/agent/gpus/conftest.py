import pytest

from gpudeck_agent.gpus.nvidia import NvidiaCards
from tests.support.nvml import driver  # noqa: F401


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_source(driver, clock, tmp_path):  # noqa: F811
    """Opens the stub's cards on a host whose files are under `tmp_path`."""
    sources = []

    def open_source(*cards, init=0, **environ):
        driver.show(*cards, init=init)
        sources.append(NvidiaCards(driver.env | environ, tmp_path, clock))
        return sources[-1]

    yield open_source
    for source in sources:
        source.close()
