"""An error in gpudeck's own supervisor is reported as that, and leaves nothing running."""

import pytest

from tests.support.agent import is_alive

# No real plan makes a supervisor fail, so the agent is made to write a bad one.
BAD_PLAN = """
from gpudeck_agent.supervisor.plan import Plan
encode = Plan.encode
Plan.encode = lambda plan: encode(plan.replace(**{}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ({"folder": "\0"}, "start_failed"),
        ({"make_dirs": 5}, "start_failed"),
        ({"grace_s": "long"}, "supervisor_killed"),
    ],
    ids=["before it has the attempt", "before the job starts", "while the job runs"],
)
def test_the_job_names_the_error_and_the_agent_logs_its_traceback(
    broker, start_agent, flaw, reason
):
    agent = start_agent(before=BAD_PLAN.format(flaw))
    key = broker.assign("sleep", "999", max_wall_s=0.2)
    end = broker.end(key)
    log_text = agent.log_text()
    (agent.home / "agent.log").write_text("")  # or the traceback would fail the test at its end
    assert end.reason == reason
    assert "gpudeck's supervisor failed (" in end.detail and "Error: " in end.detail
    assert "Traceback" in log_text and "gpudeck_agent/supervisor/" in log_text
    assert not (broker.seen[key].pid and is_alive(broker.seen[key].pid))
