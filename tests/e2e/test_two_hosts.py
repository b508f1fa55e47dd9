"""The command against a broker and two agents, as a lab runs them."""

from collections import Counter

import pytest

from tests.support.cli import Cli
from tests.support.waiting import until


@pytest.mark.slow
def test_six_shares_run_three_to_a_card(fleet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        fleet.start_agent(name, "--cpus", 8, "--simulate-gpus", "24G", env={"WHERE": name})
    cli = Cli(fleet.env | {"GPUDECK_HOME": tmp_path / "home"})
    line = "echo $WHERE:$CUDA_VISIBLE_DEVICES; until test -e go; do sleep 0.1; done"
    ids = [int(cli.ok("submit", "--vram", "7G", "--shell", "--", line).out) for _ in range(7)]

    seen = [until(lambda job_id=job_id: cli.ok("logs", job_id).out) for job_id in ids[:6]]
    assert Counter(seen) == {"a:0\n": 3, "b:0\n": 3}
    jobs = cli.ok("status", "1-7", "--json").json
    assert [f"{job['worker']}:{job['gpu_indices'][0]}\n" for job in jobs[:6]] == seen
    assert [job["state"] for job in jobs] == ["running"] * 6 + ["queued"]
    assert "7G" in cli.ok("why", 7).out

    (tmp_path / "go").touch()
    cli.ok("wait", "1-7")
