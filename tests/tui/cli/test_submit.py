import json
import os
import signal
import subprocess
import sys
import venv

import pytest

from tests.support.cli import finish
from tests.support.waiting import until


def output(deck, *words, **options):
    return deck.ok("submit", "--wait", *words, **options).out


def test_only_the_id_is_printed(deck):
    ran = deck.ok("submit", "--", "true")
    assert ran.out == f"{deck.job(int(ran.out))['id']}\n"


def test_arguments_reach_the_job_as_typed_and_can_be_pasted_back(deck):
    job_id = deck.submit("--", "printf", "%s|", "a b", "$HOME", "")
    deck.ok("wait", job_id)
    assert deck.ok("logs", job_id).out == "a b|$HOME||"
    [shown] = [row for row in deck.ok("status", job_id).out.splitlines() if "printf" in row]
    pasted = subprocess.check_output(["bash", "-c", shown.removeprefix("Command")])
    assert pasted == b"a b|$HOME||"


def test_flags_after_the_program_are_the_programs(deck):
    assert output(deck, "echo", "--json", "--gpus", "9", "--", "x") == "--json --gpus 9 -- x\n"


def test_wait_gives_only_the_jobs_bytes(deck):
    assert deck.ok("submit", "-w", "--", "printf", r"a\r\377\033[1m").data == b"a\r\xff\x1b[1m"


@pytest.mark.parametrize(
    ("flags", "line", "code"),
    [
        ([], "exit 3", 3),
        ([], "kill -TERM $$", 143),
        (["--success-codes", "0,3"], "exit 3", 0),
        (["--success-codes", "3"], "exit 0", 1),
        (["--max-wall", "0.2"], "sleep 60", 143),
    ],
)
def test_wait_exits_with_the_jobs_code(deck, flags, line, code):
    assert deck("submit", "--wait", *flags, "--shell", "--", line).code == code


def test_wait_says_what_keeps_the_job(deck):
    waiter = deck.spawn("submit", "--wait", "--hold", "--", "echo", "at last", bufsize=0)
    job_id = waiter.stderr.readline().split()[-1].strip(b".").decode()
    assert b"waits: held" in waiter.stderr.readline()
    deck.ok("release", job_id)
    assert finish(waiter) == (0, b"at last\n", "")


def test_wait_follows_a_retry(deck):
    line = "echo try $GPUDECK_ATTEMPT; test $GPUDECK_ATTEMPT = 1"
    assert output(deck, "--retries", 1, "--shell", "--", line) == "try 0\ntry 1\n"


def test_the_job_has_the_shells_folder_variables_and_venv(deck, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    active = {"VIRTUAL_ENV": f"{tmp_path}/env", "PATH": f"{tmp_path}/env/bin:{os.defpath}"}
    code = "import os, sys; print(os.getcwd(), os.environ['FOO'], sys.prefix)"
    seen = output(deck, "--", "python", "-c", code, env=active | {"FOO": "bar"})
    assert seen == f"{tmp_path} bar {tmp_path}/env\n"


def test_tokens_and_the_terminal_stay_behind(deck):
    token = deck.home.admin_token_file.read_text().strip()
    seen = output(deck, "--", "env", env={"GPUDECK_TOKEN": token, "COPY": token, "TMUX": "x"})
    assert token not in seen
    assert "TMUX=" not in seen and "GPUDECK_TOKEN" not in seen
    assert "CUDA_VISIBLE_DEVICES=\n" in seen


def test_env_and_cwd_flags(deck, tmp_path):
    (tmp_path / "sub").mkdir()
    flags = ["--no-env", "--env", "A=1=2", "--env", "B", "--cwd", "sub", "--shell"]
    seen = output(deck, *flags, "--", "echo $A $B $C $PWD", env={"B": "b", "C": "c"})
    assert seen == f"1=2 b {tmp_path}/sub\n"
    assert str(tmp_path) not in output(deck, "--no-cwd", "--", "pwd")


def test_a_line_shows_while_python_sleeps(deck):
    code = "import time; print('awake'); time.sleep(600)"
    job_id = deck.submit("--", sys.executable, "-c", code)
    until(lambda: deck.ok("logs", job_id).out == "awake\n")


def test_a_dry_run_reports_every_fault_and_queues_nothing(deck):
    before = deck.ok("list", "--json", "-n", 1).json
    words = ["--vram", "9999G", "--cwd", "/no/such/folder", "--", "no-such-program"]
    said = deck.fails("submit", "--dry-run", *words)
    assert all(fault in said for fault in ("9999G", "/no/such/folder", "no-such-program"))
    assert deck("submit", "--dry-run", "--json", *words).json["ok"] is False
    assert deck.ok("list", "--json", "-n", 1).json == before


def test_a_dry_run_says_where_and_where_the_time_went(deck):
    shown = deck.ok("submit", "--dry-run", "--timings", "--gpus", 2, "--", "true").out
    assert "would start now on box:0,1" in shown
    assert "simulated" in shown and " ms" in shown


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--cwd", "/no/such", "--", "true"], ["/no/such", "box", "--no-cwd", "--snapshot"]),
        (["--", "A=1", "true"], ["with env"]),
        (["--", "source", "x.sh"], ["is shell syntax"]),
        (["--host", "bxo", "--", "true"], ["'box'"]),
        (["--", "echo a | wc"], ["--shell"]),
        (["--gpus", "3", "--", "true"], ["--force"]),
        (["--depends-on", "999999", "--", "true"], ["999999"]),
    ],
)
def test_a_refusal_names_the_way_out(deck, words, said):
    sentence = deck.fails("submit", *words)
    assert all(part in sentence for part in said), sentence


@pytest.mark.parametrize(
    ("text", "mode", "typed", "said"),
    [
        (b"#!/bin/sh\r\ntrue\r\n", 0o755, "./run", "Windows line ends"),
        (b"#!/usr/bin/env sh\r\ntrue\r\n", 0o755, "./run", "Windows line ends"),
        (b"#!/bin/sh\n", 0o644, "./run", "chmod +x"),
        (b"#!/bin/sh\n", 0o755, "run", "put ./"),
    ],
)
def test_a_script_that_is_there_but_cannot_run_is_told_why(deck, tmp_path, text, mode, typed, said):
    (tmp_path / "run").write_bytes(text)
    (tmp_path / "run").chmod(mode)
    sentence = deck.fails("submit", "--cwd", tmp_path, "--", typed)
    assert "cannot run on box" in sentence and said in sentence


def test_a_sent_script_with_windows_line_ends_fails_with_that_cause(deck, tmp_path):
    (tmp_path / "run").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (tmp_path / "run").chmod(0o755)
    ended = deck("submit", "--wait", "--file", f"{tmp_path}/run:run", "--", "./run")
    assert ended.code == 127 and "Windows line ends" in ended.err


def test_a_dry_run_says_where_each_setting_came_from(deck):
    config = deck.home.config_file
    usual = config.read_text()
    config.write_text(f'{usual}[profiles.small]\nvram_gb = "8G"\ncpus = 2\n')
    try:
        words = ["--dry-run", "--profile", "small", "--cpus", 3, "--", "true"]
        until(lambda: deck("submit", *words).code == 0)
        table = deck.ok("submit", *words).out.partition("FROM")[2]
    finally:
        config.write_text(usual)
    assert table.split() == ["--vram", "8G", "profile", "small"]


def test_timings_leave_the_id_alone(deck):
    ran = deck.ok("submit", "--timings", "--", "true")
    assert "validate" in ran.err
    deck.ok("wait", int(ran.out))
    assert "spawn" in deck.ok("status", int(ran.out), "--timings").out
    assert deck.ok("status", int(ran.out), "--timings", "--json").json["timings"]


def test_count_and_sweep(deck):
    assert output(deck, "--count", 3, "--", "echo", "{i}") == "0\n1\n2\n"
    swept = output(deck, "--sweep", "a=x,y", "--sweep", "b=1,2", "--", "echo", "{a}{b}")
    assert swept.split() == ["x1", "x2", "y1", "y2"]
    made = deck.ok("submit", "--json", "--count", 2, "--hold", "--", "true").json
    assert deck.submit("--count", 1, "--", "true") == f"A{made['array_id'] + 2}"


def test_a_sweep_file_as_a_spreadsheet_saves_it(deck, tmp_path):
    (tmp_path / "runs.csv").write_bytes("\ufeffmodel;lr\r\nvit; 0.1\r\n\r\ncafé;1e-3\r\n".encode())
    seen = output(deck, "--sweep-file", "runs.csv", "--", "echo", "{model}:{lr}")
    assert seen == "vit:0.1\ncafé:1e-3\n"


def test_a_placeholder_finds_its_column_or_is_reported(deck, tmp_path):
    (tmp_path / "runs.csv").write_text("Model,LR\nvit,0.1\n")
    words = ["submit", "--wait", "--sweep-file", "runs.csv", "--", "echo"]
    ran = deck.ok(*words, "{model}", "{lr}", "f'{x}'")
    assert ran.out == "vit 0.1 f'{x}'\n"
    assert "{x} stays as it is" in ran.err and "Nothing uses" not in ran.err
    assert "did you mean 'Model'?" in deck.fails(*words, "--net={modle}")


def test_commands_on_standard_input(deck):
    lines = b"echo a | tr a b\n\n# none\ni=7; echo ${i} {line}\n"
    assert output(deck, "--stdin", stdin=lines) == "b\n7 {line}\n"
    assert output(deck, "--stdin", "--", "echo", "<{line}>", stdin=b"a; b\n") == "<a; b>\n"


def test_ctrl_c_detaches_and_says_how_to_cancel(deck):
    waiter = deck.spawn("submit", "--wait", "--shell", "--", "echo $GPUDECK_JOB_ID; sleep 600")
    job_id = json.loads(waiter.stdout.readline())
    waiter.send_signal(signal.SIGINT)
    ran = finish(waiter)
    assert ran.code == 130
    assert f"gpudeck cancel {job_id}" in ran.err
    assert deck.job(job_id)["state"] == "running"
