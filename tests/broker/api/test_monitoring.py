"""Config, metrics and notifications of a running broker."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpudeck import JobRequest, Refused
from gpudeck.models.worker import CardProcess
from tests.support.cli import Cli
from tests.support.notifications import receiver  # noqa: F401
from tests.support.waiting import until

REQUEST = JobRequest(cmd=["train"], project="Vision")


def test_new_settings_apply_at_once_and_a_bad_file_changes_nothing(broker):
    broker.configure("[projects.vision]\npriority = 7")
    answer = broker.client.preflight(REQUEST).validation
    assert (answer.effective["priority"], answer.effective["project"]) == (7, "vision")
    broker.configure("[projects.vision]\n\npriorty = 9")
    assert broker.client.submit(REQUEST).priority == 7
    [warning] = broker.client.health().warnings
    assert "line 3" in warning
    assert "did you mean 'priority'" in warning
    broker.configure("[projects.vision]\npriority = 9")
    assert broker.client.health().warnings == []


def test_metrics_cover_the_queue_the_cards_and_the_stages(broker):
    agent = broker.agent("a", [24, 24])
    for _ in range(4):
        broker.client.submit(JobRequest(cmd=["train"], gpus=1))
    agent.finish(1)
    families = text_string_to_metric_families(broker.http.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["gpudeck_jobs", "queued"] == values["gpudeck_jobs", "completed"] == 1
    assert (values["gpudeck_cards", "busy"], values["gpudeck_workers", "online"]) == (2, 1)
    assert values["gpudeck_stage_seconds_count", "commit"] == 4
    assert values["gpudeck_stage_seconds_count", "dispatch"] == 1
    assert values["gpudeck_queue_wait_seconds_count",] == 3
    assert values["gpudeck_scheduling_pass_seconds_count",] >= 4


def test_each_target_hears_what_it_asked_for_and_a_slow_one_delays_nothing(broker, receiver):  # noqa: F811
    url, received = receiver
    broker.configure(
        f'[notify.all]\nurl = "{url}/all"\n[notify.slow]\nurl = "{url}/slow"\n'
        f'[notify.bad]\nurl = "{url}/bad"\nonly_failures = true\nprojects = ["vision"]\n'
        'events = ["job_ended"]'
    )
    agent = broker.agent("a")
    broker.client.submit(JobRequest(cmd=["x"], name="<b>fine</b>", project="vision"))
    broker.client.submit(REQUEST)
    broker.client.submit_array(JobRequest(cmd=["member"], count=2))
    for job_id, code in ((1, 0), (2, 3), (3, 1), (4, 0)):
        agent.finish(job_id, code)
    agent.fall_silent()
    broker.advance_clock(100)
    until(lambda: "Worker a is lost" in "\n".join(received.get("/all", [])))
    heard = "\n".join(received["/all"])
    assert "Job 1 completed. <b>fine</b>" in heard
    assert "Array A3 ended" in heard
    assert "Job 3" not in heard
    [failure] = until(lambda: received.get("/bad"))
    assert failure.startswith("Job 2 failed. train")


def test_a_target_that_fails_is_named_without_its_url(broker):
    broker.configure('[notify.team]\nurl = "nonsense://secret"')
    broker.client.cancel(broker.client.submit(REQUEST).id)
    [warning] = until(lambda: broker.client.health().warnings)
    assert "[notify.team]" in warning
    assert "secret" not in warning


def test_a_person_hears_of_their_own_jobs_and_a_shared_target_of_no_command(broker, receiver):  # noqa: F811
    url, received = receiver
    broker.configure(
        f'[broker]\nprivate_jobs = true\n[limits]\nnotify_targets = ["{url}"]\n'
        f'[notify.all]\nurl = "{url}/all"'
    )
    broker.client_as("ana").set_notify_target(f"{url}/ana", only_failures=True)
    ana = broker.client_as("ana")  # a new secret keeps the target
    broker.restart()
    agent = broker.agent()
    for client, code in ((broker.client, 1), (ana, 0), (ana, 1)):
        agent.finish(client.submit(REQUEST).id, code)
    until(lambda: "Job 3 failed" in "".join(received.get("/all", [])))
    assert "train" not in "".join(received["/all"])
    [heard] = until(lambda: received.get("/ana"))
    assert heard.startswith("Job 3 failed. train (ana)")
    assert "/ana" not in broker.http.get("/events").text + str(ana.notify_target())


def test_a_person_may_name_only_the_targets_that_the_config_allows(broker, receiver, tmp_path):  # noqa: F811
    url, _ = receiver
    token = broker.client.create_token("ana").secret
    ana = broker.client_with(token)
    with pytest.raises(Refused, match="notify_targets"):
        ana.set_notify_target(f"{url}/ana")
    broker.configure(f'[limits]\nnotify_targets = ["{url}"]')
    others = [url.replace("json", "form"), url.rpartition(":")[0], f"{url}@other.invalid", ""]
    for bad in (*others, f"{url}/a?method=PUT", f"{url}/a,{url}/b", f"{url}/a {url}/b"):
        with pytest.raises(Refused, match=r"allows only|Write the URL"):
            ana.set_notify_target(bad)
    with pytest.raises(Refused, match="own admin token"):
        broker.client.set_notify_target(url)

    cli = Cli(broker.env | {"GPUDECK_TOKEN": token, "GPUDECK_HOME": tmp_path / "terminal"})
    assert f"goes to {url}/... when your jobs end" in cli.ok("notify", f"{url}/secret").out
    broker.configure("[limits]")
    assert "notify_targets" in cli.ok("notify").err
    assert "No notification URL is set" in cli.ok("notify", "--off").out


def test_use_outside_the_queue_is_notified(broker, receiver):  # noqa: F811
    url, received = receiver
    broker.configure(f'[notify.ops]\nurl = "{url}/ops"\nevents = ["outside_use"]')
    agent = broker.agent(cards=[24], listen=False)
    agent.reading.cards[0].processes = [CardProcess(pid=7, user="dee", vram_gb=10)]
    for _ in range(4):
        agent.beat()
        broker.clock_offset_s += 25
    [heard] = until(lambda: received.get("/ops"))
    assert heard.startswith("dee uses a outside the queue. The processes hold 10G")
