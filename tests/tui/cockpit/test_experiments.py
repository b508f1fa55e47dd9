"""Losses in the queue, a job's curves, the leaderboard, and how a sweep's rows read."""

import re

import pytest

from gpudeck_tui.dashboard.screen import ContentSizes, dashboard_layout
from gpudeck_tui.experiments.plot import PlottedCurve, plot_lines, smoothed
from gpudeck_tui.text import width_of
from gpudeck_tui.theme import palette_named
from gpudeck_tui.widgets.meters import stretched_trend_line, trend_line
from tests.support.cockpit import open_cockpit
from tests.support.experiments import report_metrics, start_sweep

SMALL = (80, 24)
PALETTE = palette_named("dark")


def ranking(cockpit):
    return [int(id) for id in re.findall(r"(\d+)  [●⊘✓✗]", cockpit.pane("#leaderboard"))]


def plotted(cockpit):
    return {int(id) for id in re.findall(r"[ ◀](\d) *│$", cockpit.pane("#curves"), re.MULTILINE)}


async def test_a_jobs_loss_is_in_the_queue_and_its_view_leads_with_curves(broker, agent, submit):
    report_metrics(agent, submit("train"), loss=[100, 10, 1], acc=[0.25, 0.5])
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.wait_for_text("LOSS", "1.000 ▇▂▁")
        report_metrics(agent, 1, loss=[100, 10, 1, 0.1], acc=[0.25, 0.5])
        await cockpit.wait_for_text("0.1000 ▇▂▁▁")
        await cockpit.press("enter")
        await cockpit.wait_for_text("loss 0.1000 at step 40", "40 ┤", "5 Timings", "L log scale")
        await cockpit.press("L")
        await cockpit.wait_for_text("log scale", "10 ┤", " 1 ┤")
        await cockpit.press("w", "m")
        await cockpit.wait_for_text("smoothed 0.6", "acc 0.5000 at step 20")


async def test_an_array_opens_as_a_leaderboard_that_sorts_plots_and_cancels(broker):
    start_sweep(broker)
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.wait_for_text("35%", "0.1250")
        await cockpit.press("enter")
        await cockpit.wait_for_text("Array A1: s", "4 running", "val_loss▴", "3.12e-4", "NaN")
        assert "x cancel  m metric" in cockpit.text()
        assert ranking(cockpit) == [3, 4, 2, 1]
        await cockpit.wait_until(lambda: plotted(cockpit) == {1, 2, 3, 4})
        assert cockpit.app.screen.query_one("#curves").metric == "val_loss"  # as it is ranked
        await cockpit.press("S")
        assert ranking(cockpit) == [2, 4, 3, 1]
        await cockpit.press("s")
        await cockpit.wait_for_text("acc▾")
        assert ranking(cockpit) == [2, 3, 4, 1]
        await cockpit.click("lr")
        assert ranking(cockpit) == [3, 4, 1, 2]
        await cockpit.press("g", "j", "j", "A")
        await cockpit.wait_until(lambda: plotted(cockpit) == {1, 2})
        await cockpit.press("x")
        await cockpit.wait_for_text("Cancel 2 jobs (1, 2)?", "s lr=1 wd=0.1")
        await cockpit.press("y")
        await cockpit.wait_for_text("2 running", "2 cancelled")
    assert [job.id for job in broker.client.jobs(states=["cancelled"]).jobs] == [2, 1]


async def test_any_marked_jobs_can_be_compared(broker, agent, submit):
    for name, loss in (("first", 0.75), ("second", 0.5), ("third", 0.25)):
        report_metrics(agent, submit("train", name=name), loss=[1, loss])
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.wait_for_text("0.2500")
        await cockpit.press("space", "space", "c")
        await cockpit.wait_for_text("Comparing 2 jobs (1, 2)", "second")
        assert ranking(cockpit) == [2, 1]
        await cockpit.wait_until(lambda: plotted(cockpit) == {1, 2})
        await cockpit.press("enter")
        await cockpit.wait_for_text("Job 2: second")


async def test_a_sweeps_rows_and_filter_have_its_values(broker):
    start_sweep(broker)
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.press("right")
        await cockpit.wait_for_text("lr=1 wd=0 ", "lr=0.1 wd=0.1")
        await cockpit.send_at_once("/lr=0.1 wd=0", "enter")
        await cockpit.wait_for_text("1 job")
        assert "└ 2 lr=0.1 wd=0 " in cockpit.pane("#queue")


async def test_an_arrays_line_counts_cancelled_members_and_reruns(broker, agent, submit):
    submit("t", count=4)
    for job_id, exit_code in ((1, 0), (2, 0), (3, 1)):
        agent.finish(job_id, exit_code)
    broker.client.cancel(4)
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.wait_for_text("✗1 ✓2 ⊘1")
        await cockpit.press("r")
        await cockpit.wait_for_text("Rerun job 3?")
        await cockpit.press("y")
        await cockpit.wait_for_text("●1 ✓2 ⊘1")
        agent.finish(5)
        await cockpit.wait_for_text("✓3 ⊘1", "✓ ended")


async def test_a_shell_line_is_listed_as_typed_and_its_last_output_shows(broker, agent, submit):
    job_id = submit("bash", "-c", "env | cut -d= -f1 | sort | uniq -c | sort -rn | head -20")
    agent.write(job_id, "".join(f"line {n}\n" for n in range(500)))
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.wait_until(lambda: "1 env | cut" in cockpit.pane("#queue"))
        await cockpit.press("enter")
        await cockpit.wait_for_text("Last lines", "line 499")


@pytest.mark.parametrize("cards", range(12))
def test_the_log_keeps_its_width_however_long_the_queue_is(cards):
    layouts = [dashboard_layout(160, 45, ContentSizes(n, 1, cards, 1), "queue") for n in range(60)]
    assert len({layout.workers_width for layout in layouts}) == 1


@pytest.mark.parametrize("log_scale", [False, True])
@pytest.mark.parametrize(
    "values",
    [[1], [0, 0], [None], [None, 2], [-1, 1], [1e308, -1e308], [5e-324, 1e308], [1, 1 + 1e-15]],
)
def test_any_values_fit_the_plot(values, log_scale):
    curve = PlottedCurve(smoothed(list(enumerate(values)), 0), PALETTE.text, "7")
    lines = plot_lines([curve], 40, 8, PALETTE, log_scale=log_scale)
    assert 0 < len(lines) <= 8 and max(map(width_of, lines)) <= 40
    assert width_of(trend_line(values, 5, PALETTE)) == 5
    assert " " not in "".join(part.text for part in stretched_trend_line(values, 16, PALETTE))


def test_smoothing_starts_at_the_first_value_and_keeps_a_nan():
    assert smoothed([(0, 4), (1, None), (2, 1)], 0.5) == [(0, 4), (1, None), (2, 2)]
