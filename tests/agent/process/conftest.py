"""These tests drive a real agent process through its protocol."""

from contextlib import ExitStack, closing

import pytest

from tests.support.agent import AgentProcess
from tests.support.stub_broker import StubBroker
from tests.support.waiting import until


@pytest.fixture(scope="session")
def shared_broker(tmp_path_factory):
    """An agent for the tests that do it no harm."""
    home = tmp_path_factory.mktemp("agent")
    env = {"OF_THE_AGENT": "yes", "CUDA_VISIBLE_DEVICES": "0,1"}
    with (
        closing(StubBroker()) as broker,
        closing(AgentProcess(home, broker.url, "--simulate-gpus", "24G,24G", env=env)) as agent,
    ):
        until(lambda: broker.beats)
        broker.agent = agent
        yield broker


@pytest.fixture
def broker():
    with closing(StubBroker()) as broker:
        yield broker


@pytest.fixture
def start_agent(broker, tmp_path):
    with ExitStack() as resources:

        def start_agent(*flags, url=None, home="home", **options):
            agent = AgentProcess(tmp_path / home, url or broker.url, *flags, **options)
            return resources.enter_context(closing(agent))

        yield start_agent
