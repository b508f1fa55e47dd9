import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck.errors import BadValue
from gpudeck.submitting.shell import needs_shell, parse_command, show_command, typed_command

AWKWARD = [
    "a b",
    "$HOME",
    "",
    "it's",
    'say "hi"',
    "it's $1!",
    "a\nb\tc",
    "\x1b[31m",
    "=x",
    "~",
    "*",
]
AWKWARD += ["{a,b}", "{lr}", "#1", "\\", "naïve 日本", "\u202e", "`id`", "a;b", "--lr=0.1"]
words = st.text(" a1=~#{},.'\"\\$`!*[]|;&<>()-/é", max_size=6)


def test_a_shown_command_can_be_pasted_into_a_shell():
    line = show_command(["printf", "%s\\0", *AWKWARD])
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert line.isprintable()
    assert printed.decode().split("\0")[:-1] == AWKWARD


def test_plain_words_are_shown_without_quotes():
    cmd = ["python", "a/b.py", "--lr={lr}", "x,y"]
    assert show_command(cmd) == "python a/b.py --lr={lr} x,y"


@pytest.mark.parametrize(
    "line",
    [
        "a | b",
        "a > f",
        "a && b",
        "echo $X",
        'echo "$X"',
        "ls *.py",
        "X=1 a",
        "cd x",
        "a ~/x",
        "a {1..3}",
    ],
)
def test_a_line_with_shell_syntax_runs_through_a_shell(line):
    assert parse_command(line) == ["bash", "-c", line]
    assert parse_command(line, in_container=True) == ["sh", "-c", line]


@pytest.mark.parametrize(
    ("line", "cmd"),
    [
        ("printf '%s|' 'a b' '$HOME' ''", ["printf", "%s|", "a b", "$HOME", ""]),
        ("  train --lr={lr} {i} ", ["train", "--lr={lr}", "{i}"]),
        (r'echo a\ b "c|d" e#f', ["echo", "a b", "c|d", "e#f"]),
        ("'time' x", ["time", "x"]),
    ],
)
def test_any_other_line_is_an_argument_list(line, cmd):
    assert not needs_shell(line)
    assert parse_command(line) == cmd


def test_an_open_quote_is_refused():
    with pytest.raises(BadValue, match="quote is not closed"):
        parse_command("echo 'a")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(words, min_size=1, max_size=3), st.booleans())
def test_the_line_that_the_form_shows_reads_back_as_the_same_command(cmd, through_shell):
    cmd = ["bash", "-c", " ".join(cmd)] if through_shell else cmd
    assert parse_command(typed_command(cmd)) == cmd
