from gpudeck import __version__
from tests.support.cli import Cli


def test_status_names_the_workers_that_drift_and_how_to_upgrade(broker, tmp_path):
    cli = Cli({"GPUDECK_HOME": tmp_path, **broker.env})
    assert "fleet add" in cli.ok("fleet", "status").err
    versions = {"same": __version__, "older": "0.0.9", "newer": "100.0", "different": "my build"}
    for name, version in versions.items():
        broker.agent(name, version=version, listen=False).beat()

    status = cli.ok("fleet", "status", "--json").json
    assert status["broker_version"] == __version__
    assert {worker["drift"]: worker["version"] for worker in status["workers"]} == versions
    ran = cli.ok("fleet", "status")
    assert "0.0.9" in ran.out and "`gpudeck fleet add older`" in ran.err
