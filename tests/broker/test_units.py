from datetime import datetime

import pytest

from gpudeck.errors import BadValue
from gpudeck.refs import JobRef, parse_ref
from gpudeck.units import format_duration, format_size, parse_duration, parse_moment, parse_size


@pytest.mark.parametrize("text", ["16G", "16 GB", "16gib", "16", " 16.0 g ", "16384M"])
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == 16


@pytest.mark.parametrize("text", ["90m", "1h30m", "1 hour 30 min", "01:30:00", "5400", "1.5H"])
def test_times_as_people_type_them(text):
    assert parse_duration(text) == 5400


def test_slurms_days():
    assert parse_duration("2-01:00:00") == 49 * 3600


@pytest.mark.parametrize("text", ["", "-1", "nan", "1e9", "1,5G", "1:30", "16 cards", "9" * 400])
@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_anything_else_is_refused_with_an_example(parse, text):
    with pytest.raises(BadValue, match="write it like"):
        parse(text)


def test_a_moment_is_a_date_or_a_distance_from_now():
    assert parse_moment("2h", 10_000).timestamp() == 2800
    assert parse_moment("2h", 10_000, ahead=True).timestamp() == 17_200
    assert parse_moment("1971-01-01T01:00+01:00", 0).timestamp() == 365 * 86400


@pytest.mark.parametrize(
    ("text", "ahead", "day"),
    [("18:00", True, 5), ("9:30", True, 6), ("18:00", False, 4), ("9:30", False, 5)],
)
def test_a_time_of_day_is_the_next_one_or_the_last(text, ahead, day):
    noon = datetime(2031, 6, 5, 12).astimezone()
    moment = parse_moment(text, noon.timestamp(), ahead=ahead).astimezone()
    assert (moment.day, f"{moment.hour}:{moment.minute:02}") == (day, text)


def test_a_missing_value_is_a_dash_and_never_zero():
    assert [format_size(gib) for gib in (None, 0, 0.5, 23.96)] == ["–", "0G", "512M", "24G"]
    assert [format_size(size / 2**30) for size in (40, 2048)] == ["40B", "2K"]
    times = [format_duration(s) for s in (None, 0, 185, 7200, 100_000)]
    assert times == ["–", "0s", "3m05s", "2h", "1d03h"]


def test_jobs_are_named_by_id_range_or_array():
    assert [parse_ref(text) for text in (7, "#7", "3 - 9", "a42")] == [
        JobRef(7, 7),
        JobRef(7, 7),
        JobRef(3, 9),
        JobRef(42, 42, is_array=True),
    ]
    with pytest.raises(BadValue, match="write 3-9"):
        parse_ref("9-3")
