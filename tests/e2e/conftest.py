from contextlib import ExitStack, closing
from itertools import count

import pytest

from tests.support.agent import AgentProcess
from tests.support.waiting import until


@pytest.fixture
def join(broker, tmp_path):
    """Starts a real agent for the broker in this process."""
    numbers = count()
    with ExitStack() as held:

        def join(*flags, url=None, **options):
            home = tmp_path / f"agent-{next(numbers)}"
            agent = AgentProcess(home, url or broker.url, *flags, token=broker.token, **options)
            held.enter_context(closing(agent))
            until(broker.client.workers)
            return agent

        yield join
