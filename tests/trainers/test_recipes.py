"""The recipes of docs/training.md, as a reader would paste them, on a real broker and agent."""

import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.local import HOST, Local
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PAGE = (Path(__file__).parents[2] / "docs/training.md").read_text()
ENDLESS = 10**9
PATIENCE_S = 150

HYDRA_APP = """
from pathlib import Path
import hydra

@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    Path(folder, "lr.txt").write_text(str(config.lr))

main()
"""


@pytest.fixture
def deck(tmp_path, monkeypatch):
    deck = Local(tmp_path / "home")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    try:
        deck.ok("up", "--name", HOST, "--cpus", 4)
        yield deck
        deck.cancel_all()
    finally:
        deck.ok("down")


def example(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def log_of(deck, job_id, attempt):
    return deck("logs", job_id, "--attempt", attempt).out


def steps_in(log):
    return [int(step) for step in re.findall(r"^step (\d+)$", log, re.MULTILINE)]


def first_step(log):
    return int(re.search(r"^starting at step (\d+)$", log, re.MULTILINE)[1])


def until_training(deck, job_id, attempt):
    until(lambda: len(steps_in(log_of(deck, job_id, attempt))) > 1, PATIENCE_S)


def reach_time_limit(deck, job_id):
    """Sets the limit just ahead of the running job, and waits for the stop."""
    job = deck.job(job_id)
    ran = datetime.now(UTC) - datetime.fromisoformat(job["started_at"])
    deck.ok("edit", job_id, "--max-wall", int(ran.total_seconds()) + 5)
    until(lambda: deck.job(job_id)["state"] != "running", PATIENCE_S)


@pytest.mark.parametrize("heading", ["PyTorch", "Lightning", "Hugging Face Trainer"])
def test_a_run_resumes_after_a_preemption_and_after_its_time_limit(deck, trainers, heading):
    Path("train.py").write_text(example(heading))
    train = [trainers / "python", "train.py"]
    flags = ["--preemptible", "--grace", "2m", "--timeout-retries", 1, "--cpus", 1]
    job_id = deck.submit(*flags, "--", *train, ENDLESS)
    until_training(deck, job_id, 0)
    deck.ok("preempt", job_id)
    until_training(deck, job_id, 1)

    # The host is drained so that the last attempt can be given an end before it starts.
    deck.ok("drain", HOST)
    reach_time_limit(deck, job_id)
    last_step = steps_in(log_of(deck, job_id, 1))[-1] + 200
    deck.ok("edit", job_id, "--max-wall", "", "--", *train, last_step)
    deck.ok("undrain", HOST)
    assert deck("wait", job_id).code == 0

    logs = [log_of(deck, job_id, attempt) for attempt in range(3)]
    assert first_step(logs[0]) == 0
    assert first_step(logs[1]) >= steps_in(logs[0])[-1] - 1 > 0
    assert first_step(logs[2]) >= steps_in(logs[1])[-1] - 1 > first_step(logs[1])
    assert ["finished" in log.splitlines() for log in logs] == [False, False, True]
    assert not any("Traceback" in log for log in logs)


def test_a_run_that_ended_at_its_time_limit_is_fetched_and_resumed(deck, trainers):
    Path("train.py").write_text(example("PyTorch"))
    train = [trainers / "python", "train.py"]
    old = deck.submit("--cpus", 1, "--", *train, ENDLESS)
    until_training(deck, old, 0)
    reach_time_limit(deck, old)
    assert deck.job(old)["checkpoint_dir"] in deck.ok("status", old).out
    deck.ok("fetch", old, "--checkpoint")
    assert Path(f"job-{old}/last.pt").stat().st_size

    reached = steps_in(log_of(deck, old, 0))[-1]
    resumed = deck.ok(
        "rerun", old, "--resume", "--wait", "--max-wall", "", "--", *train, reached + 99
    )
    assert first_step(resumed.out) >= reached > 0


def test_each_member_of_a_hydra_sweep_has_an_output_folder_of_its_own(deck, trainers):
    Path("app.py").write_text(HYDRA_APP)
    Path("config.yaml").write_text("lr: 1\n")
    _, *words = shlex.split(example("Hydra"))
    array = deck.ok(*words, env={"PATH": f"{trainers}:{deck.env['PATH']}"}).out.strip()
    deck.ok("wait", array)
    written = {path.parent.name: path.read_text() for path in Path("outputs").glob("*/lr.txt")}
    assert written == {"1": "0.1", "2": "0.01"}
