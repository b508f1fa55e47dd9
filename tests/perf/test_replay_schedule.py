import csv
import subprocess
import sys
from pathlib import Path

import pytest

PERF = Path(__file__).parents[2] / "perf"
HEADER = "submit_s,run_s,user,name,gpus,cpus,requested_s,status,wait_s\n"


def starts(folder, jobs, flag="--gpus"):
    rows = (f"{at},{run_s},u,train,{size},{size},,completed,0\n" for at, run_s, size in jobs)
    (folder / "trace.csv").write_text(HEADER + "".join(rows))
    command = [sys.executable, PERF / "replay.py", "schedule", "trace.csv", "out.csv", flag, "4"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    header, *cells = csv.reader((folder / "out.csv").read_text().splitlines())
    assert header == ["start_s"]
    return [float(cell) if cell else None for [cell] in cells], result.stdout


@pytest.mark.parametrize("flag", ["--gpus", "--cpus"])
def test_each_job_gets_a_row_and_a_wide_one_is_not_starved(tmp_path, flag):
    jobs = [(0, 100, 1), (1, 50, 4), (2, 0, 1), (2, 10, 5), (2, 10, 0), (3, 100, 1)]
    times, printed = starts(tmp_path, jobs, flag)
    assert times == [0, 100, None, None, None, 150]
    assert "3 jobs: mean wait 1.4 min" in printed


def test_with_hosts_a_large_job_takes_several_and_the_output_names_them(tmp_path):
    rows = "0,100,u,,1,,,,\n1,50,u,,12,,,,\n2,50,u,,17,,,,\n3,10,u,,8,,,,\n"
    (tmp_path / "trace.csv").write_text(HEADER + rows)
    command = [sys.executable, PERF / "replay.py", "schedule", "trace.csv", "out.csv"]
    command += ["--hosts", "2", "--gpus", "8"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 multi-node jobs" in result.stdout, result.stderr
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["start_s,hosts", "0.0,host0", "1.0,host0 host1", ",", "51.0,host1"]


def test_a_run_time_is_not_known_before_the_job_ends(tmp_path):
    def start_of_last(run_s):
        return starts(tmp_path, [(0, 1000, 1), (1, 50, 4), (2, run_s, 1)])[0][-1]

    assert start_of_last(1) == start_of_last(5000)


def test_the_error_of_the_start_eta_is_printed_beside_that_of_adding_up(tmp_path):
    _, printed = starts(tmp_path, [(0, 600, 1)] + [(1000, 600, 1)] * 30)
    assert "forecast: median 0 min" in printed
    assert "adding up the queue: median 180 min" in printed


@pytest.mark.slow
def test_the_scheduling_benchmark_runs():
    command = [sys.executable, PERF / "scheduling.py", "--hosts", "4", "--queued", "200"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "a page of 50" in result.stdout, result.stderr


@pytest.mark.slow
def test_the_benchmark_of_unlike_jobs_runs():
    size = ["--hosts", "1", "--caps", "on", "--queued", "70", "--seconds", "0.2"]
    command = [sys.executable, PERF / "unlike_jobs.py", "--scenarios", "backfill", *size]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "backfill, hosts 1, caps on" in result.stdout, result.stderr
