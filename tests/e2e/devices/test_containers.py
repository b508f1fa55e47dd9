"""A broker and an agent that runs real Podman containers."""

import pytest

from gpudeck import JobRequest
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def agent(fleet, podman):
    words = ["--cpus", 4, "--simulate-gpus", "24G,24G"]
    yield fleet.start_agent("boxed", *words, config=podman.config, env=podman.env)
    until(lambda: podman.containers() == [])


@pytest.fixture
def submit(fleet, agent, podman):
    def submit(script, **asked):
        request = JobRequest(cmd=["sh", "-c", script], **{"image": podman.image} | asked)
        return fleet.client.submit(request).id

    return submit


def log(fleet, job_id):
    return fleet.client.output(job_id).tail


def test_the_preflight_knows_which_hosts_can_and_the_job_has_its_files(fleet, submit, podman):
    fleet.start_agent("plain")
    answer = fleet.client.preflight(JobRequest(cmd=["only-in-the-image"], image=podman.image))
    assert (answer.ok, answer.would_route_to) == (True, ["boxed"])

    script = 'cat /etc/image note; echo "$FOO $CUDA_VISIBLE_DEVICES $GPUDECK_JOB_ID"; exit 7'
    job_id = submit(script, gpus=2, env={"FOO": "bar"}, files={"note": "staged\n"})
    assert fleet.client.wait(job_id).exit_code == 7
    assert log(fleet, job_id) == f"made of BusyBox\nstaged\nbar 0,1 {job_id}\n"
    assert "get the image" in str(fleet.client.timings(job_id))


def test_a_container_outlives_its_agent_and_the_next_one_can_cancel_it(fleet, agent, submit):
    script = "trap 'echo saved; exit' TERM; echo ready; sleep 170 & wait"
    job_id = submit(script, vram_gb=4, env={"GPUDECK_SIMULATE_VRAM_GB": "3"})
    until(lambda: log(fleet, job_id), 60)
    agent.restart()
    until(lambda: fleet.client.workers()[0].gpus[0].used_gb >= 3, 60)
    fleet.client.cancel(job_id)
    assert fleet.client.wait(job_id).state == "cancelled"
    assert log(fleet, job_id) == "ready\nsaved\n"


def test_limits_and_a_missing_image_are_named(fleet, submit, podman):
    ids = [
        submit("sleep 170", max_wall_s=3),
        submit("true", image=podman.missing_image),
        submit("sleep 2; dd if=/dev/zero of=/dev/null bs=200M count=1", ram_gb=0.05),
    ]
    late, missing, greedy = map(fleet.client.wait, ids)
    assert (late.termination_reason, missing.termination_reason) == ("wall_timeout", "start_failed")
    assert podman.missing_image in missing.termination_detail
    admitted = "podman cannot enforce memory limits here." in fleet.client.workers()[0].notes
    assert greedy.termination_reason == (None if admitted else "out_of_memory")


def test_a_container_does_not_outlive_a_killed_supervisor(fleet, submit, podman):
    job_id = submit("echo ready; sleep 170")
    until(lambda: log(fleet, job_id), 60)
    [client] = (p for p in fleet.leftovers() if p.pid == fleet.client.attempts(job_id)[0].pid)
    client.parent().kill()
    assert fleet.client.wait(job_id).termination_reason == "supervisor_killed"
    assert podman.containers() == []
