from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck.models.history import Bar
from gpudeck.timeline_layout import lay_out
from gpudeck_tui.text import as_text, width_of
from gpudeck_tui.theme import THEMES, palette_named
from gpudeck_tui.timeline.drawing import BarPainter, KindColours, bar_label
from gpudeck_tui.timeline.screen import lane_forecast
from gpudeck_tui.timeline.viewport import Viewport

NOW = 1_900_800_000
PALETTE = palette_named("dark")


def bar(job_id, start, end, **fields):
    start, end = (t if t is None else datetime.fromtimestamp(NOW + t, UTC) for t in (start, end))
    defaults = {"label": "train", "kind": "train", "owner": "ana", "state": "completed"}
    where = {"worker": "atlas", "gpu_indices": [0]}
    return Bar(job_id=job_id, attempt=0, start=start, end=end, **defaults | where | fields)


def tracks_of(*bars, by_card=True):
    return lay_out(bars, {}, NOW, by_card=by_card)


def ids(tracks):
    return [(track.lane, [span.bar.job_id for span in track.spans]) for track in tracks]


def drawn(*bars, width=60, palette=PALETTE):
    painter = BarPainter(Viewport(NOW - 30, 60), width, NOW, KindColours(), palette, None)
    return [painter.row(track) for track in tracks_of(*bars)]


def test_a_job_lies_in_each_of_its_cards_lanes_and_shares_get_rows_of_their_own():
    bars = [
        bar(1, 0, 5, gpu_indices=[0, 1]),
        bar(2, 5, 9),
        bar(3, 6, 9),
        bar(4, 0, 1, gpu_indices=[]),
    ]
    assert ids(tracks_of(*bars)) == [
        (("atlas", 0), [1, 2]),
        (("atlas", 0), [3]),
        (("atlas", 1), [1]),
        (("atlas", None), [4]),
    ]
    assert [found for _, found in ids(tracks_of(*bars, by_card=False))] == [[1, 2], [4, 3]]


def test_hosts_are_in_the_order_that_people_count():
    tracks = tracks_of(bar(1, 0, 1, worker="node10"), bar(2, 0, 1, worker="node2"))
    assert [track.lane[0] for track in tracks] == ["node2", "node10"]


def test_a_crowded_lane_stops_growing_and_loses_no_job():
    tracks = tracks_of(*(bar(n, 0, 9) for n in range(64)))
    assert (len(tracks), sum(len(track.spans) for track in tracks)) == (8, 64)


def test_failure_and_forecast_are_told_without_colour():
    bars = [
        bar(1, -30, -20, state="failed"),
        bar(2, -10, 5, state="running"),
        bar(3, 5, 20, state="queued", forecast=True),
    ]
    assert as_text(drawn(*bars)[0]).plain.rstrip() == (
        "▏1 train ✗          ▏2 train  ·····▏3 train ······"
    )
    assert "should be free in 5s" in (outlook := lane_forecast(tracks_of(*bars), ("atlas", 0), NOW))
    assert "next is job 3 (ana)" in outlook


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(-50, 50), st.none() | st.floats(0, 80), st.booleans()), max_size=5
    ),
    st.text("a 日\x1b[/\n\u0301", max_size=30),
    st.integers(1, 90),
    st.sampled_from(list(THEMES)),
)
def test_a_row_is_always_as_wide_as_the_pane_and_printable(times, name, width, theme):
    bars = [
        bar(n, start, length and start + length, label=name, forecast=forecast)
        for n, (start, length, forecast) in enumerate(times)
    ]
    for line in drawn(*bars, width=width, palette=palette_named(theme)):
        assert width_of(line) == width
        assert as_text(line).plain.isprintable()


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (40, "12 train.py --epochs 90 --lr 0.01"),
        (24, "12 train.py …--lr 0.01"),
        (17, "12 train.py …0.01"),
        (12, "12 train.py"),
        (9, "12 train…"),
        (4, "12"),
        (1, ""),
    ],
)
def test_a_label_keeps_what_tells_jobs_apart(room, expected):
    command = "uv run python src/train.py --epochs 90 --lr 0.01"
    assert bar_label(bar(12, 0, 1, label=command, kind="train.py"), room) == expected


def test_kinds_differ_in_colour_and_keep_it_as_others_come_and_go():
    kinds, colours = [f"program{n}" for n in range(8)], KindColours()
    colours.assign(kinds[3:])
    before = [colours.of(kind, PALETTE) for kind in kinds[3:]]
    colours.assign(kinds)
    assert [colours.of(kind, PALETTE) for kind in kinds[3:]] == before
    assert len({colours.of(kind, PALETTE) for kind in kinds}) == 8


def test_zooming_keeps_the_pivot_in_its_place_and_stops_at_the_ends():
    viewport = Viewport.around_now(NOW, 600)
    closer = viewport.zoomed(-1, NOW - 60, NOW)
    assert (closer.span, closer.column(NOW - 60, 100)) == (300, viewport.column(NOW - 60, 100))
    assert viewport.zoomed(-99, NOW, NOW).span == 10


def test_a_viewport_moves_with_the_clock_only_while_now_is_in_it():
    viewport = Viewport.around_now(NOW, 600)
    assert viewport.at(NOW + 5).start == viewport.start + 5
    past = viewport.panned(-1, NOW)
    assert past.at(NOW + 5) == past
