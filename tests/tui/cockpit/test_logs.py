"""The log panes, by keys, against a real broker."""

import pytest

from gpudeck_tui.logs.buffer import MAX_BYTES
from gpudeck_tui.logs.pane import LogPane
from tests.support.cockpit import open_cockpit


def numbered(start, stop):
    return "".join(f"line {n:07} {'.' * 20}\n" for n in range(start, stop))


def buffer_of(cockpit):
    return cockpit.app.screen.query_one(LogPane)._reader.buffer


async def test_output_is_drawn_as_a_terminal_would_as_it_comes(broker, agent, submit):
    job = submit("train")
    agent.write(job, b"real line\n" + b"".join(b"\r%d%%" % n for n in range(100_000)))
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("real line", "99999%")
        for data in (b"\r\x1b[32mdone\x1b[0m\none\r", b"\ntwo\r\n\xc3", b"\xa9\xff\n"):
            agent.write(job, data)
        await cockpit.wait_for_text("é�")
        rows = [line.strip("│ ") for line in cockpit.pane("#logs").splitlines()[1:6]]
        assert rows == ["real line", "done", "one", "two", "é�"]
        x, y = cockpit.app.screen.query_one(LogPane).region.offset
        green = cockpit.app.screen.get_style_at(x + 2, y + 2).color.get_truecolor()
        assert green.green > green.red + 30


async def test_the_log_follows_the_cursor_and_pinned_ones_stay(broker, agent, submit):
    for name in ("alpha", "beta"):
        agent.write(submit("run"), f"from {name}\n")
    submit("waits", hold=True)
    async with open_cockpit(broker, size=(160, 40)) as cockpit:
        await cockpit.wait_for_text("from alpha")
        await cockpit.send_at_once("LjLj")
        await cockpit.wait_for_text("from alpha", "from beta", "The job has not started")
        assert "from beta" in cockpit.line_with("from alpha")
        await cockpit.send_at_once("4L")
        await cockpit.wait_for_no_text("from alpha")
        await cockpit.wait_for_text("4 Pinned  job 2")


async def test_scrolling_pauses_and_any_part_of_a_long_log_can_be_reached(broker, agent, submit):
    job = submit("train")
    agent.write(job, numbered(0, 60_000))
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("line 0059999", "following")
        await cockpit.send_at_once("lk")
        await cockpit.wait_for_text("paused")
        agent.write(job, numbered(60_000, 60_100))
        await cockpit.wait_until(lambda: buffer_of(cockpit).end == len(numbered(0, 60_100)))
        assert "line 0059998" in cockpit.text() and "line 0060000" not in cockpit.text()
        await cockpit.press("g")
        await cockpit.wait_for_text("line 0000000")
        await cockpit.send_at_once("/LINE 003000", "enter")
        await cockpit.wait_for_text("line 0030000")
        await cockpit.send_at_once("/7777 ", "enter")
        await cockpit.wait_for_text("line 0037777")
        for key, found in (("n", 47777), ("n", 57777), ("n", 7777), ("N", 57777)):
            await cockpit.press(key)
            await cockpit.wait_for_text(f"line {found:07}")
        await cockpit.send_at_once("/absent", "enter")
        await cockpit.wait_for_text("'absent' is not in this log")
        await cockpit.press("G")
        await cockpit.wait_for_text("line 0060099", "following")


async def test_wrap_copy_and_attempts(broker, agent, submit):
    job = submit("flaky", max_retries=1, retry_delay_s=0)
    agent.write(job, "first try " + "-" * 90 + " the end\n\x1b[1msecond\x1b[0m\nthird\n")
    async with open_cockpit(broker, size=(80, 40)) as cockpit:
        await cockpit.wait_for_text("first try")
        assert "the end" not in cockpit.text()
        await cockpit.send_at_once("3wy")
        await cockpit.wait_for_text("the end", "Copied 3 lines")
        assert cockpit.app.clipboard.endswith("- the end\nsecond\nthird")
        await cockpit.pilot.mouse_down(LogPane, (4, 4))
        await cockpit.pilot.hover(LogPane, (4, 3))
        await cockpit.pilot.mouse_up(LogPane, (4, 3))
        await cockpit.wait_until(lambda: cockpit.app.clipboard == "second\nthird")
        agent.finish(job, 1)
        agent.write(job, "another go\n")
        await cockpit.wait_for_text("another go", "attempt 1")
        await cockpit.press("[")
        await cockpit.wait_for_text("first try", "attempt 0")
        await cockpit.press("]")
        await cockpit.wait_for_text("another go")


@pytest.mark.slow
@pytest.mark.parametrize("size", [50 * 2**20, 2 * 2**30], ids=["one 50 MB line", "2 GB"])
async def test_the_tail_of_a_vast_log_shows_and_little_of_it_is_held(broker, agent, submit, size):
    job = submit("flood")
    agent.write(job, "start")
    (path,) = broker.home.broker_dir.rglob(f"{agent.running(job).key}.log")
    with path.open("ab") as log:
        log.truncate(size)
        log.write(b"x" * 100_000 + b"\nthe very end\n")
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("the very end", "…xxxx")
        buffer = buffer_of(cockpit)
        assert sum(len(buffer.raw(row)) for row in range(buffer.first, buffer.stop)) < MAX_BYTES


async def test_the_job_screen_opens_the_log_and_paging_up_skips_no_line(broker, agent, submit):
    agent.finish(submit("train"), output="".join(f"{n:04} {'.' * 995}\n" for n in range(200)))
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.wait_for_text("0199")
        await cockpit.send_at_once("enter", "l")
        await cockpit.wait_for_text("Log  job 1", "0179 ")
        for top in range(160, 0, -19):
            await cockpit.wait_until(
                lambda top=top: buffer_of(cockpit).offset_of(buffer_of(cockpit).first) < top * 1001
            )
            await cockpit.press("pageup")
            await cockpit.wait_for_text(*(f"{n:04} ." for n in range(top, top + 21)))
