"""Help, argument errors and completion: what the command does before it needs a broker."""

import os
import re
import shlex
import socket
import subprocess
import threading
from argparse import Namespace
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from gpudeck import __version__
from gpudeck_cli import commands
from gpudeck_cli.parser import Parser
from tests.support.cli import Cli

MANUAL = Path(__file__).parents[3] / "docs/jobs.md"


@pytest.fixture
def cli(tmp_path):
    """Its broker is down."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        yield Cli({"GPUDECK_HOME": tmp_path, "GPUDECK_URL": url})


def parse(line):
    line = re.sub(r"\$\w+|\$\([^)]*\)", "7", line[line.index("gpudeck ") :])
    words = shlex.split(re.split(r" (?:[<>|]|>>|&&) ", re.sub(r"'[^']*'", "x", line))[0], True)
    parser = Parser("gpudeck")
    return commands.load(words[1], parser).read(parser, words[2:], Namespace(url=None))


def test_version_and_help(cli):
    assert cli.ok("--version").out == f"gpudeck {__version__}\n"
    assert all(f"  {verb} " in cli.ok("--help").out for verb in commands.SUMMARIES)
    assert cli.ok("help", "logs").out == cli.ok("logs", "--help").out


@pytest.mark.parametrize("verb", commands.SUMMARIES)
def test_help_has_examples_that_parse(cli, verb):
    examples = cli.ok(verb, "--help").out.partition("examples:\n")[2].splitlines()
    assert [parse(line) for line in examples if f"gpudeck {verb}" in line]


@pytest.mark.parametrize("verb", ["book", "fleet", "service", "token"])
def test_the_help_of_a_subcommand_opens_with_its_summary(cli, verb):
    summaries = re.findall(r"^ {4}(\w+) {2,}(\S.*)", cli.ok(verb, "--help").out, re.MULTILINE)
    assert len(summaries) >= 2
    for name, summary in summaries:
        assert cli.ok(verb, name, "--help").out.split("\n\n")[1] == summary


@pytest.mark.parametrize("verb", ["submit", "drain", "shell"])
def test_help_fits_the_terminal_and_keeps_flags_whole(verb, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    parser = Parser(f"gpudeck {verb}")
    commands.load(verb, parser)
    lines = parser.format_help().partition("examples:")[0].splitlines()
    assert max(map(len, lines)) <= 80
    assert not [line for line in lines if re.search(r"\w-$", line)]


def test_the_manuals_examples_parse():
    blocks = re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if "gpudeck " in line]
    assert len([parse(line.removesuffix(")")) for line in lines]) > 20


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("sumbit", "did you mean 'submit'?"),
        ("ls", "did you mean 'list'?"),
        ("kill 7", "did you mean 'cancel'?"),
        ("submit", "Give a command to run"),
        ("submit --vram", "--vram"),
        ("submit --vram lots -- x", "--vram: 'lots' is not a size; write it like 16G"),
        ("submit --max-wall 1:30 -- x", "write it like 90m"),
        ("submit --gpu 1 -- x", "did you mean '--gpus'?"),
        ("submit --time 1:00:00 -- x", "did you mean '--max-wall'?"),
        ("submit --mem=4G -- x", "did you mean '--ram'?"),
        ("submit --zone a -- x", "no flag --zone;"),
        ("list --user ana", "did you mean '--owner'?"),
        ("submit --vram 16 GB -- x", "like 16GB"),
        ("submit \u2014vram 16G -- x", "two hyphens"),
        ("list --state pending", "did you mean 'queued'?"),
        ("submit --gpus -1 -- x", "--gpus must be"),
        ("submit --count 100001 -- x", "--count must be"),
        ("submit --sweep lr -- x", "write it like lr=0.1,0.01"),
        ("submit --count 2 --stdin", "only one of"),
        ("submit --stdin", "holds no command"),
        ("submit --stdin -- python x.py", "{line}"),
        ("submit --sweep-file absent.csv -- x", "Cannot read the sweep file absent.csv"),
        ("submit --env NO_SUCH_VARIABLE -- x", "write NAME=value"),
        ("submit --snapshot --cwd /tmp -- x", "leave out --cwd"),
        ("submit --wait --json -- x", "gpudeck wait --json"),
        ("status", "Give JOB, an id (7)"),
        ("status seven", "'seven' is not a job"),
        ("cancel 9-3", "write 3-9"),
        ("list --state runing", "did you mean 'running'?"),
        ("list -n 0", "from 1 to"),
        ("list 7", "Unexpected argument"),
        ("edit 7", "Give something to change"),
        ("rerun", "Give a job to rerun"),
        ("events --since yesteryear", "is not a time"),
        ("usage --by colour", "owner"),
        ("up --simulate-gpus big", "is not a size"),
        ("up --name a/b", "use letters, digits"),
        ("token create ../x", "use letters, digits"),
        ("adopt 0", "from 1 to"),
        ("token", "create|list|revoke"),
        ("--url ftp://127.0.0.1 list", "is not a broker's URL"),
        ("", "needs a terminal"),
        ("demo", "needs a terminal"),
        ("list", "Cannot reach the broker at http://127.0.0.1:"),
        ("submit -- x", "Cannot reach the broker"),
        ("wait 7", "Cannot reach the broker"),
        ("logs -f 7", "Cannot reach the broker"),
    ],
)
def test_bad_input_gets_one_sentence(cli, line, said):
    [sentence] = cli.fails(*line.split()).splitlines()
    assert said in sentence
    assert sentence.endswith(".")


def test_every_bad_flag_is_named_at_once(cli):
    assert len(cli.fails("submit", "--vram", "x", "--ram", "y", "--", "true").splitlines()) == 2


def test_bytes_that_are_not_text(cli):
    assert "not UTF-8" in cli.fails("drain", os.fsdecode(b"caf\xe9"))


def test_a_bad_config_file_is_named(cli, tmp_path):
    (tmp_path / "config.toml").write_text('ulr = "x"')
    assert "line 1" in cli.fails("list")


def test_another_program_on_the_port(cli):
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            said = cli.fails("list", "--url", f"127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
    assert "Another program, not a gpudeck broker" in said


def test_a_closed_pipe_prints_no_error(cli):
    read_end, write_end = os.pipe()
    os.close(read_end)
    ran = cli.run_in_subprocess("completion", "bash", stdout=write_end)
    os.close(write_end)
    assert (ran.code, ran.err) == (141, "")


def test_closed_streams(cli):
    ran = cli.run_in_subprocess("completion", "bash", preexec_fn=lambda: os.closerange(0, 2))
    assert (ran.code, ran.err) == (0, "")


@pytest.mark.parametrize(
    ("typed", "offered"), [("gpudeck sub", "submit"), ("gpudeck submit --sweep-f", "--sweep-file")]
)
def test_tab_completion(cli, tmp_path, typed, offered):
    answer = tmp_path / "answer"
    env = {"COMP_LINE": typed, "COMP_POINT": str(len(typed)), "_ARGCOMPLETE": "1"}
    cli.run_in_subprocess(env=env | {"_ARGCOMPLETE_STDOUT_FILENAME": str(answer)})
    assert answer.read_text().strip() == offered


def test_bash_takes_the_completion_script(cli):
    script = cli.ok("completion", "bash").out + "\ncomplete -p gpudeck"
    assert b"gpudeck" in subprocess.check_output(["bash", "-c", script])
