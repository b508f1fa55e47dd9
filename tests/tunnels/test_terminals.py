"""Shells and jobs with a terminal, as their user sees them on a screen."""

import sys
import termios

import pytest

from gpudeck import JobRequest, Refused
from gpudeck.client.tunnel import open_tunnel
from gpudeck.models.tunnel import Frame
from gpudeck_cli.remote_terminal import DetachKeys
from tests.support.cockpit import open_cockpit
from tests.support.waiting import until

BASH = ["bash", "--norc"]
DETACH = "\x1dd"


def latest_job(lab):
    return lab.client.jobs(limit=1).jobs[0]


async def replay(lab, job_id):
    async with open_tunnel(lab.connection, job_id, kind="attach") as tunnel:
        kind, screen = await tunnel.receive()
    assert kind == Frame.DATA
    return screen


@pytest.mark.parametrize(
    ("chunks", "for_job", "pressed"),
    [
        ([b"ls\x1dd rest"], b"ls", True),
        ([b"\x1d", b"d"], b"", True),
        ([b"\x1d\x1d", b"d"], b"\x1dd", False),
        ([b"\x1d", b"x"], b"\x1dx", False),
    ],
)
def test_the_detach_keys(chunks, for_job, pressed):
    keys = DetachKeys()
    assert (b"".join(map(keys.filter, chunks)), keys.pressed) == (for_job, pressed)


@pytest.mark.slow
def test_a_shell_is_a_real_terminal_that_can_be_left_and_found_again(lab, terminal):
    shell = terminal("shell", "--gpus", 1, "--", *BASH, size=(30, 100))
    shell.wait_for("detaches")
    job = latest_job(lab)
    shell.enter("echo card=$CUDA_VISIBLE_DEVICES; stty size", "30 100")
    assert f"card={job.gpu_indices[0]}" in shell.text()
    shell.enter("sh -c 'echo $((6*7))nd; exec sleep 170'", "42nd")
    shell.type("\x1a")
    shell.wait_for("Stopped")
    shell.enter("kill -9 %1; sh -c 'echo $((6*8))th; exec sleep 170'", "48th")
    shell.type("\x03")
    shell.enter("echo code=$?", "code=130")
    shell.resize(20, 70)
    shell.enter("clear; until stty size | grep -v ^30; do :; done", "20 70")
    shell.enter(r"clear; printf '\e[31m\122ED\e[0m\n'", "RED")
    assert shell.screen.buffer[0][0].fg == "red"

    shell.type(DETACH)
    assert shell.exit_code() == 0
    assert f"gpudeck attach {job.id}" in shell.text()
    assert termios.tcgetattr(shell.fd)[3] & termios.ICANON

    again = terminal("attach", job.id)
    again.wait_for("RED")
    again.type("exit 7\r")
    assert again.exit_code() == 7


@pytest.mark.slow
def test_a_shell_that_waits_says_why_and_ctrl_c_takes_it_back(lab, start, terminal):
    start(gpus=2, max_wall_s=600)
    shell = terminal("shell", "--gpus", 1, size=(24, 200))
    shell.wait_for("Expected start: in ")
    assert " waits" in shell.text()
    shell.type("\x03")
    assert shell.exit_code() == 130
    assert latest_job(lab).state == "cancelled"


@pytest.mark.slow
def test_a_command_that_ends_at_once_still_shows_its_output_and_code(terminal):
    shell = terminal("shell", "--", "sh", "-c", "echo $((6*7))nd; exit 4")
    assert (shell.exit_code(), shell.text().count("42nd")) == (4, 1)


@pytest.mark.slow
def test_exec_gives_a_terminal_in_a_batch_job(lab, start, terminal):
    job_id = start(env={"WHO": "the-job"})
    inside = terminal("exec", job_id, "--", *BASH, size=(25, 90))
    inside.wait_for("bash-")
    inside.enter("echo $WHO $(stty size)", "the-job 25 90")
    inside.type("sleep 170 & exit 5\r")
    assert (inside.exit_code(), lab.client.job(job_id).state) == (5, "running")


def test_a_tty_job_has_a_terminal_and_its_log_has_the_output(lab, cli):
    script = "test -t 0 -a -t 1 -a -t 2 && stty size </dev/tty && echo $TERM"
    ran = cli.ok("submit", "--tty", "--wait", "--", "sh", "-c", script)
    assert ran.out == "24 80\r\nxterm-256color\r\n"


def test_cancelling_a_shell_lets_its_trainer_save_and_does_not_wait_out_the_grace(lab, start):
    save = "lambda *_: (time.sleep(0.3), print('saved'), os._exit(0))"
    trainer = f"import os, signal, time; signal.signal(15, {save}); print('ready'); time.sleep(170)"
    env = {"PROMPT_COMMAND": f'PROMPT_COMMAND=; {sys.executable} -c "{trainer}"'}
    job_id = start(cmd=BASH, env=env, tty=True, checkpoint_grace_s=3600)
    lab.client.cancel(job_id)
    assert lab.client.wait(job_id).state == "cancelled"
    assert "saved" in lab.client.output(job_id).tail


async def test_a_replay_is_bounded_restores_modes_and_asks_the_terminal_nothing(lab, start):
    script = r"printf '\033[?1049h'; seq 300000; printf '\033[6n\033[c\033]11;?\007ready'; cat"
    screen = await replay(lab, start(script, tty=True))
    assert len(screen) < 70_000
    assert screen.startswith(b"\x1b[?1049h") and screen.endswith(b"300000\r\nready")


def test_only_its_owner_and_admins_read_a_shells_screen(lab, start):
    ana = lab.client_as("ana")
    job_id = start(client=ana, tty=True, interactive=True)
    ended = ana.submit(
        JobRequest(
            cmd=[sys.executable, "-c", "raise ValueError(f'hunter{1 + 1}')"], interactive=True
        )
    ).id
    lab.client.wait(ended)
    assert "hunter2" in ana.output(ended).tail
    for other in (lab.client_as("bo"), lab.client_as("wall", "viewer")):
        for read in (other.output, other.read_log):
            with pytest.raises(Refused, match="only ana and admins"):
                read(job_id)
    http = lab.http_with(lab.client.create_token("cy", "user").secret)
    assert http.get(f"/wait/{ended}").status_code == 403
    for path in (f"/jobs/{ended}?lines=5", f"/jobs/{ended}/attempts", "/jobs", "/events"):
        answer = http.get(path)
        assert answer.status_code == 200 and "hunter2" not in answer.text, path


async def test_the_cockpit_shows_a_jobs_stacks_and_offers_only_what_applies(lab, start):
    hangs = "import time\ndef stuck_here():\n print('ready'); time.sleep(170)\nstuck_here()"
    job_id = start(cmd=[sys.executable, "-c", hangs])
    async with open_cockpit(lab) as cockpit:
        await cockpit.app.run_action(f"open_job({job_id})")
        await cockpit.wait_for_text("! exec", "W stacks")
        assert "o attach" not in cockpit.text()
        await cockpit.press("W")
        await cockpit.wait_for_text(f"Stacks of job {job_id}", "stuck_here (<string>:3)")


@pytest.mark.slow
def test_the_cockpit_opens_a_shell_and_comes_back(lab, terminal):
    cockpit = terminal(size=(30, 120))
    cockpit.wait_for("new job")
    cockpit.type("i")
    cockpit.wait_for("Starts now")
    cockpit.type(" --norc\x13")
    cockpit.wait_for("bash-")
    cockpit.enter("echo $((6*7))nd", "42nd")
    cockpit.type(DETACH)
    cockpit.wait_for("o attach")
    job = latest_job(lab)
    assert (job.interactive, job.tty, job.gpu_count, job.state) == (True, True, 1, "running")

    cockpit.type("!")
    until(lambda: cockpit.text() and b"A shell inside job" in cockpit.output)
    until(lambda: len([e for e in lab.client.events(job_id=job.id) if "tunnel" in e.event]) == 2)
    cockpit.enter("echo job=$GPUDECK_JOB_ID", f"job={job.id}")
    cockpit.type("exit\r")
    until(lambda: cockpit.text() and cockpit.output.count(b"\x1b[?1049h") == 3)
    cockpit.wait_for("o attach")
    cockpit.type("q")
    assert cockpit.exit_code() == 0


@pytest.mark.slow
async def test_a_shell_on_an_idle_card_is_stopped_only_once_nobody_is_attached(lab, start):
    lab.configure("[idle]\nstop_shell_after_s = 2\n")
    fields = {"cmd": ["sh", "-c", "echo ready; cat"], "gpus": 1, "tty": True, "interactive": True}
    attended = start(**fields)
    async with open_tunnel(lab.connection, attended, kind="attach"):
        assert lab.client.wait(start(**fields), timeout_s=60).state == "cancelled"
        assert lab.client.job(attended).state == "running"
    assert "nobody connected" in lab.client.wait(attended, timeout_s=60).termination_detail
    lab.configure("")
