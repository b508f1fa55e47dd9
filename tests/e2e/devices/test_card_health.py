"""A real agent whose cards fail, and real jobs that leave their cards idle."""

import psutil
import pytest

from gpudeck import JobRequest
from tests.support.agent import is_alive, wait_for
from tests.support.notifications import receiver  # noqa: F401
from tests.support.nvml import Card
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def heard(broker, receiver):  # noqa: F811
    """Returns all that the lab's channel has been told. The broker also stops idle jobs."""
    url, received = receiver
    broker.configure(
        f'[notify.lab]\nurl = "{url}/lab"\n[idle]\nwarn_after_s = "1s"\nstop_after_s = "3s"\n'
    )
    return lambda: "\n".join(received.get("/lab", []))


def submit(broker, script, **options):
    return broker.client.submit(JobRequest(cmd=["sh", "-c", script], **{"gpus": 1} | options)).id


def card(broker, index):
    return broker.client.workers()[0].gpus[index]


def test_a_card_that_kills_a_job_is_out_until_it_is_reset_and_undrained(
    broker, join, driver, heard, tmp_path
):
    client, cards = broker.client, [Card(), Card()]
    driver.show(*cards)
    agent = join(env=driver.env | {"CUDA_VISIBLE_DEVICES": "0,1"})
    script = (
        f'echo "on $CUDA_VISIBLE_DEVICES"; {wait_for(tmp_path / "go")}; exit $((!GPUDECK_ATTEMPT))'
    )
    job_id = submit(broker, script, max_retries=1)
    until(lambda: client.output(job_id).tail)
    cards[0].xids = [95]
    driver.show(*cards)
    (tmp_path / "go").touch()
    assert client.wait(job_id).state == "completed"
    first, second = client.attempts(job_id)
    assert (first.termination_reason, second.gpu_indices) == ("faulty_gpu", [1])
    assert "GPU 0 of box, which is faulty: Xid 95" in first.termination_detail
    assert card(broker, 0).availability == "faulty"
    until(lambda: "GPU 0 of box is faulty" in heard() and "--gpu-reset -i 0" in heard())

    cards[1].xids = [13, 43]
    driver.show(*cards)
    assert client.wait(submit(broker, "exit 1")).termination_reason == "exit_code"
    assert card(broker, 1).availability == "free"

    def has_nvml_open():
        children = psutil.Process(agent.process.pid).children()
        return any(is_alive(each.pid) and "nvml.py" in str(each.cmdline()) for each in children)

    assert has_nvml_open()
    client.drain("box")
    until(lambda: "so that they can be reset" in str(client.workers()[0].notes))
    assert not has_nvml_open()
    both = submit(broker, "true", gpus=2)
    client.undrain("box")
    assert client.wait(both).state == "completed"


def test_the_health_check_runs_between_jobs_and_takes_a_failing_card_out(broker, join, tmp_path):
    log = tmp_path / "order"
    check = f"echo check $CUDA_VISIBLE_DEVICES >> {log}; ! cat {tmp_path}/broken 2>/dev/null"
    join("--simulate-gpus", "24G", config=f"health_check = '{check}'")
    scripts = ["true", f"echo memory test failed > {tmp_path}/broken", "true"]
    ids = [submit(broker, f"echo job >> {log}; {script}") for script in scripts]
    assert broker.client.wait(ids[1]).state == "completed"
    assert card(broker, 0).fault.reason == "the health check exited with code 1: memory test failed"
    assert broker.client.job(ids[2]).state == "queued"
    (tmp_path / "broken").unlink()
    broker.client.undrain("box", gpu=0)
    assert broker.client.wait(ids[2]).state == "completed"
    assert log.read_text().splitlines() == ["job", "check 0"] * 3


def test_a_job_that_asks_for_amd_cards_gets_rocms_variables(broker, join):
    join("--simulate-gpus", "192G,64G", env={"GPUDECK_SIMULATE_MODEL": "AMD Instinct MI300X"})
    script = "echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES"
    job_id = submit(broker, script, gpu_vendor="AMD", gpu_model="mi300x")
    broker.client.wait(job_id)
    assert broker.client.output(job_id).tail == "1 0 0\n"
    assert broker.client.choices().gpu_models == ["mi300x"]


def test_an_idle_job_is_flagged_and_saves_and_stops_once_a_job_waits_for_its_card(
    broker, join, heard
):
    client = broker.client
    join("--simulate-gpus", "24G,24G", "--cpus", "4")

    def load(percent, **more):
        return {"GPUDECK_SIMULATE_VRAM_GB": "1", "GPUDECK_SIMULATE_UTILIZATION": percent, **more}

    saves = "trap 'sleep 0.5; echo 7 > \"$GPUDECK_CHECKPOINT_DIR/step\"; exit 1' TERM"
    notebook = submit(broker, f"{saves}; sleep 170 & wait", name="notebook", env=load("0"))
    hung = submit(broker, "exec sleep 170", env=load("100", GPUDECK_SIMULATE_POWER="10"))
    until(lambda: (client.job(notebook).idle_s or 0) > 4 and client.job(hung).stuck_s)
    assert client.job(notebook).stopping is None
    assert (bool(card(broker, 0).idle_s), bool(card(broker, 1).stuck_s)) == (True, True)
    until(lambda: f"Job {notebook} is idle" in heard() and f"Job {hung} may be stuck" in heard())
    assert "After 3s idle, the job may be stopped to make room for a waiting job" in heard()

    assert client.wait(submit(broker, "true")).state == "completed"
    stopped = client.job(notebook)
    assert (stopped.state, stopped.termination_reason) == ("preempted", "idle_gpus")
    assert (bool(stopped.checkpoint_dir), client.job(hung).state) == (True, "running")
    [usage] = client.usage()
    assert 4 < usage.idle_gpu_hours * 3600 < usage.gpu_hours * 3600
