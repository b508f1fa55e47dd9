import pytest

from gpudeck.errors import Refused
from gpudeck_broker.store import LogFiles

KEY = "1234.0.abc"


@pytest.fixture
def logs(tmp_path):
    return LogFiles(tmp_path / "logs")


def test_repeats_overlaps_and_gaps_leave_the_exact_bytes(logs):
    writes = [(3, b"def"), (0, b"abc"), (0, b"abc"), (2, b"cde"), (9, b"j"), (-1, b"x"), (5, b"f")]
    assert [logs.write(KEY, *write) for write in writes] == [0, 3, 3, 5, 5, 5, 6]
    logs.sync(KEY)
    assert logs.read(KEY, 0, 2**50) == b"abcdef"
    assert (logs.read(KEY, 2, 2), logs.read(KEY, 2**70, 1)) == (b"cd", b"")


def test_a_missing_log_is_empty(logs):
    logs.write(KEY, 0, b"abc")
    for _ in range(2):
        logs.remove(KEY)
    logs.sync(KEY)
    assert (logs.size(KEY), logs.read(KEY, 0, 9)) == (0, b"")


@pytest.mark.parametrize("key", ["", "../1.0.a", "1.0.a/../../x", "1.0.a\n", "1.0.\0"])
def test_a_key_cannot_name_another_file(logs, key):
    with pytest.raises(Refused):
        logs.write(key, 0, b"x")
