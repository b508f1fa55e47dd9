"""Values in a shell line, checked against the real bash and sh."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck.submitting.placeholders import parse_template
from gpudeck.submitting.shell import shell_line_index

KEYS = frozenset({"x", "i"})

# Each prints what is on the right, with the value in place of @.
ANY_VALUE = [
    ("printf '[%s]' {x}", "[@]"),
    ("printf '[%s]' '{x}' \"{x}\"", "[@][@]"),
    ("printf '[%s]' a{x}b'c{x}d'\"e{x}f\"{x}{x}", "[a@bc@de@f@@]"),
    ("printf '[%s]' \"it's {x}\" 'say \"{x}'", "[it's @][say \"@]"),
    ('printf \'[%s]\' \\\'{x} \\"{x} "\\"{x}"', '[\'@]["@]["@]'),
    ("printf '[%s]' \"\\{x}\" '\\{x}' \\\\{x}", "[\\@][\\@][\\@]"),
    ("x=1; printf '[%s]' ${x}{x} \"$x{x}\" $x{x}", "[1@][1@][1@]"),
    ("v={x}; printf '[%s]' \"$v\"", "[@]"),
    ("printf '[%s]' \"$(printf '<%s>' {x} \"{x}\" '{x}'){x}\"", "[<@><@><@>@]"),
    ("printf '[%s]' \"$( (printf %s \"$(printf '<%s>' {x})\") ){x}\"", "[<@>@]"),
    ('printf \'[%s]\' "$((1 << (2)))"{x} "${none:-"a}"}{x}"', "[4@][a}@]"),
    ("printf '[%s]' \"`echo a`{x}\" a#'{x}' $(echo b)#{x}", "[a@][a#@][b#@]"),
    ("true # it's {x}\nprintf '[%s]' \\\n {x}", "[@]"),
    ("case a in a) printf '[%s]' {x};; esac", "[@]"),
    ("printf '[%s]' {x}>&1", "[@]"),
    ("cat <<A; cat <<'B'\nit's\nA\n\"\nB\nprintf '[%s]' {x}", "it's\n\"\n[@]"),
]
SOME_VALUES = [
    ("cat <<EOF\n'{x}' \"{x}\" \\{x}\n{x}\nEOF\ntrue", "'@' \"@\" \\@\n@\n"),
    ("cat <<-'EOF'\n\t$a {x}\n\t{x}\n\tE{x}\n\tEOF\ntrue", "$a @\n@\nE@\n"),
    ("cat <<EOF\n$(printf '[%s]' {x}){x}\nEOF\ntrue", "[@]@\n"),
    ("printf '[%s]' \"`printf %s {x}`\"", "[@]"),
    ("printf '[%s]' \"${none:-{x}}\"", "[@]"),
    ("printf '[%s]' \"$(case a in a) printf %s {x};; esac)\"", "[@]"),
    ("printf '[%s]' \"$(cat <<EOF\n{x}\nEOF\n)\"", "[@]"),
]
PIECES = [*"'\"\\$`;&|<>(){}[]*?~#!=, \t\na2é-", "$(echo no)", "EOF", "OF", "{x}", "..", "$HOME"]
VALUES = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def run(shell, line):
    done = subprocess.run([shell, "-c", line], capture_output=True, stdin=subprocess.DEVNULL)
    assert not done.stderr, line
    return done.stdout.decode()


def is_accepted(line, value):
    return not any(slot.objection(value) for slot in parse_template(line, KEYS).slots)


def filled(line, value):
    return parse_template(line, KEYS).fill({"x": value, "i": "3"})


@pytest.mark.parametrize("shell", ["bash", "sh"])
@settings(derandomize=True, max_examples=60, deadline=None)
@given(value=VALUES, cases=st.permutations(ANY_VALUE))
def test_any_value_arrives_as_one_word_and_as_data(shell, value, cases):
    line = "\n".join(line for line, _ in cases)
    assert is_accepted(line, value)
    assert run(shell, filled(line, value)) == "".join(out.replace("@", value) for _, out in cases)


@pytest.mark.parametrize("shell", ["bash", "sh"])
@settings(derandomize=True, max_examples=40, deadline=None)
@given(value=VALUES | st.sampled_from(["0.1", "EOF", "OF", "a/b=c,d"]))
def test_elsewhere_a_value_arrives_as_data_or_is_refused(shell, value):
    for line, out in SOME_VALUES:
        assert is_accepted(line, "1e-3")
        if is_accepted(line, value):
            assert run(shell, filled(line, value)) == out.replace("@", value)


@pytest.mark.parametrize(
    ("line", "value", "out"),
    [
        ('x={x}; i=9; echo "out_${x}.pt" ${i} {i}', "15", "out_15.pt 9 3\n"),
        ("echo $(({x} * 2 + {i}))", "-4", "-5\n"),
        ("for ((n = 0; n < {x}; n++)); do echo $n; done", "2", "0\n1\n"),
        ("echo {1..{x}}", "3", "1 2 3\n"),
        ("echo {a,{x}}", "b,c", "a b,c\n"),
        ("cat <<< {x}; cat <(echo {x})", "a  b", "a  b\na  b\n"),
        ("printf '[%s]' {x:raw} \"{x:raw}\"", "a b", "[a][b][a b]"),
        ("echo \\{x} {other} {}", "a", "{x} {other} {}\n"),
        ("{x}", "echo a | tr a b", "b\n"),
    ],
)
def test_what_belongs_to_the_shell_still_works(line, value, out):
    assert is_accepted(line, value)
    assert run("bash", filled(line, value)) == out


@pytest.mark.parametrize(
    "line",
    [
        "echo $(({x}))",
        "(( {x} ))",
        "echo $(( $(echo {x}) ))",
        "a[{x}]=1",
        "echo ${a[{x}]}",
        "echo $[{x}]",
        "echo $'{x}'",
        "$(" * 5000 + "{x}",
    ],
    ids=lambda line: line[:20],
)
def test_code_is_refused_where_quotes_would_not_hold_it(line):
    assert not is_accepted(line, "a[$(echo no)]")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "<<EOF\n", "$((", "${", "$'"]), max_size=12).map("".join))
def test_a_line_without_placeholders_is_left_alone_however_malformed(line):
    assert parse_template(line, frozenset({"i"})).fill({}) == line


@pytest.mark.parametrize(
    ("cmd", "place"),
    [
        ("bash -c LINE name", 2),
        ("/bin/sh -lc LINE", 2),
        ("bash --norc -euo pipefail -c -- LINE", 6),
        ("conda run -n a env A=1 bash -c LINE", 8),
        ("bash run.sh -c x", None),
        ("python -c CODE", None),
    ],
)
def test_the_shell_line_of_a_command_is_found(cmd, place):
    assert shell_line_index(cmd.split()) == place
