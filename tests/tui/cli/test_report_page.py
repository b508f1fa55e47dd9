from datetime import UTC, datetime

import pytest

from gpudeck.models.history import Bar, Sample
from gpudeck_cli.report.data import ReportData, ReportScope
from gpudeck_cli.report.page import render, totals
from tests.support.browser import chromium, open_report

HOSTILE = "</script><img src=x onerror=alert(1)> $$x$$ {{7*7}} @owner $x &amp; ü"
T0 = 1_800_000_000
MODEL = "Bokeh.documents[0].all_models.values().find(m => m.name == {!r})"
POINT = """([name, x, y]) => {
    const view = [...Bokeh.index.all_views()].find(view => view.model.name == name)
    const {left, top} = view.el.getBoundingClientRect()
    const {x_scale, y_scale, x_range} = view.frame
    const at = x_range.start + x * (x_range.end - x_range.start)
    return [left + x_scale.compute(at), top + y_scale.compute(y)]
}"""


def at(seconds):
    return datetime.fromtimestamp(T0 + seconds, UTC)


def bar(job_id, start, end, **fields):
    usual = {"attempt": 0, "label": "python train.py --lr 1", "kind": "train.py", "owner": "ada"}
    usual |= {"state": "completed", "worker": "atlas", "gpu_indices": [0]}
    return Bar(job_id=job_id, start=at(start), end=end and at(end), **usual | fields)


def samples(times, **readings):
    return [Sample(at=T0 + time, **readings) for time in times]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(run):
        (tmp_path / "run.html").write_text(render(run), encoding="utf-8")
        return open_report(browser, tmp_path / "run.html")

    return show


def value(page, name, expression):
    return page.evaluate(f"() => {MODEL.format(name)}.{expression}")


def point_at(page, plot, part_of_width, y):
    page.mouse.move(*page.evaluate(POINT, [plot, part_of_width, y]), steps=3)


def tooltip(page, text):
    return page.locator(".bk-tooltip-content", has_text=text).inner_text()


@pytest.mark.slow
def test_the_page_draws_with_no_network_and_users_text_stays_text(show):
    odd = bar(1, 0, 1000, label=HOSTILE, kind=HOSTILE, owner=HOSTILE, state="failed")
    bars = [odd, bar(2, 0, 400, gpu_indices=[0, 1]), bar(3, 500, None, state="running")]
    readings = {"cpu_percent": 40, "ram_gb": 8, "vram_gb": 7, "gpu_percent": 90}
    host = samples([0, 50, 100, 900, 950, 1000], cache_gb=0.5, **readings)
    own = samples(range(0, 1001, 250), ram_gb=3)
    with show(
        ReportData(ReportScope(project=HOSTILE), at(1000), bars, {"atlas": host}, [(odd, own)])
    ) as page:
        assert page.locator("h1").inner_text() == f"Project {HOSTILE}"
        assert HOSTILE in page.locator("#legend").text_content()
        assert page.locator("dd").all_inner_texts()[:5] == ["3", "3", "1", "1", "16m40s"]
        assert f"1 {HOSTILE}" in value(page, "labels", "data.text")
        assert value(page, "bars", "data.y") == [0.5, 1.5, 1.5, 2.5]

        point_at(page, "Timeline", 0.5, 0.5)
        assert tooltip(page, "failed").count(HOSTILE) == 2
        point_at(page, "Timeline", 0.75, 1.5)
        assert "8m20s so far" in tooltip(page, "running")
        point_at(page, "Staging cache, MiB", 0.06, 512)
        assert "512" in tooltip(page, "Staging cache")
        assert value(page, "Staging cache, MiB", "renderers[0].data_source.data.x.length") == 2
        assert page.locator("img").count() == 0

        whole = value(page, "Timeline", "x_range.span")
        page.keyboard.down("Control")
        page.mouse.wheel(0, -400)
        page.wait_for_function(f"() => {MODEL.format('Timeline')}.x_range.span < {whole}")
        assert value(page, "GPU use, %", "x_range.span") < whole
        page.keyboard.up("Control")
        page.get_by_text("Show all").click()
        assert value(page, "Timeline", "x_range.span") == whole


@pytest.mark.slow
def test_ten_thousand_instant_jobs_on_many_hosts_with_no_readings(show):
    bars = [bar(n, 1, 1, worker=f"node{n % 500}", gpu_indices=[n // 500]) for n in range(10_000)]
    with show(ReportData(ReportScope(), at(1), bars)) as page:
        assert value(page, "bars", "data.y.length") == 10_000
        assert value(page, "Timeline", "frame_height") <= 1000
        assert "No resource readings" in page.locator(".note").inner_text()


def test_a_multi_node_run_counts_once_in_the_totals():
    bars = [bar(1, 0, 60, rank=n, worker=f"host{n}", state="failed") for n in range(3)]
    found = totals(ReportData(ReportScope(), at(100), [*bars, bar(1, 60, 70, attempt=1)]))
    assert [found[name] for name in ("Attempts", "Failed", "Total run time")] == ["2", "1", "1m10s"]
