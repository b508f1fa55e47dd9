import pytest

from gpudeck import JobRequest


@pytest.fixture
def submit(broker):
    """Queues a command, given as words, and returns the id of the job or array."""

    def submit(*cmd, client=broker.client, **fields):
        request = JobRequest(cmd=list(cmd), **fields)
        return (
            client.submit_array(request).array_id
            if request.array_count
            else client.submit(request).id
        )

    return submit


@pytest.fixture
def agent(broker):
    return broker.agent("atlas", [24, 24])
