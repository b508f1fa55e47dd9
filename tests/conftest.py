import os
import signal

import pytest
from harness.fleet import Fleet

from tests.support.broker import ThreadBroker


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """The quick tests often wait for other processes, so each core takes two workers."""
    return None if config.option.markexpr == "slow" else min(12, os.cpu_count() * 2)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_user(tmp_path_factory):
    """No test may find the developer's own broker, token or container store."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GPUDECK_URL", "GPUDECK_TOKEN", "GPUDECK_CA_FILE", "PYTHONDONTWRITEBYTECODE"):
            patch.delenv(name, raising=False)
        patch.setenv("GPUDECK_HOME", os.fspath(tmp_path_factory.mktemp("home")))
        patch.setenv("GPUDECK_RUNTIMES", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def _children_get_default_signals():
    """Let tests signal the processes that they start, even under `nohup make test &`.

    A child inherits an ignored signal, but a handler is reset to the default.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def broker(tmp_path):
    with ThreadBroker(tmp_path / "broker-home") as broker:
        yield broker


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path / "fleet") as fleet:
        yield fleet
