"""A log buffer draws what `gpudeck.ansi` draws, however the bytes come."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.style import Style

from gpudeck.ansi import LINE_BYTES, draw
from gpudeck_tui.logs.buffer import MAX_BYTES, MAX_ROWS, LogBuffer, plain_row
from gpudeck_tui.logs.view import crop_line, decode_row, wrap_line

PIECES = ["a", "bc", "é", "雪", "\n", "\n", "\r", "\r\n", "\x1b[A", "\x1b[31m", "\x1b[0m", "\x1b[K"]
logs = st.lists(st.sampled_from(PIECES), max_size=40).map(lambda parts: "".join(parts).encode())
quick = settings(max_examples=150, derandomize=True, deadline=None)


def shown(buffer):
    return [plain_row(buffer.raw(row)) for row in range(buffer.first, buffer.stop)]


def buffer_with(*writes):
    buffer = LogBuffer()
    for data in writes:
        buffer.append(data)
    return buffer


@quick
@given(logs, st.integers(1, 7))
def test_any_cut_into_writes_draws_the_same(log, size):
    assert shown(buffer_with(*(log[at : at + size] for at in range(0, len(log), size)))) == draw(
        log
    )


@quick
@given(
    st.lists(st.sampled_from(["one\n", "1%\r2%\r", "\n", "x\r\n", "\n inner\x1b[A\r"])), st.data()
)
def test_reading_backwards_draws_the_same(parts, data):
    log, size = "".join(parts).encode(), data.draw(st.integers(12, 30))
    buffer = LogBuffer(max(0, len(log) - size), log[-size:])
    while buffer.start:
        buffer.prepend(log[max(0, buffer.start - size) : buffer.start])
    assert shown(buffer) == draw(log)


@pytest.mark.parametrize(
    ("writes", "lines"),
    [
        ([b"1%\r2%\r3%\n"], ["3%"]),
        ([b"real\n", b"".join(b"\r%d" % n for n in range(100_000))], ["real", "99999"]),
        ([b"one\r", b"\ntwo\r\n"], ["one", "two"]),
        ([b"\xc3", b"\xa9\xff"], ["é�"]),
        ([b"ok\xe9\x9b"], ["ok"]),
        ([b"50%\r\x1b[3"], ["50%"]),
        ([b"\x1b]0;title\x07\x1b[2Jtext\x07\n"], ["text"]),
    ],
)
def test_what_is_drawn(writes, lines):
    assert shown(buffer_with(*writes)) == lines


def test_a_vast_line_keeps_only_its_end():
    buffer = buffer_with(*[b"x" * 2**18] * 20, b"end\n")
    assert shown(buffer) == ["…" + "x" * (LINE_BYTES - 3) + "end"]


def test_a_colour_goes_on_over_lines_until_it_is_reset():
    buffer = buffer_with(b"\x1b[31mone\ntwo\x1b[0m\nthree\n")
    styles = [decode_row(buffer.raw(row), "", Style())[0].style for row in range(3)]
    assert [style and style.color.number for style in styles] == [1, 1, None]


@pytest.mark.parametrize("padding", [b"", b"." * 2000], ids=["many rows", "long rows"])
def test_rows_are_forgotten_at_one_end_and_can_be_read_again(padding):
    log = b"".join(b"%d%s\n" % (n, padding) for n in range(3000 if padding else 8000))
    buffer = buffer_with(log)
    buffer.forget_above(buffer.stop)
    assert 0 < buffer.first < buffer.stop
    assert len(buffer) <= MAX_ROWS + 1 and sum(map(len, shown(buffer))) <= MAX_BYTES
    buffer.prepend(log[: buffer.start])
    assert buffer.first == 0
    buffer.forget_below(0)
    assert buffer.end < len(log)
    buffer.append(log[buffer.end :])
    assert shown(buffer) == draw(log)


@quick
@given(st.text("a雪 ", max_size=40), st.integers(2, 9))
def test_wrapping_loses_nothing_and_overflows_nothing(text, width):
    line = decode_row(f"\x1b[1m{text}\x1b[0m{text}".encode(), "", Style())
    rows = ["".join(segment.text for segment in row) for row in wrap_line(line, width)]
    assert "".join(rows) == 2 * text
    assert max(map(cell_len, rows)) <= width
    assert cell_len("".join(segment.text for segment in crop_line(line, 3, width))) == width


def test_an_absurd_colour_code_is_dropped():
    line = decode_row(b"\x1b[" + b"9" * 5000 + b"mtext", "", Style())
    assert [segment.text for segment in line] == ["text"]
