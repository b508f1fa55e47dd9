import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from gpudeck import JobRequest
from tests.support.waiting import until


def size(answer):
    return len(json.dumps(answer, ensure_ascii=False, separators=(",", ":")))


def test_tools_are_marked_and_submit_takes_the_apis_own_fields(ai):
    tools = ai.tools()
    reading = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
    destroying = {name for name, tool in tools.items() if tool.annotations.destructive_hint}
    assert reading == {"status", "logs", "metrics", "list", "why", "events", "workers", "bookings"}
    assert destroying == {"cancel", "preempt", "edit", "signal", "worker_delete", "booking_cancel"}
    assert tools.keys() - reading - destroying == {"submit", "rerun", "book"}

    schema = tools["submit"].input_schema
    hidden = {"snapshot", "session_id", "submitted_via", "fast_path", "literal_env"}
    hidden |= {"snapshot_root", "git_commit", "git_dirty", "local_warnings", "script", "slurm"}
    assert schema["properties"].keys() ^ JobRequest.model_fields.keys() == hidden | {
        "wait_s",
        "config",
    }
    request = {"cmd": ["a"], "requires": {"needs": ["x"]}, "sweep": [{"key": "k", "values": ["1"]}]}
    jsonschema.validate(request, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid(request | {"requires": {"x": 1}})
    assert all(tool.description and "$ref" not in str(tool.input_schema) for tool in tools.values())
    # The list is in every prompt of a model, so it gets a budget: about 4,500 tokens.
    assert size([tool.model_dump(exclude_none=True) for tool in tools.values()]) < 18_000


def test_each_call_is_one_request(ai, broker):
    agent = broker.agent("a", [24])
    broker.agent("gone").fall_silent()
    for _ in range(3):
        ai("submit", cmd=["train"], preemptible=True, host_pin="a")
    agent.finish(1, 3, "boom\n")
    agent.running(2)
    calls = [
        ("submit", {"cmd": ["train"], "dry_run": True}),
        ("submit", {"cmd": ["train"], "count": 3, "hold": True}),
        ("submit", {"cmd": ["train"], "hold": True}),
        *(("status", {"job_id": job}) for job in (1, 2, "A4")),
        *((tool, {"job_id": 2}) for tool in ("logs", "why", "rerun", "preempt", "cancel")),
        *((tool, {}) for tool in ("list", "events", "workers")),
        ("cancel", {"job_id": "A4"}),
    ]
    for tool, arguments in calls:
        ai(tool, **arguments)
        assert len(ai.requests) == 1, (tool, ai.requests)


def test_a_failed_job_comes_with_its_cause_and_its_last_lines_as_drawn(ai, broker):
    agent = broker.agent("a", [24])
    assert (
        ai("submit", cmd=["python", "a b.py"], vram_gb="8G", env={"KEY": "hidden"})["job_id"] == 1
    )
    bar = "".join(f"{n}%\r" for n in range(100_000))
    agent.finish(1, 3, f"start\n{bar}\n\x1b[31mValueError\x1b[0m\x1b]0;title\x07\n")

    answer = ai("status", job_id=1)
    assert (answer["state"], answer["exit_code"]) == ("failed", 3) and "3" in answer["cause"]
    assert answer["last_lines"] == "start\n99999%\nValueError"
    assert (answer["cmd"], answer["settings"]) == ("python 'a b.py'", {"vram_gb": 8})
    assert "hidden" not in str(answer) and "rerun" in answer["next"] and size(answer) < 700
    assert broker.client.job(1).submitted_via == "mcp"
    last = ai("logs", job_id=1, lines=2)
    assert (last["log"], last["truncated"]) == ("99999%\nValueError", True)


def test_a_wait_ends_with_the_job_or_with_its_time(ai, broker):
    agent = broker.agent()
    assert "status" in ai("submit", cmd=["slow"], wait_s=0.05)["next"]
    with ThreadPoolExecutor() as pool:
        pool.submit(agent.finish, 2, 0, "done\n")
        answer = ai("submit", cmd=["quick"], wait_s=120)
    assert (answer["state"], answer["last_lines"]) == ("completed", "done")
    assert "300" in ai.fails("status", job_id=1, wait_s=10**6)


def test_an_outage_during_a_wait_does_not_hide_the_new_id(ai, broker):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ai, "submit", cmd=["a"], wait_s=120)
        until(lambda: "/jobs/1" in ai.requests)
        broker.stop()
        assert answer.result()["job_id"] == 1 and "was interrupted" in answer.result()["next"]
    assert "gpudeck doctor" in ai.fails("list")


def test_answers_stay_small_whatever_the_queue_holds(ai, broker):
    agent = broker.agent()
    ai("submit", cmd=["echo", "x" * 100_000], name="n" * 256)
    agent.finish(1, 1, ("y" * 10_000 + "\n") * 300 + "the end\n")
    array = ai("submit", cmd=["echo", "z" * 5000, "{i}"], count=4311, hold=True)
    assert (array["job_ids"], array["count"]) == ("2-4312", 4311)

    page = ai("list")
    assert (page["showing"], page["jobs"][0]["job_id"]) == ("20 of 4,312", 4312)
    assert "offset 20" in page["next"] and ai("list", offset=20)["jobs"][0]["job_id"] == 4292
    assert ai("list", states=["failed"])["showing"] == "1 of 1"
    assert ai("list", project="none") == {"showing": "0 of 0", "jobs": []}
    log = ai("logs", job_id=1, lines=500)
    assert log["truncated"] and log["log"].endswith("more characters)\nthe end")
    assert size(log) < 17_000
    for answer in (page, ai("status", job_id=1), ai("events"), ai("cancel", job_id="A2")):
        assert size(answer) < 8000


def test_events_are_paged_both_ways(ai, broker):
    for _ in range(3):
        ai("submit", cmd=["a"])
    latest = ai("events", event="job_submitted", limit=2)
    assert (latest["showing"], [e["job_id"] for e in latest["events"]]) == ("the last 2", [2, 3])
    first = ai("events", event="job_submitted", after_id=0, limit=1)
    assert f"after_id {first['events'][0]['id']}" in first["next"]
    assert ai("events", job_id=2, since="1h")["showing"] == "1 of 1"


def test_a_dry_run_and_why_give_the_schedulers_verdicts(ai, broker):
    big = broker.agent("big", [48])
    broker.agent("small", [8])
    plan = ai("submit", cmd=["a"], vram_gb=40, dry_run=True)
    assert (plan["ok"], plan["would_use_worker"]) == (True, "big")
    assert [(h["host"], h["verdict"]) for h in plan["hosts"]] == [
        ("big", "now"),
        ("small", "never"),
    ]
    refused = ai("submit", cmd=["a"], vram_gb=9999, dry_run=True)
    assert not refused["ok"] and refused["errors"] and broker.client.jobs().total == 0

    for _ in range(2):
        ai("submit", cmd=["a"], vram_gb=40)
    big.running(1)
    why = ai("why", job_id=2)
    assert why["hosts"][0]["verdict"] == "wait" and why["hosts"][0]["cards"]


def test_workers_are_listed_by_the_page_and_shown_one_by_one(ai, broker):
    for n in range(30):
        broker.agent(f"gpu{n:02}", [80] * 8, listen=False).beat()
    page = ai("workers")
    assert (page["showing"], page["free_cards"]) == ("20 of 30", 240) and size(page) < 6000
    assert page["workers"][0]["gpus"] == "8× Test card (80G)"
    assert len(ai("workers", host="gpu07")["cards"]) == 8
    assert "did you mean" in ai.fails("workers", host="gpu7")
    assert ai("submit", cmd=["a"], gpus=9, dry_run=True)["showing_hosts"] == "10 of 30"

    assert "online" in ai.fails("worker_delete", host="gpu00")
    broker.advance_clock(3600)
    until(lambda: ai("workers", state="online")["showing"] == "0 of 0")
    assert ai("worker_delete", host="gpu00")["deleted"] and len(broker.client.workers()) == 29


def test_the_cards_of_a_drained_host_are_not_called_free(ai, broker):
    for host in ("drained", "open"):
        broker.agent(host, [24, 24], listen=False).beat()
    broker.client.drain("drained")
    page = ai("workers")
    assert page["free_cards"] == 2
    assert {row["host"]: row["free_cards"] for row in page["workers"]} == {"drained": 0, "open": 2}
    drained = ai("workers", host="drained")
    assert drained["free_gb_by_card"] == [0, 0]
    assert [card["availability"] for card in drained["cards"]] == ["drained", "drained"]


def test_a_job_shows_its_gpus_as_the_broker_resolved_them(ai, broker):
    broker.agent("a", [24, 24], listen=False).beat()
    assert ai("submit", cmd=["a"], gpus=2, hold=True)["gpus"] == "2×GPU"
    assert ai("submit", cmd=["a"], vram_gb=7, hold=True)["gpus"] == "7G"
    assert "gpus" not in ai("submit", cmd=["a"], hold=True)


def test_jobs_are_preempted_rerun_and_cancelled(ai, broker):
    agent = broker.agent("a", [24])
    ai("submit", cmd=["a", "{i}"], count=3, preemptible=True)
    agent.finish(1, 0)
    agent.finish(2, 1)
    agent.running(3)
    assert ai("status", job_id="A1")["states"] == {"completed": 1, "failed": 1, "running": 1}

    assert ai("preempt", job_id=3)["job_id"] == 3
    until(lambda: broker.client.job(3).attempt == 1)
    assert ai("rerun", job_id="A1", failed=True, changes={"hold": True})["job_ids"] == [4]
    assert ai("rerun", job_id=2, changes={"vram_gb": 99}, dry_run=True)["ok"] is False
    again = ai("rerun", job_id=2, changes={"vram_gb": 4, "hold": True})
    assert (again["job_id"], again["cmd"], again["settings"]["vram_gb"]) == (5, "a 1", 4)
    assert "wrong data" in ai("cancel", job_id=5, reason="wrong data")["cause"]
    cancelled = ai("cancel", job_id="1-4")
    assert (cancelled["job_ids"], cancelled["skipped_count"]) == ([3, 4], 2)
    assert ai("rerun", job_id=2, changes={"count": 2})["count"] == 2


def test_owner_lists_and_cancels_one_persons_jobs(ai, broker):
    ana, bo = (ai.with_token(broker.client.create_token(name).secret) for name in ("ana", "bo"))
    for person in (ana, bo, ana, ana):
        person("submit", cmd=["train"], force=True)
    assert [job["job_id"] for job in bo("list", owner="ana")["jobs"]] == [4, 3, 1]
    assert "Only ana or an admin" in bo.fails("cancel", owner="ana")
    assert "give it, or owner" in ai.fails("cancel")
    assert ai("cancel", owner="ana", job_id="1-2")["job_ids"] == [1]
    assert ai("cancel", owner="ana", reason="left the lab")["job_ids"] == [3, 4]
    assert "left the lab" in broker.client.job(4).termination_detail
    assert broker.client.job(2).state == "queued"


def test_an_error_says_what_to_do_next(ai, broker):
    broker.agent("gpu1").missing.add("/data")
    viewer = ai.with_token(broker.client.create_token("eyes", "viewer").secret)
    assert "did you mean 'vram_gb'" in ai.fails("submit", cmd=["a"], vram=4)
    assert "give a list of words" in ai.fails("submit", cmd="echo hi")
    assert '"cwd": null' in ai.fails("submit", cmd=["a"], cwd="/data")
    assert "Call list" in ai.fails("status", job_id=99)
    assert "call list" in ai.fails("status", job_id="1-9")
    assert "not true or false" in ai.fails("cancel", job_id=True)
    assert "did you mean 'status'" in ai.fails("stats")
    assert "gpudeck login" in ai.with_token("wrong").fails("list")
    assert "ask the user" in viewer.fails("submit", cmd=["a"])
    assert "not a time" in ai.fails("events", since="soon")
    assert viewer("list")["showing"] == "0 of 0"


def test_a_long_run_is_extended_signalled_and_resumed(ai, broker):
    agent = broker.agent("a", features=["warn_signal"])
    ai("submit", cmd=["train"], max_wall_s=60, warn_signal="usr1", max_timeout_retries=2)
    assert agent.running(1).warn_signal == "USR1"
    assert ai("edit", job_id=1, changes={"max_wall_s": "1h"})["settings"]["max_wall_s"] == 3600
    ai("signal", job_id=1, signal="USR2")
    assert [name for _, name in agent.signals.values()] == ["USR2"]
    agent.finish(1, 1, checkpointed=True, checkpoint_dir="/saved")
    assert ai("status", job_id=1)["checkpoint_dir"] == "/saved"
    assert ai("rerun", job_id=1, resume=True)["resumed_from"] == 1
