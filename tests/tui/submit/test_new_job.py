import asyncio

import pytest
from textual import events

from gpudeck import JobRequest
from gpudeck_tui.submit.fields import FORM_OPTIONS
from gpudeck_tui.submit.widgets import _LABEL_WIDTH, FieldRow
from tests.support.cockpit import open_cockpit
from tests.support.form import fill, open_form, paste, submit

SMALL = (80, 24)


async def test_a_command_typed_at_80x24_runs_as_it_would_in_this_shell(broker, here, monkeypatch):
    monkeypatch.setenv("FOO", "bar")
    agent = broker.agent("atlas", [24, 24])
    async with open_cockpit(broker, size=SMALL) as seat:
        await open_form(seat)
        await seat.sees("Type a command")
        await paste(seat, "printf '%s|' 'a b' '$HOME' ''")
        await seat.press("tab", "enter", "G", "home")
        await seat.sees("│ ✗ 'G' is not a size", "$ …")
        await seat.press("7")
        await seat.sees("Starts now on atlas:0", "$ gpudeck submit --vram 7G -- printf '%s|'")
        await seat.press("ctrl+y")
        assert seat.app.clipboard == "gpudeck submit --vram 7G -- printf '%s|' 'a b' '$HOME' ''"
        await submit(seat)
    order = agent.running(1)
    assert (order.cmd, order.cwd) == (["printf", "%s|", "a b", "$HOME", ""], str(here))
    assert (order.env["FOO"], broker.client.job(1).vram_gb) == ("bar", 7)


@pytest.mark.slow
async def test_the_preflight_follows_the_queue_and_says_why_each_host_cannot(broker):
    agent = broker.agent("atlas", [24])
    broker.agent("tiny", [8])
    agent.running(broker.client.submit(JobRequest(cmd=["hog"], vram_gb=20)).id)
    async with open_cockpit(broker) as seat:
        await open_form(seat)
        await fill(seat, "train", vram_gb="16G")
        await seat.sees("○ Waits", "Hosts: 1 wait, 1 never", "✗ tiny")
        agent.finish(1)
        await seat.sees("Starts now on atlas:0")


async def test_a_refused_submit_shows_every_fault_at_its_field_and_keeps_the_text(broker, here):
    broker.agent("atlas", [24]).missing = {"nosuch", str(here)}
    async with open_cockpit(broker) as seat:
        await open_form(seat)
        await fill(seat, "nosuch --flag", vram_gb="9999")
        await seat.press("ctrl+s")
        await seat.sees("Not submitted", "'nosuch' is not found", "nosuch --flag")
        rows = seat.text().splitlines()
        for label, fault in (("VRAM", "✗ No worker can run it"), ("Folder", "✗ The folder")):
            at = next(n for n, row in enumerate(rows) if row.startswith(f"│ {label}"))
            assert rows[at + 1].startswith(f"│ {fault}")
    assert broker.client.jobs().total == 0


async def test_a_fault_behind_more_opens_it_and_takes_the_cursor(broker):
    async with open_cockpit(broker, size=SMALL) as seat:
        await open_form(seat)
        await fill(seat, "true", max_retries="5000")
        await seat.press("ctrl+o")
        await seat.sees("More options: Retries set")
        await seat.press("ctrl+s")
        await seat.sees("│ ✗ Retries must be less than")
        await seat.press("backspace")
        await submit(seat)
    assert broker.client.job(1).max_retries == 500


@pytest.mark.slow
async def test_every_field_is_behind_more_and_a_sweep_makes_an_array(broker):
    async with open_cockpit(broker, size=(110, 48)) as seat:
        await open_form(seat)
        await seat.sees("Inherit env")
        assert {e.option.field for e in seat.app.screen.query(FieldRow)} == FORM_OPTIONS.keys() - {
            "cmd",
            "resume",
        }
        await fill(seat, "train {lr}", sweep="lr=0.1,0.01", env="A='x y'")
        await seat.press("tab", "q", "n")
        await seat.sees("2 jobs", "--sweep lr=0.1,0.01 --env 'A=x y' --no-env")
        await submit(seat)
        await seat.sees("Submitted A1, an array of 2.")
    jobs = broker.client.jobs().jobs
    assert [(job.cmd[1], list(job.env)) for job in jobs] == [("0.01", ["A"]), ("0.1", ["A"])]


async def test_one_key_takes_the_way_out_of_a_missing_folder_and_it_is_remembered(broker, here):
    broker.agent("atlas").missing = {str(here)}
    async with open_cockpit(broker, size=SMALL) as seat:
        await open_form(seat)
        await fill(seat, "true")
        await seat.sees("f2 Run it in a private folder")
        await seat.press("f2")
        await seat.sees("Starts now", "--no-cwd")
        await submit(seat)
    async with open_cockpit(broker, size=SMALL) as seat:
        await open_form(seat)
        await fill(seat, "true")
        await seat.sees("Starts now", "--no-cwd", "f2 Run in")
        await seat.press("ctrl+g")
        await seat.sees("Cannot be submitted")
    assert broker.client.job(1).cwd is None


async def test_a_host_is_completed_and_a_near_miss_is_offered(broker):
    broker.agent("atlas")
    async with open_cockpit(broker) as seat:
        await open_form(seat)
        await fill(seat, "true", host_pin="at")
        await seat.until(lambda: "atlas" in seat.line_with("│ Host  ")[:30])
        await seat.press("right")
        await seat.sees("--host atlas")
        await seat.press("s")
        await seat.sees("f2 Use atlas")
        await seat.press("f2")
        await submit(seat)
    assert broker.client.job(1).host_pin == "atlas"


async def test_earlier_commands_are_recalled_by_what_they_hold_even_after_a_damaged_file(broker):
    (broker.home.state_dir / "cockpit").mkdir()
    (broker.home.state_dir / "cockpit" / "form.json").write_bytes(b'{"commands": [\xff')
    async with open_cockpit(broker, size=SMALL) as seat:
        for line in ("echo one | wc", "echo two"):
            await open_form(seat)
            await fill(seat, line)
            await submit(seat)
        await open_form(seat)
        await seat.press("up")
        await seat.sees("-- echo two")
        await seat.press("down", "w", "c", "ctrl+r")
        await seat.sees("-- bash -c 'echo one | wc'", "runs through a shell")


async def test_keys_that_arrive_in_one_piece_land_in_their_fields(broker):
    keys = [*"nls", "tab", "enter", "2", "down", "down", "down", "x", "up", "8", "ctrl+s"]
    async with open_cockpit(broker, size=SMALL) as seat:
        for key in keys:
            seat.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await seat.sees("Submitted job 1")
    job = broker.client.job(1)
    assert (job.cmd, job.vram_gb, job.name, job.ram_gb) == (["ls"], 2, "x", 8)


async def test_the_help_line_follows_a_burst_of_tabs(broker):
    async with open_cockpit(broker, size=SMALL) as seat:
        await seat.press("n")
        await seat.sees("New job")
        await seat.burst(*["tab"] * 11)
        await seat.sees("Where it runs on the worker")


async def test_a_slow_reply_about_older_text_is_dropped(broker):
    broker.agent("atlas", [24])
    async with open_cockpit(broker) as seat:
        client, asked, release = seat.feed.client, asyncio.Event(), asyncio.Event()
        preflight = client.preflight

        async def slow_link(request):
            answer = await preflight(request)
            if request.vram_gb == 9:
                asked.set()
                await release.wait()
            return answer

        client.preflight = slow_link
        await open_form(seat)
        await fill(seat, "train", vram_gb="9")
        await seat.until(asked.is_set)
        await seat.press("9")
        await seat.sees("Cannot be submitted")
        release.set()
        await seat.pilot.pause()
        assert "Starts now" not in seat.text()


async def test_with_the_broker_away_nothing_is_lost_and_two_tries_make_one_job(broker):
    async with open_cockpit(broker, size=SMALL) as seat:
        await open_form(seat)
        await fill(seat, "echo kept", name="draft")
        await seat.press("escape")
        await open_form(seat)
        await asyncio.to_thread(broker.stop)
        await seat.press("ctrl+s")
        await seat.sees("Not submitted", "--name draft -- echo kept")
        await asyncio.to_thread(broker.start)
        await seat.press("ctrl+s", "ctrl+s")
        await seat.sees_no("Preflight")
    assert [job.name for job in broker.client.jobs().jobs] == ["draft"]


async def test_brackets_stay_text_and_a_pasted_script_keeps_all_its_lines(broker):
    broker.agent("atlas")
    async with open_cockpit(broker) as seat:
        await open_form(seat)
        await fill(seat, "echo '[/data]' \\\r\n  two\r\necho \x1b[2J'[b x'\n", host_pin="[/")
        await seat.sees("echo '[/data]' two; echo '[b x'", "No worker is named '[/'")
        await seat.press("ctrl+n")
        await seat.sees("Type a command")


def test_every_label_leaves_a_gap_before_its_field():
    assert [o.label for o in FORM_OPTIONS.values() if len(o.label) >= _LABEL_WIDTH] == []
