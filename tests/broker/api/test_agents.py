"""The broker's side of the agent protocol, when messages are lost, late or doubled."""

import base64
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpudeck import JobRequest, Refused
from gpudeck.models.agent import AttemptReport, Claim, Report
from gpudeck_broker.service.agents import heartbeat_interval_s, staggered_delay_s
from tests.support.waiting import until


def submit(broker, **fields):
    """With an image the program is not looked for, so a silent agent causes no wait."""
    return broker.client.submit(JobRequest(cmd=["train"], image="any", **fields))


def manual_agent(broker, name="a", cards=(), **options):
    agent = broker.agent(name, cards, listen=False, runtimes=["podman"], **options)
    agent.beat().raise_for_status()
    return agent


def state_of(broker, host):
    return next(worker.state for worker in broker.client.workers() if worker.host == host)


def raw_report(agent, serial, **fields):
    body = Report(**agent.identity, serial=serial, **fields).model_dump_json()
    return agent.http.post("/agent/v1/next-job", content=body)


def test_a_lost_order_is_given_again_under_the_same_key(broker):
    agent = manual_agent(broker)
    submit(broker)
    lost = raw_report(agent, 0).json()["start"]
    broker.restart()
    assert [order.key for order in agent.report().start] == [lost[0]["key"]]


def test_a_report_that_comes_late_is_ignored(broker):
    agent = manual_agent(broker)
    job = submit(broker)
    agent.report()
    agent.report()
    assert raw_report(agent, 1).json()["start"] == []
    assert broker.client.job(job.id).state == "running"


def test_a_newer_report_releases_the_older(broker):
    agent = manual_agent(broker)
    with ThreadPoolExecutor() as pool:
        older = pool.submit(raw_report, agent, 1, wait_s=60)
        until(lambda: raw_report(agent, 2) and older.done())
    assert older.result().json()["start"] == []


def test_an_end_is_taken_only_with_the_whole_log(broker):
    agent = manual_agent(broker)
    job = submit(broker)
    [order] = agent.report().start
    agent.end(order.key, exit_code=3, log_size=10, log_tail=base64.b64encode(b"6789").decode())
    assert agent.report().resend == {order.key: 0}
    assert broker.client.job(job.id).state == "running"
    agent.http.put(f"/agent/v1/log/{order.key}?offset=0", content=b"01234567")
    assert agent.report().forget == [order.key]
    assert broker.client.job(job.id).exit_code == 3
    assert broker.http.get("/jobs/1/log").content == b"0123456789"


def test_a_silent_worker_keeps_its_jobs_and_a_late_result_is_taken(broker):
    agent = manual_agent(broker, cards=[24])
    job, waiting = submit(broker, gpus=1), submit(broker, gpus=1)
    key = agent.report().start[0].key
    agent.report()
    broker.advance_clock(3600)
    until(lambda: state_of(broker, "a") == "offline")
    assert broker.client.job(job.id).unreachable
    assert broker.client.job(waiting.id).state == "queued"
    agent.end(key, exit_code=0)
    assert agent.report().start[0].job_id == waiting.id
    assert broker.client.job(job.id).state == "completed"


def test_time_that_the_broker_slept_through_is_not_silence(broker):
    agent = manual_agent(broker)
    job = submit(broker)
    agent.report(), agent.report()
    broker.stop()
    broker.clock_offset_s += 30 * 86400
    broker.start()
    awake_s = broker.service.sessions.awake_s
    until(lambda: broker.service.sessions.awake_s > awake_s + 1)
    assert broker.client.job(job.id).state == "running"


def test_after_long_silence_only_an_idempotent_job_runs_again(broker):
    agent = manual_agent(broker)
    plain, safe = submit(broker), submit(broker, requires={"idempotent": True})
    agent.report(), agent.report()
    broker.advance_clock(2 * 86400)
    assert broker.client.wait(plain.id).state == "orphaned"
    assert manual_agent(broker, "b").report().start[0].job_id == safe.id
    [stop] = agent.report().stop
    assert (stop.key.partition(".")[0], stop.reason) == (str(safe.id), "superseded")


def test_a_job_that_no_agent_was_told_of_goes_elsewhere(broker):
    manual_agent(broker, "a")
    job = submit(broker)
    broker.advance_clock(20)
    until(lambda: broker.client.job(job.id).state == "queued")
    assert manual_agent(broker, "b").report().start[0].job_id == job.id


def test_a_drained_and_empty_worker_is_deleted_as_soon_as_its_agent_has_gone(broker):
    agent = manual_agent(broker)
    submit(broker)
    key = agent.report().start[0].key
    broker.client.drain("a")
    with pytest.raises(Refused, match="online"):
        broker.client.delete_worker("a")
    agent.end(key, exit_code=0)
    agent.report()
    broker.client.delete_worker("a")
    assert broker.client.workers() == []


def test_a_deleted_worker_may_still_bring_its_result(broker):
    agent = manual_agent(broker)
    job = submit(broker)
    key = agent.report().start[0].key
    agent.report()
    with pytest.raises(Refused, match="online"):
        broker.client.delete_worker("a")
    broker.advance_clock(20)
    until(lambda: state_of(broker, "a") == "stale")
    broker.client.delete_worker("a")
    assert (broker.client.workers(), broker.client.job(job.id).state) == ([], "orphaned")
    agent.end(key, exit_code=0, log_size=2, log_tail=base64.b64encode(b"ok").decode())
    assert agent.report().forget == [key]
    assert broker.client.attempts(job.id)[0].exit_code == 0
    assert broker.http.get("/jobs/1/log").content == b"ok"


@pytest.mark.parametrize("agent_id", ["another", None], ids=["same name", "copied folder"])
def test_a_second_agent_of_one_name_is_rejected_and_shown(broker, agent_id):
    first = broker.agent("a", runtimes=["podman"])
    job = submit(broker)
    first.running(job.id)
    until(lambda: broker.service.sessions._by_host["a"].is_listening)
    response = broker.agent("a", listen=False, agent_id=agent_id).beat()
    assert response.status_code == 409
    assert "turned away" in broker.client.health().warnings[0]
    first.finish(job.id)
    assert "turned away" in broker.client.workers()[0].warnings[0]
    assert broker.client.job(job.id).state == "completed"


@pytest.mark.parametrize("body", [{}, {"facts": None}], ids=["same shape", "another shape"])
def test_another_protocol_is_told_to_upgrade(broker, body):
    agent = broker.agent("a", listen=False)
    beat = {**agent.identity, "clock": 0, "facts": agent.facts.model_dump(), "reading": {}}
    response = agent.http.post("/agent/v1/heartbeat", json=beat | body | {"protocol": 99})
    assert response.status_code == 426
    assert "upgrade" in response.json()["detail"]


def test_an_attempt_of_a_replaced_database_keeps_its_card(broker):
    agent = manual_agent(broker, cards=[24])
    claim = Claim(gpus=1, cards=["GPU-a-0"], gpu_indices=[0], exclusive=True)
    agent.held["1.0.abc"] = AttemptReport(key="1.0.abc", claim=claim, started_ago_s=5)
    orders = agent.report()
    assert (orders.ignore, orders.stop) == (["1.0.abc"], [])
    assert "replaced" in broker.client.workers()[0].warnings[0]
    job = submit(broker, gpus=1)
    assert job.state == "queued"
    agent.end("1.0.abc", exit_code=0)
    orders = agent.report()
    assert (orders.start[0].job_id, orders.forget) == (job.id, [])


def test_a_wrong_clock_is_only_a_warning(broker):
    manual_agent(broker).beat(clock=0)
    assert "behind" in broker.client.workers()[0].warnings[0]


def test_a_job_over_its_share_is_flagged_and_its_samples_are_kept(broker):
    agent = broker.agent("a", [24], runtimes=["podman"])
    job = submit(broker, vram_gb=4)
    agent.use(job.id, vram_gb=9, gpu_percent=80, progress=0.25, remaining_s=30)
    seen = broker.client.job(job.id)
    assert "more VRAM" in seen.warning
    assert seen.progress == 0.25
    agent.finish(job.id)
    broker.restart()
    assert {sample.vram_gb for sample in broker.client.job_samples(job.id)} == {9}
    assert broker.client.attempts(job.id)[0].peak_vram_gb == 9
    assert broker.client.worker_samples("a")
    assert broker.client.usage()[0].attempts == 1


def test_a_plot_goes_on_across_a_restart(broker):
    agent = broker.agent("a", [24], runtimes=["podman"])
    job = submit(broker, gpus=1)
    agent.use(job.id, vram_gb=3)
    broker.restart()
    agent.use(job.id, vram_gb=5)
    agent.finish(job.id)
    broker.restart()
    assert {sample.vram_gb for sample in broker.client.job_samples(job.id)} == {3, 5}


def test_a_card_that_is_held_and_unused_is_flagged(broker):
    agent = broker.agent("a", [{"total_gb": 24, "utilization": 0}], runtimes=["podman"])
    agent.use(submit(broker, gpus=1).id)
    assert broker.client.workers()[0].gpus[0].idle_s is None
    broker.clock_offset_s += 400
    agent.beat()
    assert broker.client.workers()[0].gpus[0].idle_s >= 400


@pytest.mark.parametrize("odd", [{"cwd": ""}, {"cmd": ["python", "-c", "x" * 200_000]}])
def test_a_process_that_no_request_could_describe_is_adopted(broker, odd):
    agent = manual_agent(broker)
    with ThreadPoolExecutor() as pool:
        adopting = pool.submit(broker.client.adopt, "a", 4242)
        [probe] = raw_report(agent, 1, wait_s=60).json()["probes"]
        found = {"id": probe["id"], "process": {"cmd": ["python"]} | odd}
        raw_report(agent, 2, probe_results=[found])
    assert adopting.result().cmd[0] == "python"


def test_a_fetch_goes_to_the_last_host_and_its_order_is_repeated_if_lost(broker):
    agent = manual_agent(broker)
    job = submit(broker, max_retries=1, retry_delay_s=3600)
    agent.end(agent.report().start[0].key, exit_code=1)
    agent.report()
    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(broker.http.get, f"/jobs/{job.id}/files")
        until(lambda: agent.report(wait_s=1).fetches or fetching.done())
        assert not fetching.done()
        [order] = until(lambda: agent.report().fetches)
        agent.http.put(f"/agent/v1/fetch/{order.id}", content=b"a tar")
    assert fetching.result().content == b"a tar"


def test_a_job_that_has_found_a_worker_no_longer_warns_that_there_is_none(broker):
    job = submit(broker)
    assert "No worker" in job.warning
    manual_agent(broker)
    assert broker.client.job(job.id).warning is None


def test_an_unreachable_job_is_among_those_with_a_warning(broker):
    agent = manual_agent(broker)
    ended, running = submit(broker), submit(broker)
    agent.end(agent.report().start[0].key, exit_code=0)
    agent.report()
    assert broker.client.job(ended.id).state == "completed"
    assert broker.client.jobs(warnings_only=True).jobs == []
    broker.advance_clock(20)
    until(lambda: state_of(broker, "a") == "stale")
    assert [job.id for job in broker.client.jobs(warnings_only=True).jobs] == [running.id]


def test_simultaneous_heartbeats_spread_out_and_then_keep_their_slots():
    pauses = {f"gpu{n}": staggered_delay_s(f"gpu{n}", 7, 1000) for n in range(500)}
    assert max(pauses.values()) <= 7
    assert max(Counter(map(int, pauses.values())).values()) < 100
    for host, pause_s in pauses.items():
        assert pause_s == 7 or staggered_delay_s(host, 7, 1000.1 + pause_s) == pytest.approx(6.9)


@pytest.mark.parametrize("stale_after_s", [3, 15, 120])
def test_a_larger_fleet_sends_heartbeats_less_often_and_may_still_lose_one(stale_after_s):
    intervals = [heartbeat_interval_s(hosts, stale_after_s) for hosts in (1, 50, 500, 50_000)]
    assert intervals == sorted(intervals)
    assert intervals[0] < intervals[-1] < stale_after_s / 2


def test_a_transfer_is_refused_with_the_cause_if_its_source_cannot_measure_the_files(broker):
    source = broker.agent("a", features=["input_from"])
    source.measure_refusal = "The host cannot answer: Input/output error."
    parent = broker.client.submit(JobRequest(cmd=["train"]))
    source.finish(parent.id, wrote_files=True)
    target = manual_agent(broker, "b", features=["input_from"])
    submit(broker, host_pin="b", input_from=parent.id)
    [order] = until(lambda: raw_report(target, 1).json()["start"])
    response = target.http.get(f"/agent/v1/input/{order['key']}", params={"job_id": parent.id})
    assert response.is_client_error
    assert response.json()["detail"].endswith(f"from a. {source.measure_refusal}")
