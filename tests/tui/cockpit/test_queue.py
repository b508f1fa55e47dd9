"""The header and the queue, by keys, against a real broker."""

import re

import pytest

from gpudeck_tui.feed import polling
from tests.support.cockpit import open_cockpit


def ids_listed(seat):
    return re.findall(r"^│[ ◆]+(A?\d+) ", seat.pane("#queue"), re.MULTILINE)


async def lists(seat, *ids):
    await seat.until(lambda: ids_listed(seat) == [str(id) for id in ids], f"the rows {ids}")


async def test_from_an_empty_screen_to_a_job_whose_output_shows_and_that_is_cancelled(broker):
    async with open_cockpit(broker, size=(80, 24)) as seat:
        await seat.sees("No jobs yet", "Press n to submit", "No worker has joined yet", "● live")
        agent = broker.agent("atlas", [24])
        await seat.burst("n", "python xy.py", "ctrl+s")
        await seat.sees("Submitted job 1")
        assert agent.running(1).cmd == ["python", "xy.py"]
        agent.write(1, "first light\n")
        await seat.sees("first light", "1 running")
        await seat.burst("xy")
        await seat.sees("⊘ cancelled")
    assert broker.client.job(1).state == "cancelled"


async def test_a_row_tells_where_a_job_runs_how_far_it_is_and_why_another_waits(
    broker, agent, submit
):
    running, waiting = submit("train", gpus=2, name="big"), submit("eval", gpus=1)
    agent.use(running, progress=0.4, remaining_s=1200)
    async with open_cockpit(broker, size=(200, 30)) as seat:
        await seat.sees("40%", broker.client.job(waiting).wait_reason, "0 free  2 busy")
        assert re.search(r"big .* ● running +2×GPU +atlas:0,1 .* in 20m", seat.line_with("40%"))
        await seat.until(lambda: "in 20m" in seat.line_with("eval"), "the start ETA")
        await seat.press("T")
        await seat.until(lambda: re.search(r"~.*\d\d:\d\d", seat.line_with("eval")))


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
    async with open_cockpit(broker, size=(200, 30)) as seat:
        await seat.until(lambda: re.search(rf"train .* held +{shown} ", seat.pane("#queue")), shown)


async def test_an_array_folds_into_a_row_with_a_tally_and_speaks_once(broker, agent, submit):
    submit("tune", "--lr={lr}", gpus=1, sweep=[{"key": "lr", "values": ["1", "2", "3"]}])
    async with open_cockpit(broker) as seat:
        agent.finish(1, 1)
        await seat.sees("▸ tune --lr=*", "✗1", "●2", "1/3")
        await lists(seat, "A1")
        await seat.press("enter")
        await lists(seat, "A1", 2, 3, 1)
        await seat.press("j", "left")
        await lists(seat, "A1")
        agent.finish(2)
        agent.finish(3)
        await seat.sees("Array A1 ended", "2 completed, 1 failed")
        assert "Job 1 failed" not in seat.text()


async def test_filter_sort_and_mouse(broker, submit):
    zoe = broker.client_as("zoe")
    submit("b", "--lr=1"), submit("a", "--lr=2", client=zoe), submit("c", client=zoe, hold=True)
    async with open_cockpit(broker) as seat:
        await seat.burst("/owner:zo lr=")
        await lists(seat, 2)
        await seat.burst("x")
        await seat.sees("No job matches")
        await seat.press("escape")
        await lists(seat, 1, 2, 3)
        await seat.press("m")
        await lists(seat, 1)
        await seat.press("escape", "s")
        await lists(seat, 3, 2, 1)
        await seat.click("NAME")
        await lists(seat, 2, 1, 3)
        await seat.press("S")
        await lists(seat, 3, 1, 2)
        await seat.click("b --lr=1")
        await seat.sees("2 of 3")
        await seat.click("1 held")
        await lists(seat, 3)


async def test_history_pages_in_at_the_end_and_for_a_filter(broker, submit, monkeypatch):
    monkeypatch.setattr(polling, "PAGE_SIZE", 4)
    submit("oldest", client=broker.client_as("zoe"))
    for number in range(11):
        submit(f"job{number}")
    broker.client.bulk("cancel", ["1-12"])
    monkeypatch.setattr("gpudeck_broker.service.stream.RECENT_JOBS", 1)
    async with open_cockpit(broker) as seat:
        await seat.sees("1 of 4", "for older jobs")
        await seat.press("G")
        await seat.sees("of 8")
        assert "oldest" not in seat.text()
        await seat.burst("/owner:zoe", "enter")
        await lists(seat, 1)


async def test_brackets_and_control_codes_in_users_text_stay_text(broker, agent, submit):
    job = submit("ls", "[b x", "[/data]", name="[/ \x1b[2J")
    agent.write(job, "[/] [bold red]log \x1b]0;title\x07\n")
    async with open_cockpit(broker, size=(160, 40)) as seat:
        await seat.sees("[/ \\x1b[2J", "ls '[b x' '[/data]'", "[/] [bold red]log")
        await seat.burst("/[/", "enter", "x")
        await seat.sees("Cancel job 1?")
        await seat.press("n")
        agent.finish(job, 1, reason="start_failed", detail="no [/data] [b here")
        await seat.sees("Job 1 failed", "no [/data] [b here", "/[/")
        assert "\x1b" not in seat.text()


async def test_the_last_data_stays_while_the_broker_is_away(broker, agent, submit):
    job = submit("train")
    agent.write(job, "before\n")
    async with open_cockpit(broker) as seat:
        await seat.sees("before", "● live")
        broker.stop()
        await seat.sees("reconnecting, data", "train", "before")
        broker.start()
        submit("later")
        agent.write(job, "after\n")
        await seat.sees("● live", "later", "after")
        assert seat.text().count("before") == 1


async def test_a_wrong_token_is_said_plainly(broker):
    async with open_cockpit(broker, token="wrong") as seat:
        await seat.sees("✗ refused", "token")
        assert "new job" not in seat.text()


async def test_a_long_queue_is_filtered_in_the_background_and_no_key_hits_the_wrong_job(
    broker, submit
):
    submit("other")
    submit("member", "n={i}", count=2000, hold=True)
    async with open_cockpit(broker) as seat:
        await seat.sees("2,000 held")
        await seat.burst("/n=1999", "enter", "p")
        await lists(seat, "A2", 2001)
        await seat.press("p")
        await seat.sees("Released job 2001")
    assert not broker.client.job(1).held
