"""Large environments, which an owner's jobs share, from a submit to their erasure."""

import gc

import pytest

from gpudeck import JobRequest, Refused
from gpudeck_broker.core.environments import BaseEnvironment, SharedEnvironment
from tests.support.waiting import until

SHELL = {f"VAR_{n}": f"<value {n}>" + "x" * 40 for n in range(40)} | {"FUNCTION": "() { {i}; }"}


def submit(broker, **variables):
    request = JobRequest(cmd=["train"], env=SHELL | variables, literal_env=["FUNCTION"])
    return broker.client.submit(request)


def test_each_job_gets_its_own_variables_through_edits_reruns_and_restarts(broker):
    first, second = submit(broker, KEY="a", ONLY="first"), submit(broker, KEY="b")
    assert second.env == dict.fromkeys([*SHELL, "KEY"], "***")
    broker.client.edit(second.id, env={"VAR_0": "edited", "VAR_1": None})
    edited = {name: value for name, value in SHELL.items() if name != "VAR_1"}
    edited |= {"KEY": "b", "VAR_0": "edited"}
    broker.restart()
    agent = broker.agent()
    assert agent.running(first.id).env == SHELL | {"KEY": "a", "ONLY": "first"}
    assert agent.running(second.id).env == edited
    assert broker.http.patch(f"/jobs/{second.id}", json={"name": "n", "dry_run": True}).is_success
    broker.client.edit(second.id, name="renamed")
    agent.finish(second.id)
    assert agent.running(broker.client.rerun(second.id).id).env == edited
    for path in ("/jobs", f"/jobs/{first.id}", "/events"):
        response = broker.http.get(path)
        assert response.is_success and "<value" not in response.text


def test_an_arrays_members_fill_in_their_own_values(broker):
    request = JobRequest(cmd=["train"], env=SHELL | {"N": "{i}"}, literal_env=["FUNCTION"], count=2)
    last_id = broker.client.submit_array(request).job_ids[-1]
    assert broker.agent().running(last_id).env == SHELL | {"N": "1"}


def test_an_ended_jobs_secrets_leave_memory_and_disk_while_its_base_is_in_use(broker):
    def is_in_memory():
        kept = gc.get_objects()
        texts = [str(each) for each in kept if type(each) is BaseEnvironment]
        texts += [str(each.changes) for each in kept if type(each) is SharedEnvironment]
        return any("due-secret" in text for text in texts)

    broker.configure('[broker]\nkeep_env_s = "1h"')
    ended = [submit(broker, KEY="due-secret-1"), submit(broker, KEY="due-secret-2")]
    waiting = submit(broker, KEY="live")
    for job in ended:
        broker.client.cancel(job.id)
    assert is_in_memory()
    broker.clock_offset_s += 7200
    until(lambda: not is_in_memory())

    assert set(broker.client.job(ended[0].id).env) == {*SHELL, "KEY"}
    with pytest.raises(Refused, match="environment variables were erased"):
        broker.client.rerun(ended[0].id)
    assert broker.agent().running(waiting.id).env == SHELL | {"KEY": "live"}
    broker.stop()
    assert not any(
        b"due-secret" in path.read_bytes() for path in broker.home.state_dir.rglob("*.db*")
    )
