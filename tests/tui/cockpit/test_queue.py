"""The header and the queue, by keys, against a real broker."""

import re

import pytest

from gpudeck import JobRequest
from gpudeck_broker.core.cluster import RECENT_JOBS
from gpudeck_tui.feed import polling
from tests.support.cockpit import open_cockpit


def ids_listed(cockpit):
    return re.findall(r"^│[ ◆]+(A?\d+) ", cockpit.pane("#queue"), re.MULTILINE)


async def lists(cockpit, *ids):
    await cockpit.wait_until(
        lambda: ids_listed(cockpit) == [str(id) for id in ids], f"the rows {ids}"
    )


async def test_from_an_empty_screen_to_a_job_whose_output_shows_and_that_is_cancelled(broker):
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.wait_for_text(
            "No jobs yet", "Press n to submit", "No worker has joined yet", "● live"
        )
        agent = broker.agent("atlas", [24])
        await cockpit.send_at_once("n", "python xy.py", "ctrl+s")
        await cockpit.wait_for_text("Submitted job 1")
        assert agent.running(1).cmd == ["python", "xy.py"]
        agent.write(1, "first light\n")
        await cockpit.wait_for_text("first light", "1 running")
        await cockpit.send_at_once("xy")
        await cockpit.wait_for_text("⊘ cancelled")
    assert broker.client.job(1).state == "cancelled"


async def test_a_row_tells_where_a_job_runs_how_far_it_is_and_why_another_waits(
    broker, agent, submit
):
    running, waiting = submit("train", gpus=2, name="big"), submit("eval", gpus=1)
    agent.use(running, progress=0.4, remaining_s=1200)
    async with open_cockpit(broker, size=(200, 30)) as cockpit:
        await cockpit.wait_for_text("40%", broker.client.job(waiting).wait_reason, "0 free  2 busy")
        assert re.search(r"big .* ● running +2×GPU +atlas:0,1 .* in 20m", cockpit.line_with("40%"))
        await cockpit.wait_until(lambda: "in 20m" in cockpit.line_with("eval"), "the start ETA")
        await cockpit.press("T")
        await cockpit.wait_until(lambda: re.search(r"~.*\d\d:\d\d", cockpit.line_with("eval")))


@pytest.mark.parametrize(
    ("request_fields", "shown"),
    [
        ({"requires": {"gpu": True}}, "1×GPU"),
        ({"exclusive": True}, "1×GPU"),
        ({"vram_gb": 8}, "8G"),
        ({"cpus": 2}, "2 CPU"),
    ],
    ids=str,
)
async def test_a_row_shows_the_resources_that_the_broker_resolved(
    broker, agent, submit, request_fields, shown
):
    submit("train", hold=True, **request_fields)
    async with open_cockpit(broker, size=(200, 30)) as cockpit:
        await cockpit.wait_until(
            lambda: re.search(rf"train .* held +{shown} ", cockpit.pane("#queue")), shown
        )


async def test_an_array_folds_into_a_row_with_state_counts_and_gets_one_toast(
    broker, agent, submit
):
    submit("tune", "--lr={lr}", gpus=1, sweep=[{"key": "lr", "values": ["1", "2", "3"]}])
    async with open_cockpit(broker) as cockpit:
        agent.finish(1, 1)
        await cockpit.wait_for_text("▸ tune --lr=*", "✗1", "●2", "1/3")
        await lists(cockpit, "A1")
        await cockpit.press("right")
        await lists(cockpit, "A1", 2, 3, 1)
        await cockpit.press("j", "left")
        await lists(cockpit, "A1")
        agent.finish(2)
        agent.finish(3)
        await cockpit.wait_for_text("Array A1 ended", "2 completed, 1 failed")
        assert "Job 1 failed" not in cockpit.text()


async def test_filter_sort_and_mouse(broker, submit):
    zoe = broker.client_as("zoe")
    submit("b", "--lr=1"), submit("a", "--lr=2", client=zoe), submit("c", client=zoe, hold=True)
    async with open_cockpit(broker) as cockpit:
        await cockpit.send_at_once("/owner:zo lr=")
        await lists(cockpit, 2)
        await cockpit.send_at_once("x")
        await cockpit.wait_for_text("No job matches")
        await cockpit.press("escape")
        await lists(cockpit, 1, 2, 3)
        await cockpit.press("m")
        await lists(cockpit, 1)
        await cockpit.press("escape", "s")
        await lists(cockpit, 3, 2, 1)
        await cockpit.click("NAME")
        await lists(cockpit, 2, 1, 3)
        await cockpit.press("S")
        await lists(cockpit, 3, 1, 2)
        await cockpit.click("b --lr=1")
        await cockpit.wait_for_text("2 of 3")
        await cockpit.click("1 held")
        await lists(cockpit, 3)


async def test_history_pages_in_at_the_end_and_for_a_filter(broker, submit, monkeypatch):
    monkeypatch.setattr(polling, "PAGE_SIZE", 4)
    submit("oldest", client=broker.client_as("zoe"))
    for number in range(11):
        submit(f"job{number}")
    broker.client.bulk("cancel", ["1-12"])
    monkeypatch.setattr("gpudeck_broker.service.stream.RECENT_JOBS", 1)
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("1 of 4", "for older jobs")
        await cockpit.press("G")
        await cockpit.wait_for_text("of 8")
        assert "oldest" not in cockpit.text()
        await cockpit.send_at_once("/owner:zoe", "enter")
        await lists(cockpit, 1)


async def test_brackets_and_control_codes_in_users_text_stay_text(broker, agent, submit):
    job = submit("ls", "[b x", "[/data]", name="[/ \x1b[2J")
    agent.write(job, "[/] [bold red]log \x1b]0;title\x07\n")
    async with open_cockpit(broker, size=(160, 40)) as cockpit:
        await cockpit.wait_for_text("[/ \\x1b[2J", "ls '[b x' '[/data]'", "[/] [bold red]log")
        await cockpit.send_at_once("/[/", "enter", "x")
        await cockpit.wait_for_text("Cancel job 1?")
        await cockpit.press("n")
        agent.finish(job, 1, reason="start_failed", detail="no [/data] [b here")
        await cockpit.wait_for_text("Job 1 failed", "no [/data] [b here", "/[/")
        assert "\x1b" not in cockpit.text()


async def test_the_last_data_stays_while_the_broker_is_away(broker, agent, submit):
    job = submit("train")
    agent.write(job, "before\n")
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("before", "● live")
        broker.stop()
        await cockpit.wait_for_text("reconnecting, data", "train", "before")
        broker.start()
        submit("later")
        agent.write(job, "after\n")
        await cockpit.wait_for_text("● live", "later", "after")
        assert cockpit.text().count("before") == 1


async def test_a_wrong_token_is_said_plainly(broker):
    async with open_cockpit(broker, token="wrong") as cockpit:
        await cockpit.wait_for_text("✗ refused", "token")
        assert "new job" not in cockpit.text()


async def test_a_long_queue_is_filtered_in_the_background_and_no_key_hits_the_wrong_job(
    broker, submit
):
    submit("other")
    submit("member", "n={i}", count=2000, hold=True)
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("2,000 held")
        await cockpit.send_at_once("/n=1999", "enter", "p")
        await lists(cockpit, "A2", 2001)
        await cockpit.press("p")
        await cockpit.wait_for_text("Released job 2001")
    assert not broker.client.job(1).held


async def test_one_key_pages_past_a_folded_array_to_the_next_line(broker, submit):
    submit("oldest")
    broker.client.submit_array(JobRequest(cmd=["t"], count=RECENT_JOBS + 500))
    broker.client.bulk("cancel", ["1"])
    broker.client.bulk("cancel", ["A2"])
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("A2", "for older jobs")
        assert "oldest" not in cockpit.text()
        await cockpit.press("down")
        await cockpit.wait_for_text("oldest")


async def test_asking_why_an_array_waits_explains_a_member_that_waits(broker):
    agent = broker.agent("atlas", [24])
    broker.client.submit_array(JobRequest(cmd=["t"], count=2, gpus=1))
    agent.running(1)
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("A1", "1 running")
        await cockpit.press("e")
        await cockpit.wait_for_text("Job 2", "needs 1 whole GPU")
