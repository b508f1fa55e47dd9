"""The baseline keeps to its targets, and counts.py tells when it is passed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PERF = Path(__file__).parents[2] / "perf"
BASELINE = json.loads((PERF / "baseline.json").read_text())["workloads"]


def test_the_baseline_is_within_the_targets():
    assert len(BASELINE) == 18
    assert sum(counts["sql"] for counts in BASELINE.values()) <= 26
    assert sum(counts["matcher_calls"] for counts in BASELINE.values()) <= 252


@pytest.mark.slow
def test_a_rise_or_another_witness_fails_and_is_shown(tmp_path):
    shutil.copytree(PERF, tmp_path / "perf")
    lowered = json.loads(json.dumps(BASELINE))
    lowered["api_events"]["sql"] = lowered["api_events"]["detail"]["statements"][
        "SELECT events"
    ] = 0
    lowered["api_workers"]["witness"] = {}
    (tmp_path / "perf/baseline.json").write_text(json.dumps({"workloads": lowered}))
    command = [sys.executable, tmp_path / "perf/counts.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Worse than the baseline: api_events, api_workers." in result.stderr
    assert "SELECT events: 0 -> 1" in result.stdout
