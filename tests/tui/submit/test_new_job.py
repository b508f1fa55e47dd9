import asyncio

import pytest
from textual import events

from gpudeck import JobRequest
from gpudeck_tui.submit.fields import FORM_OPTIONS
from gpudeck_tui.submit.widgets import _LABEL_WIDTH, FieldRow, OptionsPanel
from tests.support.cockpit import open_cockpit
from tests.support.form import fill, open_form, paste, submit

SMALL = (80, 24)


async def test_a_command_typed_at_80x24_runs_as_it_would_in_this_shell(broker, here, monkeypatch):
    monkeypatch.setenv("FOO", "bar")
    agent = broker.agent("atlas", [24, 24])
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await open_form(cockpit)
        await cockpit.wait_for_text("Type a command")
        await paste(cockpit, "printf '%s|' 'a b' '$HOME' ''")
        await cockpit.press("tab", "enter", "G", "home")
        await cockpit.wait_for_text("│ ✗ 'G' is not a size", "$ …")
        await cockpit.press("7")
        await cockpit.wait_for_text(
            "Starts now on atlas:0", "$ gpudeck submit --vram 7G -- printf '%s|'"
        )
        await cockpit.press("ctrl+y")
        assert cockpit.app.clipboard == "gpudeck submit --vram 7G -- printf '%s|' 'a b' '$HOME' ''"
        await submit(cockpit)
    order = agent.running(1)
    assert (order.cmd, order.cwd) == (["printf", "%s|", "a b", "$HOME", ""], str(here))
    assert (order.env["FOO"], broker.client.job(1).vram_gb) == ("bar", 7)


@pytest.mark.slow
async def test_the_preflight_follows_the_queue_and_says_why_each_host_cannot(broker):
    agent = broker.agent("atlas", [24])
    broker.agent("tiny", [8])
    agent.running(broker.client.submit(JobRequest(cmd=["hog"], vram_gb=20)).id)
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "train", vram_gb="16G")
        await cockpit.wait_for_text("○ Waits", "Hosts: 1 wait, 1 never", "✗ tiny")
        agent.finish(1)
        await cockpit.wait_for_text("Starts now on atlas:0")


async def test_a_refused_submit_shows_every_fault_at_its_field_and_keeps_the_text(broker, here):
    broker.agent("atlas", [24]).missing = {"nosuch", str(here)}
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "nosuch --flag", vram_gb="9999")
        await cockpit.press("ctrl+s")
        await cockpit.wait_for_text("Not submitted", "'nosuch' is not found", "nosuch --flag")
        rows = cockpit.text().splitlines()
        for label, fault in (("VRAM", "✗ No worker can run the job"), ("Folder", "✗ The folder")):
            at = next(n for n, row in enumerate(rows) if row.startswith(f"│ {label}"))
            assert rows[at + 1].startswith(f"│ {fault}")
    assert broker.client.jobs().total == 0


async def test_a_fault_behind_more_opens_it_and_takes_the_cursor(broker):
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "true", max_retries="5000")
        await cockpit.press("ctrl+o")
        await cockpit.wait_for_text("More options: Retries set")
        await cockpit.press("ctrl+s")
        await cockpit.wait_for_text("│ ✗ Retries must be less than")
        await cockpit.press("backspace")
        await submit(cockpit)
    assert broker.client.job(1).max_retries == 500


@pytest.mark.slow
async def test_every_field_is_behind_more_and_a_sweep_makes_an_array(broker):
    async with open_cockpit(broker, size=(110, 48)) as cockpit:
        await open_form(cockpit)
        await cockpit.wait_for_text("Inherit env")
        assert {
            e.option.field for e in cockpit.app.screen.query(FieldRow)
        } == FORM_OPTIONS.keys() - {
            "cmd",
            "resume",
        }
        await fill(cockpit, "train {lr}", sweep="lr=0.1,0.01", env="A='x y'")
        await cockpit.press("tab", "q", "n")
        await cockpit.wait_for_text("2 jobs", "--sweep lr=0.1,0.01 --env 'A=x y' --no-env")
        await submit(cockpit)
        await cockpit.wait_for_text("Submitted A1, an array of 2.")
    jobs = broker.client.jobs().jobs
    assert [(job.cmd[1], list(job.env)) for job in jobs] == [("0.01", ["A"]), ("0.1", ["A"])]


async def test_one_key_takes_the_fix_for_a_missing_folder_and_it_is_remembered(broker, here):
    broker.agent("atlas").missing = {str(here)}
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "true")
        await cockpit.wait_for_text("f2 Run in a private folder")
        await cockpit.press("f2")
        await cockpit.wait_for_text("Starts now", "--no-cwd")
        await submit(cockpit)
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "true")
        await cockpit.wait_for_text("Starts now", "--no-cwd", "f2 Run in")
        await cockpit.press("ctrl+g")
        await cockpit.wait_for_text("Cannot be submitted")
    assert broker.client.job(1).cwd is None


async def test_a_host_is_completed_and_a_near_miss_is_offered(broker):
    broker.agent("atlas")
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "true", host_pin="at")
        await cockpit.wait_until(lambda: "atlas" in cockpit.line_with("│ Host  ")[:30])
        await cockpit.press("right")
        await cockpit.wait_for_text("--host atlas")
        await cockpit.press("s")
        await cockpit.wait_for_text("f2 Use atlas")
        await cockpit.press("f2")
        await submit(cockpit)
    assert broker.client.job(1).host_pin == "atlas"


@pytest.mark.slow
async def test_earlier_commands_are_recalled_by_what_they_hold_even_after_a_damaged_file(broker):
    (broker.home.state_dir / "cockpit").mkdir()
    (broker.home.state_dir / "cockpit" / "form.json").write_bytes(b'{"commands": [\xff')
    async with open_cockpit(broker, size=SMALL) as cockpit:
        for line in ("echo one | wc", "echo two"):
            await open_form(cockpit)
            await fill(cockpit, line)
            await submit(cockpit)
        await open_form(cockpit)
        await cockpit.press("up")
        await cockpit.wait_for_text("-- echo two")
        await cockpit.press("down", "w", "c", "ctrl+r")
        await cockpit.wait_for_text("-- bash -c 'echo one | wc'", "runs through a shell")


async def test_keys_that_arrive_in_one_piece_land_in_their_fields(broker):
    keys = [*"nls", "tab", "enter", "2", "down", "down", "down", "x", "up", "8", "ctrl+s"]
    async with open_cockpit(broker, size=SMALL) as cockpit:
        for key in keys:
            cockpit.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await cockpit.wait_for_text("Submitted job 1")
    job = broker.client.job(1)
    assert (job.cmd, job.vram_gb, job.name, job.ram_gb) == (["ls"], 2, "x", 8)


async def test_the_help_line_follows_a_burst_of_tabs(broker):
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.press("n")
        await cockpit.wait_for_text("New job")
        await cockpit.send_at_once(*["tab"] * 11)
        await cockpit.wait_for_text("The folder to run in, on the job's host")


async def test_a_slow_reply_about_older_text_is_dropped(broker):
    broker.agent("atlas", [24])
    async with open_cockpit(broker) as cockpit:
        client, asked, release = cockpit.feed.client, asyncio.Event(), asyncio.Event()
        preflight = client.preflight

        async def slow_link(request):
            answer = await preflight(request)
            if request.vram_gb == 9:
                asked.set()
                await release.wait()
            return answer

        client.preflight = slow_link
        await open_form(cockpit)
        await fill(cockpit, "train", vram_gb="9")
        await cockpit.wait_until(asked.is_set)
        await cockpit.press("9")
        await cockpit.wait_for_text("Cannot be submitted")
        release.set()
        await cockpit.pilot.pause()
        assert "Starts now" not in cockpit.text()


async def test_with_the_broker_away_nothing_is_lost_and_two_tries_make_one_job(broker):
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "echo kept", name="draft")
        await cockpit.press("escape")
        await open_form(cockpit)
        await asyncio.to_thread(broker.stop)
        await cockpit.press("ctrl+s")
        await cockpit.wait_for_text("Not submitted", "--name draft -- echo kept")
        await asyncio.to_thread(broker.start)
        await cockpit.press("ctrl+s", "ctrl+s")
        await cockpit.wait_for_no_text("Preflight")
    assert [job.name for job in broker.client.jobs().jobs] == ["draft"]


async def test_brackets_stay_text_and_a_pasted_script_keeps_all_its_lines(broker):
    broker.agent("atlas")
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "echo '[/data]' \\\r\n  two\r\necho \x1b[2J'[b x'\n", host_pin="[/")
        await cockpit.wait_for_text("echo '[/data]' two; echo '[b x'", "No worker is named '[/'")
        await cockpit.press("ctrl+n")
        await cockpit.wait_for_text("Type a command")


def test_every_label_leaves_a_gap_before_its_field():
    assert [o.label for o in FORM_OPTIONS.values() if len(o.label) >= _LABEL_WIDTH] == []


async def test_the_folder_field_shows_where_a_job_with_inputs_will_run(broker, here):
    broker.agent("atlas", features=["input_from"])
    broker.client.submit(JobRequest(cmd=["prepare"]))
    async with open_cockpit(broker, size=(200, 30)) as cockpit:
        await open_form(cockpit)
        options = cockpit.app.screen.query_one(OptionsPanel)
        await fill(cockpit, "train", input_from="1")
        await cockpit.wait_until(lambda: options.texts()["cwd"] == "")
        await cockpit.press("backspace")
        await cockpit.wait_until(lambda: options.texts()["cwd"] == str(here))
        await cockpit.press("1")
        await cockpit.wait_for_text("$ gpudeck submit --input-from 1 -- train")
        await submit(cockpit)
    assert broker.client.job(2).cwd is None
