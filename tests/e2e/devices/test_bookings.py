"""Real jobs on booked cards: lending, taking back, release, idle reclaim and maintenance."""

import time

import pytest

from gpudeck import JobRequest, Refused
from tests.support.agent import wait_for
from tests.support.notifications import receiver  # noqa: F401
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SAVES_AND_RESUMES = (
    'cd "$GPUDECK_CHECKPOINT_DIR"; test -f step && exit 0; '
    "trap 'sleep 0.5; echo 7 > step; exit 1' TERM; echo ready; sleep 170 & wait"
)


def submit(client, script, **options):
    return client.submit(JobRequest(cmd=["sh", "-c", script], **{"gpus": 1} | options)).id


def test_booked_cards_are_lent_taken_back_and_released(broker, join, receiver, tmp_path):  # noqa: F811
    url, received = receiver
    join("--simulate-gpus", "24G", "--cpus", "4")
    ana, ben = broker.client_as("ana"), broker.client_as("ben")
    booking = ana.book(gpus=1, start="10m", duration_s="1h")
    endless = submit(ben, "true")
    short = submit(ben, f"echo ready; {wait_for(tmp_path / 'go')}", max_wall_s=120)
    until(lambda: ben.output(short).tail)
    with pytest.raises(Refused, match="would overlap booking 1"):
        ben.edit(short, max_wall_s="1h")
    (tmp_path / "go").touch()
    assert ben.wait(short).state == "completed"

    borrower = submit(ben, SAVES_AND_RESUMES, preemptible=True)
    until(lambda: ben.output(borrower).tail)
    broker.clock_offset_s = 600
    assert ana.wait(submit(ana, "true")).state == "completed"
    assert ben.wait(borrower).state == "completed"
    assert f"for booking {booking.id}" in ben.attempts(borrower)[0].termination_detail
    assert "booked by ana" in ben.job(endless).wait_reason

    allowed = f'[limits]\nnotify_targets = ["{url}"]\n'
    broker.configure(allowed)
    ana.set_notify_target(f"{url}/ana")
    broker.configure(f"{allowed}[idle]\nrelease_booking_after_s = 2")
    assert ben.wait(endless).state == "completed"
    until(lambda: "Booking 1 was released" in str(received.get("/ana")))
    assert "Booking 1 is unused" in str(received["/ana"]).partition("was released")[0]


def test_a_job_whose_host_stalls_past_its_start_deadline_waits_for_the_booking(broker, join):
    agent = join("--simulate-gpus", "24G", "--cpus", "4")
    ana, ben = broker.client_as("ana"), broker.client_as("ben")
    booking = ana.book(gpus=1, start="10m", duration_s="1h")
    assert ben.wait(submit(ben, "true", max_wall_s=60)).state == "completed"
    agent.freeze()
    began_at = time.monotonic()
    limit_s = booking.start.timestamp() - time.time() - 7
    job = submit(ben, "true", max_wall_s=limit_s, checkpoint_grace_s=0)
    assert ben.job(job).state == "assigned"
    until(lambda: time.monotonic() > began_at + 6)
    agent.thaw()
    until(lambda: "booked by ana" in (ben.job(job).wait_reason or ""))
    assert "would now overlap booking 1" in str(ben.events(job_id=job))
    ana.cancel_booking(booking.id)
    assert ben.wait(job).state == "completed"


def test_an_idle_job_on_booked_cards_is_stopped_for_the_holder_and_for_nobody_else(broker, join):
    broker.configure("[idle]\nwarn_after_s = 1\nstop_after_s = 2\n")
    join("--simulate-gpus", "24G", "--cpus", "4")
    ana, ben = broker.client_as("ana"), broker.client_as("ben")
    unused = {"GPUDECK_SIMULATE_VRAM_GB": "1", "GPUDECK_SIMULATE_UTILIZATION": "0"}
    notebook = submit(ben, "exec sleep 170", env=unused)
    assert f"Job {notebook} (ben)" in ana.book(gpus=1, duration_s="1h").warnings[0]
    submit(ben, "true")
    until(lambda: (ben.job(notebook).idle_s or 0) > 3)
    assert ben.job(notebook).stopping is None
    assert ana.wait(submit(ana, "true")).state == "completed"
    assert ben.job(notebook).termination_reason == "idle_gpus"


def test_a_host_is_empty_when_its_maintenance_begins_and_returns_by_itself(broker, join):
    client = broker.client
    join("--simulate-gpus", "24G", "--cpus", "4")
    saver = submit(client, SAVES_AND_RESUMES, preemptible=True, checkpoint_grace_s=2)
    until(lambda: client.output(saver).tail)
    [outage] = client.drain("box", at="8s", duration_s="1h", reason="new driver").maintenance
    endless = submit(client, "true", gpus=0)
    until(lambda: client.workers()[0].drain_reason == "maintenance: new driver")
    [stopped] = client.attempts(saver)
    assert stopped.finished_at < outage.start
    assert stopped.termination_detail == "Preempted by maintenance of box."
    assert client.workers()[0].gpus[0].availability == "draining"
    until(lambda: 3500 < (client.job(endless).eta_start_p50_s or 0) <= 3600)
    broker.clock_offset_s = 3600
    assert [client.wait(job).state for job in (saver, endless)] == ["completed"] * 2
    assert not client.workers()[0].draining
