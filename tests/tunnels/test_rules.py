"""Which jobs can be entered, and when an unused one is stopped, with scripted agents."""

import pytest

from gpudeck import JobRequest, Refused
from gpudeck.client.tunnel import open_tunnel
from gpudeck.models.worker import Partition
from tests.support.waiting import until


async def test_a_job_under_an_older_agent_is_refused_with_the_reason(broker):
    agent = broker.agent("old")
    job_id = broker.client.submit(JobRequest(cmd=["train"])).id
    agent.running(job_id)
    with pytest.raises(Refused, match="earlier version of the agent on old"):
        async with open_tunnel(broker.connection, job_id, kind="exec"):
            pass


def test_a_job_with_a_terminal_passes_over_older_agents_and_slurm(broker):
    broker.agent("old")
    broker.agent("cluster", partition=Partition(name="gpu"))

    def refusal(host):
        request = JobRequest(cmd=["train"], tty=True, host_pin=host)
        return " ".join(broker.client.preflight(request).validation.errors)

    assert "the agent on old is too old for tty" in refusal("old")
    assert "cluster is a Slurm partition, which cannot run a job with" in refusal("cluster")


@pytest.mark.slow
def test_an_unused_shell_is_warned_and_then_stopped_and_work_takes_the_warning_back(broker):
    broker.configure("[idle]\nstop_shell_after_s = '10m'\n")
    agent = broker.agent("a", features=["tty", "interactive"])
    shell = broker.client.submit(JobRequest(cmd=["bash"], tty=True, interactive=True)).id
    batch = broker.client.submit(JobRequest(cmd=["train"])).id
    agent.use(batch, cpu_percent=0)

    def warning():
        broker.clock_offset_s += 10
        return broker.client.job(shell).warning

    agent.use(shell, cpu_percent=0)
    assert f"within 5m; reconnect with `gpudeck attach {shell}` to keep it" in until(warning)
    agent.use(shell, cpu_percent=90)
    until(lambda: not broker.client.job(shell).warning)

    agent.use(shell, cpu_percent=0)
    until(warning)
    assert not agent.stops
    broker.clock_offset_s += 300
    job = broker.client.wait(shell)
    assert (job.state, job.warning) == ("cancelled", None)
    assert "after 10m of being idle with nobody connected" in job.termination_detail
    assert broker.client.job(batch).state == "running"
