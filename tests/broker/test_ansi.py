import pytest

from gpudeck.ansi import LINE_BYTES, draw, last_lines, one_line


def tail(data, count):
    return last_lines(lambda offset, length: data[offset : offset + length], len(data), count)


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"1%\r2%\r3%\n", ["3%"]),
        (b"one\r\ntwo\r\n", ["one", "two"]),
        ("é".encode() + b"\xff", ["é\ufffd"]),
        (b"outer 1\ninner 1\x1b[A\router 2\ninner 2\n", ["outer 2", "inner 2"]),
        (b"\x1b]0;title\x07\x1b[2J\x1b[31mred\x07\n", ["red"]),
    ],
)
def test_a_log_is_drawn_as_a_terminal_would(data, lines):
    assert draw(data) == lines


def test_redraws_do_not_push_real_lines_out_of_the_tail():
    bar = b"".join(b"%d%%\r" % n for n in range(100_000))
    assert tail(b"first\nreal\n" + bar, 2) == (["real", "99999%"], True)


def test_a_huge_line_is_cut_to_its_end():
    lines, _ = tail(b"before\n" + b"x" * 3_000_000 + b"end\n", 2)
    assert (lines[0], len(lines[1]), lines[1][-3:]) == ("before", LINE_BYTES, "end")


def test_control_characters_in_a_name_are_shown_and_not_obeyed():
    assert one_line("a\nb\x1b[2J") == r"a\nb\x1b[2J"
