import csv
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "perf" / "replay.py"
HEADER = "submit_s,run_s,user,name,gpus,cpus,requested_s,status,wait_s\n"


def replay(folder, text):
    (folder / "trace.csv").write_text(text)
    command = [sys.executable, SCRIPT, "predict", "trace.csv", "out.csv"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def predictions(folder, jobs):
    rows = (f"{at},{run_s},u,train,1,,9000,completed,{wait_s}\n" for at, run_s, wait_s in jobs)
    result = replay(folder, HEADER + "".join(rows))
    assert result.returncode == 0, result.stderr
    header, *bands = csv.reader((folder / "out.csv").read_text().splitlines())
    assert header == ["p10_s", "p50_s", "p90_s"]
    return bands, result.stdout


def test_each_job_gets_a_row_and_the_score_is_printed(tmp_path):
    jobs = [(number * 1000, 0 if number == 3 else 100, 5) for number in range(11)]
    bands, printed = predictions(tmp_path, jobs)
    assert [band[1] for band in bands] == ["4500.0", *["100.0"] * 2, "", *["100.0"] * 7]
    assert "8 jobs: accuracy 1.000" in printed


def test_a_job_teaches_nothing_until_it_has_waited_and_run(tmp_path):
    short, _ = predictions(tmp_path, [(0, 100, 500), (599, 7, 900), (700, 7, 0)])
    long, _ = predictions(tmp_path, [(0, 150, 500), (599, 80, 900), (700, 7, 0)])
    assert short[:2] == long[:2]
    assert (short[2][1], long[2][1]) == ("100.0", "150.0")


def test_a_job_with_no_basis_still_gets_numbers(tmp_path):
    assert replay(tmp_path, HEADER + "0,50,u,,,,,,\n").returncode == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "10,600,36000"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a,b\n", "no column submit_s"), (HEADER + "0,soon,u,,,,,,\n", "line 2: run_s is 'soon'")],
)
def test_a_bad_trace_gets_one_sentence(tmp_path, text, cause):
    result = replay(tmp_path, text)
    assert result.returncode == 1
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1
