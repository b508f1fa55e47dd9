from gpudeck import JobRequest
from tests.support.broker import ThreadBroker
from tests.support.cli import Cli
from tests.support.waiting import until


def test_a_live_brokers_backup_serves_from_another_home(broker, tmp_path):
    agent, client = broker.agent(), broker.client
    ended = client.submit(JobRequest(cmd=["train"]))
    agent.finish(ended.id, 3, output="the whole log\n")
    staged = client.submit(JobRequest(cmd=["a"], files={"a": "text"}, host_pin="b", force=True))
    token = client.create_token("ada").secret
    here, there = Cli({"GPUDECK_HOME": broker.home.state_dir}), tmp_path / "there"

    assert "Backed up 2 jobs and 3 files" in here.ok("backup", tmp_path / "whole").out
    assert "2 jobs and 2 files" in here.ok("backup", tmp_path / "small", "--no-logs").out
    assert "stop it first" in here.fails("restore", tmp_path / "whole")
    restored = Cli({"GPUDECK_HOME": there}).ok("restore", tmp_path / "whole", "--hold")
    assert "Held 1 queued job" in restored.out

    with ThreadBroker(there) as again:
        client = again.client_with(token)
        assert client.job(ended.id).exit_code == 3
        assert client.read_log(ended.id).data == b"the whole log\n"
        assert client.job(staged.id).held
        agent = again.agent("b")
        again.client.release(staged.id)
        manifest = again.service.blobs.manifest(agent.running(staged.id).manifest)
        assert [file.path for file in manifest.files] == ["a"]


def test_a_restore_leaves_later_work_running_and_says_what_it_cannot_know(broker, tmp_path):
    agent, client = broker.agent(), broker.client
    cli = Cli({"GPUDECK_HOME": broker.home.state_dir})
    agent.running(client.submit(JobRequest(cmd=["early"])).id)
    cli.ok("backup", tmp_path / "backup")
    agent.finish(1)
    agent.running(client.submit(JobRequest(cmd=["late"])).id)

    broker.stop()
    assert "already holds jobs" in cli.fails("restore", tmp_path / "backup")
    for file in broker.home.broker_dir.glob("gpudeck.db*"):
        file.unlink()
    cli.ok("restore", tmp_path / "backup")
    broker.start()
    assert client.wait(1, timeout_s=60).state == "orphaned"
    until(lambda: "unknown to this broker's database" in " ".join(client.workers()[0].warnings))
    assert agent.stops == []


def test_it_says_where_it_must_be_run(tmp_path):
    cli = Cli({"GPUDECK_HOME": tmp_path})
    assert "on the broker's host" in cli.fails("backup", tmp_path / "out")
    assert "without --url" in cli.fails("backup", tmp_path / "out", "--url", "127.0.0.1")
    assert "is not a backup" in cli.fails("restore", tmp_path / "out")
    assert "not a database URL" in cli.fails("move", "elsewhere")
    assert list(tmp_path.iterdir()) == []
