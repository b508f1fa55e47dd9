import subprocess
from pathlib import Path

from tests.support.cli import Cli, finish
from tests.support.waiting import until


def test_cancel_takes_ids_ranges_and_arrays(deck):
    ids = [deck.submit("--", "sleep", "600") for _ in range(3)]
    array = deck.submit("--count", 2, "--hold", "--", "true")
    ran = deck.ok("cancel", ids[0], f"{ids[1]}-{ids[2]}", array, "--reason", "wrong data")
    assert f"5 jobs: {ids[0]}-{ids[0] + 4}" in ran.out
    assert deck("wait", *ids, array).code != 0
    assert "wrong data" in deck.ok("status", ids[0]).out
    assert "already ended" in deck.fails("cancel", ids[0])


def test_a_range_passes_over_what_has_ended(deck):
    ended = deck.submit("--", "true")
    deck.ok("wait", ended)
    held = deck.submit("--hold", "--", "true")
    ran = deck.ok("cancel", f"{ended}-{held}", "--json")
    assert ran.json["job_ids"] == [held]
    assert ran.err.startswith(f"Skipped 1 job. Job {ended} has already ended")


def test_hold_and_release(deck):
    parent = deck.submit("--hold", "--", "true")
    child = deck.submit("--depends-on", parent, "--", "true")
    deck.ok("hold", child)
    deck.ok("release", parent)
    deck.ok("wait", parent)
    assert "held" in deck.ok("why", child).out.lower()
    deck.ok("release", child)
    deck.ok("wait", child)


def test_edit_changes_only_what_is_given(deck):
    job_id = deck.submit("--hold", "--name", "n", "--vram", "4G", "--env", "A=1", "--", "false")
    deck.ok("edit", job_id, "--vram", "20G", "--dry-run")
    assert deck.job(job_id)["vram_gb"] == 4
    assert "9999G" in deck.fails("edit", job_id, "--vram", "9999G")
    deck.ok("edit", job_id, "--name", "", "--env", "B=2", "--shell", "--", "echo $A$B")
    assert (deck.job(job_id)["name"], deck.job(job_id)["vram_gb"]) == (None, 4)
    deck.ok("release", job_id)
    assert deck.ok("logs", "-f", job_id).out == "12\n"
    assert "ended" in deck.fails("edit", job_id, "--priority", 1)


def test_edit_of_an_array(deck):
    array = deck.submit("--hold", "--count", 3, "--", "true")
    deck.ok("edit", array, "--priority", -5)
    assert {job["priority"] for job in deck.ok("list", "--array", array, "--json").json} == {-5}


def test_rerun_keeps_the_variables_unless_told(deck):
    job_id = deck.submit("--shell", "--", "echo $A$B", env={"A": "1"})
    assert deck.ok("rerun", job_id, "--wait", "--env", "B=2").out == "12\n"
    assert deck.ok("rerun", job_id, "--wait", "--no-env", "--env", "B=2").out == "2\n"
    assert deck.ok("rerun", job_id, "--wait", "--no-env").out == "\n"
    assert int(deck.ok("rerun", job_id).out) == job_id + 4
    assert "would" in deck.ok("rerun", job_id, "--dry-run").out


def test_rerun_of_an_arrays_failures(deck):
    array = deck.submit("--count", 3, "--shell", "--", "echo {i}; test {i} = 1 -o -e mended")
    deck("wait", array)
    Path("mended").touch()
    assert deck.ok("rerun", array, "--failed", "--wait").out == "0\n2\n"


def test_rerun_of_a_failed_chain(deck):
    first = deck.submit("--hold", "--", "test", "-e", "mended")
    second = deck.submit("--depends-on", first, "--", "echo", "second")
    deck.ok("release", first)
    assert str(first) in deck.fails("wait", second)
    Path("mended").touch()
    assert deck.ok("rerun", first, "--chain", "--wait").out == "second\n"


def test_a_dry_run_of_a_rerun_as_an_array_queues_nothing(deck):
    job_id = deck.submit("--", "true")
    deck.ok("wait", job_id)
    assert "The first of 2 jobs would" in deck.ok("rerun", job_id, "--count", 2, "--dry-run").out
    assert deck.ok("list", "-n", 1, "--json").json[0]["id"] == job_id
    assert "without --chain" in deck.fails("rerun", job_id, "--chain", "--dry-run")


def test_preempt(deck):
    line = "test $GPUDECK_ATTEMPT = 1 || sleep 600"
    job_id = deck.submit("--preemptible", "--shell", "--", line)
    deck.until_state(job_id, "running")
    deck.ok("preempt", job_id)
    assert deck.ok("wait", job_id, "--json").json["attempt"] == 1


def test_requeue_restarts_a_job_with_its_checkpoint_while_its_dependant_waits(deck):
    saved = '"$GPUDECK_CHECKPOINT_DIR/saved"'
    line = f"test -e {saved} || {{ touch {saved}; echo saved; sleep 600; }}"
    job_id = deck.submit("--shell", "--", line)
    dependant = deck.submit("--depends-on", job_id, "--", "true")
    until(lambda: "saved" in deck("logs", job_id).out)
    assert "still in the queue" in deck.fails("requeue", dependant)
    assert deck.ok("requeue", job_id).out == f"Requeuing job {job_id}.\n"
    assert deck.ok("wait", job_id, "--json").json["attempt"] == 1
    deck.ok("wait", dependant)
    assert "already ended" in deck.fails("requeue", job_id)


def test_drain_a_card_and_a_host(deck):
    try:
        deck.ok("drain", "box", "--gpu", 0)
        card = deck.ok("submit", "-w", "--gpus", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES").out
        assert card == "1\n"
        deck.ok("drain", "box", "--reason", "new driver")
        job_id = deck.submit("--", "true")
        assert "drain" in deck.ok("why", job_id).out
        assert "new driver" in deck.ok("workers").err
        assert "still drained" in deck.ok("undrain", "box", "--gpu", 0).out
    finally:
        deck.ok("undrain", "box")
    deck.ok("wait", job_id)
    assert "did you mean 'box'?" in deck.fails("drain", "bxo")


def test_a_worker_that_is_online_is_not_forgotten(deck):
    assert "box" in deck.fails("forget", "box")


def test_a_silent_worker_is_shown_and_can_be_forgotten(broker, tmp_path):
    cli = Cli(broker.env | {"GPUDECK_HOME": tmp_path})
    agent = broker.agent("gpu1", [24])
    job_id = int(cli.ok("submit", "--no-cwd", "--", "train").out)
    agent.running(job_id)
    agent.fall_silent()
    broker.advance_clock(120)
    until(lambda: "unreachable" in cli.ok("list").out)
    assert "online" not in cli.ok("workers").out
    follower = cli.spawn("logs", "-f", job_id, bufsize=0)
    assert b"gpu1 is not responding" in follower.stderr.readline()
    cli.ok("forget", "gpu1")
    assert "orphaned" in finish(follower).err
    assert "orphaned" in cli.fails("wait", job_id)


def test_adopt(deck):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as outside:
        job_id = int(deck.ok("adopt", outside.pid, "--name", "notebook").out)
        deck.until_state(job_id, "running")
        assert f"job {job_id}" in deck.fails("adopt", outside.pid)
    until(lambda: deck.job(job_id)["finished_at"])
    assert str(outside.pid) in deck.fails("adopt", outside.pid)


def test_tokens_and_their_roles(deck):
    ana = {"GPUDECK_TOKEN": deck.ok("token", "create", "ana").out.strip()}
    wall = {"GPUDECK_TOKEN": deck.ok("token", "create", "wall", "--role", "viewer").out.strip()}
    listed = deck.ok("token", "list").out
    assert "ana" in listed and ana["GPUDECK_TOKEN"] not in listed
    assert "ana" in deck.fails("token", "create", "ana")

    hers, ours = deck.submit("--hold", "--", "true", env=ana), deck.submit("--hold", "--", "true")
    assert deck.job(hers)["owner"] == "ana"
    deck.fails("cancel", ours, env=ana)
    deck.ok("cancel", hers, env=ana)
    deck.ok("list", env=wall)
    assert "viewer" in deck.fails("submit", "--", "true", env=wall)
    assert deck.job(ours)["state"] == "queued"

    deck.ok("token", "revoke", "ana")
    [sentence] = deck.fails("list", env=ana).splitlines()
    assert "token" in sentence
