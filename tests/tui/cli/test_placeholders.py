"""An array's placeholders change only what the user meant, in real jobs."""

from pathlib import Path

import pytest

from gpudeck import JobRequest


def output(deck, *words, **options):
    return deck.ok("submit", "--wait", *words, **options).out


def test_a_shell_variable_with_the_name_of_a_key_is_the_shells(deck):
    line = 'lr={lr}; echo "out_${lr}.pt"'
    assert output(deck, "--sweep", "lr=15", "--shell", "--", line) == "out_15.pt\n"


def test_a_value_stays_data_unless_it_is_raw(deck):
    words = ["--sweep", "x=a; echo b", "--shell", "--"]
    assert output(deck, *words, "echo {x}") == "a; echo b\n"
    assert output(deck, *words, "echo {x:raw}") == "a\nb\n"


def test_a_value_that_cannot_be_quoted_is_refused_with_a_way_that_works(deck):
    words = ["--sweep", "x=1,a b", "--shell", "--"]
    said = deck.fails("submit", *words, "echo `echo {x}`")
    assert "between backticks" in said and "'a b'" in said and "v={x};" in said
    assert output(deck, *words, "v={x}; echo `echo $v`") == "1\na b\n"


def test_inherited_variables_are_not_templates_until_they_are_written(deck):
    env = {"LOGURU_FORMAT": "{line}", "BASH_FUNC_module%%": "() { i=7; echo ${i}; }"}
    words = ["--stdin", "--env", "MINE={line}", "--shell", "--"]
    line = ": {line}; module; echo $LOGURU_FORMAT $MINE"
    first = deck.submit(*words, line, env=env, stdin=b"a\n")[1:]
    assert deck.ok("logs", "-f", first).out == "7\n{line} a\n"
    assert deck.ok("rerun", "-w", first).out == "7\n{line} a\n"
    assert deck.ok("rerun", "-w", first, "--env", "LOGURU_FORMAT=<{line}>").out == "7\n<a> a\n"


def test_a_request_of_the_released_clients_keeps_its_meaning(deck):
    sweep = [{"key": "line", "values": ["echo $SEED | tr 0 a"]}]
    request = JobRequest(cmd=["bash", "-c", "{line}"], env={"SEED": "{i}"}, sweep=sweep)
    with deck.client() as client:
        assert b"".join(client.follow(client.submit_array(request).job_ids[0])) == b"a\n"


def test_a_list_in_brackets_is_one_value(deck):
    swept = output(deck, "--sweep", "layers=[64,64],[128,128]", "--", "echo", "{layers}")
    assert swept == "[64,64]\n[128,128]\n"


@pytest.mark.parametrize(
    "command", [["printf", "<%s>", "{line}"], ["--shell", "printf '<%s>' {line}"]]
)
def test_each_line_of_input_is_a_value_as_it_is(deck, command):
    names = ["#1 take.wav", " it's.wav ", "a\\", "```"]
    seen = output(deck, "--stdin", *command, stdin="\n".join(names).encode())
    assert seen == "".join(f"<{name}>" for name in names)


def test_decimal_commas_in_a_sweep_file_are_refused(deck):
    Path("runs.csv").write_text("lr;steps\n0,001;3.000\n")
    said = deck.fails("submit", "--sweep-file", "runs.csv", "--", "echo", "{lr}", "{steps}")
    assert "line 2: '0,001'" in said and "decimal comma" in said


def test_a_placeholder_with_no_sweep_is_warned_of(deck):
    assert "no sweep, so {lr} stays" in deck.ok("submit", "--", "echo", "--lr={lr}").err


@pytest.mark.parametrize(
    "command", [["./job.sh"], ["bash", "-e", "job.sh"], ["--shell", "true && bash job.sh"]]
)
def test_sbatch_lines_are_warned_of(deck, command):
    Path("job.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:1\n")
    Path("job.sh").chmod(0o755)
    assert "#SBATCH lines in" in deck.ok("submit", *command).err
    assert "#SBATCH lines in" in deck.ok("submit", "--dry-run", *command).err
    assert not deck.ok("submit", "cat", "job.sh").err
