import sys

import pytest

from gpudeck import JobRequest
from gpudeck_cli.report.data import ReportScope, fetch_report_data
from tests.support.cli import Cli


@pytest.fixture
def cli(broker):
    return Cli(broker.env)


@pytest.fixture
def history(broker):
    """A failure two days ago; now an array with one member running and one queued."""
    agent = broker.agent("atlas", cards=[24], simulated=True)
    broker.clock_offset_s = -2 * 86400
    agent.finish(broker.client.submit(JobRequest(cmd=["old"], project="vision")).id, 1)
    broker.clock_offset_s = 0
    broker.client.submit_array(JobRequest(cmd=["train", "{i}"], gpus=1, count=2, max_wall_s=60))
    agent.use(2, ram_gb=1.5)


@pytest.mark.usefixtures("history")
def test_a_scope_picks_what_ran_and_never_the_forecast(broker):
    def labels(**scope):
        return [bar.label for bar in fetch_report_data(broker.client, ReportScope(**scope)).bars]

    assert labels() == labels(array_id=2) == ["train 0"]
    assert labels(project="Vision") == ["old"]
    run = fetch_report_data(broker.client, ReportScope(array_id=2))
    ((bar, samples),) = run.attempts
    assert (bar.end, samples[0].ram_gb) == (None, 1.5)
    assert run.hosts["atlas"]


@pytest.mark.usefixtures("history")
def test_the_command_writes_one_file_or_says_why_not(cli, tmp_path):
    page = tmp_path / "run.html"
    for words, fault in [
        (["--array", "A99"], "A99"),
        (["--array", "3-9"], "give an array"),
        (["--project", "typo"], "Project typo has no job that has run"),
        (["--until", "9d"], "No job ran in that period"),
        (["--since", "1h", "--until", "2h"], "ends before it starts"),
    ]:
        assert fault in cli.fails("report", "-o", page, *words)
    assert not page.exists()
    assert "No such file" in cli.fails("report", "-o", tmp_path / "missing/run.html")
    assert "with 2 jobs" in cli.ok("report", "-o", page, "--since", "7d").out
    assert "train 0" in page.read_text()
    assert "atlas (simulated GPUs)" in page.read_text()


def test_without_the_extra_it_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert "pip install '.[report]'" in Cli({}).fails("report", "-o", tmp_path / "run.html")
