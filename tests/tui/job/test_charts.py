import time

import pytest

from gpudeck.models.history import Sample
from gpudeck.models.job import Timing
from gpudeck.units import format_size
from gpudeck_tui.job.pages import timing_lines
from gpudeck_tui.text import as_text, width_of
from gpudeck_tui.theme import THEMES, palette_named
from gpudeck_tui.widgets.charts import (
    Chart,
    PlotSeries,
    chart_lines,
    percent,
    readings_by_column,
    ruler,
    ticks,
)

PALETTE = palette_named("dark")
CURVES = [
    PlotSeries("GPU", "gpu_percent", percent, 100),
    PlotSeries("VRAM", "vram_gb", format_size, 8, "reserved"),
    PlotSeries("CPU", "cpu_percent", percent, 100, "reserved"),
    PlotSeries("RAM", "ram_gb", format_size),
]
SAMPLES = [
    Sample(at=2e9 + n, gpu_percent=n, vram_gb=n / 10, cpu_percent=0, ram_gb=0.1) for n in range(101)
]


def text(lines):
    return "\n".join(as_text(line).plain for line in lines)


def test_a_short_peak_of_memory_reaches_the_top():
    samples = [Sample(at=2e9 + n, vram_gb=8 if n == 501 else 1) for n in range(1000)]
    top_row = text(chart_lines(Chart(CURVES, samples), 40, 10, PALETTE)).splitlines()[1]
    assert top_row.count("█") == 1


def test_a_silence_is_a_gap_and_thinned_readings_are_not():
    silent = [(at, 1) for at in (*range(20), *range(80, 100))]
    assert [len(each) for each in readings_by_column(silent, 0, 100, 5)] == [20, 0, 0, 0, 20]
    thinned = [(at, 1) for at in (0, 300, 600, 900, 901, 902)]
    assert all(readings_by_column(thinned, 0, 902, 9))


def test_a_plot_tells_its_peak_against_what_was_reserved():
    assert "peak 10G of 8G reserved" in text(chart_lines(Chart(CURVES, SAMPLES), 80, 30, PALETTE))


def test_a_missing_reading_is_not_drawn_as_zero():
    drawn = text(chart_lines(Chart(CURVES, [Sample(at=2e9, cpu_percent=0)]), 80, 30, PALETTE))
    assert "CPU" in drawn
    assert "GPU" not in drawn
    assert text(chart_lines(Chart(CURVES, [], if_empty="None."), 80, 30, PALETTE)) == "None."


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize("size", [(76, 17), (56, 18), (96, 32), (196, 55)])
def test_all_four_plots_fit_their_pane(theme, size):
    lines = chart_lines(Chart(CURVES, SAMPLES), *size, palette_named(theme))
    assert max(map(width_of, lines)) <= size[0]
    assert size[1] - 4 <= len(lines) <= size[1]
    assert all(curve.title in text(lines) for curve in CURVES)


@pytest.fixture
def in_kolkata(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        yield
    time.tzset()


def test_ticks_fall_on_round_local_times(in_kolkata):
    midnight = 1_900_800_000 - 5.5 * 3600
    labels = ticks(midnight - 4 * 3600, midnight + 4 * 3600, 48)
    assert labels == {0: "20:00", 12: "22:00", 24: "Mar 27", 36: "02:00"}
    assert ruler(labels, 40) == "▏20:00      ▏22:00      ▏Mar 27         "


def test_a_long_wait_does_not_hide_the_stages_of_the_submit():
    stages = [Timing(name="validate", ms=1), Timing(name="[/commit", ms=3)]
    timings = [Timing(name="submit", ms=4, children=stages), Timing(name="wait", ms=7.2e6)]
    rows = [row.split() for row in text(timing_lines(timings, 60, PALETTE)).splitlines()]
    assert rows[2][:5] == ["└", "[/commit", "3.0", "ms", "75%"]
    assert rows[3][:3] == ["wait", "2h", "100%"]
    assert len(rows[1][5]) < len(rows[2][5]) < len(rows[3][3])
