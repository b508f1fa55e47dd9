"""These tests drive a real agent process through its protocol."""

from contextlib import ExitStack, closing

import pytest

from tests.support.agent import AgentProcess
from tests.support.dispatcher import Dispatcher
from tests.support.waiting import until


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """An agent for the tests that do it no harm."""
    home = tmp_path_factory.mktemp("agent")
    env = {"OF_THE_AGENT": "yes", "CUDA_VISIBLE_DEVICES": "0,1"}
    with (
        closing(Dispatcher()) as desk,
        closing(AgentProcess(home, desk.url, "--simulate-gpus", "24G,24G", env=env)) as agent,
    ):
        until(lambda: desk.beats)
        desk.agent = agent
        yield desk


@pytest.fixture
def desk():
    with closing(Dispatcher()) as desk:
        yield desk


@pytest.fixture
def launch(desk, tmp_path):
    with ExitStack() as held:

        def launch(*flags, url=None, home="home", **options):
            agent = AgentProcess(tmp_path / home, url or desk.url, *flags, **options)
            return held.enter_context(closing(agent))

        yield launch
