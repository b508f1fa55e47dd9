"""Real brokers on a real PostgreSQL, with a real agent."""

import time

import httpx
import pytest

from tests.support.cli import Cli
from tests.support.postgres import shared_server
from tests.support.recorded_sweep import RecordedSweep
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def storage(tmp_path):
    return ["--db", shared_server().new_database(), "--data-dir", tmp_path / "shared"]


@pytest.fixture
def pair(fleet, storage):
    leader = fleet.start_broker(*storage)
    until(leader.is_ready)
    return leader, fleet.start_broker(*storage)


def ask(fleet, broker, path, body=None):
    headers = {"Authorization": f"Bearer {fleet.token}"}
    method = "POST" if body else "GET"
    return httpx.request(method, broker.url + path, json=body, headers=headers, timeout=60)


def is_standing_by(fleet, broker):
    return "standby" in ask(fleet, broker, "/readyz").text


def test_a_standby_lives_but_serves_nothing(fleet, pair):
    leader, standby = pair
    assert ask(fleet, standby, "/livez").status_code == 200
    for path, body in [("/readyz", None), ("/jobs", None), ("/submit", {"cmd": ["true"]})]:
        answer = ask(fleet, standby, path, body)
        assert (answer.status_code, "standby" in answer.json()["detail"]) == (503, True)
    standby_first = Cli(fleet.env | {"GPUDECK_URL": f"{standby.url},{leader.url}"})
    assert standby_first.ok("list", "--json").json == []


@pytest.mark.parametrize("mishap", ["kill", "freeze"])
def test_a_sweep_outlives_its_leader(fleet, pair, tmp_path, mishap, record_property):
    leader, standby = pair
    fleet.start_agent("a", "--cpus", 3)
    sweep = RecordedSweep(fleet.client, tmp_path, 8)
    sweep.await_starts(3)
    follower = Cli(fleet.env).spawn("logs", "-f", sweep.ids[0])
    assert follower.stdout.readline() == b"before 0\n"

    began = time.monotonic()
    getattr(leader, mishap)()
    sweep.let_end()
    later = int(Cli(fleet.env).ok("submit", "--no-env", "--no-cwd", "--", "true").out)
    record_property("seconds_until_a_submit_was_taken", round(time.monotonic() - began, 2))

    assert standby.is_ready()
    sweep.check(fleet.client)
    assert fleet.client.wait(later, timeout_s=120).exit_code == 0
    assert follower.communicate(timeout=120)[0] == b"after 0\n"
    assert fleet.client.jobs().total == 9


def test_a_leader_that_wakes_changes_nothing_and_can_lead_again(fleet, pair, tmp_path):
    old, new = pair
    fleet.start_agent("a", "--cpus", 1)
    sweep = RecordedSweep(fleet.client, tmp_path, 3)
    sweep.await_starts(1)
    old.freeze()
    until(new.is_ready)
    kept = ask(fleet, new, "/submit", {"cmd": ["true"], "name": "kept", "hold": True}).json()

    old.thaw()
    assert ask(fleet, old, "/submit", {"cmd": ["true"], "name": "stale"}).status_code == 503
    until(lambda: is_standing_by(fleet, old))
    new.kill()
    until(old.is_ready)
    sweep.let_end()
    sweep.check(fleet.client)
    assert [(job.id, job.name) for job in fleet.client.jobs().jobs if job.name] == [
        (kept["id"], "kept")
    ]


def test_jobs_go_on_while_the_database_is_down(fleet, storage, tmp_path):
    broker = fleet.start_broker(*storage)
    fleet.start_agent("a", "--cpus", 2)
    sweep = RecordedSweep(fleet.client, tmp_path, 4)
    sweep.await_starts(2)

    shared_server().crash()
    try:
        refusal = ask(fleet, broker, "/submit", {"cmd": ["true"]})
        assert (refusal.status_code, "database" in refusal.json()["detail"]) == (503, True)
        statuses = [ask(fleet, broker, path).status_code for path in ("/livez", "/readyz", "/jobs")]
        assert statuses == [200, 503, 503]
        sweep.let_end()
        # A broker that starts meanwhile waits for the database too.
        latecomer = fleet.start_broker(*storage)
        assert not latecomer.is_ready()
        latecomer.kill()  # it might win the lead, and the agent does not know its address
    finally:
        shared_server().start()
    sweep.check(fleet.client)
    assert fleet.client.jobs().total == 4


def test_running_jobs_survive_the_move_from_sqlite(fleet, storage, tmp_path):
    broker = fleet.start_broker()
    fleet.start_agent("a", "--cpus", 2)
    sweep = RecordedSweep(fleet.client, tmp_path, 4)
    sweep.await_starts(2)
    token = fleet.client.create_token("ada").secret
    cli, move = Cli(broker.env), ["move", storage[1], "--to-data-dir", storage[3]]
    assert "stop it first" in cli.fails(*move)

    broker.stop()
    assert "Moved 4 jobs" in cli.ok(*move).out
    assert "has moved to postgresql://" in cli.run_in_subprocess("broker", "--port", 0).err
    broker.words += storage
    broker.start()
    sweep.let_end()
    sweep.check(fleet.client)
    assert len(Cli(fleet.env | {"GPUDECK_TOKEN": token}).ok("list", "--json").json) == 4
